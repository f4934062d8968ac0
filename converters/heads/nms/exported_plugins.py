"""Some exporters write TensorRT's NMS plugins into a file. This module computes them in plain operators.

It follows the kernels in NVIDIA/TensorRT, plugin/efficientNMSPlugin and plugin/common/kernels.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from converters.errors import Unsupported
from converters.graph.editing import Builder
from converters.heads.nms.rules import TOPK_LIMIT, Nms
from converters.heads.nms.suppression import suppress

T = ir.DataType
EFFICIENT, BATCHED, BATCHED_STATIC = "EfficientNMS_TRT", "BatchedNMSDynamic_TRT", "BatchedNMS_TRT"
OP_TYPES = (EFFICIENT, BATCHED, BATCHED_STATIC)
DOMAIN = "trt.exported"
"""Cleanup moves such a node into a domain that starts like this, once it has given the node its twin."""

Sizes = tuple[int, ...]


def exported_plugins(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if node.domain.startswith(DOMAIN)]


def results_of_plugin(node: ir.Node, dtype: T) -> list[tuple[T, Sizes]]:
    """The type, and the shape without the batch, of the count, the boxes, the scores and the classes."""
    kept = _rules(node).max_detections
    count = () if node.op_type == BATCHED_STATIC else (1,)
    classes = T.INT32 if node.op_type == EFFICIENT else dtype
    return [(T.INT32, count), (dtype, (kept, 4)), (dtype, (kept,)), (classes, (kept,))]


def append_twin(
    build: Builder, node: ir.Node, inputs: list[ir.Value], boxes: Sizes, scores: Sizes, dtype: T
) -> list[ir.Value]:
    """The node's four results. `boxes` and `scores` are its inputs' shapes without the batch."""
    given, nms = _attributes(node), _rules(node)
    if len(scores) not in (2, 3) or boxes not in [(scores[0], *each, 4) for each in ((), (1,), scores[1:2])]:
        raise Unsupported(f"reads boxes of shape {list(boxes)} and scores of shape {list(scores)}")
    anchors, classes = scores[:2]
    shape = [anchors, classes, 4] if len(boxes) == 3 and boxes[1] > 1 else [anchors, 4]
    corners, chances, *priors = (build.cast(value, T.FLOAT) for value in inputs)
    corners, chances = (
        build.op("Reshape", corners, [0, *shape]),
        build.op("Reshape", chances, [0, anchors, classes]),
    )
    if node.op_type == EFFICIENT:
        prior = build.op("Reshape", priors[0], [-1, anchors, *[1] * (len(shape) - 2), 4]) if priors else None
        corners = _decoded(build, corners, prior, len(shape), centred=given.get("box_coding") == 1)
        chances = build.op("Sigmoid", chances) if given.get("score_activation") else chances
    # In pixels, BatchedNMS counts both end pixels of a side.
    ends = None if given.get("isNormalized", 1) else np.array([0, 0, 1, 1], np.float32)
    corners = corners if ends is None else build.op("Add", corners, ends)
    for value, sizes in ((corners, shape), (chances, [anchors, classes])):
        value.dtype, value.shape = T.FLOAT, ir.Shape([None, *sizes])
    found, best, ids, count = suppress(build, corners, chances, nms)
    if node.op_type != EFFICIENT:
        real = build.op("Less", np.arange(nms.max_detections, dtype=np.float32)[None], count)
        ids = build.op("Where", real, ids, -1.0)
        if ends is not None:
            found = build.op("Where", build.along("Unsqueeze", real, [2]), build.op("Sub", found, ends), 0.0)
        if given.get("clipBoxes", 1):
            found = build.op("Min", build.op("Max", found, 0.0), 1.0)
    if node.op_type == BATCHED_STATIC:
        count = build.along("Squeeze", count, [1])
    types = (each for each, _ in results_of_plugin(node, dtype))
    return [build.cast(value, each) for value, each in zip((count, found, best, ids), types, strict=True)]


def _attributes(node: ir.Node) -> dict[str, Any]:
    """Exporters write some numbers as lists of one."""
    values = {name: attribute.value for name, attribute in node.attributes.items()}
    return {
        name: each[0] if isinstance(each, list | tuple) and each else each for name, each in values.items()
    }


def _rules(node: ir.Node) -> Nms:
    given = _attributes(node)
    efficient = node.op_type == EFFICIENT
    names = ("score_threshold", "iou_threshold", "max_output_boxes")
    names = names if efficient else ("scoreThreshold", "iouThreshold", "keepTopK")
    if missing := [name for name in names if name not in given]:
        raise Unsupported(f"has no attribute {missing[0]}")
    score, iou, kept = (given[name] for name in names)
    if len(node.outputs) != 4 or len(node.inputs) not in (2, 2 + efficient) or not 0 < kept <= TOPK_LIMIT:
        raise Unsupported(f"must have its usual inputs and outputs, and keep at most {TOPK_LIMIT} boxes")
    if not given.get("isNormalized", 1) and not given.get("caffeSemantics", 1):
        raise Unsupported("measures an overlap and an area in different ways, as caffeSemantics is 0")
    if efficient:  # it keeps a score, and suppresses at an overlap, that equals the threshold
        score, iou = (max(float(np.nextafter(np.float32(each), -np.inf)), 0) for each in (score, iou))
    background = given.get("background_class" if efficient else "backgroundLabelId", -1)
    return Nms(
        score_threshold=score,
        iou_threshold=iou,
        max_detections=kept,
        candidates_per_class=given.get("topK"),
        background_class=None if background < 0 else background,
        class_agnostic=bool(given.get("class_agnostic")),
    )


def _decoded(build: Builder, boxes: ir.Value, prior: ir.Value | None, axis: int, centred: bool) -> ir.Value:
    """Corners, low ends first. With `prior`, the boxes are offsets from it."""

    def halves(value: ir.Value) -> tuple[ir.Value, ir.Value]:
        first, second = build.slice(value, axis, 0, 2), build.slice(value, axis, 2, 4)
        return (
            (first, second) if centred else (build.op("Min", first, second), build.op("Max", first, second))
        )

    first, second = halves(boxes)
    if prior is not None:
        start, extent = halves(prior)
        first = build.op("Add", build.op("Mul", first, extent) if centred else first, start)
        second = (
            build.op("Mul", build.op("Exp", second), extent) if centred else build.op("Add", second, extent)
        )
    if centred:
        half = build.op("Mul", second, 0.5)
        first, second = build.op("Sub", first, half), build.op("Add", first, half)
    return build.op("Concat", first, second, axis=axis)
