"""The `detr` head reads a box and class scores for each query. Its queries do not repeat an object."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.heads.boxes import SLACK
from converters.heads.boxes_scores import BoxesScores
from converters.heads.detector import Observations, Shapes, has_class_ids
from converters.heads.picture import Picture


@dataclass(frozen=True, kw_only=True)
class Detr(BoxesScores):
    usual_order, suppresses = "xywh", False

    exclusive: bool = False
    """Whether a query's scores add up to 1, so that it gives only its best class."""

    def fit(self, shapes: Shapes) -> Self:
        tables = {name: shape for name, shape in shapes.items() if len(shape) == 2}
        if len(tables) != 1:
            return super().fit(shapes)
        ((_, columns),) = tables.values()
        if columns in self.row_counts(1, 3) and columns > self.stated_columns:
            raise self.unlike("[N, queries, 4 + classes], or boxes and scores as two outputs", shapes)
        return replace(self, outputs=tables, classes=columns - 4)

    @property
    def stated_columns(self) -> int:
        """The most that a row of so many classes could have, with a background."""
        return 5 + (self.settings.classes or self.stated.classes or 100)

    def is_finished(self, rows: np.ndarray, operators: frozenset[str]) -> bool:
        one_table = len(self.outputs) == 1 and self.classes == 2
        return super().is_finished(rows, operators) or (
            one_table and ("TopK" in operators or has_class_ids(rows))
        )

    def verify(self, seen: Observations) -> Self:
        rows = self.table(seen.samples[-1])[0]
        if self.lists_every_cell(rows[:, :4]):
            raise EngineryError(
                f"{self.named} has a row for every cell of the feature maps, so it needs the NMS that a detr "
                "head leaves out.",
                "Set detection.head to boxes_scores."
                if len(self.outputs) > 1
                else self.head_fix(self.outputs),
            )
        adds_up = self.classes > 1 and np.allclose(rows[:, 4:].sum(1), 1, atol=10 * SLACK)
        return replace(super().verify(seen), exclusive=adds_up or self.settings.activation == "softmax")

    def append_table(self, picture: Picture, raw: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        if len(raw) > 1:
            return super().append_table(picture, raw)
        return picture.build.slice(raw[0], 2, 0, 4), picture.build.slice(raw[0], 2, 4, self.width)

    def append_scores(self, picture: Picture, columns: ir.Value) -> list[ir.Value]:
        build, (scores,) = picture.build, super().append_scores(picture, columns)
        if not self.exclusive:
            return [scores]
        scores = build.op("Mul", scores, self._objects())
        weaker = build.op("Less", scores, build.along("ReduceMax", scores, [2], keepdims=1))
        return [build.op("Where", weaker, 0.0, scores)]

    def scores(self, columns: np.ndarray) -> list[np.ndarray]:
        (scores,) = super().scores(columns)
        if self.exclusive:
            scores = scores * self._objects()
            scores = scores * (scores == scores.max(-1, keepdims=True))
        return [scores]

    def _objects(self) -> np.ndarray:
        """1 for each column but the background's."""
        return (np.arange(self.classes) != self.background).astype(np.float32)[None, None]
