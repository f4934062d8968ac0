"""Detectors such as RetinaNet hand NMS only the best scores of each pyramid level.

That choice is a rule of the NMS node, since rounding decides the last places. So the node's inputs, which
every check compares, stay smooth.
"""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.graph.shapes import fixed_sizes
from converters.heads.nms.overlap import as_column, top_k
from converters.heads.nms.rules import Nms


def shortlisted(
    build: Builder, boxes: ir.Value, scores: ir.Value, nms: Nms
) -> tuple[ir.Value, ir.Value, Nms]:
    """The same NMS with no levels: it has a row for each score that a level hands on, alone in its column."""
    if not nms.candidates_per_level:
        return boxes, scores, nms
    assert scores.shape is not None
    classes, start, rows = fixed_sizes(scores)[2] or 0, 0, 0
    best, places = [], []
    for anchors in nms.levels:
        level = build.op("Flatten", build.slice(scores, 1, start, start + anchors), axis=1)
        count = min(nms.candidates_per_level, anchors * classes)
        values, indices = top_k(build, level, count, axis=1)
        best.append(values)
        places.append(build.op("Add", indices, start * classes))
        start, rows = start + anchors, rows + count
    place = as_column(build, build.op("Concat", *places, axis=1))
    anchor = build.op("Div", place, classes)
    column = build.op("Sub", place, build.op("Mul", anchor, classes))
    is_own = build.op("Equal", column, np.arange(classes)[None, None])
    score = as_column(build, build.op("Concat", *best, axis=1))
    few_scores = build.op("Where", is_own, score, min(float(nms.score_threshold), 0.0))
    few_boxes = build.op("GatherElements", boxes, build.op("Expand", anchor, [1, 1, 4]), axis=1)
    for value, width in ((few_boxes, 4), (few_scores, classes)):
        value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([scores.shape[0], rows, width])
    return few_boxes, few_scores, nms.model_copy(update={"levels": (), "candidates_per_level": None})


def handed_on(scores: np.ndarray, nms: Nms) -> np.ndarray:
    """One image's scores [A,C], without those that their level keeps back."""
    if not nms.candidates_per_level:
        return scores
    kept = scores.copy()
    for level in np.split(kept, np.cumsum(nms.levels)[:-1]):
        level.flat[np.argsort(-level, axis=None, kind="stable")[nms.candidates_per_level :]] = -np.inf
    return kept
