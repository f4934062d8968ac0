"""The interface says what a graph takes and gives. It is a JSON file beside each ONNX file of a stage."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from converters.families.card import ModelCard
from converters.records import Record
from converters.settings.cleanup import Task
from converters.settings.preprocess import Preprocess
from converters.settings.shapes import Span

BATCH = "batch"

Size = Literal["min", "opt", "max"]

Meaning = Literal[
    "boxes", "scores", "classes", "count", "masks", "keypoints", "angles",
    "probabilities", "logits", "class_map", "class_scores",
]  # fmt: skip
"""What an output holds. docs/reference/output.md gives each one's shape and units."""


class Tensor(Record):
    name: str
    dtype: str
    """NumPy's name for the element type."""
    shape: tuple[int | str, ...]
    """The whole shape. A name is a dynamic axis; `BATCH` is the batch."""


class Input(Tensor):
    layout: Literal["nchw", "nhwc"] | None = None
    """None for an input that is not a picture."""
    preprocess: Preprocess | None = None
    """What a caller must do to a picture, with `color` settled. Once folded, mean is 0 and std is 1."""
    range: tuple[float, float] | None = None
    """Where its values lie, for generated inputs."""


class Rows(Record):
    """These outputs together are a list of selected rows, followed by padding."""

    outputs: dict[str, tuple[int, int, int]]
    """Each one's shape for one image, as: the axes before that of the rows, the rows, and the axes after."""
    count: str | None
    """The output that says how many rows are real. None for a model that pads itself and has none."""


class Suppression(Record):
    """This marks where cleanup spelled out a NonMaxSuppression, so that a plugin can take its place."""

    node: str
    reads: tuple[str, ...]
    """The boxes' two low ends and two high ends, the scores, and the flags of the scores that pass."""
    gives: tuple[str, str]
    """Each class's boxes, best first, and how many of those are real."""
    classes: int
    anchors: int
    kept: int
    iou: float


class Padding(Record):
    """This record describes what follows a selection that cleanup gave a fixed size."""

    seam: tuple[str, ...]
    """Where a proof cuts the graph: the last weighted layers, or else the inputs, before the selection."""
    outputs: tuple[str, ...]
    """All that depend on it."""
    rows: tuple[Rows, ...]
    suppressions: tuple[Suppression, ...] = ()


class RawOutputs(Record):
    """These are the outputs as they were before cleanup appended a head. They are still in the graph."""

    outputs: tuple[Tensor, ...]
    padding: Padding | None


class Interface(Record):
    format: Literal[1] = 1
    framework: Literal["caffe", "tensorflow", "pytorch", "onnx"]
    inputs: tuple[Input, ...]
    outputs: tuple[Tensor, ...]
    axes: dict[str, Span] = Field(default_factory=lambda: {BATCH: Span()})
    """The sizes asked for, by axis name. Always holds `BATCH`, even while the graph's batch is fixed."""
    layers: dict[str, str] = Field(default_factory=dict)
    """Source layer, in order → the tensor that holds its result, or that of the node it was fused into."""
    padding: Padding | None = None
    card: ModelCard | None = None
    raw: RawOutputs | None = None
    task: Task = "raw"
    meanings: dict[str, Meaning] = Field(default_factory=dict)
    """Those outputs whose meaning is known, by name. Cleanup settles them and the task."""

    @property
    def batch(self) -> Span:
        return self.axes[BATCH]

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self.outputs]

    def shape_at(self, tensor: Tensor, size: Size) -> tuple[int, ...]:
        """An input's shape with every dynamic axis at its smallest, tuned or largest size."""
        return tuple(dim if isinstance(dim, int) else getattr(self.axes[dim], size) for dim in tensor.shape)

    @classmethod
    def beside(cls, graph: Path) -> "Interface":
        return cls.read(graph.with_suffix(".json"))

    def write_beside(self, graph: Path) -> None:
        self.write(graph.with_suffix(".json"))
