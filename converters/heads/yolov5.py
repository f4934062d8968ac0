"""The `yolov5` head reads one table of boxes, objectness and class scores, or the maps that make it up."""

from dataclasses import replace
from typing import Self

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.heads.boxes import MANY_BOXES
from converters.heads.detector import Observations, Shapes, sigmoid
from converters.heads.picture import Picture
from converters.heads.yolo import Yolo
from converters.predictor.runner import Outputs

_LARGEST_BOX_LOGIT = 4.0


class Yolov5(Yolo):
    """With `detection.anchors`, its outputs are the feature maps, finest first."""

    first_class, dense = 5, True
    layout = "[N, A, 5 + classes]"
    rival, harm = "yolov8", "whose first class would be read as objectness"

    def has_rival_layout(self) -> bool:
        return bool(self.transposed) and self.has_rows_for(1) and not self.has_rows_for(3)

    def has_rival_scores(self, scores: np.ndarray, rows: int) -> bool:
        first, best = np.median(scores[:, 0]), np.median(scores[:, 1:].max(1))
        varied = len(np.unique(scores[:rows], axis=0)) >= MANY_BOXES
        return bool(varied and self.has_rows_for(1) and max(first, best) < 0.005)

    def may_drop(self, name: str, shape: tuple[int, ...]) -> bool:
        """Its feature maps only repeat its table."""
        return super().may_drop(name, shape) or (
            len(shape) == 4 and shape[3] == self.all_columns + self.dropped
        )

    def fit_table(self, shapes: Shapes) -> Self:
        """A map is [anchors, H, W, columns], or as the last Conv leaves it: [anchors × columns, H, W]."""
        anchors = self.settings.anchors
        if not anchors and any(len(shape) == 2 for shape in shapes.values()):
            return super().fit_table(shapes)
        if self.task not in ("detect", "segment"):
            raise self.unlike(f"one output {self.layout} for the task {self.task}", shapes)
        names = [
            name for name, shape in shapes.items() if len(shape) in (3, 4) and name != self.further.prototypes
        ]
        maps = {name: shapes[name] for name in sorted(names, key=lambda name: -shapes[name][1])}
        if not maps:
            raise self.unlike(f"one output {self.layout}, or feature maps", shapes)
        if not anchors and any(len(shape) == 3 and shape[0] % 3 for shape in maps.values()):
            raise self.unlike(f"one output {self.layout}, or feature maps with anchors", shapes)
        if not anchors or len(anchors) != len(maps) or any(not row or len(row) % 2 for row in anchors):
            raise EngineryError(
                f"The model gives {len(maps)} feature maps, which cannot be decoded without each one's "
                "anchors.",
                f"For a YOLOv5 or YOLOv7, set detection.anchors to {len(maps)} rows of widths and "
                "heights, as in its YAML file. For a YOLOv8, set detection.head to yolov8. Others, YOLOv3 "
                "and v4 too, must be exported with their box decoding.",
            )
        count, *others = {_columns(shape, row) for shape, row in zip(maps.values(), anchors, strict=True)}
        if others or not count:
            raise self.unlike("feature maps with as many anchors as detection.anchors has", shapes)
        # The decoding of the maps ends in centres, sizes and probabilities, whatever the config says.
        settings = self.settings.model_copy(update={"activation": "none"})
        head = replace(self, settings=settings, boxes=replace(self.boxes, order="xywh"))
        return replace(head, outputs=maps, classes=count - self.first_class)

    def verify(self, seen: Observations) -> Self:
        if not self.settings.anchors:
            return super().verify(seen)
        for name, anchors in zip(self.outputs, self.settings.anchors, strict=True):
            _verify_map(name, np.nan_to_num(_by_anchor(seen.samples[-1][name], anchors)[0]))
        return self

    def table(self, arrays: Outputs) -> np.ndarray:
        if not self.settings.anchors:
            return super().table(arrays)
        tables, (height, width) = [], self.boxes.size
        for name, anchors in zip(self.outputs, self.settings.anchors, strict=True):
            maps = _by_anchor(arrays[name], anchors)
            maps[..., : self.width] = sigmoid(maps[..., : self.width])
            rows, columns = maps.shape[2:4]
            maps[..., 0] = (maps[..., 0] * 2 - 0.5 + np.arange(columns)) * width / columns
            maps[..., 1] = (maps[..., 1] * 2 - 0.5 + np.arange(rows)[:, None]) * height / rows
            maps[..., 2:4] = (maps[..., 2:4] * 2) ** 2 * np.reshape(anchors, (-1, 1, 1, 2))
            tables.append(maps.reshape(len(maps), -1, maps.shape[-1]))
        return np.concatenate(tables, axis=1)

    def append_table(self, picture: Picture, raw: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        if not self.settings.anchors:
            return super().append_table(picture, raw)
        maps = zip(raw, self.outputs.values(), self.settings.anchors, strict=True)
        boxes, rests = zip(*(_append_map(picture, *each, self.width) for each in maps), strict=True)
        return picture.build.op("Concat", *boxes, axis=1), picture.build.op("Concat", *rests, axis=1)


def _columns(shape: tuple[int, ...], anchors: tuple[float, ...]) -> int | None:
    """How many values a map has for each box. None if it does not have that many anchors."""
    count = len(anchors) // 2
    if len(shape) == 4:
        return shape[3] if shape[0] == count else None
    return None if shape[0] % count else shape[0] // count


def _append_map(
    picture: Picture, value: ir.Value, shape: tuple[int, ...], anchors: tuple[float, ...], logits: int
) -> tuple[ir.Value, ir.Value]:
    """The columns after the first `logits` are mask weights, which no Sigmoid follows."""
    build, count, (rows, columns) = picture.build, len(anchors) // 2, shape[1:3]
    cells, width = count * rows * columns, int(np.prod(shape)) // (count * rows * columns)
    if len(shape) == 3:
        value = build.op("Reshape", value, [0, count, width, picture.count(rows * columns)])
        value = build.op("Transpose", value, perm=[0, 1, 3, 2])
    table = build.op("Reshape", value, [0, picture.count(cells), width])
    value = build.op("Sigmoid", table)
    places, stride = picture.cells(rows, columns)
    origins = picture.by_cell(np.repeat((places - 0.5) * stride, count, axis=0))
    centres = build.op("Add", build.op("Mul", build.slice(value, 2, 0, 2), 2 * stride), origins)
    growth = build.slice(value, 2, 2, 4)
    largest = picture.by_cell(4 * np.reshape(anchors, (-1, 1, 1, 2)) * np.ones_like(places))
    sizes = build.op("Mul", build.op("Mul", growth, growth), largest)
    rest = build.slice(value, 2, 4, logits)
    if logits < width:
        rest = build.op("Concat", rest, build.slice(table, 2, logits, width), axis=2)
    return build.op("Concat", centres, sizes, axis=2), rest


def _by_anchor(maps: np.ndarray, anchors: tuple[float, ...]) -> np.ndarray:
    """As [N, anchors, H, W, columns]."""
    if maps.ndim == 4:
        maps = np.moveaxis(maps.reshape(len(maps), len(anchors) // 2, -1, *maps.shape[2:]), 2, -1)
    return maps.astype(np.float32)


def _verify_map(name: str, maps: np.ndarray) -> None:
    if maps.min() >= 0:
        raise EngineryError(
            f"Output '{name}' has no negative value, so it is not the logits that `anchors` decodes.",
            "Name the results of the model's last Conv layers in `outputs`.",
        )
    boxes = maps[..., :4].reshape(len(maps), -1, 4)
    varied = len(np.unique(boxes[0], axis=0)) >= MANY_BOXES
    if varied and np.abs(np.median(boxes, axis=1)).max() > _LARGEST_BOX_LOGIT:
        raise EngineryError(
            f"Output '{name}' is no YOLOv5 feature map of {len(maps)} anchors: its boxes would sit at the "
            "ends of their range.",
            "Check detection.anchors. A model without anchors must be exported with its box decoding.",
        )
