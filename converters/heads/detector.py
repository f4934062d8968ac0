"""A detector's raw outputs are a table, in which each row holds a box and its scores.

Its head reads that table from the shapes, verifies the reading against the values, since outputs of another
form often have the same shape, and appends the decoding. Generated pictures are enough to verify it: a head
gives boxes all over any picture, and low scores for most of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, cast

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.editing import Builder
from converters.graph.names import name_of
from converters.graph.shapes import fixed_sizes
from converters.heads.boxes import BoxForm, Order, in_pixels
from converters.heads.detection import Detection
from converters.predictor.runner import Outputs
from converters.settings import cleanup

Shapes = Mapping[str, tuple[int, ...]]

FLOAT = ir.DataType.FLOAT
SLACK = 1e-3
KEEP_RAW = "Remove `detection`: the engine then gives the model's own outputs, for your own parser."


@dataclass(frozen=True)
class Observations:
    """This is what the model was seen to give."""

    samples: Sequence[Outputs]
    """The outputs for some pictures."""
    extremes: Sequence[Outputs]
    """The outputs if the Sigmoids behind the last layers all give 0, and all 1. Empty if there are none."""
    operators: frozenset[str]
    """Those between the last layers and the scores."""


@dataclass(frozen=True, kw_only=True)
class Detector(Detection, ABC):
    """Each step of the decoding is written twice: as nodes, and in NumPy to check them."""

    usual_order: ClassVar[Order] = "xyxy"
    first_class: ClassVar[int] = 4
    """The column of the first class's score."""
    dense: ClassVar[bool] = False
    """Whether its boxes are sure to cover the whole picture."""

    settings: cleanup.Detection
    boxes: BoxForm
    outputs: Shapes = field(default_factory=dict)
    """Those that make up the table, from left to right and without the batch."""
    transposed: tuple[str, ...] = ()
    """The outputs whose rows run along the last axis."""
    classes: int = 0
    background: int | None = None
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        ignored = "" if self.background is None else f", of which {self.background} is the background"
        return f"{', '.join(self.outputs)} read as {self.boxes} and {self.classes} classes{ignored}"

    @classmethod
    def read(cls, model: ir.Model, settings: cleanup.Detection, size: tuple[int, int]) -> Self:
        """The reading that the shapes allow. `size` is the picture's height and width."""
        dims = {name_of(value): tuple(fixed_sizes(value)[1:]) for value in model.graph.outputs}
        shapes = cast(Shapes, {name: shape for name, shape in dims.items() if None not in shape})
        head = cls(settings=settings, boxes=BoxForm(settings.boxes or cls.usual_order, size))
        head = head.fit(shapes, model.metadata_props)
        if head.classes < 1:
            raise head.unlike("a box and some classes in each row", shapes)
        if settings.classes not in (None, head.classes):
            raise EngineryError(
                f"detection.classes is {settings.classes}, but a {settings.head} head has {head.classes} "
                "columns for classes here. Other columns, such as keypoints or an angle, would be lost.",
                "Remove detection.classes, so that each column is checked.",
            )
        background = settings.background if isinstance(settings.background, int) else None
        if background is not None and (background >= head.classes or head.classes == 1):
            raise EngineryError(
                f"detection.background is {background}, but the head has {head.classes} score columns.",
                "Give the background's column, counted from 0, or `none`.",
            )
        return replace(head, background=background)

    @abstractmethod
    def fit(self, shapes: Shapes, metadata: Mapping[str, str]) -> Self:
        """The head with its `outputs`, `transposed` and `classes`."""

    @abstractmethod
    def is_finished(self, rows: np.ndarray, operators: frozenset[str]) -> bool:
        """Whether the model has already chosen each row's class."""

    @abstractmethod
    def verify_classes(self, scores: np.ndarray, rows: int) -> Self:
        """Its own test of the columns after the box. One picture has `rows` of the scores."""

    @abstractmethod
    def append_table(self, build: Builder, raw: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        """The boxes, and the columns after them. The rows of `raw` run along axis 1."""

    def table(self, arrays: Outputs) -> np.ndarray:
        """The outputs side by side, as [N, A, columns]."""
        parts = [arrays[name].swapaxes(1, 2 if name in self.transposed else 1) for name in self.outputs]
        return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2, dtype=np.float32)

    def append_scores(self, build: Builder, columns: ir.Value) -> ir.Value:
        """Each class's score, from the columns after the box."""
        if self.settings.activation == "softmax":
            return build.op("Softmax", columns, axis=2)
        return build.op("Sigmoid", columns) if self.settings.activation == "sigmoid" else columns

    def scores(self, columns: np.ndarray) -> np.ndarray:
        if self.settings.activation == "softmax":
            powers = np.exp(columns - columns.max(-1, keepdims=True))
            return powers / powers.sum(-1, keepdims=True)
        return sigmoid(columns) if self.settings.activation == "sigmoid" else columns

    def append(self, graph: ir.Graph) -> list[ir.Value]:
        """Appends the decoding, and returns normalised boxes [N,A,4] and scores [N,A,C]."""
        build, outputs = Builder(graph, "decode"), {value.name: value for value in graph.outputs}
        raw = []
        for name in self.outputs:
            value = outputs[name] if outputs[name].dtype == FLOAT else build.cast(outputs[name], FLOAT)
            raw.append(build.op("Transpose", value, perm=[0, 2, 1]) if name in self.transposed else value)
        boxes, rest = self.append_table(build, raw)
        scores = self.append_scores(build, build.slice(rest, 2, 0, self.width - 4))
        boxes = self.boxes.append_corners(build, boxes)
        boxes.type, scores.type = ir.TensorType(FLOAT), ir.TensorType(FLOAT)
        return [boxes, scores]

    def decode(self, arrays: Outputs) -> list[np.ndarray]:
        rows = self.table(arrays)
        decoded = self.boxes.corners(rows[..., :4]), self.scores(rows[..., 4 : self.width])
        return [array.astype(np.float32) for array in decoded]

    def verify(self, seen: Observations) -> Self:
        """The head with its units and background, or an error that names the form which the outputs have."""
        images = np.concatenate([self.table(sample) for sample in seen.samples])
        rows = images[np.isfinite(images).all(-1)]
        if not rows.size:
            raise EngineryError("No row of the head holds only finite numbers.", "Check the model's weights.")
        if self.is_finished(rows, seen.operators):
            raise EngineryError(
                f"{self._named} holds finished detections, whose class the model has chosen, as an "
                f"end-to-end export's do. A {self.settings.head} head needs every class's score.",
                "Remove `detection`: the engine then gives these rows. Or export the model without its NMS "
                "or end-to-end selection.",
            )
        boxes = self._verify_boxes(np.nan_to_num(images[-2:, :, :4], posinf=0, neginf=0))
        scores = rows[:, 4 : self.width]
        self._verify_scores(scores, [self.table(each)[0, :, 4 : self.width] for each in seen.extremes])
        return replace(self, boxes=boxes).verify_classes(scores, images.shape[1])

    def refuse_unread(self, outputs: Sequence[ir.Value]) -> None:
        needed = (value for value in outputs if not self.may_drop(fixed_sizes(value)[1:]))
        if names := ", ".join(f"'{value.name}'" for value in needed if value.name not in self.outputs):
            raise EngineryError(
                f"A {self.settings.head} head does not read {names}, which the engine would lose.",
                f"{KEEP_RAW} For boxes and scores alone, list just {', '.join(self.outputs)} in `outputs`.",
            )

    def may_drop(self, shape: Sequence[int | None]) -> bool:
        """Whether the engine may do without an output of this shape."""
        return False

    @property
    def width(self) -> int:
        return self.first_class + self.classes

    def row_counts(self, *anchors: int) -> set[int]:
        """The rows of the usual feature maps for this picture, with these numbers of anchors a cell."""
        height, width = self.boxes.size
        cells = [math.ceil(height / stride) * math.ceil(width / stride) for stride in (4, 8, 16, 32, 64)]
        return {count * sum(cells[low:high]) for low in (0, 1, 2) for high in (4, 5) for count in anchors}

    def has_rows_for(self, *anchors: int) -> bool:
        name, shape = next(iter(self.outputs.items()))
        return shape[name in self.transposed] in self.row_counts(*anchors)

    def unlike(self, wanted: str, shapes: Shapes) -> EngineryError:
        return EngineryError(
            f"detection.head: {self.settings.head} needs {wanted}, but the model gives "
            f"{listed(shapes) or 'none of a fixed size'}.",
            "Choose the head that fits, name the decoded boxes and scores in `outputs`, or remove "
            "`detection`.",
        )

    @property
    def _named(self) -> str:
        return f"Output '{next(iter(self.outputs))}'"

    def _verify_boxes(self, images: np.ndarray) -> BoxForm:
        """`images` are the boxes of two pictures."""
        pixels, units = in_pixels(images[-1]), self.settings.units
        form = replace(self.boxes, pixels=pixels if units is None else units == "pixels")
        dense = self.dense or self.has_rows_for(1, 3)
        if fault := form.fault(images, dense):
            # A head of centres and sizes gives no corners in 0..1, for which its raw offsets can pass.
            orders = (form.order, "xywh", "xyxy")[: 3 if pixels or self.usual_order == "xyxy" else 2]
            readings = [replace(form, order=order, pixels=pixels) for order in orders]
            fitting = next((other for other in readings if not other.fault(images, dense)), None)
            raise EngineryError(f"{self._named} does not hold {form}: {fault}.", _box_fix(form, fitting))
        if self.settings.boxes is None and form.runs_down_first(images[-1]):
            raise EngineryError(
                f"{self._named} does not hold {form}: its boxes follow the picture's cells only if y "
                "comes first.",
                "Set detection.boxes to yxyx." if form.order == "xyxy" else KEEP_RAW,
            )
        return form

    def _verify_scores(self, scores: np.ndarray, extremes: Sequence[np.ndarray]) -> None:
        activation = self.settings.activation
        every = np.concatenate([scores, *extremes])
        bounded = (every.min(0) >= -SLACK) & (every.max(0) <= 1 + SLACK)
        squashed = bounded & ((extremes[1] - extremes[0]).max(0) > 0.5 if extremes else False)
        sound = squashed if squashed.any() else bounded
        # An objectness need not come from a Sigmoid: YOLOv6's is always 1.
        sound[0] = bounded[0]
        if not sound.all() and (squashed.any() or (activation == "none" and sound[0])):
            raise EngineryError(
                f"{self._named} has other values after the box and {sound.argmin()} scores, such as "
                "keypoints, an angle or the weights of masks. No head reads those.",
                KEEP_RAW,
            )
        if activation != "none" and bounded.all():
            raise EngineryError(
                f"detection.activation is {activation}, but the head's scores already run from 0 to 1.",
                "Remove detection.activation.",
            )
        if activation == "none" and not bounded.all():
            raise EngineryError(
                f"The head's scores run from {every.min():.3g} to {every.max():.3g}, not from 0 to 1.",
                "If every column after the box is a logit, set detection.activation to the function that the "
                "model was trained with. Otherwise remove `detection`."
                if every.min() < 0
                else KEEP_RAW,
            )


def listed(shapes: Shapes) -> str:
    return ", ".join(f"'{name}' [N, {', '.join(map(str, shape))}]" for name, shape in shapes.items())


def sigmoid(values: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -values))


def _box_fix(form: BoxForm, fitting: BoxForm | None) -> str:
    if fitting is None:
        return (
            "These are undecoded boxes: offsets from cells or priors, as YOLOX's export and a bare SSD give. "
            "No head decodes those. Export the model with its box decoding: for YOLOX that is "
            "`--decode_in_inference`, and `head: yolov5` then fits. Or remove `detection`."
        )
    steps = ["remove detection.units"] * (fitting.pixels != form.pixels)
    if fitting.order != form.order:
        order = ", or to yxyx if y comes first" if fitting.order == "xyxy" else ""
        steps.append(f"set detection.boxes to {fitting.order}{order}")
    return f"They fit {fitting}: {' and '.join(steps)}."
