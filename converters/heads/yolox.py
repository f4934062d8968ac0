"""The `yolox` head reads a row for each cell of the feature maps, whose box is still relative to the cell."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.heads.detector import KEEP_RAW, Observations, Shapes
from converters.heads.picture import Picture
from converters.heads.yolo import Yolo
from converters.predictor.runner import Outputs

_FURTHEST_CELLS = 1.5
"""A cell learns the boxes whose centres are near it, on either side."""


@dataclass(frozen=True, kw_only=True)
class Yolox(Yolo):
    """The centre is (offset + cell) × stride, and the size is e^value × stride. The finest map is first."""

    first_class, dense, tasks = 5, True, ("detect",)
    layout = "[N, A, 5 + classes]"
    rival, harm = "yolov8", "whose first class would be read as objectness"

    strides: tuple[int, ...] = ()

    def has_rival_layout(self) -> bool:
        return False

    def has_rival_scores(self, scores: np.ndarray, rows: int) -> bool:
        return False

    def fit_table(self, shapes: Shapes) -> Self:
        head = super().fit_table(shapes)
        if not (strides := head.cell_strides()):
            raise self.unlike(f"{self.layout} with a row for each cell of some strides from 4 to 128", shapes)
        return replace(head, strides=strides, boxes=replace(self.boxes, order="xywh"))

    def verify(self, seen: Observations) -> Self:
        raw = np.nan_to_num(super().table(seen.samples[-1])[0, :, :4])
        columns = self._cells()[: self.map_of(self.strides[0])[1] * 2, 0]
        steps = raw[: len(columns), 0]
        if steps.std() and columns.std() and np.corrcoef(steps, columns)[0, 1] > 0.9:
            head = "yolov8" if self.transposed else "yolov5"
            raise EngineryError(
                f"{self.named} holds boxes that are already decoded: they move with their cells.",
                f"Set detection.head to {head}.",
            )
        ends = [self.table(each)[..., :4] for each in seen.extremes]
        squashed = bool(ends) and not np.allclose(ends[0], ends[1])
        if squashed or np.abs(np.median(raw[:, :2], axis=0)).max() > _FURTHEST_CELLS:
            raise EngineryError(
                f"{self.named} does not hold YOLOX's offsets from the cells and logarithms of sizes.",
                f"Export the model with its box decoding. {KEEP_RAW}",
            )
        return super().verify(seen)

    def table(self, arrays: Outputs) -> np.ndarray:
        rows, cells = super().table(arrays), self._cells()
        rows[..., :2] = (rows[..., :2] + cells[:, :2]) * cells[:, 2:]
        with np.errstate(over="ignore"):
            rows[..., 2:4] = np.exp(rows[..., 2:4]) * cells[:, 2:]
        return rows

    def append_table(self, picture: Picture, raw: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        build, levels = picture.build, []
        for stride in self.strides:
            places, _ = picture.cells(*self.map_of(stride))
            levels.append(picture.by_cell(np.concatenate([places, np.full_like(places, stride)], -1)))
        cells = build.op("Concat", *levels, axis=1)
        boxes, rest = super().append_table(picture, raw)
        centres = build.op("Add", build.slice(boxes, 2, 0, 2), build.slice(cells, 2, 0, 2))
        sizes, strides = build.op("Exp", build.slice(boxes, 2, 2, 4)), build.slice(cells, 2, 2, 4)
        return build.op(
            "Concat", *(build.op("Mul", each, strides) for each in (centres, sizes)), axis=2
        ), rest

    def _cells(self) -> np.ndarray:
        """Each row's x, y and stride."""
        cells = [(x, y, stride) for stride in self.strides for y, x in np.ndindex(self.map_of(stride))]
        return np.array(cells, np.float32)
