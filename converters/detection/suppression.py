"""Greedy NMS from plain operators, with static shapes but for the batch.

    scores ─ TopK ─┬─ who would suppress whom, [N,M,M] ─ Loop until nothing changes ─ TopK ─ outputs
    boxes ─ Gather ┘

A box survives if no surviving, stronger box overlaps it. Each round of the Loop settles at least one more
box in order of score, so its fixed point is exactly the greedy result; it takes a handful of rounds.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.detection.rules import Nms
from converters.editing import Builder

FLOAT = ir.DataType.FLOAT
_BODY = "settle_survivors"


@dataclass(frozen=True)
class _Candidates:
    """The M best (box, class) pairs of each image, best first."""

    count: int
    boxes: ir.Value
    scores: ir.Value
    classes: ir.Value


def suppress(build: Builder, boxes: ir.Value, scores: ir.Value, nms: Nms) -> list[ir.Value]:
    """The four detection outputs. Both inputs need their shapes."""
    found = _best_candidates(build, boxes, scores, nms)
    clipped = build.op("Min", build.op("Max", found.boxes, 0.0), 1.0) if nms.clip else found.boxes
    filled = (
        flags(build, "Greater", area_of(build, _corners(build, clipped)), 0.0) if nms.drop_empty else None
    )

    ahead = stronger(build, found.count)
    ids = build.cast(found.classes, ir.DataType.INT32)
    same_class = flags(build, "Equal", as_column(build, ids), as_row(build, ids))
    ahead_in_class = build.op("Mul", ahead, same_class)

    valid = as_row(build, flags(build, "Greater", found.scores, float(nms.score_threshold)))
    if filled is not None and nms.clip != "after":
        valid = build.op("Mul", valid, as_row(build, filled))
    overlapping = _overlapping(build, clipped if nms.clip == "before" else found.boxes, nms.iou_threshold)
    rivals = build.op("Mul", ahead if nms.class_agnostic else ahead_in_class, overlapping)
    kept = survivors(build, valid, rivals, found.count)
    if nms.max_per_class and nms.max_per_class < found.count:
        rank = build.op("MatMul", kept, ahead_in_class)
        kept = build.op("Mul", kept, flags(build, "Less", rank, nms.max_per_class - 0.5))
    kept = build.along("Squeeze", kept, [1])
    if filled is not None:
        kept = build.op("Mul", kept, filled)
    return _packed(build, _Candidates(found.count, clipped, found.scores, found.classes), kept, nms)


def _best_candidates(build: Builder, boxes: ir.Value, scores: ir.Value, nms: Nms) -> _Candidates:
    assert boxes.shape is not None and scores.shape is not None
    anchors, columns = (int(size) for size in scores.shape.dims[1:])  # type: ignore[arg-type]
    classes = [column for column in range(columns) if column != nms.background_class]
    count = nms.candidate_count(anchors, len(classes))

    # Class by class, so that equal scores fall in the order that TensorFlow and Caffe give them.
    by_class = build.op("Transpose", scores, perm=[0, 2, 1])
    if len(classes) < columns:
        by_class = build.op("Gather", by_class, classes, axis=1)
    per_class, anchor_table = min(anchors, nms.candidates_per_class or anchors), None
    if per_class < min(anchors, count):
        by_class, anchor_table = build.node("TopK", by_class, [per_class], axis=2, outputs=2).outputs
    else:
        per_class = anchors
    flat = [0, len(classes) * per_class]
    best, index = build.node("TopK", build.op("Reshape", by_class, flat), [count], axis=1, outputs=2).outputs
    slot = build.op("Div", index, per_class)
    if anchor_table is None:
        anchor = build.op("Sub", index, build.op("Mul", slot, per_class))
    else:
        anchor = build.op("GatherElements", build.op("Reshape", anchor_table, flat), index, axis=1)

    if len(boxes.shape) == 4:
        anchor = build.op("Add", build.op("Mul", anchor, columns), build.op("Gather", classes, slot))
        boxes = build.op("Reshape", boxes, [0, anchors * columns, 4])
    ids = np.array(classes, np.float32) + nms.class_offset
    return _Candidates(count, _pick_boxes(build, boxes, anchor), best, build.op("Gather", ids, slot))


def _overlapping(build: Builder, boxes: ir.Value, threshold: float) -> ir.Value:
    y1, x1, y2, x2 = corners = _corners(build, boxes)

    def shared(low: ir.Value, high: ir.Value) -> ir.Value:
        start = build.op("Max", as_column(build, low), as_row(build, low))
        end = build.op("Min", as_column(build, high), as_row(build, high))
        return build.op("Relu", build.op("Sub", end, start))

    area = area_of(build, corners)
    intersection = build.op("Mul", shared(y1, y2), shared(x1, x2))
    union = build.op("Sub", build.op("Add", as_column(build, area), as_row(build, area)), intersection)
    # Multiplied out, since two empty boxes would divide 0 by 0.
    return flags(build, "Greater", intersection, build.op("Mul", union, float(threshold)))


def stronger(build: Builder, count: int) -> ir.Value:
    """[1,M,M]: 1 where the row's candidate comes before the column's."""
    order = np.arange(count, dtype=np.float32)
    return flags(build, "Less", build.constant(order[None, :, None]), build.constant(order[None, None, :]))


def is_nms_loop(node: ir.Node) -> bool:
    """The Loop of `survivors`. It runs until every image is settled, and extra rounds change nothing."""
    # The name of its body is the mark, since onnxsim drops a node's metadata.
    return node.op_type == "Loop" and _BODY in (node.attributes["body"].as_graph().name or "")


def survivors(build: Builder, valid: ir.Value, rivals: ir.Value, count: int) -> ir.Value:
    """Of `valid` [N,1,M], those that no survivor suppresses. In `rivals` [N,M,M] the row suppresses."""
    state = ir.val(build.name("kept"), FLOAT, [None, 1, count])
    turn = ir.val(build.name("round"), ir.DataType.INT64, [])
    body = build.subgraph(_BODY, [turn, ir.val(build.name("again"), ir.DataType.BOOL, []), state])
    kept = body.op("Mul", valid, flags(body, "Less", body.op("MatMul", state, rivals), 0.5))
    moved = body.along("ReduceMax", body.op("Abs", body.op("Sub", kept, state)), [0, 1, 2], keepdims=0)
    again = body.op("Greater", moved, 0.5)
    again.dtype, again.shape = ir.DataType.BOOL, ir.Shape([])
    kept.dtype, kept.shape = FLOAT, ir.Shape([None, 1, count])
    body.graph.outputs.extend([again, kept])
    return build.op("Loop", count, True, valid, body=body.graph)


def _packed(build: Builder, found: _Candidates, kept: ir.Value, nms: Nms) -> list[ir.Value]:
    """Moves the kept candidates to the front, in order, and fills the rest with zeros."""
    size = min(nms.max_detections, found.count)
    priority = build.op("Mul", kept, np.arange(found.count, 0, -1, dtype=np.float32)[None])
    place, index = build.node("TopK", priority, [size], axis=1, outputs=2).outputs
    real = build.op("Greater", place, 0.5)
    results = [
        build.op("Where", as_column(build, real), _pick_boxes(build, found.boxes, index), 0.0),
        build.op("Where", real, build.op("GatherElements", found.scores, index, axis=1), 0.0),
        build.op("Where", real, build.op("GatherElements", found.classes, index, axis=1), 0.0),
    ]
    if spare := nms.max_detections - size:
        pads = ([0, 0, 0, 0, spare, 0], [0, 0, 0, spare], [0, 0, 0, spare])
        results = [build.op("Pad", result, pad) for result, pad in zip(results, pads, strict=True)]
    return [*results, build.along("ReduceSum", build.cast(real, FLOAT), [1], keepdims=1)]


def _pick_boxes(build: Builder, boxes: ir.Value, index: ir.Value) -> ir.Value:
    return build.op("GatherElements", boxes, build.op("Expand", as_column(build, index), [1, 1, 4]), axis=1)


def _corners(build: Builder, boxes: ir.Value) -> list[ir.Value]:
    return [build.op("Gather", boxes, corner, axis=2) for corner in range(4)]


def area_of(build: Builder, corners: list[ir.Value]) -> ir.Value:
    y1, x1, y2, x2 = corners
    return build.op(
        "Mul", build.op("Relu", build.op("Sub", y2, y1)), build.op("Relu", build.op("Sub", x2, x1))
    )


def flags(build: Builder, comparison: str, left: ir.Value, right: ir.Value | float) -> ir.Value:
    return build.cast(build.op(comparison, left, right), FLOAT)


def as_column(build: Builder, value: ir.Value) -> ir.Value:
    return build.along("Unsqueeze", value, [2])


def as_row(build: Builder, value: ir.Value) -> ir.Value:
    return build.along("Unsqueeze", value, [1])
