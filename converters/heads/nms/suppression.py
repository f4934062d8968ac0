"""This is greedy NMS from plain operators, with static shapes but for the batch.

    scores ─ TopK ─┬─ who would suppress whom, [N,M,M] ─ Loop until nothing changes ─ TopK ─ outputs
    boxes ─ Gather ┘

A box survives if no surviving, stronger box overlaps it. Each round of the Loop settles at least one more
box in order of score, so its fixed point is exactly the greedy result; it takes a handful of rounds.
An image whose M best scores all pass, and still leave room in the outputs, gets the result of `crowds`.

Rotated NMS needs no Loop, since a box that is dropped still suppresses. With no suppression, one TopK is all.
"""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.graph.shapes import fixed_sizes, rank_of
from converters.heads.nms import crowds
from converters.heads.nms.further import Further, append_further, rows_at
from converters.heads.nms.levels import shortlisted
from converters.heads.nms.overlap import area_of, as_column, as_row, flags, overlapping, top_k
from converters.heads.nms.rotated import each_with_each_rotated
from converters.heads.nms.rules import Nms

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_BODY = "settle_survivors"


class _Table:
    """The table holds boxes and scores class by class, which orders equal scores as TensorFlow and Caffe do.

    `scores` is [N,C,A]. `boxes` is [N,A,4], or with a box for each class [N,C×A,4]. A score's place is its
    class's position in `columns`, times `anchors`, plus its anchor.
    """

    def __init__(self, build: Builder, boxes: ir.Value, scores: ir.Value, nms: Nms) -> None:
        self._build = build
        self.anchors, width = (size or 0 for size in fixed_sizes(scores)[1:])
        self.columns = [column for column in range(width) if column != nms.background_class]
        self.starts = np.arange(len(self.columns))[None, :, None] * self.anchors
        self.shares_boxes = rank_of(boxes) == 3

        def turned(value: ir.Value, *order: int) -> ir.Value:
            value = build.op("Transpose", value, perm=list(order))
            return build.op("Gather", value, self.columns, axis=1) if len(self.columns) < width else value

        if not self.shares_boxes:
            boxes = build.op("Reshape", turned(boxes, 0, 2, 1, 3), [0, len(self.columns) * self.anchors, 4])
        self.boxes = _clipped(build, boxes) if nms.clip == "before" else boxes
        self.scores = turned(scores, 0, 2, 1)

    def boxes_at(self, places: ir.Value) -> ir.Value:
        return rows_at(self._build, self.boxes, self.anchors_at(places) if self.shares_boxes else places, 4)

    def anchors_at(self, places: ir.Value) -> ir.Value:
        return self._build.op("Sub", places, self._build.op("Mul", self.slots_at(places), self.anchors))

    def scores_at(self, places: ir.Value) -> ir.Value:
        return self._build.op("GatherElements", _flat(self._build, self.scores), places, axis=1)

    def slots_at(self, places: ir.Value) -> ir.Value:
        return self._build.op("Div", places, self.anchors)


def suppress(
    build: Builder,
    boxes: ir.Value,
    scores: ir.Value,
    nms: Nms,
    further: Further | None = None,
    *,
    for_cpu: bool = False,
) -> list[ir.Value]:
    """The four detection outputs, and any further one. All inputs need their shapes.

    `for_cpu` allows ONNX's own operator, which no builder is given. At a low cut it is many times as fast.
    """
    boxes, scores, nms = shortlisted(build, boxes, scores, nms)
    table, further = _Table(build, boxes, scores, nms), further or {}
    count = nms.candidate_count(table.anchors, len(table.columns))
    possible = len(table.columns) * min(table.anchors, nms.candidates_per_class or table.anchors)
    size = min(nms.max_detections, possible)
    is_plain = table.shares_boxes and not (nms.class_agnostic or nms.candidates_per_class or nms.drop_empty)
    if for_cpu and nms.suppression == "greedy" and is_plain:
        return _outputs(build, table, *_by_operator(build, table, size, nms), size, nms, further)
    count = size if nms.suppression == "none" else count
    best, candidates = _best_candidates(build, table, count, nms)
    passed = flags(build, "Greater", best, float(nms.score_threshold))
    if nms.suppression == "none":
        return _outputs(build, table, candidates, passed, size, nms, further)
    if nms.suppression == "rotated":
        kept = build.op("Mul", passed, _unrivalled(build, table, candidates, count, nms, further))
    else:
        kept = _kept(build, table, candidates, passed, count, nms)

    priority = build.op("Mul", kept, np.arange(count, 0, -1, dtype=np.float32)[None])
    ranks, index = top_k(build, priority, size, axis=1)
    places, real = build.op("GatherElements", candidates, index, axis=1), flags(build, "Greater", ranks, 0.5)
    if count < possible and nms.suppression == "greedy":
        has_room = build.op("Sub", 1.0, build.slice(real, 1, size - 1, size))
        crowded = build.op("Mul", build.slice(passed, 1, count - 1, count), has_room)
        more_places, more_real = _in_a_crowd(build, table, crowded, size, nms)
        is_crowded = build.op("Greater", crowded, 0.5)
        places = build.op("Where", is_crowded, more_places, places)
        real = build.op("Where", is_crowded, more_real, real)
    return _outputs(build, table, places, real, size, nms, further)


