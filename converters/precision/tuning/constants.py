"""Replaces a node's constant inputs without touching the nodes that share them."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import unique_name
from converters.precision.structure import key, name_of


def set_constant(node: ir.Node, index: int, values: np.ndarray, taken: set[str]) -> None:
    """Gives a node new values for a constant input. Other nodes that share the constant keep the old."""
    old = node.inputs[index] if index < len(node.inputs) else None
    if old is None or not old.is_initializer() or len(old.uses()) > 1 or old.is_graph_output():
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, initializer(node, f"constant{index}", values, taken))
        drop_if_unused(old)
    else:
        old.const_value, old.shape = ir.tensor(values, name=old.name), ir.Shape(values.shape)


def initializer(beside: ir.Node, hint: str, values: np.ndarray, taken: set[str]) -> ir.Value:
    assert beside.graph is not None
    tensor = ir.tensor(values, name=unique_name(f"{key(beside)}/{hint}", taken))
    value = ir.val(tensor.name, tensor.dtype, values.shape, const_value=tensor)
    beside.graph.register_initializer(value)
    return value


def drop_if_unused(constant: ir.Value | None) -> None:
    if constant is None or constant.graph is None or constant.uses() or constant.is_graph_output():
        return
    if node := constant.producer():
        constant.graph.remove(node)
    elif not constant.is_graph_input():
        del constant.graph.initializers[name_of(constant)]
