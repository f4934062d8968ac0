"""This module makes a graph compute in float32 what it computes in another float type."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, replace_output
from converters.graph.names import values_in

FLOAT = ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type")


def to_float32(model: ir.Model, old: ir.DataType) -> tuple[list[ir.Node], int]:
    """In place, inputs and outputs included. Returns the nodes that changed, and how many tensors did."""
    nodes, tensors = [], 0
    for graph in model.graphs():
        nodes += [node for node in graph if _retype_attributes(node, old)]
        for value in values_in(graph):
            if value.const_value is not None and value.const_value.dtype == old:
                value.const_value = ir.tensor(as_float32(value.const_value.numpy()), name=value.name)
            if value.dtype == old:
                value.type = _retyped(value.type)
                tensors += 1
    return nodes, tensors


def widen_inside(model: ir.Model, old: ir.DataType) -> bool:
    """`to_float32`, but inputs and outputs keep their type, behind casts. Says whether anything had it."""
    graph = model.graph
    inputs = [value for value in graph.inputs if value.dtype == old and not value.is_initializer()]
    outputs = [value for value in graph.outputs if value.dtype == old and value not in inputs]
    changed = any(to_float32(model, old))
    build = Builder(graph, old.name.lower())
    for value in inputs:
        if readers := value.uses():
            wide = build.at(graph[0], value.name).cast(value, FLOAT)
            for node, index in readers:
                node.replace_input_with(index, wide)
        value.dtype = old
    for value in outputs:
        replace_output(value, build.cast(value, old))
    return changed


def _retyped(old: ir.TypeProtocol | None) -> ir.TypeProtocol:
    if isinstance(old, ir.SequenceType | ir.OptionalType):
        return type(old)(_retyped(old.elem_type))
    return ir.TensorType(FLOAT)


def _retype_attributes(node: ir.Node, old: ir.DataType) -> bool:
    changed = False
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == old:
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(as_float32(attribute.as_tensor().numpy())))
        elif not node.domain and name in _TYPE_ATTRIBUTES and attribute.value == old:
            node.attributes[name] = ir.AttrInt64(name, int(FLOAT))
        else:
            continue
        changed = True
    return changed


def as_float32(array: np.ndarray) -> np.ndarray:
    """Finite numbers stay finite: a mask of -1e300 must not turn 0 × mask into NaN."""
    largest = np.finfo(np.float32).max
    return np.where(np.isfinite(array), np.clip(array.astype(np.float64), -largest, largest), array).astype(
        np.float32
    )
