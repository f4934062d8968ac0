"""These rules rewrite the operators of a model that has quantized weights, and measures ranges as it runs."""

import numpy as np
import onnx_ir as ir

from converters.cleanup.widening.dequantizer import FLOAT, UINT8, Dequantizer, Dynamic
from converters.cleanup.widening.grid import Grid
from converters.cleanup.widening.proof import Rounding
from converters.cleanup.widening.static_rules import Results, Rule
from converters.errors import Unsupported
from converters.graph.editing import Builder, input_of, replace_value, required, settings_of
from converters.graph.names import key, name_of, tensors_of
from converters.graph.operators import op

_RECURRENT_DRIFT = 0.1
"""An LSTM rounds its state inside the node, where no check can follow it."""


def _dynamic_quantize(d: Dequantizer, node: ir.Node) -> Results:
    build, x = d.build, required(node)
    real = build.op("Identity", x)
    levels, *grid = map(name_of, node.outputs)
    d.roundings.append(Rounding(real, levels, (grid[0], grid[1])))
    low = build.op("Min", build.op("ReduceMin", x, keepdims=0), 0.0)
    span = build.op("Sub", build.op("Max", build.op("ReduceMax", x, keepdims=0), 0.0), low)
    scale = build.op("Where", build.op("Greater", span, 0.0), build.op("Div", span, 255.0), 1.0)
    zero = d.levels(build.op("Neg", low), scale, 0.0, (0, 255), UINT8)
    result = d.levels(real, scale, build.cast(zero, FLOAT), (0, 255), UINT8)
    d.dynamic[result] = Dynamic(real, scale, zero)
    return [result, scale, zero]


def _only_reader(value: ir.Value, kind: str) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and op(readers[0]) == kind else None


def _factors(value: ir.Value, d: Dequantizer) -> list[ir.Value]:
    node = value.producer()
    if node is None or op(node) != "Mul" or d.fixed(value) is not None:
        return [value]
    return [factor for index in (0, 1) for factor in _factors(required(node, index), d)]


def _centred(d: Dequantizer, node: ir.Node, index: int, scale: np.ndarray | None = None) -> ir.Value:
    """A factor of ConvInteger or MatMulInteger, less its zero point. A constant one is also scaled."""
    levels, given = required(node, index), input_of(node, index + 2)
    zero = np.zeros(()) if given is None else d.fixed(given)
    axis = index - 2 if node.op_type == "MatMulInteger" else 1 - index
    if zero is not None and (constant := d.fixed(levels)) is not None:
        return d.build.constant(Grid(np.ones(()) if scale is None else scale, zero, axis).real(constant))
    result = d.build.cast(levels, FLOAT)
    if zero is None and given is not None:
        return d.build.op("Sub", result, d.build.cast(given, FLOAT))
    assert zero is not None
    return d.build.op(
        "Sub", result, np.float32(zero.reshape(-1, 1) if zero.size > 1 and axis == -2 else zero)
    )


def _integer_product(d: Dequantizer, node: ir.Node) -> Results:
    """DynamicQuantizeLinear ─ ConvInteger ─ Cast ─ Mul(both scales)     →     Conv

    In any other setting the integers themselves are computed, in floats.
    """
    build, kind = d.build, node.op_type.removesuffix("Integer")
    cast = _only_reader(node.outputs[0], "Cast")
    scaling = cast and _only_reader(cast.outputs[0], "Mul")
    if cast and scaling and cast.attributes.get_int("to") == FLOAT:
        factors = [f for value in filter(None, scaling.inputs) for f in _factors(value, d)]
        factors.remove(cast.outputs[0])
        operands: list[ir.Value | None] = [None, None]
        for index in (0, 1):
            dynamic = d.dynamic.get(required(node, index))
            if dynamic and dynamic.scale in factors and input_of(node, index + 2) is dynamic.zero:
                factors.remove(dynamic.scale)
                operands[index] = dynamic.real
        constants = [constant for factor in factors if (constant := d.fixed(factor)) is not None]
        if len(constants) == len(factors):
            scale = np.asarray(np.prod(np.broadcast_arrays(*constants, 1), axis=0), np.float32)
            by_column = kind == "MatMul" and scale.ndim == 1
            folds = d.fixed(node.inputs[1]) is not None and (
                by_column or (scale.size == 1 and scale.ndim < 2)
            )
            left = operands[0] or _centred(d, node, 0)
            right = operands[1] or _centred(d, node, 1, scale if folds else None)
            real = build.op(kind, left, right, **settings_of(node))
            replace_value(
                scaling.outputs[0], real if folds or not constants else build.op("Mul", real, scale)
            )
            if node.outputs[0].is_graph_output() is cast.outputs[0].is_graph_output() is False:
                return []
    product = build.op(kind, _centred(d, node, 0), _centred(d, node, 1), **settings_of(node))
    return [build.cast(build.op("Round", product), ir.DataType.INT32)]


