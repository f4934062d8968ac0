"""Every YOLO gives one table of centres, sizes and scores, and gives each box its best class only."""

import ast
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.editing import Builder
from converters.heads.detector import KEEP_RAW, Detector, Shapes, listed, sigmoid

_UNREAD_TASKS = {"pose": "keypoints", "obb": "angles"}
_MASK_WEIGHTS = 32


@dataclass(frozen=True, kw_only=True)
class Yolo(Detector):
    """A table with an objectness is easily taken for one without, so each YOLO knows its rival's signs."""

    usual_order = "xywh"
    layout: ClassVar[str]
    rival: ClassVar[str]
    harm: ClassVar[str]
    """What would come of reading the rival's table."""

    mask_weights: int = 0
    """The columns after the classes, which the config asks to leave out."""

    @abstractmethod
    def has_rival_layout(self) -> bool:
        """Whether the table has the rows and the order of axes that only the rival's has."""

    @abstractmethod
    def has_rival_scores(self, scores: np.ndarray, rows: int) -> bool:
        """Where there is no object, the classes behind an objectness stay high, and other scores are low."""

    def fit(self, shapes: Shapes, metadata: Mapping[str, str]) -> Self:
        if lost := _UNREAD_TASKS.get(task := metadata.get("task", "")):
            cause = f"The model's metadata gives its task as '{task}', and no head reads its {lost}."
            raise EngineryError(cause, KEEP_RAW)
        head = self.fit_table(shapes)
        return head._without_masks(shapes, metadata) if head.classes > 0 else head

    def fit_table(self, shapes: Shapes) -> Self:
        """The head, with every column after the box and any objectness counted as a class."""
        tables = {name: shape for name, shape in shapes.items() if len(shape) == 2}
        if len(tables) != 1:
            raise self.unlike(f"one output {self.layout}", shapes)
        ((name, (first, second)),), usual = tables.items(), self.row_counts(1, 3)
        transposed = second in usual if (first in usual) != (second in usual) else first < second
        classes = (first if transposed else second) - self.first_class
        head = replace(self, outputs=tables, transposed=(name,) if transposed else (), classes=classes)
        if self.settings.classes != classes and head.has_rival_layout():
            raise head._is_rival("layout")
        return head

    def is_finished(self, rows: np.ndarray, operators: frozenset[str]) -> bool:
        last = rows[:, -1]
        ids = rows.shape[1] in (6, 7) and (last == last.round()).all() and last.min() >= 0
        ids = ids and (last.max() > 1 or ((last == 0).any() and not self.has_rows_for(1, 3)))
        return bool(ids or operators & {"TopK", "ArgMax", "NonMaxSuppression"})

    def verify_classes(self, scores: np.ndarray, rows: int) -> Self:
        scores = scores if self.settings.activation == "none" else sigmoid(scores)
        if scores.shape[1] > 1 and self.has_rival_scores(scores, rows):
            raise self._is_rival("scores")
        return self

    def may_drop(self, shape: Sequence[int | None]) -> bool:
        return len(shape) == 3 and shape[0] == self.mask_weights

    def append_table(self, build: Builder, raw: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        return build.slice(raw[0], 2, 0, 4), build.slice(raw[0], 2, 4, self.width)

    def append_scores(self, build: Builder, columns: ir.Value) -> ir.Value:
        scores = super().append_scores(build, columns)
        if self.first_class > 4:
            objectness = build.slice(scores, 2, 0, 1)
            scores = build.op("Mul", objectness, build.slice(scores, 2, 1, 1 + self.classes))
        if self.classes == 1:
            return scores
        weaker = build.op("Less", scores, build.along("ReduceMax", scores, [2], keepdims=1))
        return build.op("Where", weaker, 0.0, scores)

    def scores(self, columns: np.ndarray) -> np.ndarray:
        scores = super().scores(columns)
        if self.first_class > 4:
            scores = scores[..., :1] * scores[..., 1:]
        return scores * (scores == scores.max(-1, keepdims=True))

    def _without_masks(self, shapes: Shapes, metadata: Mapping[str, str]) -> Self:
        depths = [shape[0] for name, shape in shapes.items() if name not in self.outputs and len(shape) == 3]
        has_masks = metadata.get("task") == "segment" or _MASK_WEIGHTS in depths
        classes, named = self.classes - _MASK_WEIGHTS * has_masks, _named_classes(metadata)
        if named and classes - named == (-1 if self.first_class > 4 else 1):
            raise self._is_rival("number of columns")
        if not has_masks:
            return self
        if self.settings.classes != classes:
            fix = f" For its boxes without the masks, set detection.classes to {classes}." * (classes > 0)
            raise EngineryError("This is a segmentation model, and no head reads its masks.", KEEP_RAW + fix)
        warning = "As detection.classes asks, the engine gives boxes without their masks."
        return replace(self, classes=classes, mask_weights=_MASK_WEIGHTS, warnings=(warning,))

    def _is_rival(self, sign: str) -> EngineryError:
        first = listed(dict(list(self.outputs.items())[:1]))
        cause = f"Output {first} has the {sign} of a {self.rival} head, {self.harm}."
        return EngineryError(cause, f"Set detection.head to {self.rival}.")


def _named_classes(metadata: Mapping[str, str]) -> int | None:
    """Ultralytics' exporters list the classes' names."""
    try:
        names = ast.literal_eval(metadata.get("names", ""))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return len(names) if isinstance(names, list | dict) else None
