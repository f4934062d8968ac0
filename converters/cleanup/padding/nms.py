"""NonMaxSuppression gives a fixed number of rows, in its own order: class by class, and best first."""

from dataclasses import asdict

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.padder import INT64, Padder
from converters.cleanup.padding.sizes import Dim, Size, bound, combine
from converters.errors import Unsupported
from converters.graph.editing import Builder, constant_of, input_of, required
from converters.graph.interface import Suppression
from converters.graph.names import name_of
from converters.heads.nms.selection import Limits, best_boxes

_LARGEST_TABLE = 1 << 26


def non_max_suppression(pad: Padder, node: ir.Node) -> None:
    build, boxes, scores = pad.build, required(node), required(node, 1)
    shape = pad.shape(scores)
    images, classes, anchors = shape
    if images != 1 or isinstance(classes, Size) or not bound(anchors) * classes:
        raise Unsupported("does not read one image with a fixed number of classes")
    if pad.example(boxes).shape[1] != bound(anchors):
        raise Unsupported("reads boxes and scores of two different selections")
    kept = _most_of_a_class(pad, node, anchors)
    if classes * classes * kept > _LARGEST_TABLE:
        raise Unsupported(f"may keep {kept} boxes of each of {classes} classes, too many to make room for")

    if (threshold := _setting(node, 4, "score threshold")) is None:
        passing = build.op("Equal", scores, scores)
    else:
        passing = build.op("Greater", scores, threshold)
    if isinstance(anchors, Size):
        passing = build.op("And", passing, pad.real(shape, 2))
    limits = Limits(classes, bound(anchors), kept, iou=_setting(node, 3, "IoU threshold") or 0.0)
    corners = _corners(build, pad.blanked(boxes), centred=node.attributes.get_int("center_point_box", 0) == 1)
    # Later passes merge Reshapes, and these two tensors must outlast them.
    scores = build.op("Identity", scores)
    picks, counts = best_boxes(build, corners, scores, passing, limits)
    picks = build.op("Identity", picks)
    rows, total = _rows(build, picks, counts, limits)

    def described() -> Suppression:
        reads, gives = tuple(map(name_of, (*corners, scores, passing))), (name_of(picks), name_of(counts))
        return Suppression(node=node.name or "", reads=reads, gives=gives, **asdict(limits))

    pad.suppressions.append(described)
    pad.rankings[node] = pad.select(node, total, classes * kept)
    pad.replace(node, rows, [pad.rankings[node], 3])


def _setting(node: ir.Node, index: int, name: str) -> float | None:
    if (value := input_of(node, index)) is None:
        return None
    if (constant := constant_of(value)) is None:
        raise Unsupported(f"takes its {name} while the graph runs")
    return constant.item() if constant.size else None


def _most_of_a_class(pad: Padder, node: ir.Node, anchors: Dim) -> int:
    (asked,) = pad.sizes(node, 2) if input_of(node, 2) else [0]
    # `min(100, number of boxes)` is as good as 100.
    if combine(np.minimum, asked, anchors) != combine(np.minimum, bound(asked), anchors):
        raise Unsupported("keeps a number of boxes that depends on the image")
    most = min(bound(asked), bound(anchors), pad.limits.get(node.name, bound(anchors)))
    if most <= 0:
        raise Unsupported("keeps no box, since its max_output_boxes_per_class is missing or below 1")
    return most


def _corners(build: Builder, boxes: ir.Value, centred: bool) -> list[ir.Value]:
    """The low ends of both sides, then the high ends. ONNX takes any two opposite corners."""
    first, second = build.slice(boxes, 2, 0, 2), build.slice(boxes, 2, 2, 4)
    if centred:
        half = build.op("Mul", second, 0.5)
        ends = build.op("Sub", first, half), build.op("Add", first, half)
    else:
        ends = build.op("Min", first, second), build.op("Max", first, second)
    return [build.op("Gather", end, side, axis=2) for end in ends for side in (0, 1)]


def _rows(build: Builder, picks: ir.Value, counts: ir.Value, limits: Limits) -> tuple[ir.Value, ir.Value]:
    """Rows of image, class and box, with no gaps between the classes; and their number."""
    classes, kept = limits.classes, limits.kept
    if classes == 1:
        columns = build.op("Reshape", picks, [kept, 1])
        return build.op("Mul", columns, [0, 0, 1]), build.op("Reshape", counts, [1])
    counts, places = build.op("Reshape", counts, [1, classes]), np.arange(classes * kept)
    ends = build.along("ReduceSum", build.op("Mul", counts, np.tri(classes, dtype=np.int64)), [1], keepdims=0)
    starts = build.op("Sub", ends, build.op("Reshape", counts, [classes]))
    passed = build.op("Greater", places[:, None] + 1, build.slice(ends, 0, 0, classes - 1))
    earlier = build.along("ReduceSum", build.cast(passed, ir.DataType.INT32), [1], keepdims=0)
    label = build.cast(earlier, INT64)
    rank = build.op("Sub", places, build.op("Gather", starts, label))
    rank = build.op("Where", build.op("Less", rank, kept), rank, 0)
    flat = build.op("Reshape", picks, [-1])
    box = build.op("Gather", flat, build.op("Add", build.op("Mul", label, kept), rank))
    label, box = (build.op("Reshape", column, [-1, 1]) for column in (label, box))
    rows = build.op("Add", build.op("Mul", label, [0, 1, 0]), build.op("Mul", box, [0, 0, 1]))
    return rows, build.slice(ends, 0, classes - 1, classes)
