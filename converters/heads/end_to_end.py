"""The `end_to_end` head reads finished rows of a box, a score and a class, which need no NMS."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.heads.boxes import SLACK, BoxForm, Order, in_pixels
from converters.heads.detector import KEEP_RAW, SELECTING, Detector, Observations, Shapes, box_fix
from converters.heads.nms.rules import Role
from converters.heads.picture import Picture
from converters.predictor.runner import Outputs

_SCORE, _CLASS, _WIDTH = 4, 5, 6


class EndToEnd(Detector):
    """Its `classes` is 0 if neither the config nor the model says how many there are."""

    tasks, suppresses, tries_extremes = ("detect", "segment", "pose", "obb"), False, False

    @classmethod
    def default_order(cls, task: str) -> Order:
        return "xywh" if task == "obb" else "xyxy"

    @property
    def width(self) -> int:
        return _WIDTH

    @property
    def roles(self) -> tuple[Role, ...]:
        return ("classes", *super().roles)

    def fit(self, shapes: Shapes) -> Self:
        tables = {name: shape for name, shape in shapes.items() if len(shape) == 2}
        wanted = f"one output [N, rows, {_WIDTH + self.further.width}] for the task {self.task}"
        if len(tables) != 1:
            raise self.unlike(wanted, shapes)
        ((rows, columns),) = tables.values()
        head = replace(self, outputs=tables, classes=self.settings.classes or self.stated.classes or 0)
        masks = next((shape[0] for shape in self.prototypes_in(shapes).values()), 0)
        if self.task == "detect" and masks and columns == _WIDTH + masks:
            return head.without_masks(masks, self.settings.classes or self.stated.classes)
        if columns == _WIDTH + self.further.width:
            return head
        if columns < _WIDTH or {rows, columns} & self.row_counts(1, 3):
            raise self.unlike(wanted, shapes)
        raise EngineryError(
            f"{head.named} has {columns - _WIDTH} columns after the box, the score and the class, but the "
            f"task {self.task} has {self.further or 'none'}.",
            f"{self.task_fix(columns - _WIDTH)} For the scores of classes, set detection.head to detr.",
        )

    def check_classes(self, shapes: Shapes) -> None:
        if self.settings.activation != "none" or isinstance(self.settings.background, int):
            raise EngineryError(
                "An end_to_end head's rows hold a finished score and class.",
                "Remove detection.activation and detection.background.",
            )

    def is_finished(self, rows: np.ndarray, operators: frozenset[str]) -> bool:
        return True

    def verify(self, seen: Observations) -> Self:
        """A model with an NMS of its own may find nothing in the samples, so `seen.selected` counts too."""
        table = self.table(seen.samples[-1])[0]
        rows, made_up = (self._real_rows(each) for each in (seen.samples, seen.selected))
        rows = np.concatenate([rows, made_up])
        ids = rows[:, _CLASS]
        if (rows[:, _SCORE] > 1 + SLACK).any() or (ids != ids.round()).any() or (ids < 0).any():
            raise EngineryError(
                f"{self.named} does not hold a score from 0 to 1 and a whole class number after each box.",
                self.head_fix(self.outputs),
            )
        if self.classes and ids.max(initial=0) >= self.classes:
            raise EngineryError(
                f"{self.named} has the class {ids.max():g}, but there are said to be {self.classes} classes.",
                "Set detection.classes to their number.",
            )
        if not seen.operators & (SELECTING - {"ArgMax"}) and self.lists_every_cell(table[:, :4]):
            raise EngineryError(
                f"{self.named} has a row for every cell of the feature maps, so it still needs NMS.",
                "Name the boxes and every class's score in `outputs`, and set detection.head to "
                f"boxes_scores. {KEEP_RAW}",
            )
        head = replace(self, boxes=self._form_of(rows[:, :4]))
        if len(rows):
            head.verify_further(rows, np.zeros(self.further.width, bool))
        return head

    def verify_classes(self, scores: np.ndarray, rows: int) -> Self:
        return self

    def may_drop(self, name: str, shape: tuple[int, ...]) -> bool:
        """Cleanup adds a count to rows that it pads, and the padding scores zero."""
        return super().may_drop(name, shape) or name == f"{next(iter(self.outputs))}_count"

    def append_table(self, picture: Picture, raw: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        return picture.build.slice(raw[0], 2, 0, 4), picture.build.slice(raw[0], 2, 4, self.all_columns)

    def append_scores(self, picture: Picture, columns: ir.Value) -> list[ir.Value]:
        return [picture.build.slice(columns, 2, start, start + 1) for start in (0, 1)]

    def scores(self, columns: np.ndarray) -> list[np.ndarray]:
        return [columns[..., :1], columns[..., 1:]]

    def _real_rows(self, samples: Sequence[Outputs]) -> np.ndarray:
        tables = [self.table(sample) for sample in samples]
        width = next(iter(self.outputs.values()))[1]
        rows = np.concatenate([np.zeros((0, width), np.float32), *(t.reshape(-1, width) for t in tables)])
        return rows[np.isfinite(rows).all(1) & (rows[:, _SCORE] > 0)]

    def _form_of(self, boxes: np.ndarray) -> BoxForm:
        """The best rows may lie anywhere and be of any size, so only the order of their values is judged."""
        units, pixels = self.settings.units, in_pixels(boxes) or not boxes.size
        form = replace(self.boxes, pixels=pixels if units is None else units == "pixels")
        fault = form.order_fault(boxes)
        if boxes.size and form.pixels != pixels:
            fault = fault or f"their values are about {np.median(np.abs(boxes)):.2g}"
        if fault:
            readings = (replace(form, order=order, pixels=pixels) for order in (form.order, "xywh", "xyxy"))
            fitting = next((other for other in readings if not other.order_fault(boxes)), None)
            raise EngineryError(
                f"{self.named} does not hold {form}: {fault}.",
                box_fix(form, fitting) if fitting else KEEP_RAW,
            )
        return form
