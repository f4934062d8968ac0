"""This module has all that the repair needs to know of an SSD."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from converters.tensorflow.ssd.decoder import Coder
from converters.tensorflow.ssd.resizer import Resizer
from converters.tensorflow.ssd.rules import Rules


@dataclass(frozen=True)
class SsdFacts:
    """This is what was measured on the original graph."""

    resizer: Resizer
    coder: Coder
    rules: Rules
    distorts: bool
    """Whether the source keeps a picture's aspect ratio, and nobody has said what that is."""
    columns: int
    score_function: str
    cut_at: tuple[str, ...]
    places: dict[str, str]
    """Each output that the config asks for → a detection output, `BOXES`, or an output of the backbone."""
    dropped: list[str]
    """The source's other outputs."""
    crowds: dict[str, np.ndarray]
    """Made-up predictions, and the detections that the original makes of them."""

    @property
    def anchors(self) -> int:
        return len(self.coder.centres)

    @property
    def classes(self) -> int:
        return self.columns - self.rules.has_background
