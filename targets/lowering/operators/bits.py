"""These lowerings write operators on the bits of signed integers with division, since TensorRT has none.

A negative number has the bits of -1 - x inverted, and that is never negative. Before 10.0 TensorRT computes
int64 in 32 bits, so the higher bits are left out.
"""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from targets.lowering.rewrite import Results, like, lowers

T = ir.DataType
_SIGNED = (T.INT32, T.INT64)
_LEAST_ONES = {"BitwiseAnd": 2, "BitwiseOr": 1}


def _inverted(build: Builder, x: ir.Value, typed: ir.Value, where: ir.Value) -> ir.Value:
    return build.op("Where", where, build.op("Sub", like(typed, -1), x), x)


@lowers("BitwiseNot")
def _not(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    return [build.op("Sub", like(x, -1), x)] if x.dtype in _SIGNED else None


def _combined(build: Builder, node: ir.Node, width: int) -> Results:
    x, other = filter(None, node.inputs)
    if x.dtype not in _SIGNED:
        return None
    powers, zero, one = like(x, 2 ** np.arange(min(width, x.dtype.bitwidth) - 1)), like(x, 0), like(x, 1)

    def bits(value: ir.Value) -> ir.Value:
        """Along a new last axis, with the sign at its end."""
        value = build.along("Unsqueeze", value, [-1])
        is_negative = build.op("Less", value, zero)
        shifted = build.op("Div", _inverted(build, value, x, is_negative), powers)
        plain = build.remainder(shifted, build.constant(like(x, 2)))
        own = build.op("Where", is_negative, build.op("Sub", one, plain), plain)
        return build.op("Concat", own, build.op("Where", is_negative, one, zero), axis=-1)

    ones = build.op("Add", bits(x), bits(other))
    least = _LEAST_ONES.get(node.op_type)
    is_set = build.op("Greater", ones, like(x, least - 1)) if least else build.op("Equal", ones, one)
    terms = build.op("Where", is_set, like(x, np.append(powers, -2 * int(powers[-1]))), zero)
    # In halves, since a reduction may add its integers as floats.
    for half in 2 ** np.arange(len(powers).bit_length())[::-1]:
        terms = build.op("Add", *(build.slice(terms, -1, int(at), int(at + half)) for at in (0, half)))
    return [build.along("Squeeze", terms, [-1])]


def _shifted(build: Builder, node: ir.Node, width: int) -> Results:
    x, by = filter(None, node.inputs)
    if x.dtype not in _SIGNED:
        return None
    width = min(width, x.dtype.bitwidth)
    powers, is_left = 2 ** np.arange(width - 1), node.attributes.get_string("direction") == "LEFT"
    is_within = build.op("And", build.op("Greater", by, like(x, -1)), build.op("Less", by, like(x, width)))
    places = build.op("Where", is_within, by, like(x, width))
    if is_left:
        factors = like(x, np.append(powers, [-2 * int(powers[-1]), 0]))
        return [build.op("Mul", x, build.op("Gather", factors, places))]
    is_negative = build.op("Less", x, like(x, 0))
    divisors = build.op("Gather", like(x, np.append(powers, [1, 1])), places)
    quotients = build.op("Div", _inverted(build, x, x, is_negative), divisors)
    kept = build.op("Where", build.op("Less", places, like(x, width - 1)), quotients, like(x, 0))
    return [_inverted(build, kept, x, is_negative)]


def _in_bits(build: Builder, node: ir.Node, width: int) -> Results:
    return (_shifted if node.op_type == "BitShift" else _combined)(build, node, width)


_BINARY = ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift")


@lowers(*_BINARY, before="10.0")
def _in_32_bits(build: Builder, node: ir.Node) -> Results:
    return _in_bits(build, node, 32)


@lowers(*_BINARY)
def _in_64_bits(build: Builder, node: ir.Node) -> Results:
    return _in_bits(build, node, 64)
