"""This module calls TensorRT's two NMS plugins, and writes the twin of each in plain operators.

A twin is made from the plugin's node alone, so it proves the attributes and wiring that TensorRT reads.
"""

import numpy as np
import onnx_ir as ir

from converters.graph.cutting import replace_node
from converters.graph.editing import Builder, required
from converters.graph.shapes import fixed_sizes
from converters.heads.nms.rules import Nms
from converters.heads.nms.suppression import suppress

T = ir.DataType
EFFICIENT, BATCHED, BATCHED_STATIC = "EfficientNMS_TRT", "BatchedNMSDynamic_TRT", "BatchedNMS_TRT"
DOMAIN = "trt.plugins"
BATCHED_CANDIDATES = 4096


def efficient_candidates(compute_capability: str | None) -> int:
    """EfficientNMS takes fewer on a GPU with 32K registers a block: the Jetson Nano, TX1 and TX2."""
    return 2000 if compute_capability in ("5.3", "6.2") else 5000


def call_plugin(build: Builder, op_type: str, boxes: ir.Value, scores: ir.Value, nms: Nms) -> list[ir.Value]:
    """Boxes [N,K,4], scores [N,K] and classes [N,K], in float32, best first. A class is a score's column.

    Both inputs need their shapes. Of `nms`, only what the plugin has an attribute for is read.
    """
    assert boxes.shape is not None
    batch, anchors, *_ = boxes.shape
    background = -1 if nms.background_class is None else nms.background_class
    if op_type == EFFICIENT:
        attributes = {
            "score_threshold": float(nms.score_threshold),
            # This plugin suppresses at an overlap equal to the threshold, where the others need more.
            "iou_threshold": float(np.nextafter(np.float32(nms.iou_threshold), np.float32(2))),
            "max_output_boxes": nms.max_detections,
            "background_class": background,
            "score_activation": 0,
            "box_coding": 0,
        } | ({"class_agnostic": 1} if nms.class_agnostic else {})
    else:
        attributes = {
            "shareLocation": int(len(boxes.shape) == 3),
            "backgroundLabelId": background,
            "numClasses": fixed_sizes(scores)[2] or 0,
            "topK": nms.candidates_per_class or 0,
            "keepTopK": nms.max_detections,
            "scoreThreshold": float(nms.score_threshold),
            "iouThreshold": float(nms.iou_threshold),
            "isNormalized": 1,
            "clipBoxes": 0,
        }
        if len(boxes.shape) == 3:
            boxes = build.along("Unsqueeze", boxes, [2])
            boxes.dtype, boxes.shape = T.FLOAT, ir.Shape([batch, anchors, 1, 4])
    node = build.node(op_type, boxes, scores, outputs=4, domain=DOMAIN, plugin_version="1", **attributes)
    kept = [batch, nms.max_detections]
    dtypes = (T.INT32, T.FLOAT, T.FLOAT, T.INT32 if op_type == EFFICIENT else T.FLOAT)
    shapes = ([batch] if op_type == BATCHED_STATIC else [batch, 1], [*kept, 4], kept, kept)
    for value, dtype, shape in zip(node.outputs, dtypes, shapes, strict=True):
        value.dtype, value.shape = dtype, ir.Shape(shape)
    _, found_boxes, found_scores, classes = node.outputs
    return [found_boxes, found_scores, build.as_type(classes, T.FLOAT)]


def plugin_nodes(model: ir.Model) -> list[ir.Node]:
    names = (EFFICIENT, BATCHED, BATCHED_STATIC)
    return [node for node in model.graph if node.op_type in names and node.domain == DOMAIN]


def twin_of(model: ir.Model, candidates: int | None) -> ir.Model:
    """A copy that ONNX Runtime can run. It is exact, so the device's check sees what a plugin loses."""
    twin = model.clone()
    for node in plugin_nodes(twin):
        build = Builder(twin.graph, "nms/twin", before=node)
        boxes, scores = required(node), required(node, 1)
        if fixed_sizes(boxes)[2:] == [1, 4]:
            shape, boxes = boxes.shape, build.along("Squeeze", boxes, [2])
            boxes.dtype, boxes.shape = T.FLOAT, ir.Shape([*list(shape or ())[:2], 4])
        found_boxes, found_scores, classes, count = suppress(build, boxes, scores, _rules(node, candidates))
        if node.op_type == BATCHED_STATIC:
            count = build.along("Squeeze", count, [1])
        if node.op_type == EFFICIENT:
            classes = build.cast(classes, T.INT32)
        replace_node(node, [build.cast(count, T.INT32), found_boxes, found_scores, classes])
    twin.opset_imports.pop(DOMAIN, None)
    return twin


def _rules(node: ir.Node, candidates: int | None) -> Nms:
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    efficient = node.op_type == EFFICIENT
    background = given["background_class" if efficient else "backgroundLabelId"]
    return Nms(
        score_threshold=given["score_threshold" if efficient else "scoreThreshold"],
        iou_threshold=given["iou_threshold" if efficient else "iouThreshold"],
        max_detections=given["max_output_boxes" if efficient else "keepTopK"],
        candidates_per_class=given.get("topK"),
        background_class=None if background < 0 else background,
        class_agnostic=bool(given.get("class_agnostic")),
        candidates=candidates,
    )
