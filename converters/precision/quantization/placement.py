"""A placement says where a graph is quantized, for the simulation, the Q/DQ graph and the cache alike."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from converters.graph.editing import required
from converters.graph.names import key, name_of
from converters.graph.operators import RESHAPES, op
from converters.graph.structure import ancestors, descendants, sole_reader
from converters.precision.formats.number_format import Form
from converters.precision.quantization.attention import Attention, attention_blocks
from converters.precision.record import Plan
from converters.precision.structure import (
    AVERAGES,
    POINTWISE,
    Layer,
    activations,
    after_swish,
    before_fused_swishes,
    layers,
    rectifies,
)

Edge = tuple[ir.Node, int]

MOVES_VALUES = RESHAPES | {"MaxPool", "GlobalMaxPool", "Concat", "Resize", "Slice", "Split", "Pad"}
"""TensorRT moves a QuantizeLinear up through these."""
BETWEEN_LAYERS = POINTWISE | AVERAGES | MOVES_VALUES
"""What TensorRT can keep quantized between two layers."""
KEEPS_VALUES = RESHAPES | {"Relu", "MaxPool", "Concat"}


@dataclass(frozen=True)
class Placement:
    layers: tuple[Layer, ...]
    """Those that are quantized."""
    edges: tuple[Edge, ...]
    """The node inputs that are rounded."""
    scaled: tuple[ir.Value, ...]
    """The tensors that need a range. In a cache that is also the tensors inside a fused layer."""
    rounded_outputs: tuple[ir.Value, ...] = ()
    attention: tuple[Attention, ...] = ()
    """The blocks whose two products are quantized."""

    @property
    def quantized(self) -> list[str]:
        """The names of the layers and products."""
        products = (name for block in self.attention for name in block.names)
        return [*(layer.name for layer in self.layers), *products]

    @cached_property
    def rounded(self) -> set[ir.Value]:
        """The tensors that `edges` read."""
        return {required(*edge) for edge in self.edges}


def place(graph: ir.Graph, form: Form, in_float: Collection[str]) -> Placement:
    """`in_float` names the layers and joins that must not be quantized."""
    chosen = tuple(layer for layer in layers(graph) if layer.name not in in_float)
    if form == "qdq":
        return _explicit(graph, chosen, in_float)
    return _implicit(graph, chosen, in_float, form)


def range_source(layer: Layer, form: Form) -> ir.Value:
    """The tensor whose range its input is rounded by."""
    return whole_of(layer.input) if form == "cache" else layer.input


def ranges_needed(layer: Layer, form: Form) -> list[str]:
    """The tensors without whose ranges a layer cannot be quantized."""
    ends = (range_source(layer, form), layer.input, after_swish(layer) if form == "cache" else None)
    return [name_of(value) for value in dict.fromkeys(ends) if value]


def place_plan(graph: ir.Graph, plan: Plan) -> Placement:
    """What has no range, as can happen with a user's cache, stays in float."""
    assert plan.form
    needs = {layer.name: ranges_needed(layer, plan.form) for layer in layers(graph)}
    unranged = [name for name, tensors in needs.items() if not plan.ranges.keys() >= set(tensors)]
    for block in attention_blocks(graph) if plan.form == "qdq" else ():
        unranged += block.names * any(name_of(required(*edge)) not in plan.ranges for edge in block.edges)
    whole = place(graph, plan.form, {*plan.in_float, *unranged})
    scaled = (each for each in whole.scaled if plan.form == "qdq" or name_of(whole_of(each)) in plan.ranges)
    return Placement(
        whole.layers,
        tuple(edge for edge in whole.edges if name_of(required(*edge)) in plan.ranges),
        tuple(value for value in scaled if name_of(value) in plan.ranges),
        tuple(value for value in whole.rounded_outputs if name_of(value) in plan.ranges),
        whole.attention,
    )


