"""This module adds initializers, and replaces a node's constant inputs without touching those of others."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import input_of, set_input, unique_name
from converters.graph.names import key, name_of
from converters.graph.structure import is_used


def add_initializer(graph: ir.Graph, name: str, values: np.ndarray) -> ir.Value:
    tensor = ir.tensor(values, name=name)
    value = ir.val(name, tensor.dtype, values.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def initializer(beside: ir.Node, hint: str, values: np.ndarray, taken: set[str]) -> ir.Value:
    """A new initializer in a node's graph, named after the node."""
    assert beside.graph is not None
    return add_initializer(beside.graph, unique_name(f"{key(beside)}/{hint}", taken), values)


def set_constant(node: ir.Node, index: int, values: np.ndarray, taken: set[str]) -> None:
    """Gives a node new values for a constant input. Other nodes that share the constant keep the old."""
    old = input_of(node, index)
    if old is None or not old.is_initializer() or len(old.uses()) > 1 or old.is_graph_output():
        set_input(node, index, initializer(node, f"constant{index}", values, taken))
        drop_if_unused(old)
    else:
        old.const_value, old.shape = ir.tensor(values, name=old.name), ir.Shape(values.shape)


def drop_if_unused(constant: ir.Value | None) -> None:
    if constant is None or constant.graph is None or is_used(constant):
        return
    if node := constant.producer():
        constant.graph.remove(node)
    elif not constant.is_graph_input():
        del constant.graph.initializers[name_of(constant)]
