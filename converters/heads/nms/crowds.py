"""This is greedy NMS over every score, for an image with more than one TopK can hand to the quick form.

Each round of a Loop keeps the best live box of every class, and drops the boxes that overlap it. It ends
after one round if no score is live. Its body holds only arithmetic and reductions: one that also sorted and
gathered built on TensorRT 8.5, and gave one image another's boxes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.heads.nms.overlap import flags, overlapping

BODY = "keep_the_best"
LOWEST = -1e30
MOST_RIVALS = 1 << 24
"""Places are counted in float32."""

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32


@dataclass(frozen=True)
class Crowd:
    """A crowd is all the boxes of an image, with the limits on how many are kept."""

    classes: int
    anchors: int
    corners: Sequence[ir.Value]
    """Each is [N,1,A] or [N,C,A]."""
    iou: float
    room: int
    """How many boxes of a class are listed."""
    rounds: int
    """How many may be kept, listed or not."""
    across_classes: bool = False
    """Whether all classes count as one, whose boxes are numbered class by class."""
    best: int | None = None
    """How many of a class's best scores take part."""

    @property
    def lists(self) -> int:
        return 1 if self.across_classes else self.classes


def sort_keys(build: Builder, values: ir.Value, wanted: ir.Value) -> ir.Value:
    """Finite keys by which TopK puts the wanted values first."""
    return build.op("Where", wanted, build.op("Max", values, LOWEST), 2 * LOWEST)


def keep_the_best(
    build: Builder, crowd: Crowd, scores: ir.Value, live: ir.Value, listed: ir.Value | None = None
) -> ir.Value:
    """The places of the kept boxes, best first and then -1, as int32 [N,lists,room].

    `scores` and the flags `live` are [N,C,A]. The flags `listed` have the corners' shape: a box without one
    suppresses others and takes up a round, but is left out of the result.
    """
    shapes = ([crowd.classes, crowd.anchors], [crowd.lists, 1], [crowd.lists, crowd.room])
    # Counts and places are carried as integers, which no builder may round to FP16.
    types = (FLOAT, INT32, INT32)
    states = [
        ir.val(build.name(name), dtype, [None, *shape])
        for name, dtype, shape in zip(("live", "count", "places"), types, shapes, strict=True)
    ]
    turn = ir.val(build.name("round"), ir.DataType.INT64, [])
    keys = build.op("Max", scores, LOWEST)
    body = build.subgraph(BODY, [turn, ir.val(build.name("again"), ir.DataType.BOOL, []), *states])
    again, *results = _round(body, crowd, keys, listed)
    again.dtype, again.shape = ir.DataType.BOOL, ir.Shape([])
    for result, state in zip(results, states, strict=True):
        result.type, result.shape = state.type, state.shape
    body.graph.outputs.extend([again, *results])

    corner = build.op("Slice", live, [0, 0], [crowd.lists, 1], [1, 2])
    count = build.cast(build.op("Mul", corner, 0.0), INT32)
    places = build.op("Add", count, np.full((1, 1, crowd.room), -1, np.int32))
    return build.node("Loop", crowd.rounds, True, live, count, places, body=body.graph, outputs=3).outputs[2]


def _round(build: Builder, crowd: Crowd, keys: ir.Value, listed: ir.Value | None) -> list[ir.Value]:
    """Whether to go on, and the new states. A round after the last that was needed changes no place."""
    live, count, places = build.graph.inputs[2:]
    axes, rows = ([1, 2], crowd.classes) if crowd.across_classes else ([2], 1)
    size = rows * crowd.anchors
    order = build.constant(np.arange(size, dtype=np.float32).reshape(1, rows, crowd.anchors))

    def reduced(op_type: str, value: ir.Value) -> ir.Value:
        return build.along(op_type, value, axes, keepdims=1)

    contenders = build.op("Where", build.op("Greater", live, 0.5), keys, 2 * LOWEST)
    top = reduced("ReduceMax", contenders)
    place = reduced("ReduceMin", build.op("Where", build.op("Less", contenders, top), float(size), order))
    found = flags(build, "Greater", top, 1.5 * LOWEST)
    if crowd.best:
        tied = build.op("Mul", flags(build, "Equal", keys, top), flags(build, "Less", order, place))
        ahead = reduced("ReduceSum", build.op("Add", flags(build, "Greater", keys, top), tied))
        found = build.op("Mul", found, flags(build, "Less", ahead, crowd.best - 0.5))
    chosen = build.op("Equal", order, place)

    def picked(value: ir.Value) -> ir.Value:
        return reduced("ReduceSum", build.op("Where", chosen, value, 0.0))

    beaten = overlapping(build, [picked(corner) for corner in crowd.corners], crowd.corners, crowd.iou)
    live = build.op("Where", chosen, 0.0, build.op("Mul", live, build.op("Sub", 1.0, beaten)))

    written = found if listed is None else build.op("Mul", found, picked(listed))
    entry = build.cast(build.op("Where", build.op("Greater", written, 0.5), place, -1.0), INT32)
    slot = build.op("Equal", np.arange(crowd.room, dtype=np.int32)[None, None], count)
    places = build.op("Where", slot, entry, places)
    count = build.op("Add", count, build.cast(written, INT32))
    hungry = build.op("Mul", found, flags(build, "Less", count, np.int32(crowd.room)))
    again = build.op("Greater", build.along("ReduceMax", hungry, [0, 1, 2], keepdims=0), 0.5)
    return [again, live, count, places]
