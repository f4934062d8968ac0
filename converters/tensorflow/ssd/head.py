"""This module builds what stands for an SSD's loops: its normalisation, its decoder and one batched NMS."""

from collections import Counter
from itertools import takewhile

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.graph.interface import BATCH
from converters.heads.nms.node import append_nms
from converters.heads.nms.rules import Nms
from converters.tensorflow.ssd.cut_points import BOXES
from converters.tensorflow.ssd.measuring import SsdFacts
from converters.tensorflow.ssd.resizer import Resizer

_TENSORFLOW_NAMES = {"Conv": "Conv2D", "Mul": "mul", "Add": "add", "Pad": "Pad"}


def take_pixels(backbone: ir.Model, resizer: Resizer) -> list[ir.Node]:
    """Makes the backbone take NCHW pixels, and gives the nodes that this needed."""

    def per_channel(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32)
        return np.array(values[0]) if (values == values[0]).all() else values.reshape(1, -1, 1, 1)

    graph, first = backbone.graph, backbone.graph[0]
    build = Builder(graph, "normalise", before=first)
    picture = pixels = ir.val(build.name("pixels"), ir.DataType.FLOAT)
    gain, offset = resizer.gain.astype(np.float32), resizer.offset
    if resizer.mixes_colours:
        picture = build.op("Conv", picture, gain.T[:, :, None, None])
    elif (np.diag(gain) != 1).any():
        picture = build.op("Mul", picture, per_channel(np.diag(gain)))
    if resizer.canvas != resizer.size:
        picture = build.op("Add", picture, per_channel(offset - resizer.padding))
        picture = build.op("Pad", picture, [0] * 6 + np.subtract(resizer.canvas, resizer.size).tolist())
        offset = resizer.padding
    if offset.any():
        picture = build.op("Add", picture, per_channel(offset))
    graph.inputs[0].replace_all_uses_with(picture)
    graph.inputs[0] = pixels
    return [node for node in takewhile(lambda node: node is not first, graph) if node.op_type != "Constant"]


def name_as_tensorflow(nodes: list[ir.Node]) -> None:
    """Gives those nodes and their tensors the names that configs know them by, as in `normalise/add_1`."""
    earlier: Counter[str] = Counter()
    for node in nodes:
        number = f"_{earlier[node.op_type]}" if earlier[node.op_type] else ""
        node.name = node.outputs[0].name = f"normalise/{_TENSORFLOW_NAMES[node.op_type]}{number}"
        earlier[node.op_type] += 1


def decode(model: ir.Model, encodings: ir.Value, facts: SsdFacts) -> ir.Value:
    """Boxes as y1, x1, y2, x2."""
    build = Builder(model.graph, "ssd/decode")
    centres, sizes, scales = facts.coder.centres, facts.coder.sizes, facts.coder.scales

    def constant(values: np.ndarray) -> np.ndarray:
        return values.reshape(1, -1, 2).astype(np.float32)

    moves = build.op("Mul", build.slice(encodings, 2, 0, 2), constant(sizes / scales[:2]))
    middle = build.op("Add", moves, constant(centres))
    growth = build.op("Exp", build.op("Mul", build.slice(encodings, 2, 2, 4), constant(1 / scales[2:])))
    half = build.op("Mul", growth, constant(sizes / 2))
    boxes = build.op("Concat", build.op("Sub", middle, half), build.op("Add", middle, half), axis=2)
    boxes.name = BOXES
    return _shaped(boxes, facts.anchors, 4)


def detect(
    model: ir.Model, boxes: ir.Value, scores: ir.Value, facts: SsdFacts, nms: Nms
) -> tuple[ir.Value, ...]:
    """The four detection tensors."""
    build = Builder(model.graph, "ssd/classes")
    if facts.rules.has_background:
        scores = build.slice(scores, 2, 1, facts.columns)
    if nms.class_agnostic:
        beaten = build.op("Less", scores, build.along("ReduceMax", scores, [2], keepdims=1))
        scores = build.op("Where", beaten, min(nms.score_threshold, 0.0), scores)
    return append_nms(model, boxes, _shaped(scores, facts.anchors, facts.classes), nms)


def _shaped(value: ir.Value, *sizes: int) -> ir.Value:
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape([BATCH, *sizes])
    return value
