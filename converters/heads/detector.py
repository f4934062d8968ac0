"""A detector's raw outputs are a table, in which each row holds a box and its scores.

Its head reads that table from the shapes, verifies the reading against the values, since outputs of another
form often have the same shape, and appends the decoding. Generated pictures are enough to verify it: a head
gives boxes all over any picture, and low scores for most of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import ClassVar, Self, cast

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.families.card import ModelCard
from converters.graph.names import name_of
from converters.graph.shapes import fixed_sizes
from converters.heads.boxes import SLACK, BoxForm, Order, follow_the_cells, in_pixels
from converters.heads.columns import TASKS, Columns, columns_for
from converters.heads.detection import Detection
from converters.heads.nms.rules import Nms, Role
from converters.heads.picture import Picture, with_rows
from converters.heads.stated import Stated, stated_by
from converters.predictor.runner import Outputs
from converters.settings import cleanup

Shapes = Mapping[str, tuple[int, ...]]

FLOAT = ir.DataType.FLOAT
KEEP_RAW = (
    "Remove `detection` and `task`: the engine then gives the model's own outputs, for your own parser."
)
SELECTING = frozenset({"TopK", "ArgMax", "NonMaxSuppression"})
_STRIDES = (4, 8, 16, 32, 64, 128)
_MOST_QUERIES = 1000


@dataclass(frozen=True)
class Observations:
    """This is what the model was seen to give."""

    samples: Sequence[Outputs]
    """The outputs for some pictures."""
    extremes: Sequence[Outputs]
    """The outputs if the Sigmoids behind the last layers all give 0, and all 1. Empty if there are none."""
    operators: frozenset[str]
    """Those between the last layers and the scores."""
    selected: Sequence[Outputs] = ()
    """For a model that selects rows itself: its outputs for made-up features, in which it finds something."""


@dataclass(frozen=True, kw_only=True)
class Detector(Detection, ABC):
    """Each step of the decoding is written twice: as nodes, and in NumPy to check them."""

    usual_order: ClassVar[Order] = "xyxy"
    first_class: ClassVar[int] = 4
    """The column of the first class's score."""
    dense: ClassVar[bool] = False
    """Whether its boxes are sure to cover the whole picture."""
    tasks: ClassVar[tuple[str, ...]] = ("detect",)
    suppresses: ClassVar[bool] = True
    """Whether it finds an object many times over, and so needs NMS."""
    tries_extremes: ClassVar[bool] = True
    """Whether `verify` reads `Observations.extremes`."""

    settings: cleanup.Detection
    boxes: BoxForm
    task: str = "detect"
    stated: Stated = field(default_factory=Stated)
    further: Columns = field(default_factory=Columns)
    """The columns after the scores."""
    dropped: int = 0
    """The mask weights after the scores, which the config asks to leave out."""
    outputs: Shapes = field(default_factory=dict)
    """Those that make up the table, from left to right and without the batch."""
    transposed: tuple[str, ...] = ()
    """The outputs whose rows run along the last axis."""
    classes: int = 0
    background: int | None = None
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        ignored = "" if self.background is None else f", of which {self.background} is the background"
        classes = f"{self.classes} classes" if self.classes else "class numbers"
        further = f", with {self.further}" if self.further.width else ""
        return f"{', '.join(self.outputs)} read as {self.boxes} and {classes}{ignored}{further}"

    @classmethod
    def read(
        cls,
        model: ir.Model,
        settings: cleanup.Detection,
        size: tuple[int, int],
        task: str = "detect",
        card: ModelCard | None = None,
        sample: Outputs | None = None,
    ) -> Self:
        """The reading that the shapes allow. `size` is the picture's height and width.

        If those are dynamic, `size` is the largest, and `sample` holds the outputs for such a picture.
        """
        dims = {name_of(value): tuple(fixed_sizes(value)[1:]) for value in model.graph.outputs}
        dims |= {name: array.shape[1:] for name, array in (sample or {}).items()}
        shapes = cast(Shapes, {name: shape for name, shape in dims.items() if None not in shape})
        form = BoxForm(settings.boxes or cls.default_order(task), size)
        head = cls(settings=settings, boxes=form, task=task, stated=stated_by(model.metadata_props, card))
        head._check_task()
        keypoints = settings.keypoints or head.stated.keypoints
        head = replace(head, further=columns_for(task, keypoints, head.prototypes_in(shapes))).fit(shapes)
        head.check_classes(shapes)
        return replace(head, background=settings.background if isinstance(settings.background, int) else None)

    @classmethod
    def default_order(cls, task: str) -> Order:
        return cls.usual_order

    def check_classes(self, shapes: Shapes) -> None:
        """Holds the config's `classes` and `background` against the columns."""
        settings = self.settings
        if self.classes < 1:
            raise self.unlike("a box and some classes in each row", shapes)
        if settings.classes not in (None, self.classes):
            raise EngineryError(
                f"detection.classes is {settings.classes}, but a {settings.head} head has {self.classes} "
                f"columns for classes here. Others, such as keypoints or an angle, need their task.",
                "Remove detection.classes, so that each column is checked.",
            )
        if isinstance(settings.background, int) and (
            settings.background >= self.classes or self.classes == 1
        ):
            raise EngineryError(
                f"detection.background is {settings.background}, but the head has {self.classes} score "
                "columns.",
                "Give the background's column, counted from 0, or `none`.",
            )

    @abstractmethod
    def fit(self, shapes: Shapes) -> Self:
        """The head with its `outputs`, `transposed` and `classes`."""

    @abstractmethod
    def is_finished(self, rows: np.ndarray, operators: frozenset[str]) -> bool:
        """Whether the model has already chosen each row's class."""

    @abstractmethod
    def verify_classes(self, scores: np.ndarray, rows: int) -> Self:
        """Its own test of the columns after the box. One picture has `rows` of the scores."""

    @abstractmethod
    def append_table(self, picture: Picture, raw: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        """The boxes, and the columns after them. The rows of `raw` run along axis 1."""

    def table(self, arrays: Outputs) -> np.ndarray:
        """The outputs side by side, as [N, A, columns]."""
        parts = [arrays[name].swapaxes(1, 2 if name in self.transposed else 1) for name in self.outputs]
        return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2, dtype=np.float32)

    def append_scores(self, picture: Picture, columns: ir.Value) -> list[ir.Value]:
        """Each class's score, from the columns after the box. Any role `classes` follows it."""
        if self.settings.activation == "softmax":
            return [picture.build.op("Softmax", columns, axis=2)]
        return [picture.build.op("Sigmoid", columns) if self.settings.activation == "sigmoid" else columns]

    def scores(self, columns: np.ndarray) -> list[np.ndarray]:
        if self.settings.activation == "softmax":
            return [softmax(columns)]
        return [sigmoid(columns) if self.settings.activation == "sigmoid" else columns]

    @property
    def roles(self) -> tuple[Role, ...]:
        """What `append` and `decode` give after the boxes and the scores."""
        return (*self.further.roles, "prototypes") if self.further.prototypes else self.further.roles

    @property
    def rules(self) -> Nms:
        """The NMS that is to follow the decoding."""
        settings, rotated = self.settings, self.task == "obb"
        return Nms(
            score_threshold=settings.score,
            iou_threshold=settings.iou if self.suppresses else 1,
            max_detections=settings.max,
            candidates=settings.candidates,
            class_agnostic=settings.class_agnostic,
            background_class=self.background,
            clip=None if rotated else "after",
            suppression=("rotated" if rotated else "greedy") if self.suppresses else "none",
            further=self.roles,
            classes=self.classes or None if "classes" in self.roles else None,
        )

    def append(self, picture: Picture, rows: int) -> list[ir.Value]:
        """Appends the decoding. Returns normalised boxes [N,A,4], scores [N,A,C] and the `roles`.

        A is `rows`, the number that the largest picture has.
        """
        build = picture.build
        outputs = {value.name: value for value in build.graph.outputs}
        raw = []
        for name in self.outputs:
            value = build.as_type(outputs[name], FLOAT)
            raw.append(build.op("Transpose", value, perm=[0, 2, 1]) if name in self.transposed else value)
        boxes, rest = self.append_table(picture, raw)
        scores, *tables = self.append_scores(picture, build.slice(rest, 2, 0, self.width - 4))
        boxes = self.boxes.append_corners(picture, boxes)
        if self.further.width:
            columns = build.slice(rest, 2, self.width - 4, self.all_columns - 4)
            tables += self.further.append(picture, columns, boxes, self.boxes)
        scores, boxes, *tables = picture.with_rows(rows, scores, boxes, *tables)
        if self.further.prototypes:
            tables.append(build.as_type(outputs[self.further.prototypes], FLOAT))
        for value in (boxes, scores, *tables):
            value.type = ir.TensorType(FLOAT)
        return [boxes, scores, *tables]

    def decode(self, arrays: Outputs, size: tuple[int, int] | None = None, rows: int = 0) -> list[np.ndarray]:
        """The same in NumPy. `size` and `rows` are for a picture that may be smaller than the largest."""
        form = replace(self.boxes, size=size or self.boxes.size)
        table = replace(self, boxes=form).table(arrays)
        boxes, (scores, *tables) = form.corners(table[..., :4]), self.scores(table[..., 4 : self.width])
        if self.further.width:
            tables += self.further.decode(table[..., self.width : self.all_columns], boxes, form)
        scores, boxes, *tables = with_rows(rows or table.shape[1], scores, boxes, *tables)
        if self.further.prototypes:
            tables.append(arrays[self.further.prototypes])
        return [array.astype(np.float32) for array in (boxes, scores, *tables)]

    def verify(self, seen: Observations) -> Self:
        """The head with its units and background, or an error that names the form which the outputs have."""
        images = np.concatenate([self.table(sample) for sample in seen.samples])
        rows = images[np.isfinite(images).all(-1)]
        if not rows.size:
            raise EngineryError("No row of the head holds only finite numbers.", "Check the model's weights.")
        if self.is_finished(rows, seen.operators):
            raise EngineryError(
                f"{self.named} holds finished detections, whose class the model has chosen, as an "
                f"end-to-end export's do. A {self.settings.head} head needs every class's score.",
                "Set detection.head to end_to_end. Or export the model without its NMS or selection.",
            )
        head = replace(self, boxes=self._verify_boxes(np.nan_to_num(images[-2:, :, :4], posinf=0, neginf=0)))
        extremes = [self.table(each)[0, :, 4 : self.all_columns] for each in seen.extremes]
        every = np.concatenate([rows[:, 4 : self.all_columns], *extremes])
        bounded = (every.min(0) >= -SLACK) & (every.max(0) <= 1 + SLACK)
        squashed = bounded & ((extremes[1] - extremes[0]).max(0) > 0.5 if extremes else False)
        count = self.width - 4
        self._verify_scores(every[:, :count], bounded[:count], squashed[:count])
        head.verify_further(rows, (squashed if squashed.any() else bounded)[count:])
        return head.verify_classes(rows[:, 4 : self.width], images.shape[1])

    def verify_further(self, rows: np.ndarray, scorelike: np.ndarray) -> None:
        columns = rows[:, self.width : self.all_columns]
        # A few chosen rows do not show whether keypoints move with their boxes.
        boxes = rows[: None if self.suppresses else 0, :4]
        if fault := self.further.fault(columns, scorelike, boxes, self.boxes):
            raise EngineryError(f"{self.named} does not end in {self.further}: {fault}.", self.task_fix(None))

    def refuse_unread(self, outputs: Sequence[ir.Value]) -> None:
        read = [*self.outputs, *filter(None, [self.further.prototypes])]
        shapes = {name_of(value): tuple(size or 0 for size in fixed_sizes(value)[1:]) for value in outputs}
        lost = (name for name, shape in shapes.items() if name not in read and not self.may_drop(name, shape))
        if names := ", ".join(f"'{name}'" for name in lost):
            raise EngineryError(
                f"A {self.settings.head} head does not read {names}, which the engine would lose.",
                f"{KEEP_RAW} To do without, list just {', '.join(read)} in `outputs`.",
            )

    def may_drop(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the engine may do without this output. A dynamic size is 0."""
        return len(shape) == 3 and shape[0] == self.dropped > 0

    def without_masks(self, weights: int, classes: int | None) -> Self:
        """The head for the boxes alone of a segmentation model, if the config asks by `classes`."""
        if self.settings.classes != classes or not classes:
            number = classes if classes and classes > 0 else "the number of its classes"
            raise EngineryError(
                "This is a segmentation model, and the task detect would lose its masks.",
                f"Set `task: segment`. For its boxes without the masks, set detection.classes to {number}.",
            )
        warning = "As detection.classes asks, the engine gives boxes without their masks."
        return replace(self, dropped=weights, warnings=(warning,))

    @property
    def width(self) -> int:
        """The columns up to the last score."""
        return self.first_class + self.classes

    @property
    def all_columns(self) -> int:
        return self.width + self.further.width

    def map_of(self, stride: int) -> tuple[int, int]:
        height, width = self.boxes.size
        return math.ceil(height / stride), math.ceil(width / stride)

    def row_counts(self, *anchors: int) -> set[int]:
        """The rows of the usual feature maps for this picture, with these numbers of anchors a cell."""
        cells = [math.prod(self.map_of(stride)) for stride in _STRIDES]
        return {count * sum(cells[low:high]) for low in (0, 1, 2) for high in (4, 5) for count in anchors}

    @property
    def row_count(self) -> int:
        name, shape = next(iter(self.outputs.items()))
        return shape[name in self.transposed]

    def has_rows_for(self, *anchors: int) -> bool:
        return self.row_count in self.row_counts(*anchors)

    def cell_strides(self) -> tuple[int, ...]:
        """The successive strides whose maps have one cell for each row, if there are such."""
        runs = (_STRIDES[low:high] for low, high in combinations(range(len(_STRIDES) + 1), 2))
        fitting = (run for run in runs if sum(math.prod(self.map_of(s)) for s in run) == self.row_count)
        return next(fitting, ())

    def lists_every_cell(self, boxes: np.ndarray) -> bool:
        """Whether one picture's boxes are those of feature maps, and not a choice among them."""
        return (self.has_rows_for(1, 3) or len(boxes) > _MOST_QUERIES) and follow_the_cells(boxes)

    def prototypes_in(self, shapes: Shapes) -> Shapes:
        """The outputs that are maps of the picture at one stride in both directions, with the finest one."""
        sizes = {
            (math.ceil(self.boxes.size[0] / s), math.ceil(self.boxes.size[1] / s)) for s in (1, 2, *_STRIDES)
        }
        maps = {name: shape for name, shape in shapes.items() if len(shape) == 3 and shape[1:] in sizes}
        finest = max((shape[1] for shape in maps.values()), default=0)
        return {name: shape for name, shape in maps.items() if shape[1] == finest}

    def unlike(self, wanted: str, shapes: Shapes) -> EngineryError:
        return EngineryError(
            f"detection.head: {self.settings.head} needs {wanted}, but the model gives "
            f"{listed(shapes) or 'none of a fixed size'}.",
            self.head_fix(shapes),
        )

    def head_fix(self, shapes: Shapes) -> str:
        """Names the other heads whose outputs have such shapes."""
        tables, heads = [shape for shape in shapes.values() if len(shape) == 2], []
        if len(tables) == 1:
            ((rows, columns),) = tables
            if columns in self.row_counts(1) and rows < columns:
                heads = ["yolov8"]
            elif rows in self.row_counts(1, 3):
                heads = ["yolov5"] if rows in self.row_counts(3) else ["yolox", "yolov5", "yolov8"]
            else:
                heads = ["end_to_end", "detr"]
        elif any(4 in shape for shape in tables):
            heads = ["boxes_scores", "detr"]
        others = " or ".join(head for head in heads if head != self.settings.head)
        start = (
            f"Such outputs fit detection.head: {others}. Otherwise"
            if others
            else "Choose the head that fits,"
        )
        return f"{start} name the decoded boxes and scores in `outputs`, or remove `detection` and `task`."

    def task_fix(self, columns: int | None) -> str:
        """Names the task that has so many columns after the scores, if their number is known."""
        if columns is not None and columns <= 1:
            return f"Set `task: {'obb' if columns == 1 else 'detect'}`."
        fits = [f"[{columns // values}, {values}]" for values in (3, 2) if columns and columns % values == 0]
        shape = f"detection.keypoints: {' or '.join(fits)}" if fits else "their shape in detection.keypoints"
        angle = "" if columns else ", `task: obb` for an angle, or `task: detect` for boxes alone"
        return f"Set `task: pose` with {shape} for keypoints, `task: segment` for masks{angle}."

    @property
    def named(self) -> str:
        return f"Output '{next(iter(self.outputs))}'"

    def _check_task(self) -> None:
        settings, stated = self.settings, self.stated
        boxes_alone = (stated.task, self.task) == ("segment", "detect")
        # A head that has no further columns can fit such a model only where `outputs` cuts them off.
        if stated.task in self.tasks and stated.task != self.task and not boxes_alone:
            raise EngineryError(
                f"The model states that its task is {stated.task}, which gives {TASKS[stated.task]}, but the "
                f"config's is {self.task}.",
                f"Set `task: {stated.task}`.",
            )
        if self.task not in self.tasks:
            raise EngineryError(
                f"A {settings.head} head has no {TASKS[self.task]}, which the task {self.task} needs.",
                "Set `task: detect`, or set detection.head to yolov8, yolov5 or end_to_end.",
            )
        if settings.keypoints and self.task != "pose":
            raise EngineryError(
                f"detection.keypoints is set, but the task is {self.task}.", "Set `task: pose`, or remove it."
            )
        if settings.keypoints and stated.keypoints not in (None, settings.keypoints):
            raise EngineryError(
                f"detection.keypoints is {list(settings.keypoints)}, but the model states "
                f"{list(stated.keypoints or ())}.",
                "Remove detection.keypoints.",
            )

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
            fix = box_fix(form, fitting) if fitting else self._decoding_fix()
            raise EngineryError(f"{self.named} does not hold {form}: {fault}.", fix)
        if self.settings.boxes is None and form.runs_down_first(images[-1]):
            raise EngineryError(
                f"{self.named} does not hold {form}: its boxes follow the picture's cells only if y "
                "comes first.",
                "Set detection.boxes to yxyx." if form.order == "xyxy" else KEEP_RAW,
            )
        return form

    def _decoding_fix(self) -> str:
        start = "These are undecoded boxes: offsets from cells or priors."
        if len(self.outputs) == 1 and self.cell_strides() and self.settings.head != "yolox":
            return f"{start} For YOLOX, set detection.head to yolox. Export any other with its box decoding."
        return f"{start} Export the model with its box decoding, or remove `detection`."

    def _verify_scores(self, every: np.ndarray, bounded: np.ndarray, squashed: np.ndarray) -> None:
        """A column is `bounded` if it stays within 0..1, and `squashed` if a Sigmoid makes it so."""
        activation = self.settings.activation
        sound = (squashed if squashed.any() else bounded).copy()
        # An objectness need not come from a Sigmoid: YOLOv6's is always 1.
        sound[0] = bounded[0]
        if not sound.all() and (squashed.any() or (activation == "none" and sound[0])):
            raise EngineryError(
                f"{self.named} has other values after the box and {sound.argmin()} scores, such as "
                f"keypoints, an angle or the weights of masks. The task {self.task} does not read them all.",
                self.task_fix(len(sound) - int(sound.argmin()) + self.further.width),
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


def softmax(values: np.ndarray) -> np.ndarray:
    powers = np.exp(values - values.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def has_class_ids(rows: np.ndarray) -> bool:
    """Whether the last column holds whole numbers that are not all 1, as a sure class's score is."""
    last = rows[:, -1]
    return bool((last == last.round()).all() and last.min() >= 0 and (last != 1).any())


def box_fix(form: BoxForm, fitting: BoxForm) -> str:
    steps = ["remove detection.units"] * (fitting.pixels != form.pixels)
    if fitting.order != form.order:
        order = ", or to yxyx if y comes first" if fitting.order == "xyxy" else ""
        steps.append(f"set detection.boxes to {fitting.order}{order}")
    return f"They fit {fitting}: {' and '.join(steps)}."
