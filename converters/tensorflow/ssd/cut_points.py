"""This module names the places at which an SSD is cut, and what measuring it needs of its graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from converters.errors import Unsupported

ENCODINGS = "ssd/encodings"
BOXES = "ssd/boxes"
LOGITS = "ssd/logits"
SCORES = "ssd/scores"


def not_repaired(reason: Unsupported) -> str:
    """The warning for a graph that has an NMS, but is not an SSD that can be repaired."""
    return f"The graph has an NMS, but was not repaired as an Object Detection API SSD: {reason}."


@dataclass(frozen=True)
class Suppression:
    """This is what the NMS nodes, and their place in the graph, say."""

    score: float
    iou: float
    per_class: int
    clips_first: bool
    best_class_only: bool


@dataclass(frozen=True)
class CutPoints:
    """These are tensors of the original graph. A list holds alternatives, earliest first."""

    entry: str
    """The resized batch, NHWC."""
    encodings: list[str]
    boxes: list[str]
    scores: list[str]
    score_function: str
    logits: str | None
    suppression: Suppression
    suppressed: set[str]
    """The nodes that come after NMS."""


@dataclass(frozen=True)
class SourceGraph:
    """This is the original graph, as far as measuring it goes."""

    name: str
    size: Sequence[int | str | None]
    """The height and width that its input states. Either may be open."""
    channels: int
    cuts: CutPoints
    outputs: dict[str, str]
    """Name → tensor, for the outputs that hold numbers."""
    run: Callable[[np.ndarray, Mapping[str, np.ndarray], Sequence[str]], Sequence[np.ndarray]]
    """Takes one picture, values that replace inner tensors, and the tensors to give."""
