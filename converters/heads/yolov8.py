"""The `yolov8` head reads one table of boxes and class scores, or the feature maps that make it up."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.heads.columns import Keypoints
from converters.heads.detector import Observations, Shapes, sigmoid, softmax
from converters.heads.picture import Picture
from converters.heads.yolo import Yolo
from converters.predictor.runner import Outputs

_BINS = 16
"""A map gives the distance to each side of a box as a distribution over so many cells (DFL)."""
_SIDES = 4 * _BINS
_WITH_DECODING = "Export the model with its box decoding, as Ultralytics' own exporter does."


@dataclass(frozen=True, kw_only=True)
class Yolov8(Yolo):
    """It has no objectness. A map is [64 + classes + keypoints, H, W], as Ultralytics' layers join them."""

    layout = "[N, 4 + classes, A]"
    rival, harm = "yolov5", "whose objectness would be read as a class"

    reads_maps: bool = False

    def has_rival_layout(self) -> bool:
        return not self.transposed and self.has_rows_for(3) and not self.has_rows_for(1)

    def has_rival_scores(self, scores: np.ndarray, rows: int) -> bool:
        first, best = np.median(scores[:, 0]), np.median(scores[:, 1:].max(1))
        return bool((first < 0.02 and best > 0.1) or (scores[:, 0] == 1).all())

    def fit_table(self, shapes: Shapes) -> Self:
        if len(shapes) < 2 or any(len(shape) != 3 for shape in shapes.values()):
            return super().fit_table(shapes)
        maps = dict(sorted(shapes.items(), key=lambda item: -item[1][1]))
        halves = all(
            coarse == (fine[0], -(-fine[1] // 2), -(-fine[2] // 2))
            for fine, coarse in pairwise(maps.values())
        )
        channels = next(iter(maps.values()))[0]
        if not halves or channels <= _SIDES or self.task not in ("detect", "pose"):
            wanted = f"one output {self.layout}, or for boxes and keypoints one feature map for each stride"
            raise self.unlike(wanted, shapes)
        # The maps of other detectors have as many channels, so only the number of classes tells them apart.
        classes = self.settings.classes or self.stated.classes
        if channels != _SIDES + (classes or 0) + self.further.width:
            raise EngineryError(
                f"The model gives feature maps of {channels} channels. A yolov8 head's have {_SIDES} for the "
                f"box, one for each class, and any keypoints; here that makes "
                f"{_SIDES + classes + self.further.width if classes else 'an unknown number'}.",
                "Check `task`, detection.classes and detection.keypoints. For a YOLOv5's maps, set "
                f"detection.head to yolov5, with its anchors. {_WITH_DECODING}",
            )
        # The decoding of the maps ends in corners and probabilities, whatever the config says.
        settings = self.settings.model_copy(update={"activation": "none"})
        head = replace(self, settings=settings, boxes=replace(self.boxes, order="xyxy"), reads_maps=True)
        return replace(head, outputs=maps, classes=channels - _SIDES)

    def verify(self, seen: Observations) -> Self:
        if not self.reads_maps:
            return super().verify(seen)
        cells = np.concatenate([_by_cell(seen.samples[-1][name])[0] for name in self.outputs])
        typical = np.median(np.nan_to_num(cells), axis=0)
        # In most cells there is no object, so no logit is as low as those of the classes.
        if typical[_SIDES : _SIDES + self.classes].max() > min(-1, *typical[:_SIDES:_BINS]):
            raise EngineryError(
                f"{self.named} does not hold the logits of {self.classes} classes after {_SIDES} of the box.",
                _WITH_DECODING,
            )
        return self

    def table(self, arrays: Outputs) -> np.ndarray:
        if not self.reads_maps:
            return super().table(arrays)
        tables = []
        for name in self.outputs:
            cells, (rows, columns) = _by_cell(arrays[name]), arrays[name].shape[2:]
            places = np.stack(np.divmod(np.arange(rows * columns), columns)[::-1], -1)
            stride = np.divide(self.boxes.size[::-1], (columns, rows))
            sides = softmax(cells[..., :_SIDES].reshape(*cells.shape[:2], 4, _BINS)) @ np.arange(_BINS)
            parts = [(places + 0.5 - sides[..., :2]) * stride, (places + 0.5 + sides[..., 2:]) * stride]
            parts.append(sigmoid(cells[..., _SIDES : _SIDES + self.classes]))
            if isinstance(self.further, Keypoints):
                points = cells[..., _SIDES + self.classes :].reshape(
                    *cells.shape[:2], -1, self.further.values
                )
                points[..., :2] = (points[..., :2] * 2 + places[:, None]) * stride
                points[..., 2:] = sigmoid(points[..., 2:])
                parts.append(points.reshape(*cells.shape[:2], -1))
            tables.append(np.concatenate(parts, axis=2, dtype=np.float32))
        return np.concatenate(tables, axis=1)

    def append_table(self, picture: Picture, raw: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        if not self.reads_maps:
            return super().append_table(picture, raw)
        build, flat, grids = picture.build, [], []
        for value, (channels, rows, columns) in zip(raw, self.outputs.values(), strict=True):
            flat.append(build.op("Reshape", value, [0, channels, picture.count(rows * columns)]))
            places, stride = picture.cells(rows, columns)
            grids.append(picture.by_cell(np.concatenate([places, np.broadcast_to(stride, places.shape)], -1)))
        cells = build.op("Transpose", build.op("Concat", *flat, axis=2), perm=[0, 2, 1])
        grid = build.op("Concat", *grids, axis=1)

        def spread(order: list[int], start: int) -> ir.Value:
            return build.op("Gather", grid, [start + axis for axis in order], axis=2)

        odds = build.op(
            "Softmax", build.op("Reshape", build.slice(cells, 2, 0, _SIDES), [0, 0, 4, _BINS]), axis=3
        )
        signed = np.outer([-1, -1, 1, 1], np.arange(_BINS)).astype(np.float32)[None, None]
        sides = build.along("ReduceSum", build.op("Mul", odds, signed), [3], keepdims=0)
        corners = build.op("Add", build.op("Add", sides, 0.5), spread([0, 1, 0, 1], 0))
        boxes = build.op("Mul", corners, spread([0, 1, 0, 1], 2))
        scores = build.op("Sigmoid", build.slice(cells, 2, _SIDES, _SIDES + self.classes))
        if not isinstance(self.further, Keypoints):
            return boxes, scores
        points = build.slice(cells, 2, _SIDES + self.classes, _SIDES + self.classes + self.further.width)
        kinds = np.arange(self.further.width) % self.further.values
        order = (kinds % 2).tolist()
        placed = build.op(
            "Mul", build.op("Add", build.op("Mul", points, 2.0), spread(order, 0)), spread(order, 2)
        )
        is_place = (kinds < 2).astype(np.float32)[None, None]
        confidences = build.op("Mul", build.op("Sigmoid", points), 1 - is_place)
        points = build.op("Add", build.op("Mul", placed, is_place), confidences)
        return boxes, build.op("Concat", scores, points, axis=2)


def _by_cell(maps: np.ndarray) -> np.ndarray:
    """As [N, H × W, channels]."""
    return maps.reshape(*maps.shape[:2], -1).swapaxes(1, 2).astype(np.float32)
