"""This module says what tensors and nodes are called, and finds tensors by name."""

from collections.abc import Iterable

import onnx_ir as ir


def name_of(value: ir.Value) -> str:
    return value.name or ""


def key(node: ir.Node) -> str:
    """The name of a node's first output, which unlike a node's own name is unique and survives lowering."""
    return next((value.name for value in node.outputs if value.name), "")


def label(node: ir.Node) -> str:
    """A node's name in messages. Exporters leave some nodes unnamed; their first output names them then."""
    return node.name or key(node) or node.op_type


def results_of(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs]


def values_in(graph: ir.Graph) -> list[ir.Value]:
    """A graph's inputs, initializers and results, without those of its subgraphs."""
    return [*graph.inputs, *graph.initializers.values(), *results_of(graph)]


def tensors_of(model: ir.Model) -> dict[str, ir.Value]:
    """The main graph's tensors, by name."""
    return {value.name: value for value in values_in(model.graph) if value.name}