def _by_operator(build: Builder, table: _Table, size: int, nms: Nms) -> tuple[ir.Value, ir.Value]:
    """The places of the detections, and flags for the real ones, from NonMaxSuppression."""
    limits = [min(size, nms.max_per_class or size)], [float(nms.iou_threshold)], [float(nms.score_threshold)]
    chosen = build.op("NonMaxSuppression", table.boxes, table.scores, *limits)
    images, slots, anchors = (build.op("Gather", chosen, column, axis=1) for column in range(3))
    count = build.op("Gather", build.op("Shape", table.scores), 0)
    is_own = build.op("Equal", build.along("Unsqueeze", build.op("Range", 0, count, 1), [1]), images)
    keys = crowds.sort_keys(build, build.op("GatherND", table.scores, chosen), is_own)
    keys, index = top_k(build, build.op("Pad", keys, [0, 0, 0, size], 2 * crowds.LOWEST), size, axis=1)
    places = build.op("Add", build.op("Mul", slots, table.anchors), anchors)
    places = build.op("Gather", build.op("Concat", places, [0] * size, axis=0), index)
    return places, flags(build, "Greater", keys, 1.5 * crowds.LOWEST)


def _best_candidates(build: Builder, table: _Table, count: int, nms: Nms) -> tuple[ir.Value, ir.Value]:
    """The scores and places of each image's M best, best first."""
    scores, shortlist = table.scores, None
    if nms.candidates_per_class and nms.candidates_per_class < min(table.anchors, count):
        scores, shortlist = top_k(build, scores, nms.candidates_per_class, axis=2)
    best, places = top_k(build, _flat(build, scores), count, axis=1)
    if shortlist is not None:
        shortlist = _flat(build, build.op("Add", shortlist, table.starts))
        places = build.op("GatherElements", shortlist, places, axis=1)
    return best, places


def _kept(
    build: Builder, table: _Table, places: ir.Value, passed: ir.Value, count: int, nms: Nms
) -> ir.Value:
    """[N,M]: 1 for each candidate that is a detection."""
    boxes = table.boxes_at(places)
    filled = _filled(build, boxes, nms)
    if filled is not None and nms.clip != "after":
        passed = build.op("Mul", passed, filled)
    ahead = _may_suppress(build, table, places, count, nms)
    rivals = build.op("Mul", ahead, each_with_each(build, _corners(build, boxes), nms.iou_threshold))
    kept = survivors(build, as_row(build, passed), rivals, count)
    if nms.max_per_class and nms.max_per_class < count:
        rank = build.op("MatMul", kept, ahead)
        kept = build.op("Mul", kept, flags(build, "Less", rank, nms.max_per_class - 0.5))
    kept = build.along("Squeeze", kept, [1])
    return kept if filled is None else build.op("Mul", kept, filled)


def _may_suppress(build: Builder, table: _Table, places: ir.Value, count: int, nms: Nms) -> ir.Value:
    """[N,M,M]: 1 where the row's candidate is the stronger of the two, and their classes compete."""
    ahead = stronger(build, count)
    if nms.class_agnostic:
        return ahead
    ids = build.cast(table.slots_at(places), ir.DataType.INT32)
    return build.op("Mul", ahead, flags(build, "Equal", as_column(build, ids), as_row(build, ids)))


def _unrivalled(
    build: Builder, table: _Table, places: ir.Value, count: int, nms: Nms, further: Further
) -> ir.Value:
    """[N,M]: 1 for each rotated candidate that no stronger one overlaps."""
    rows = table.anchors_at(places)
    angles = _flat(build, rows_at(build, further["angles"], rows, 1))
    boxes = rows_at(build, further["pixel_boxes"], rows, 4)
    close = each_with_each_rotated(build, boxes, angles, nms.iou_threshold)
    rivals = build.op("Mul", _may_suppress(build, table, places, count, nms), close)
    return build.op("Sub", 1.0, build.along("ReduceMax", rivals, [1], keepdims=0))


