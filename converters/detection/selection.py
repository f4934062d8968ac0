"""Greedy NMS for graphs that go on to use the indices of the boxes that it keeps.

    TopK of all scores ─ who would suppress whom ─ the Loop of `suppression` ─ TopK for each class

Nothing else may go into the Loop. One that also sorted and gathered, to see every box, built on TensorRT 8.5
and gave one image another's boxes.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.detection.rules import candidates_for
from converters.detection.suppression import area_of, as_column, as_row, flags, stronger, survivors
from converters.editing import Builder

_LOWEST = -1e30


@dataclass(frozen=True)
class Limits:
    classes: int
    anchors: int
    kept: int
    """The most boxes of one class."""
    iou: float

    @property
    def candidates(self) -> int:
        """How many of an image's best scores are looked at."""
        return min(candidates_for(self.classes * self.kept), self.classes * self.anchors)


@dataclass(frozen=True)
class Selection:
    picks: ir.Value
    """[N,C,K]: each class's boxes, best first."""
    counts: ir.Value
    """[N,C]: how many of those are real."""
    passed: ir.Value
    """[N,candidates]: 1 for each candidate that passed the score threshold."""


def sort_keys(build: Builder, values: ir.Value, wanted: ir.Value) -> ir.Value:
    """Finite keys by which TopK puts the wanted values first."""
    return build.op("Where", wanted, build.op("Max", values, _LOWEST), 2 * _LOWEST)


def best_boxes(
    build: Builder, corners: list[ir.Value], scores: ir.Value, passing: ir.Value, limits: Limits
) -> Selection:
    """`corners` are four [N,A]: two low ends, then their high ends. `scores` and `passing` are [N,C,A]."""
    classes, anchors, count = limits.classes, limits.anchors, limits.candidates
    keys = build.op("Reshape", sort_keys(build, scores, passing), [0, classes * anchors])
    best, anchor = build.node("TopK", keys, [count], axis=1, outputs=2).outputs
    passed, ahead = flags(build, "Greater", best, 1.5 * _LOWEST), stronger(build, count)
    priority = build.constant(np.arange(count, 0, -1, dtype=np.float32)[None, None])
    if classes > 1:
        label = build.op("Div", anchor, anchors)
        anchor = build.op("Sub", anchor, build.op("Mul", label, anchors))
        ahead = build.op("Mul", ahead, flags(build, "Equal", as_column(build, label), as_row(build, label)))
        every_class = build.constant(np.arange(classes)[None, :, None])
        priority = build.op("Mul", priority, flags(build, "Equal", as_row(build, label), every_class))
    boxes = [build.op("GatherElements", corner, anchor, axis=1) for corner in corners]
    rivals = build.op("Mul", ahead, _overlapping(build, boxes, limits.iou))
    kept = survivors(build, as_row(build, passed), rivals, count)

    places, slots = build.node(
        "TopK", build.op("Mul", kept, priority), [limits.kept], axis=2, outputs=2
    ).outputs
    picks = build.op("GatherElements", anchor, build.op("Reshape", slots, [0, classes * limits.kept]), axis=1)
    real = flags(build, "Greater", places, 0.5)
    counts = real if limits.kept == 1 else build.along("ReduceSum", real, [2], keepdims=0)
    return Selection(
        build.op("Reshape", picks, [0, classes, limits.kept]), build.cast(counts, ir.DataType.INT64), passed
    )


def _overlapping(build: Builder, boxes: list[ir.Value], threshold: float) -> ir.Value:
    """Divides as ONNX Runtime does, so that an overlap right on the threshold falls on the same side."""
    one, other = [as_column(build, end) for end in boxes], [as_row(build, end) for end in boxes]
    shared = [build.op("Max" if end < 2 else "Min", one[end], other[end]) for end in range(4)]
    intersection = area_of(build, shared)
    union = build.op("Sub", build.op("Add", area_of(build, one), area_of(build, other)), intersection)
    return flags(build, "Greater", build.op("Div", intersection, build.op("Max", union, 1e-37)), threshold)
