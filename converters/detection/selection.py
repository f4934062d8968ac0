"""Greedy NMS over every box, for graphs that go on to use the indices of the boxes that it keeps.

    Loop: the best boxes still open ─ those that no stronger one of them overlaps are kept ─ and close
          every box of their class that they overlap

A round settles at least the best open box, and mostly a whole cluster for each box that it keeps. Unlike
`suppression`, it never leaves a box unseen, so it needs no bound on how many pass the score threshold.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.detection.suppression import area_of, as_column, as_row, flags
from converters.editing import Builder

FLOAT = ir.DataType.FLOAT
_BODY = "greedy_nms_round"
_BOXES_A_ROUND = (16, 128)
_PAIRS_A_ROUND = 1 << 22
_LOWEST = -1e30


@dataclass(frozen=True)
class Limits:
    classes: int
    anchors: int
    kept: int
    """The most boxes of one class."""
    iou: float


def is_nms_loop(node: ir.Node) -> bool:
    """Such a Loop runs until every image is settled, and extra rounds change nothing."""
    # The name of its body is the mark, since onnxsim drops a node's metadata.
    return node.op_type == "Loop" and _BODY in (node.attributes["body"].as_graph().name or "")


def sort_keys(build: Builder, values: ir.Value, wanted: ir.Value) -> ir.Value:
    """Finite keys by which TopK puts the wanted values first."""
    return build.op("Where", wanted, build.op("Max", values, _LOWEST), 2 * _LOWEST)


def best_boxes(
    build: Builder, corners: list[ir.Value], scores: ir.Value, passing: ir.Value, limits: Limits
) -> tuple[ir.Value, ir.Value]:
    """Each class's boxes, best first, as indices [N,C,K]; and how many are real, [N,C].

    `corners` are four [N,A]: two low ends, then their high ends. `scores` and `passing` are [N,C,A].
    """
    kept = _survivors(build, corners, sort_keys(build, scores, passing), build.cast(passing, FLOAT), limits)
    keys = sort_keys(build, scores, build.op("Greater", kept, 0.5))
    best, picks = build.node("TopK", keys, [limits.kept], axis=2, outputs=2).outputs
    real = build.cast(build.op("Greater", best, 1.5 * _LOWEST), ir.DataType.INT32)
    counts = real if limits.kept == 1 else build.along("ReduceSum", real, [2], keepdims=0)
    return picks, build.cast(counts, ir.DataType.INT64)


def _survivors(
    build: Builder, corners: list[ir.Value], keys: ir.Value, passing: ir.Value, limits: Limits
) -> ir.Value:
    shape = ir.Shape([None, limits.classes, limits.anchors])
    state = [ir.val(build.name(name), FLOAT, shape) for name in ("open", "kept")]
    turn = ir.val(build.name("round"), ir.DataType.INT64, [])
    body = build.subgraph(_BODY, [turn, ir.val(build.name("again"), ir.DataType.BOOL, []), *state])
    still_open, kept = _round(body, corners, keys, state[0], state[1], limits)
    again = body.op("Greater", body.along("ReduceMax", still_open, [0, 1, 2], keepdims=0), 0.5)
    again.dtype, again.shape = ir.DataType.BOOL, ir.Shape([])
    for value in (still_open, kept):
        value.dtype, value.shape = FLOAT, shape
    body.graph.outputs.extend([again, still_open, kept])
    # TensorRT 7 runs them all. Each settles the best open box, so a lone class is full after `kept` rounds.
    rounds = limits.kept if limits.classes == 1 else limits.anchors * limits.classes
    loop = build.node(
        "Loop", rounds, True, passing, build.op("Mul", passing, 0.0), body=body.graph, outputs=2
    )
    return loop.outputs[1]


def _round(
    build: Builder, corners: list[ir.Value], keys: ir.Value, is_open: ir.Value, kept: ir.Value, limits: Limits
) -> tuple[ir.Value, ir.Value]:
    classes, anchors = limits.classes, limits.anchors
    count = min(int(np.clip(_PAIRS_A_ROUND // anchors, *_BOXES_A_ROUND)), classes * anchors)
    ranked = build.op("Reshape", _open_keys(build, keys, is_open), [0, classes * anchors])
    best, index = build.node("TopK", ranked, [count], axis=1, outputs=2).outputs
    label = build.op("Div", index, anchors)
    anchor = build.op("Sub", index, build.op("Mul", label, anchors))
    chosen = [build.op("GatherElements", corner, anchor, axis=1) for corner in corners]

    order = np.arange(count, dtype=np.float32)
    stronger = flags(build, "Less", build.constant(order[None, :, None]), build.constant(order[None, None]))
    same_class = flags(build, "Equal", as_column(build, label), as_row(build, label))
    rivals = build.op(
        "Mul", build.op("Mul", stronger, same_class), _overlap(build, chosen, chosen, limits.iou)
    )
    unbeaten = flags(build, "Less", build.along("ReduceMax", rivals, [1], keepdims=0), 0.5)
    wins = build.op("Mul", unbeaten, flags(build, "Greater", best, 1.5 * _LOWEST))

    of_class = flags(build, "Equal", as_row(build, label), build.constant(np.arange(classes)[None, :, None]))
    winners = build.op("Mul", of_class, as_row(build, wins))
    places = flags(build, "Equal", as_column(build, anchor), build.constant(np.arange(anchors)[None, None]))
    won = build.op("MatMul", winners, places)
    closed = build.op("Add", won, build.op("MatMul", winners, _overlap(build, chosen, corners, limits.iou)))
    is_open, kept = build.op("Mul", is_open, flags(build, "Less", closed, 0.5)), build.op("Add", kept, won)

    # A class is done once enough of its kept boxes are ahead of all that are open.
    next_best = build.along("ReduceMax", _open_keys(build, keys, is_open), [2], keepdims=1)
    ahead = build.op("Mul", kept, flags(build, "Greater", keys, next_best))
    wants_more = flags(build, "Less", build.along("ReduceSum", ahead, [2], keepdims=1), limits.kept - 0.5)
    return build.op("Mul", is_open, wants_more), kept


def _open_keys(build: Builder, keys: ir.Value, is_open: ir.Value) -> ir.Value:
    return build.op("Where", build.op("Greater", is_open, 0.5), keys, 2 * _LOWEST)


def _overlap(build: Builder, these: list[ir.Value], those: list[ir.Value], threshold: float) -> ir.Value:
    """Divides as ONNX Runtime does, so that an overlap right on the threshold falls on the same side."""
    one, other = [as_column(build, end) for end in these], [as_row(build, end) for end in those]
    shared = [build.op("Max" if end < 2 else "Min", one[end], other[end]) for end in range(4)]
    intersection = area_of(build, shared)
    union = build.op("Sub", build.op("Add", area_of(build, one), area_of(build, other)), intersection)
    return flags(build, "Greater", build.op("Div", intersection, build.op("Max", union, 1e-37)), threshold)
