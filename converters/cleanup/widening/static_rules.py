"""These rules rewrite the operators of a model whose ranges were calibrated: Q/DQ, and QLinear operators."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from converters.cleanup.widening.dequantizer import Dequantizer
from converters.cleanup.widening.grid import Grid
from converters.errors import Unsupported
from converters.graph.editing import input_of, required, settings_of
from converters.graph.shapes import rank_of

Results = Sequence[ir.Value]
Rule = Callable[[Dequantizer, ir.Node], Results]
"""A rule gives what replaces a node's results."""


def _quantize(d: Dequantizer, node: ir.Node) -> Results:
    return [d.quantized(node, required(node), d.grid(node, 1, axis=node.attributes.get_int("axis", 1)))]


def _dequantize(d: Dequantizer, node: ir.Node) -> Results:
    dynamic = d.dynamic.get(required(node))
    if dynamic and (dynamic.scale, dynamic.zero) == tuple(node.inputs[1:]):
        return [d.build.op("Identity", dynamic.real)]
    real = d.operand(node, 0, node.attributes.get_int("axis", 1))
    return [real if d.fixed(real) is not None else d.build.op("Identity", real)]


def _bias(d: Dequantizer, node: ir.Node, index: int, alpha: float = 1.0) -> ir.Value | None:
    """An int32 bias is on the scale of the products that it is added to."""
    if (given := input_of(node, index)) is None:
        return None
    scale = d.grid(node, 1).scale.ravel() * d.grid(node, 4).scale.ravel() * alpha
    return d.real(given, Grid(scale, np.zeros((), np.int32), -1))


def _layer(d: Dequantizer, node: ir.Node, x: ir.Value, *others: ir.Value | None) -> ir.Value:
    """The float operator of the same name, which takes the channels first."""
    kind, settings = node.op_type.removeprefix("QLinear"), settings_of(node, "channels_last", "opset")
    if not node.attributes.get_int("channels_last"):
        return d.build.op(kind, x, *others, **settings)
    rank = rank_of(required(node)) or 2 + len(node.attributes.get_ints("kernel_shape") or (1, 1))
    x = d.build.op("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])
    return d.build.op("Transpose", d.build.op(kind, x, *others, **settings), perm=[0, *range(2, rank), 1])


def _conv(d: Dequantizer, node: ir.Node) -> Results:
    real = _layer(d, node, d.operand(node, 0), d.operand(node, 3, axis=0), _bias(d, node, 8))
    return [d.quantized(node, real, d.grid(node, 6))]


def _binary(d: Dequantizer, node: ir.Node) -> Results:
    real = _layer(d, node, d.operand(node, 0, axis=-2), d.operand(node, 3, axis=-1))
    return [d.quantized(node, real, _result_grid(d, node, 6))]


def _unary(d: Dequantizer, node: ir.Node) -> Results:
    # ONNX Runtime's Softmax divides by a whole number of levels, and so is less exact.
    steps = 1.5 if node.op_type == "QLinearSoftmax" else 0.5
    return [d.quantized(node, _layer(d, node, d.operand(node, 0)), _result_grid(d, node, 3), steps)]


def _result_grid(d: Dequantizer, node: ir.Node, scale_at: int) -> Grid:
    """A zero point that is left out has the type of the input."""
    grid = d.grid(node, scale_at)
    if input_of(node, scale_at + 1) is not None:
        return grid
    if (dtype := required(node).dtype) is None:
        raise Unsupported("has a result of unknown type")
    return Grid(grid.scale, np.zeros((), dtype.numpy()))


def _gemm(d: Dequantizer, node: ir.Node) -> Results:
    weights = d.operand(node, 3, axis=0 if node.attributes.get_int("transB") else 1)
    bias = _bias(d, node, 6, node.attributes.get_float("alpha", 1.0))
    real = d.build.op("Gemm", d.operand(node, 0), weights, bias, **settings_of(node))
    return [real if input_of(node, 7) is None else d.quantized(node, real, d.grid(node, 7))]


def _concat(d: Dequantizer, node: ir.Node) -> Results:
    parts = [d.operand(node, index) for index in range(2, len(node.inputs), 3)]
    return [d.quantized(node, _layer(d, node, *parts), d.grid(node, 0))]


def _where(d: Dequantizer, node: ir.Node) -> Results:
    real = d.build.op("Where", required(node), d.operand(node, 1), d.operand(node, 4))
    return [d.quantized(node, real, d.grid(node, 7))]


_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
STATIC_RULES: dict[str, Rule] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "QLinearConv": _conv,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    **dict.fromkeys(("QLinearMatMul", "QLinearAdd", "QLinearMul"), _binary),
    **dict.fromkeys((f"QLinear{name}" for name in _UNARY), _unary),
}
