"""Every YOLO gives one table of centres, sizes and scores, and gives each box its best class only."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.heads.detector import SELECTING, Detector, Shapes, has_class_ids, listed, sigmoid
from converters.heads.picture import Picture

_USUAL_MASK_WEIGHTS = 32


@dataclass(frozen=True, kw_only=True)
class Yolo(Detector):
    """A table with an objectness is easily taken for one without, so each YOLO knows its rival's signs."""

    usual_order = "xywh"
    tasks: ClassVar[tuple[str, ...]] = ("detect", "segment", "pose", "obb")
    layout: ClassVar[str]
    rival: ClassVar[str]
    harm: ClassVar[str]
    """What would come of reading the rival's table."""

    @abstractmethod
    def has_rival_layout(self) -> bool:
        """Whether the table has the rows and the order of axes that only the rival's has."""

    @abstractmethod
    def has_rival_scores(self, scores: np.ndarray, rows: int) -> bool:
        """Where there is no object, the classes behind an objectness stay high, and other scores are low."""

    def fit(self, shapes: Shapes) -> Self:
        head = self.fit_table(shapes)
        if head.classes < 1:
            return head
        depths = [shape[0] for name, shape in shapes.items() if name not in head.outputs and len(shape) == 3]
        has_masks = self.stated.task == "segment" or _USUAL_MASK_WEIGHTS in depths
        dropped = _USUAL_MASK_WEIGHTS if has_masks and self.task == "detect" else 0
        classes, named = head.classes - self.further.width - dropped, self.stated.classes
        if named and classes - named == (-1 if self.first_class > 4 else 1) and self.task != "obb":
            raise head._is_rival("number of columns")
        if self.further.width and (classes < 1 or named not in (None, classes)):
            raise EngineryError(
                f"{head.named} has {head.classes} columns after the box, which are not "
                f"{named or 'some'} classes and {self.further}.",
                self.task_fix(head.classes - named if named else None),
            )
        head = replace(head, classes=classes)
        return head.without_masks(dropped, classes) if dropped else head

    def fit_table(self, shapes: Shapes) -> Self:
        """The head, with every column after the box and any objectness counted as a class."""
        tables = {name: shape for name, shape in shapes.items() if len(shape) == 2}
        if len(tables) != 1:
            raise self.unlike(f"one output {self.layout}", shapes)
        ((name, (first, second)),), usual = tables.items(), self.row_counts(1, 3)
        transposed = second in usual if (first in usual) != (second in usual) else first < second
        classes = (first if transposed else second) - self.first_class
        head = replace(self, outputs=tables, transposed=(name,) if transposed else (), classes=classes)
        if self.settings.classes != classes - self.further.width and head.has_rival_layout():
            raise head._is_rival("layout")
        return head

    def is_finished(self, rows: np.ndarray, operators: frozenset[str]) -> bool:
        ids = rows.shape[1] in (6, 7) and has_class_ids(rows)
        return bool((ids and (rows[:, -1].max() > 1 or not self.has_rows_for(1, 3))) or operators & SELECTING)

    def verify_classes(self, scores: np.ndarray, rows: int) -> Self:
        scores = scores if self.settings.activation == "none" else sigmoid(scores)
        if scores.shape[1] > 1 and self.has_rival_scores(scores, rows):
            raise self._is_rival("scores")
        return self

    def append_table(self, picture: Picture, raw: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        return picture.build.slice(raw[0], 2, 0, 4), picture.build.slice(raw[0], 2, 4, self.all_columns)

    def append_scores(self, picture: Picture, columns: ir.Value) -> list[ir.Value]:
        build = picture.build
        (scores,) = super().append_scores(picture, columns)
        if self.first_class > 4:
            objectness = build.slice(scores, 2, 0, 1)
            scores = build.op("Mul", objectness, build.slice(scores, 2, 1, 1 + self.classes))
        if self.classes == 1:
            return [scores]
        weaker = build.op("Less", scores, build.along("ReduceMax", scores, [2], keepdims=1))
        return [build.op("Where", weaker, 0.0, scores)]

    def scores(self, columns: np.ndarray) -> list[np.ndarray]:
        (scores,) = super().scores(columns)
        if self.first_class > 4:
            scores = scores[..., :1] * scores[..., 1:]
        return [scores * (scores == scores.max(-1, keepdims=True))]

    def _is_rival(self, sign: str) -> EngineryError:
        first = listed(dict(list(self.outputs.items())[:1]))
        cause = f"Output {first} has the {sign} of a {self.rival} head, {self.harm}."
        return EngineryError(cause, f"Set detection.head to {self.rival}.")
