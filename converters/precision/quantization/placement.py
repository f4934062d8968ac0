"""Where a graph computes in INT8: one answer for the simulation, the Q/DQ graph and the cache."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from converters.graph.editing import required
from converters.precision.formats.scalings import scaled_by_channel
from converters.precision.quantization.exclusions import clipped_below_zero
from converters.precision.record import Plan
from converters.precision.structure import (
    AVERAGES,
    POINTWISE,
    RESHAPES,
    Layer,
    activations,
    downstream,
    key,
    layers,
    name_of,
    op,
    readers,
    sole_reader,
    upstream,
)

Edge = tuple[ir.Node, int]

# What TensorRT can run in INT8 between two layers.
_BETWEEN = (
    POINTWISE
    | RESHAPES
    | AVERAGES
    | {"MaxPool", "GlobalMaxPool", "Concat", "Resize", "Slice", "Split", "Pad"}
)
KEEPS_VALUES = RESHAPES | {"Relu", "MaxPool", "Concat"}
# Of a joined range this many times its own, a tensor would keep four levels.
_UNLIKE = 32
AFTER_A_CLIP = "reads a Clip with a negative minimum"


@dataclass(frozen=True)
class Placement:
    layers: tuple[Layer, ...]
    """Those that compute in INT8."""
    edges: tuple[Edge, ...]
    """The node inputs that are rounded to INT8."""
    scaled: tuple[ir.Value, ...]
    """The tensors that need a range. In a cache that is also the tensors inside a fused layer."""
    rounded_outputs: tuple[ir.Value, ...] = ()


def place(graph: ir.Graph, form: str, in_float: Collection[str]) -> Placement:
    """`in_float` names the layers and joins that must not compute in INT8."""
    chosen = tuple(layer for layer in layers(graph) if layer.name not in in_float)
    if form == "qdq":
        return _explicit(graph, chosen, in_float)
    return _implicit(graph, chosen, in_float, all_of_it=form == "nvdla")


def place_plan(graph: ir.Graph, plan: Plan) -> Placement:
    """What has no range, as can happen with a user's cache, stays in float."""
    assert plan.form
    unranged = [layer.name for layer in layers(graph) if name_of(layer.input) not in plan.ranges]
    whole = place(graph, plan.form, {*plan.in_float, *unranged})
    return Placement(
        whole.layers,
        tuple(edge for edge in whole.edges if name_of(required(*edge)) in plan.ranges),
        tuple(value for value in whole.scaled if name_of(value) in plan.ranges),
        tuple(value for value in whole.rounded_outputs if name_of(value) in plan.ranges),
    )


def _explicit(graph: ir.Graph, chosen: tuple[Layer, ...], in_float: Collection[str]) -> Placement:
    """Q/DQ before each layer, and wherever else its absence would stop TensorRT from fusing."""
    edges: list[Edge] = [(layer.node, 0) for layer in chosen]
    for layer in chosen:
        if op(layer.node) == "Conv":
            edges += [
                (node, 0)
                for node in readers(layer.output)
                if _pools(node, graph) and key(node) not in in_float
            ]
    rounded = upstream([required(*edge) for edge in edges], lambda node: op(node) in KEEPS_VALUES)
    # A shortcut must have the type of the result, and may itself be the result of an earlier Add.
    for layer in reversed(chosen):
        if layer.residual and layer.output in rounded and key(layer.residual[0]) not in in_float:
            edges.append(layer.residual)
            rounded.add(required(*layer.residual))
    return Placement(chosen, tuple(edges), tuple(dict.fromkeys(required(*edge) for edge in edges)))


