"""This module says what tensors and nodes are called, and finds tensors by name."""

import onnx_ir as ir


def name_of(value: ir.Value) -> str:
    return value.name or ""


def key(node: ir.Node) -> str:
    """The name of a node's first output, which unlike a node's own name is unique and survives lowering."""
    return next((value.name for value in node.outputs if value.name), "")


def label(node: ir.Node) -> str:
    """A node's name in messages. Exporters leave some nodes unnamed; their first output names them then."""
    return node.name or key(node) or node.op_type


def tensors_of(model: ir.Model) -> dict[str, ir.Value]:
    """The main graph's inputs, initializers and results, by name."""
    graph = model.graph
    results = (value for node in graph for value in node.outputs)
    return {
        value.name: value for value in (*graph.inputs, *graph.initializers.values(), *results) if value.name
    }
