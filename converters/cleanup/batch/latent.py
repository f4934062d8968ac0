"""Finds mixing that generated inputs may never show, such as `x / max(x.max(), 20)` or `if x.mean() > 5`.

The proof compares results, so it is blind to what only some pictures set off. These go by structure.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from converters.cleanup.runs import batched_feeds
from converters.cleanup.state import State
from converters.evaluate.runtime import Arrays
from converters.graph.editing import Builder, integers, required
from converters.graph.shapes import infer_shapes
from converters.graph.structure import downstream, stops_on
from converters.heads.nms.suppression import is_nms_loop

DECIDES = "decides by the image's values, once for the whole batch"

_DEFAULT_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "CumSum", "Gather"), 0),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"), -1),
}


def decides(node: ir.Node, from_values: set[ir.Value]) -> bool:
    """Whether the node is an If or a Loop whose course depends on these tensors."""
    if node.op_type == "Loop":
        return not is_nms_loop(node) and stops_on(node, from_values)
    return node.op_type == "If" and required(node) in from_values


def across_images(state: State) -> ir.Node | None:
    """The first node that works along an axis which grows with the batch, in a graph that runs on two."""
    feeds = [batched_feeds([state.runs[0]] * count, state.interface) for count in (1, 2)]
    return along_growing_axis(state, feeds)


def along_growing_axis(state: State, feeds: Sequence[Arrays]) -> ir.Node | None:
    """The first node that works along an axis whose size differs between these two sets of feeds."""
    if not any(map(_works_along_axes, state.graph)):
        return None
    measured = state.fork()
    graph = measured.graph
    from_values = downstream(graph, graph.inputs, values_only=True)
    infer_shapes(measured.model)
    nodes = [node for node in graph if _works_along_axes(node) and required(node) in from_values]
    if not (nodes := list(filter(_may_grow, nodes))):
        return None
    build, outputs = Builder(graph, "measure"), set(graph.outputs)
    ends = [[build.op("Shape", value) for value in (required(node), node.outputs[0])] for node in nodes]
    seen = measured.observe([size for pair in ends for size in pair], feeds)
    for node, pair in zip(nodes, ends, strict=True):
        read, given = ([arrays[size.name or ""] for arrays in seen] for size in pair)
        if _mixes(node, read, given) and outputs & downstream(graph, node.outputs, values_only=True):
            return node
    return None


def _mixes(node: ir.Node, read: list[np.ndarray], given: list[np.ndarray]) -> bool:
    """From the shapes that the node reads and gives, for the smaller feeds and the larger."""
    one, two = read
    if len(one) != len(two) or all(one[axis] == two[axis] for axis in _axes(node, len(one))):
        return False
    # A pick along such an axis is sound if it takes from all of it, so that its result grows too.
    return node.op_type not in ("Gather", "Slice") or 0 < given[0].prod() == given[1].prod()


def _works_along_axes(node: ir.Node) -> bool:
    return not node.domain and (node.op_type.startswith(("Reduce", "Slice")) or node.op_type in _DEFAULT_AXIS)


def _may_grow(node: ir.Node) -> bool:
    shape = required(node).shape
    return shape is None or not all(isinstance(shape[axis], int) for axis in _axes(node, len(shape)))


def _axes(node: ir.Node, rank: int) -> Sequence[int]:
    if node.op_type == "Slice":
        return integers(node, "axes", 3) or range(rank)
    if node.op_type == "CumSum":
        return integers(node, "axis", 1) or ()
    if node.op_type in _DEFAULT_AXIS:
        return [node.attributes.get_int("axis", _DEFAULT_AXIS[node.op_type])] if rank else ()
    axes = integers(node, "axes", 1)
    computed = axes is None and len(node.inputs) > 1 and node.inputs[1] is not None
    return axes or (() if computed or node.attributes.get_int("noop_with_empty_axes") else range(rank))
