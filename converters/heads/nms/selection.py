"""This greedy NMS is for graphs that go on to use the indices of the boxes that it keeps.

    TopK of all scores ─ who would suppress whom ─ the Loop of `suppression` ─ TopK for each class

A class that is left with room, though all of those scores passed, gets the result of `crowds`.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.heads.nms.crowds import LOWEST, Crowd, keep_the_best, sort_keys
from converters.heads.nms.overlap import as_column, as_row, flags, top_k
from converters.heads.nms.rules import candidates_for
from converters.heads.nms.suppression import each_with_each, stronger, survivors

INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class Limits:
    """These are the sizes and the threshold of one NonMaxSuppression."""

    classes: int
    anchors: int
    kept: int
    """The most boxes of one class."""
    iou: float


def best_boxes(
    build: Builder, corners: list[ir.Value], scores: ir.Value, passing: ir.Value, limits: Limits
) -> tuple[ir.Value, ir.Value]:
    """Each class's boxes, best first, as [N,C,K]; and how many of those are real, as [N,C,1].

    `corners` are four [N,A]: two low ends, then their high ends. `scores` and `passing` are [N,C,A].
    """
    classes, anchors = limits.classes, limits.anchors
    # So many of an image's best scores are settled at once.
    count = min(candidates_for(classes * limits.kept), classes * anchors)
    keys = build.op("Reshape", sort_keys(build, scores, passing), [0, classes * anchors])
    best, anchor = top_k(build, keys, count, axis=1)
    passed, ahead = flags(build, "Greater", best, 1.5 * LOWEST), stronger(build, count)
    priority = build.constant(np.arange(count, 0, -1, dtype=np.float32)[None, None])
    if classes > 1:
        label = build.op("Div", anchor, anchors)
        anchor = build.op("Sub", anchor, build.op("Mul", label, anchors))
        ahead = build.op("Mul", ahead, flags(build, "Equal", as_column(build, label), as_row(build, label)))
        every_class = build.constant(np.arange(classes)[None, :, None])
        priority = build.op("Mul", priority, flags(build, "Equal", as_row(build, label), every_class))
    boxes = [build.op("GatherElements", corner, anchor, axis=1) for corner in corners]
    rivals = build.op("Mul", ahead, each_with_each(build, boxes, limits.iou))
    kept = survivors(build, as_row(build, passed), rivals, count)

    room = min(limits.kept, count)
    places, slots = top_k(build, build.op("Mul", kept, priority), room, axis=2)
    picks = build.op("GatherElements", anchor, build.op("Reshape", slots, [0, classes * room]), axis=1)
    picks = build.op("Reshape", picks, [0, classes, room])
    counts = _total(build, flags(build, "Greater", places, 0.5), room)
    if count < classes * anchors:
        if room < limits.kept:
            picks = build.op("Gather", picks, np.arange(limits.kept) % room, axis=2)
        all_passed = as_column(build, build.slice(passed, 1, count - 1, count))
        crowded = build.op("Mul", all_passed, flags(build, "Less", counts, limits.kept - 0.5))
        live = build.op("Mul", build.cast(passing, ir.DataType.FLOAT), crowded)
        rows = [as_row(build, corner) for corner in corners]
        crowd = Crowd(classes, anchors, rows, limits.iou, room=limits.kept, rounds=limits.kept)
        found = keep_the_best(build, crowd, scores, live)
        real = build.op("Greater", found, np.int32(-1))
        picks = build.op("Where", real, build.cast(found, INT64), picks)
        # What the quick form kept is the start of the whole result.
        counts = build.op("Max", counts, _total(build, build.cast(real, ir.DataType.FLOAT), limits.kept))
    return picks, build.cast(counts, INT64)


def _total(build: Builder, real: ir.Value, room: int) -> ir.Value:
    return real if room == 1 else build.along("ReduceSum", real, [2], keepdims=1)
