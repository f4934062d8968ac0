"""These records pass between our process and TensorFlow's, so this module keeps to Python 3.7.

Only TensorFlow can read the model's inputs, and only our side can settle them against the config. So the
child asks in the middle of the export. A second process would import TensorFlow and load the model again,
which is most of a small model's export.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

if TYPE_CHECKING:
    import numpy as np

    from converters.frontends.declared import Declared
    from converters.tensorflow.ssd.measuring import SsdFacts


class AskedInput(NamedTuple):
    """This is what the config says of an input."""

    shape: Sequence[int | str] | None = None
    layout: str | None = None
    dtype: str | None = None


class Request(NamedTuple):
    """These are the model's files, and the keys of the config that the child reads."""

    kind: str
    graph: Path
    weights: Path | None
    tags: list[str] | None
    signature: str | None
    pin: dict[str, Any]
    layers: list[str]
    allow_pickle: bool
    repair_ssd: bool
    inputs: dict[str, AskedInput]
    outputs: Sequence[str]
    most_bytes: int


class FoundInputs(NamedTuple):
    """This is the child's question."""

    inputs: list[Declared]
    is_ssd: bool = False
    declined: str = ""


class SettledInputs(NamedTuple):
    """This is our answer."""

    shapes: dict[str, list[int | None]]
    nchw: list[str]
    """The NHWC inputs that the engine takes as NCHW."""
    feeds: list[dict[str, np.ndarray]]
    """Those of the checks, as the source takes them."""


class Pin(NamedTuple):
    """This is a placeholder that has become a constant."""

    tensor: str
    value: Any
    """None for a placeholder's own default, where that is large or computed."""
    reason: str


class Conversion(NamedTuple):
    """This is what comes with a converted graph."""

    outputs: Sequence[str]
    layers: dict[str, str] | None
    """Each layer → its tensor. None makes each node of the graph a layer."""
    expected: dict[int, dict[str, np.ndarray]]
    """The source's own results, for each of the feeds that it takes."""
    failures: Sequence[str] = ()
    """Why it does not take the others."""
    ssd: SsdFacts | None = None
    """With these, the graph is an SSD's backbone, and its one input is NCHW."""
    declined: str = ""
    """Why a graph with an NMS was not repaired."""
    pins: Sequence[Pin] = ()
    batch_statistics: Sequence[str] = ()
    widened: tuple[str, ...] = ()
