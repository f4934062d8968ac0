"""This module writes a region proposal network's choice of boxes, with a fixed number of rows.

for each level: TopK ─ clip ─ drop the small and the weak ─ greedy NMS ─┐
                                                    all levels ─ TopK ─ proposals
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.heads.nms.crowds import LOWEST, sort_keys
from converters.heads.nms.overlap import as_column, as_row, top_k
from converters.heads.nms.suppression import each_with_each, stronger, survivors
from converters.pytorch.detection.boxes import clipped, from_anchors, too_small
from converters.pytorch.detection.messages import Detector, SecondStage


class Proposals(NamedTuple):
    boxes: ir.Value
    """[N,P,4] in pixels, best first."""
    real: ir.Value
    """[N,P]: false for the rows that are left over."""
    rows: int
    """P."""


def propose(
    build: Builder, objectness: Sequence[ir.Value], steps: Sequence[ir.Value], detector: Detector
) -> Proposals:
    """From the feature maps that the network's head gives for each level."""
    stage = detector.second
    assert stage
    boxes, keys, total = [], [], 0
    anchors_by_level = np.split(detector.anchors, np.cumsum(detector.levels)[:-1])
    for logits, moves, anchors in zip(objectness, steps, anchors_by_level, strict=True):
        count = min(stage.candidates, len(anchors))
        best, places = top_k(build, _by_anchor(build, logits, [len(anchors)]), count, axis=1)
        level = from_anchors(build, _by_anchor(build, moves, [len(anchors), 4]), anchors, detector.coder)
        boxes.append(clipped(build, _rows(build, level, places), detector.size, 3))
        keys.append(sort_keys(build, best, _kept(build, boxes[-1], best, count, stage)))
        total += count
    count = min(stage.proposals, total)
    best, places = top_k(build, build.op("Concat", *keys, axis=1), count, axis=1)
    real = build.op("Greater", best, 1.5 * LOWEST)
    return Proposals(_rows(build, build.op("Concat", *boxes, axis=1), places), real, count)


def _by_anchor(build: Builder, feature_map: ir.Value, shape: list[int]) -> ir.Value:
    return build.op("Reshape", build.op("Transpose", feature_map, perm=[0, 2, 3, 1]), [0, *shape])


def _rows(build: Builder, boxes: ir.Value, places: ir.Value) -> ir.Value:
    return build.op("GatherElements", boxes, build.op("Expand", as_column(build, places), [1, 1, 4]), axis=1)


def _kept(build: Builder, boxes: ir.Value, logits: ir.Value, count: int, stage: SecondStage) -> ir.Value:
    """Which of one level's boxes, given best first, survive."""
    dropped = too_small(build, boxes, stage.smallest_side, 3)
    if stage.score_threshold > 0:
        dropped = build.op(
            "Or", dropped, build.op("Less", build.op("Sigmoid", logits), stage.score_threshold)
        )
    valid = as_row(build, build.op("Sub", 1.0, build.cast(dropped, ir.DataType.FLOAT)))
    corners = [build.op("Gather", boxes, corner, axis=2) for corner in range(4)]
    rivals = build.op("Mul", stronger(build, count), each_with_each(build, corners, stage.iou_threshold))
    return build.op("Greater", build.along("Squeeze", survivors(build, valid, rivals, count), [1]), 0.5)
