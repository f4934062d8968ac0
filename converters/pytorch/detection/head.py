"""This module appends to a torchvision detector's layers all that its Python code does behind them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.cutting import set_outputs
from converters.graph.editing import Builder
from converters.graph.interface import BATCH
from converters.heads.nms.node import append_nms
from converters.heads.nms.overlap import as_column
from converters.heads.nms.proposals import PROPOSAL_ROWS
from converters.heads.nms.rules import TOPK_LIMIT, Nms
from converters.pytorch.detection.boxes import along_last, clipped, from_anchors, moved, pairs, too_small
from converters.pytorch.detection.messages import Detector
from converters.pytorch.detection.proposals import propose
from converters.pytorch.detection.roi_align import roi_align

_SMALLEST_DETECTION = 0.01
"""In pixels. It is written into torchvision's RoIHeads."""
_Y_FIRST = [1, 0, 3, 2]

Tensors = Mapping[str, ir.Value]


def nms_of(detector: Detector) -> Nms:
    by_level = detector.kind in ("RetinaNet", "FCOS")
    stage = detector.second
    # These are the names of the arguments of torchvision's classes.
    counts = {"topk_candidates": detector.candidates}
    if stage:
        counts = {
            "rpn_pre_nms_top_n_test": min(stage.candidates, max(detector.levels)),
            "rpn_post_nms_top_n_test": min(stage.proposals, stage.candidates * len(detector.levels)),
        }
    for name, count in counts.items() if by_level or stage else ():
        if count and count > TOPK_LIMIT:
            raise EngineryError(
                f"The detector selects {count} boxes at once, but TensorRT's TopK stops at {TOPK_LIMIT}.",
                f"Make it with a smaller `{name}`, in source.args or in your factory.",
            )
    return Nms(
        score_threshold=detector.score_threshold,
        iou_threshold=detector.iou_threshold,
        max_detections=detector.detections,
        candidates_per_class=None if by_level else detector.candidates,
        levels=tuple(detector.levels) if by_level else (),
        candidates_per_level=detector.candidates if by_level else None,
        background_class=None if by_level else 0,
        clip="before",
    )


def append_head(model: ir.Model, detector: Detector) -> None:
    """Leaves the graph with the picture as its one input, and the four detection outputs."""
    nms, graph = nms_of(detector), model.graph
    tensors = {value.name or "": value for value in graph.outputs}
    build = Builder(graph, "decode")
    boxes, scores = (_two_stages if detector.second else _one_stage)(build, tensors, detector)
    boxes.name, scores.name = PROPOSAL_ROWS if detector.second else ("decode/boxes", "decode/scores")
    graph.sort()
    set_outputs(model, append_nms(model, boxes, scores, nms))


def _one_stage(build: Builder, tensors: Tensors, detector: Detector) -> tuple[ir.Value, ir.Value]:
    # In shares of the picture, which FP16 holds better than it does pixels.
    anchors = detector.anchors / np.array(detector.size[::-1] * 2, np.float64)
    boxes = from_anchors(build, tensors["bbox_regression"], anchors, detector.coder)
    if detector.kind == "SSD":
        scores = build.op("Softmax", tensors["cls_logits"], axis=2)
    else:
        scores = build.op("Sigmoid", tensors["cls_logits"])
    if detector.kind == "FCOS":
        scores = build.op("Sqrt", build.op("Mul", scores, build.op("Sigmoid", tensors["bbox_ctrness"])))
    boxes = build.op("Gather", boxes, _Y_FIRST, axis=2)
    return _shaped(boxes, len(anchors), 4), _shaped(scores, len(anchors), detector.classes)


def _two_stages(build: Builder, tensors: Tensors, detector: Detector) -> tuple[ir.Value, ir.Value]:
    stage, graph, classes = detector.second, build.graph, detector.classes
    assert stage

    def listed(name: str) -> list[ir.Value]:
        return [value for key, value in tensors.items() if key.rpartition("_")[0] == name]

    def named(prefix: str) -> Builder:
        return Builder(graph, prefix, taken=build.taken)

    regions, real, count = propose(
        named("proposals"), listed("objectness"), listed("proposal_regression"), detector
    )
    pooled = roi_align(named("roi_align"), listed("features"), regions, count, stage)
    graph.inputs.pop().replace_all_uses_with(pooled)

    low, high = pairs(build, build.along("Unsqueeze", regions, [2]), 4)
    sides = build.op("Sub", high, low)
    centres = build.op("Add", low, build.op("Mul", sides, 0.5))
    steps = build.op("Reshape", tensors["bbox_regression"], [-1, count, classes, 4])
    boxes = clipped(build, moved(build, steps, centres, sides, stage.coder, 4), detector.size, 4)
    scores = build.op("Softmax", build.op("Reshape", tensors["cls_logits"], [-1, count, classes]), axis=2)
    scores = build.op("Where", too_small(build, boxes, _SMALLEST_DETECTION, 4), 0.0, scores)
    # Which box a left-over row holds depends on how TopK breaks ties, so those rows are cleared.
    kept = as_column(build, build.cast(real, ir.DataType.FLOAT))
    shares = build.op("Div", build.op("Gather", boxes, _Y_FIRST, axis=3), along_last(detector.size * 2, 4))
    shares = build.op("Mul", shares, as_column(build, kept))
    return _shaped(shares, count, classes, 4), _shaped(build.op("Mul", scores, kept), count, classes)


def _shaped(value: ir.Value, *sizes: int) -> ir.Value:
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([BATCH, *sizes])
    return value