def _activation(d: Dequantizer, node: ir.Node, scale_at: int, zero_at: int) -> ir.Value:
    dynamic = d.dynamic.get(required(node))
    if dynamic and (dynamic.scale, dynamic.zero) == (input_of(node, scale_at), input_of(node, zero_at)):
        return dynamic.real
    return d.real(required(node), d.grid(node, scale_at, zero_at))


def _affine(d: Dequantizer, x: ir.Value, weights: ir.Value, bias: ir.Value | None) -> Results:
    product = d.build.op("MatMul", x, weights)
    return [product if bias is None else d.build.op("Add", product, bias)]


def _product_to_float(d: Dequantizer, node: ir.Node) -> Results:
    weights = d.real(required(node, 1), d.grid(node, 3, 5, axis=-1))
    return _affine(d, _activation(d, node, 2, 4), weights, input_of(node, 6))


def _dynamic_product(d: Dequantizer, node: ir.Node) -> Results:
    """The node rounds its input unseen, so the quantized model gets a node that does the same in the open."""
    weights, real = d.operand(node, 1, axis=-1), d.build.op("Identity", required(node))
    twin = tensors_of(d.source)[key(node)].producer()
    assert twin is not None
    beside = Builder(d.source.graph, f"{key(node)}/input", before=twin)
    levels, scale, zero = map(
        name_of, beside.node("DynamicQuantizeLinear", twin.inputs[0], outputs=3).outputs
    )
    d.roundings.append(Rounding(real, levels, (scale, zero)))
    return _affine(d, real, weights, input_of(node, 4))


def _attention(d: Dequantizer, node: ir.Node) -> Results:
    if input_of(node, 8) is not None:
        raise Unsupported("has a cache")
    weights = d.real(required(node, 1), d.grid(node, 4, 7, axis=-1))
    inputs = (_activation(d, node, 3, 6), weights, input_of(node, 2), input_of(node, 5))
    return [d.build.op("Attention", *inputs, domain=node.domain, **settings_of(node))]


def _lstm(d: Dequantizer, node: ir.Node) -> Results:
    """Its weights are transposed, and have a scale for each direction, or for each gate's unit in that."""

    def weights(index: int, scale_at: int) -> np.ndarray:
        grid, levels = d.grid(node, scale_at), d.fixed(node.inputs[index])
        if levels is None:
            raise Unsupported("computes its weights")
        scale, zero = (
            array.reshape(len(array) if array.ndim else 1, 1, -1) for array in (grid.scale, grid.zero)
        )
        return np.ascontiguousarray(Grid(scale, zero).real(levels).transpose(0, 2, 1))

    inputs = (required(node), weights(1, 8), weights(2, 10), *node.inputs[3:8])
    results = d.build.node("LSTM", *inputs, outputs=len(node.outputs), **settings_of(node)).outputs
    used = [(old, new) for old, new in zip(node.outputs, results, strict=True) if old.name]
    d.roundings += [Rounding(new, name_of(old), None, share=_RECURRENT_DRIFT) for old, new in used]
    return [d.build.op("Identity", result) for result in results]


def _product_of_few_bits(d: Dequantizer, node: ir.Node) -> Results:
    """Each row of the weights is packed, low bits first, in blocks that have a scale of their own."""
    depth, width, bits, block = (
        node.attributes.get_int(name, 4) for name in ("K", "N", "bits", "block_size")
    )
    packed, scale, zero = (d.fixed(input_of(node, index)) for index in (1, 2, 3))
    if packed is None or scale is None or input_of(node, 4) or (zero is None and input_of(node, 3)):
        raise Unsupported("computes or reorders its weights")

    def unpacked(array: np.ndarray) -> np.ndarray:
        fields = array.reshape(width, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
        return fields.reshape(width, -1)

    scale = scale.reshape(width, -1)
    if zero is None:
        zero = np.full(scale.shape, 1 << bits - 1)
    zero = (unpacked(zero) if zero.dtype == np.uint8 else zero.reshape(width, -1))[:, : scale.shape[1]]
    weights = Grid(scale, zero, 1, block).real(unpacked(packed)[:, :depth])
    twin = tensors_of(d.source)[key(node)].producer()
    assert twin is not None
    twin.attributes.pop("accuracy_level", None)  # it only permits the runtime to round the input
    return _affine(d, required(node), d.build.constant(weights.T.copy()), input_of(node, 5))


DYNAMIC_RULES: dict[str, Rule] = {
    "DynamicQuantizeLinear": _dynamic_quantize,
    "ConvInteger": _integer_product,
    "MatMulInteger": _integer_product,
    "MatMulIntegerToFloat": _product_to_float,
    "DynamicQuantizeMatMul": _dynamic_product,
    "QAttention": _attention,
    "DynamicQuantizeLSTM": _lstm,
    "MatMulNBits": _product_of_few_bits,
}