def _in_a_crowd(
    build: Builder, table: _Table, crowded: ir.Value, size: int, nms: Nms
) -> tuple[ir.Value, ir.Value]:
    """The places of the detections, and flags for the real ones, of the images that are flagged `crowded`."""
    classes, anchors = len(table.columns), table.anchors

    def by_class(value: ir.Value) -> ir.Value:
        return build.op("Reshape", value, [0, 1 if table.shares_boxes else classes, anchors])

    live = flags(build, "Greater", table.scores, float(nms.score_threshold))
    live = build.op("Mul", live, as_column(build, crowded))
    filled = _filled(build, table.boxes, nms)
    listed = None if filled is None else by_class(filled)
    if listed is not None and nms.clip != "after":
        live, listed = build.op("Mul", live, listed), None
    rivals = anchors * (classes if nms.class_agnostic else 1)
    best = nms.candidates_per_class if (nms.candidates_per_class or rivals) < rivals else None
    rounds = min(best or rivals, nms.max_per_class or rivals, size if listed is None else rivals)
    # The lists together must hold the `size` that the TopK takes.
    room = max(min(size, rounds), size if nms.class_agnostic else -(-size // classes))
    corners = [by_class(corner) for corner in _corners(build, table.boxes)]
    crowd = crowds.Crowd(classes, anchors, corners, nms.iou_threshold, room, rounds, nms.class_agnostic, best)
    found = crowds.keep_the_best(build, crowd, table.scores, live, listed)

    places = build.op("Where", build.op("Less", found, np.int32(0)), np.int32(0), found)
    places = _flat(build, build.op("Add", build.cast(places, INT64), table.starts[:, : crowd.lists]))
    real = build.op("Greater", _flat(build, found), np.int32(-1))
    keys, index = top_k(build, crowds.sort_keys(build, table.scores_at(places), real), size, axis=1)
    places = build.op("GatherElements", places, index, axis=1)
    return places, flags(build, "Greater", keys, 1.5 * crowds.LOWEST)


def each_with_each(build: Builder, corners: list[ir.Value], threshold: float) -> ir.Value:
    """[N,M,M]: 1 where two of these boxes overlap by more than the threshold."""
    columns, rows = ([turn(build, end) for end in corners] for turn in (as_column, as_row))
    return overlapping(build, columns, rows, threshold)


def stronger(build: Builder, count: int) -> ir.Value:
    """[1,M,M]: 1 where the row's candidate comes before the column's."""
    order = np.arange(count, dtype=np.float32)
    return flags(build, "Less", order[None, :, None], order[None, None, :])


def is_nms_loop(node: ir.Node) -> bool:
    """A Loop of `survivors` or `crowds`. It runs until all images are done; more rounds change nothing."""
    # The name of its body is the mark, since onnxsim drops a node's metadata.
    name = (node.attributes["body"].as_graph().name or "") if node.op_type == "Loop" else ""
    return _BODY in name or crowds.BODY in name


def survivors(build: Builder, valid: ir.Value, rivals: ir.Value, count: int) -> ir.Value:
    """Of `valid` [N,1,M], those that no survivor suppresses. In `rivals` [N,M,M] the row suppresses."""
    state = ir.val(build.name("kept"), FLOAT, [None, 1, count])
    turn = ir.val(build.name("round"), INT64, [])
    body = build.subgraph(_BODY, [turn, ir.val(build.name("again"), ir.DataType.BOOL, []), state])
    kept = body.op("Mul", valid, flags(body, "Less", body.op("MatMul", state, rivals), 0.5))
    moved = body.along("ReduceMax", body.op("Abs", body.op("Sub", kept, state)), [0, 1, 2], keepdims=0)
    again = body.op("Greater", moved, 0.5)
    again.dtype, again.shape = ir.DataType.BOOL, ir.Shape([])
    kept.dtype, kept.shape = FLOAT, ir.Shape([None, 1, count])
    body.graph.outputs.extend([again, kept])
    return build.op("Loop", count, True, valid, body=body.graph)


def _outputs(
    build: Builder, table: _Table, places: ir.Value, real: ir.Value, size: int, nms: Nms, further: Further
) -> list[ir.Value]:
    """What is at these `size` places, and zeros where they are not `real` and in the rows after them."""
    boxes, spare = table.boxes_at(places), nms.max_detections - size
    if "classes" in further:
        ids = _flat(build, rows_at(build, further["classes"], places, 1))
    else:
        ids = build.op(
            "Gather", np.array(table.columns, np.float32) + nms.class_offset, table.slots_at(places)
        )
    shown = build.op("Greater", real, 0.5)
    has_box = build.op("Greater", as_column(build, real), 0.5)
    results = [
        build.op("Where", has_box, _clipped(build, boxes) if nms.clip == "after" else boxes, 0.0),
        build.op("Where", shown, table.scores_at(places), 0.0),
        build.op("Where", shown, ids, 0.0),
    ]
    if spare:
        pads = ([0, 0, 0, 0, spare, 0], [0, 0, 0, spare], [0, 0, 0, spare])
        results = [build.op("Pad", result, pad) for result, pad in zip(results, pads, strict=True)]
    more = append_further(build, further, table.anchors_at(places), has_box, size, spare) if further else []
    return [*results, build.along("ReduceSum", real, [1], keepdims=1), *more]


def _filled(build: Builder, boxes: ir.Value, nms: Nms) -> ir.Value | None:
    """Flags for the boxes that have an area once clipped, if the others are to be dropped."""
    if not nms.drop_empty:
        return None
    shown = _clipped(build, boxes) if nms.clip == "after" else boxes
    return flags(build, "Greater", area_of(build, _corners(build, shown)), 0.0)


def _clipped(build: Builder, boxes: ir.Value) -> ir.Value:
    return build.op("Min", build.op("Max", boxes, 0.0), 1.0)


def _flat(build: Builder, value: ir.Value) -> ir.Value:
    return build.op("Flatten", value, axis=1)


def _corners(build: Builder, boxes: ir.Value) -> list[ir.Value]:
    return [build.op("Gather", boxes, corner, axis=2) for corner in range(4)]