def _explicit(graph: ir.Graph, chosen: tuple[Layer, ...], in_float: Collection[str]) -> Placement:
    """Q/DQ before each layer, and wherever else its absence would stop TensorRT from fusing."""
    edges: list[Edge] = [(layer.node, 0) for layer in chosen]
    # Only a kernel with at most a rectifier, whose result nothing else needs, would otherwise write float.
    plain = (layer for layer in chosen if not layer.tail or rectifies(layer.tail[-1]) or layer.residual)
    after = (sole_reader(layer.output) for layer in plain if op(layer.node) == "Conv")
    edges += [(node, 0) for node in after if node and op(node) in AVERAGES and key(node) not in in_float]
    rounded = ancestors([required(*edge) for edge in edges], lambda node: op(node) in KEEPS_VALUES)
    # A shortcut must have the type of the result, and may itself be the result of an earlier Add.
    for layer in reversed(chosen):
        if layer.residual and layer.output in rounded and key(layer.residual[0]) not in in_float:
            edges.append(layer.residual)
            rounded.add(required(*layer.residual))
    attention = tuple(block for block in attention_blocks(graph) if set(block.names).isdisjoint(in_float))
    edges += [edge for block in attention for edge in block.edges]
    scaled = tuple(dict.fromkeys(required(*edge) for edge in edges))
    return Placement(chosen, tuple(edges), scaled, attention=attention)


def _implicit(graph: ir.Graph, chosen: tuple[Layer, ...], in_float: Collection[str], form: Form) -> Placement:
    """TensorRT may store any tensor that has a range in the format, unless it is inside a fused kernel."""
    live = activations(graph).values()

    def between(node: ir.Node) -> bool:
        return op(node) in BETWEEN_LAYERS and key(node) not in in_float and node.graph is graph

    inputs, outputs = {layer.input for layer in chosen}, {layer.output for layer in chosen}
    # TensorRT 8.5 has no kernel for an INT8 convolution with a fused SiLU whose result has no range.
    swishes = {result for layer in chosen if form == "cache" and (result := after_swish(layer))}
    joining = descendants(inputs | outputs, between) & ancestors(inputs, between)
    inside = {node.outputs[0] for layer in chosen for node in (layer.node, *layer.tail)} - outputs
    scaled = inputs | outputs | inside | joining | swishes
    if form == "nvdla":  # it has no float
        scaled |= descendants(outputs, between)
    made_here = [node for value in scaled if (node := value.producer()) and between(node)]
    scaled |= {value for node in made_here if scaled & set(node.inputs) for value in node.inputs if value}
    in_float_parts = {
        part for node in graph if key(node) in in_float for part in node.outputs if is_a_view(node)
    }
    scaled = ancestors(scaled - descendants(in_float_parts, is_a_view), is_a_view)
    ordered = tuple(value for value in live if value in scaled)
    inside |= before_fused_swishes(chosen) if form == "cache" else set()
    inside |= {value for value in ordered if is_a_view(value.producer())}
    stored = [
        each for each in ordered if each not in inside and (each in outputs or not within_pointwise(each))
    ]
    edges = tuple((use.node, use.idx) for value in stored for use in value.uses() if use.node.graph is graph)
    return Placement(chosen, edges, ordered, tuple(value for value in stored if value.is_graph_output()))


def is_a_view(node: ir.Node | None) -> bool:
    """TensorRT may read its results in place, as 8.5 does. So in a cache they share the whole's scale."""
    return op(node) in ("Split", "Slice")


def whole_of(value: ir.Value) -> ir.Value:
    """The tensor that this one is a part of, or itself."""
    while (node := value.producer()) and is_a_view(node):
        value = required(node, 0)
    return value


def within_pointwise(value: ir.Value) -> bool:
    """Whether the tensor lies inside a chain of nodes that TensorRT makes one kernel of."""
    return op(value.producer()) in POINTWISE and op(sole_reader(value)) in POINTWISE
