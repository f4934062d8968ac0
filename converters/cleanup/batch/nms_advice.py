"""This module says how to get past ONNX's NonMaxSuppression, which has no fixed size and which RTX lacks."""

import json

import onnx_ir as ir

from converters.cleanup.state import State
from converters.graph.editing import constant_of, input_of, required
from converters.graph.structure import downstream, ragged
from converters.heads.nms.rules import TOPK_LIMIT

_START = "To replace the model's NonMaxSuppression by an NMS of fixed size, which every target has,"


def nms_advice(state: State) -> str:
    """The config that cuts the node off and appends Enginery's NMS. Empty for a graph with no such node."""
    graph = state.graph
    nodes = [node for node in graph.all_nodes() if node.op_type == "NonMaxSuppression"]
    if not nodes:
        return ""
    if state.has_other_axes:
        return "Give the inputs' sizes as numbers under `inputs`, so that the NMS can get a fixed size."
    node, start = nodes[0], _START
    if state.interface.framework != "onnx":  # only there does `outputs` take the names of ONNX tensors
        start += " take its exported.onnx as the `source`, and"
    if len(nodes) > 1 or node.graph is not graph or not _reads_the_whole_head(graph, node):
        return (
            f"{start} name the head's boxes and scores in `outputs`, from before any threshold, choice of "
            "class or offset by class, and add `detection`."
        )
    centred = node.attributes.get_int("center_point_box", 0)
    keys = {"head": "boxes_scores", "background": "none"} | ({"boxes": "xywh"} if centred else {})
    keys["score"] = "0"  # a node with no threshold keeps every box
    for key, index, limit in (("score", 4, 1), ("iou", 3, 1), ("max", 2, TOPK_LIMIT)):
        if (given := constant_of(input_of(node, index))) is not None and 0 < given.item() <= limit:
            keys[key] = f"{given.item():g}"
    outputs = json.dumps([required(node, index).name for index in (0, 1)])
    detection = ", ".join(f"{key}: {value}" for key, value in keys.items())
    order = "" if centred else " Add `boxes: yxyx` if y comes first, as in TensorFlow."
    return (
        f"{start} set `outputs: {outputs}` and `detection: {{{detection}}}`. "
        f"`max` limits the boxes of all classes together.{order}"
    )


def _reads_the_whole_head(graph: ir.Graph, node: ir.Node) -> bool:
    """Exporters often pick rows first, or shift each box by its class so that one NMS serves them all."""
    picks = [other.outputs[-1] for other in graph if other.op_type in ("ArgMax", "TopK")]
    return (downstream(graph, picks) | ragged(graph)).isdisjoint(node.inputs[:2])