def _implicit(
    graph: ir.Graph, chosen: tuple[Layer, ...], in_float: Collection[str], all_of_it: bool
) -> Placement:
    """TensorRT may store any tensor that has a range as INT8, unless it is inside a fused kernel."""
    live = activations(graph).values()

    def between(node: ir.Node) -> bool:
        return op(node) in _BETWEEN and key(node) not in in_float and node.graph is graph

    inputs, outputs = {layer.input for layer in chosen}, {layer.output for layer in chosen}
    joining = downstream(inputs | outputs, between) & upstream(inputs, between)
    inside = {node.outputs[0] for layer in chosen for node in (layer.node, *layer.tail)} - outputs
    scaled = inputs | outputs | inside | joining
    if all_of_it:
        scaled |= downstream(outputs, between)
    made_here = [node for value in scaled if (node := value.producer()) and between(node)]
    scaled |= {value for node in made_here if _reads_any(node, scaled) for value in node.inputs if value}
    ordered = tuple(value for value in live if value in scaled)
    stored = [value for value in ordered if value not in inside and not _within_pointwise(value, outputs)]
    edges = tuple((use.node, use.idx) for value in stored for use in value.uses() if use.node.graph is graph)
    return Placement(chosen, edges, ordered, tuple(value for value in stored if value.is_graph_output()))


def _reads_any(node: ir.Node, values: set[ir.Value]) -> bool:
    return any(value in values for value in node.inputs)


def _pools(node: ir.Node, graph: ir.Graph) -> bool:
    return op(node) in AVERAGES and node.graph is graph


def _within_pointwise(value: ir.Value, layer_outputs: set[ir.Value]) -> bool:
    pointwise = op(value.producer()) in POINTWISE and op(sole_reader(value)) in POINTWISE
    return pointwise and value not in layer_outputs


def shared_ranges(
    graph: ir.Graph, ranges: Mapping[str, float], scaled: Collection[ir.Value]
) -> dict[str, float]:
    """A tensor that is only passed on takes the range of what it becomes, which spares a rescaling."""
    shared = dict(ranges)
    for node in reversed(graph):
        if op(node) in KEEPS_VALUES and node.outputs[0] in scaled and key(node) in shared:
            for value in node.inputs:
                if value is not None and name_of(value) in shared and sole_reader(value) is node:
                    shared[name_of(value)] = shared[key(node)]
    return shared


def float_by_rule(
    graph: ir.Graph, form: str, peaks: Mapping[str, float], macs: Mapping[str, int]
) -> dict[str, str]:
    """The layers and joins that never compute in INT8, each with the reason."""
    if form == "nvdla":
        return {}
    kept = {key(node): "joins unlike ranges" for node in graph if _joins_unlike(node, peaks)}
    joined = downstream([node.outputs[0] for node in graph if key(node) in kept], _only_moves)
    odds = downstream([node.outputs[0] for node in graph if op(node) == "Softmax"], _only_moves)
    found = layers(graph)
    feeding = upstream([layer.input for layer in found], lambda node: True)
    for layer in found:
        last = layer.output not in feeding
        if layer.input in joined:
            kept[layer.name] = "reads a tensor that joins unlike ranges"
        elif layer.input in odds and last:
            kept[layer.name] = "decodes boxes"
        elif form == "qdq" and op(layer.node) == "ConvTranspose" and layer.groups > 1:
            kept[layer.name] = "a grouped deconvolution has no axis of output channels"
        elif op(layer.node) in ("Gemm", "MatMul") and last and macs[layer.name] < sum(macs.values()) / 100:
            kept[layer.name] = "a final matrix product too small to gain from INT8"
    if form == "qdq":
        clipped, scaled = clipped_below_zero(graph), scaled_by_channel(graph)
        for node, index in _explicit(graph, tuple(found), ()).edges:
            if required(node, index) in clipped:
                kept.setdefault(key(node), AFTER_A_CLIP)
            elif required(node, index) in scaled:
                kept.setdefault(key(node), "reads a Mul by channel, which TensorRT 8.5 cannot quantize")
    return kept


def _only_moves(node: ir.Node) -> bool:
    return op(node) in RESHAPES


def _joins_unlike(node: ir.Node, peaks: Mapping[str, float]) -> bool:
    if op(node) != "Concat":
        return False
    joined = [peak for value in node.inputs if value and (peak := peaks.get(name_of(value)))]
    return bool(joined) and max(joined) > _UNLIKE * min(joined)
