"""This module edits a GraphDef, and works out the constants in it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from converters.tensorflow.wiring import GraphDef, NodeDef, Wiring, operands

PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
_COPIES = ("Identity", "Enter", "Switch", "StopGradient", "PlaceholderWithDefault")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Squeeze": np.squeeze,
    "LogicalNot": np.logical_not,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "Greater": np.greater,
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Select": np.where,
    "SelectV2": np.where,
}
_SMALL = 16


def rewrite(node: NodeDef, op: str, inputs: Iterable[str] = (), **types: int) -> None:
    """Turns a node into another operation, keeping its name."""
    references = list(inputs)
    node.op = op
    node.ClearField("attr")
    node.input[:] = references
    for key, dtype in types.items():
        node.attr[key].type = dtype


def make_constant(node: NodeDef, value: np.ndarray, after: Iterable[str] = ()) -> None:
    tensor = tf.make_tensor_proto(value)
    rewrite(node, "Const", after, dtype=tensor.dtype)
    node.attr["value"].tensor.CopyFrom(tensor)


def add_constant(graph_def: GraphDef, name: str, value: np.ndarray) -> str:
    make_constant(graph_def.node.add(name=name), value)
    return name


def stored_array(constant: NodeDef) -> np.ndarray:
    return np.asarray(tf.make_ndarray(constant.attr["value"].tensor))


def make_placeholder(node: NodeDef, dtype: str, shape: Iterable[int | None] | None) -> None:
    rewrite(node, "Placeholder", dtype=tf.as_dtype(dtype).as_datatype_enum)
    node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())


class GraphIndex(Wiring):
    """This is the wiring of a GraphDef's main graph."""

    def __init__(self, graph_def: GraphDef) -> None:
        super().__init__(graph_def.node)

    def value(self, tensor: str, given: Mapping[str, Any] | None = None) -> Any:
        node = self.node(tensor)
        if given and node.name in given:
            return np.asarray(given[node.name])
        if node.op == "Const":
            size = np.prod([dim.size for dim in node.attr["value"].tensor.tensor_shape.dim])
            return stored_array(node) if size <= _SMALL else None
        if node.op in _COPIES:
            return self.value(node.input[0], given)
        if node.op == "Cast":
            value, dtype = self.value(node.input[0], given), tf.as_dtype(node.attr["DstT"].type)
            return value if value is None else value.astype(dtype.as_numpy_dtype)
        if node.op not in _ARITHMETIC:
            return None
        values = []
        for operand in operands(node):
            values.append(self.value(operand, given))
            if values[-1] is None:
                return None
        return np.asarray(_ARITHMETIC[node.op](*values))


def pruned(graph_def: GraphDef, keep: Iterable[str]) -> GraphDef:
    """A copy with only the nodes and functions that these tensors need, ordered by their wiring."""
    result = tf.compat.v1.GraphDef(versions=graph_def.versions)
    result.node.extend(GraphIndex(graph_def).upstream(keep, lambda node: node.input).values())
    functions = {function.signature.name: function for function in graph_def.library.function}
    called: set[str] = set()
    pending = list(result.node)
    while pending:
        node = pending.pop()
        node.device = ""
        node.attr.pop("_class", None)  # colocation with nodes that may be gone
        references = (f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func))
        for name in (node.op, *references) if functions else ():
            if name in functions and name not in called:
                called.add(name)
                pending += functions[name].node_def
    result.library.function.extend(functions[name] for name in sorted(called))
    return result
