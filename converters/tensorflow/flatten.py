"""This module removes the Transpose ahead of Keras's Flatten, by reordering the next layers' weights.

x ─ Transpose ─ Reshape ─ MatMul(W)    becomes    x ─ Reshape ─ MatMul(W with its rows reordered)

There may be several MatMuls, and ahead of them anything that works on each element alone, such as batch
normalisation and what is left of dropout.
"""

import math

import numpy as np
import onnx_ir as ir

from converters.graph.editing import constant_of
from converters.graph.operators import MATRIX_PRODUCTS

_TO_NHWC = (0, 2, 3, 1)
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Identity", "Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh")

Weights = dict[ir.Value, int]
"""Each weight → its axis that runs along the flattened picture."""


def absorb_flatten_transposes(model: ir.Model) -> None:
    for transpose in [node for node in model.graph if node.op_type == "Transpose"]:
        picture, turned = transpose.inputs[0], transpose.outputs[0]
        if not picture or tuple(transpose.attributes.get_ints("perm", ())) != _TO_NHWC:
            continue
        sizes = [size for size in (picture.shape or ())[1:] if isinstance(size, int)]
        readers = turned.consumers()
        if len(sizes) != 3 or turned.is_graph_output() or [each.op_type for each in readers] != ["Reshape"]:
            continue
        for weight, axis in _weights_behind(readers[0].outputs[0], math.prod(sizes)).items():
            _reorder(weight, axis, *sizes)
            readers[0].replace_input_with(0, picture)
        if not turned.uses():
            model.graph.remove(transpose, safe=True)


def _weights_behind(flat: ir.Value, length: int) -> Weights:
    """Those that depend on the order of `flat`. Empty if anything else does."""
    weights: Weights = {}
    pending = [flat]
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return {}
        for node, position in value.uses():
            others = [each for each in node.inputs if each and each is not value]
            if node.op_type in _ELEMENTWISE:
                found = {each: -1 for each in others if not _is_single(each)}
                pending.append(node.outputs[0])
            elif position == 0 and others and _is_dense(node):
                found = {others[0]: 0}
            else:
                return {}
            if not all(_is_own_weight(weight, axis, length) for weight, axis in found.items()):
                return {}
            weights |= found
    return weights


def _is_single(value: ir.Value) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)


def _is_dense(node: ir.Node) -> bool:
    transposed = any(node.attributes.get_int(flag, 0) for flag in ("transA", "transB"))
    return node.op_type in MATRIX_PRODUCTS and not transposed


def _is_own_weight(weight: ir.Value, axis: int, length: int) -> bool:
    array = constant_of(weight)
    if array is None or not weight.is_initializer() or len(weight.uses()) > 1:
        return False
    return array.ndim in ((2,) if axis == 0 else (1, 2)) and array.shape[axis] == length


def _reorder(weight: ir.Value, axis: int, channels: int, height: int, width: int) -> None:
    order = np.arange(channels * height * width).reshape(height, width, channels).transpose(2, 0, 1)
    assert weight.const_value is not None
    weight.const_value = ir.tensor(weight.const_value.numpy().take(order.ravel(), axis), name=weight.name)
