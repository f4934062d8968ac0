"""These layers multiply by weights, join blobs value by value, or reduce them."""

import functools
import math
from enum import Enum

import numpy as np
import onnx_ir as ir

from converters.caffe.layer import Blob, Layer, Shape, caffe_layer, require, resized, varies
from converters.caffe.parameters import Floats


class Join(Enum):
    PROD = 0
    SUM = 1
    MAX = 2


class Reduce(Enum):
    SUM = 1
    ASUM = 2
    SUMSQ = 3
    MEAN = 4


@caffe_layer("InnerProduct", block="inner_product_param")
def inner_product(
    layer: Layer, x: Blob, *, num_output: int, bias_term: bool = True, axis: int = 1, transpose: bool = False
) -> Blob:
    axis = x.axis(axis)
    leading, inner = x.shape[:axis], math.prod(x.shape[axis:])
    weights = [layer.weights(inner, num_output).T if transpose else layer.weights(num_output, inner)]
    weights += [layer.weights(num_output)] if bias_term else []
    rows = x if (x.rank, axis) == (2, 1) else layer.reshape(x, (math.prod(leading), inner))
    y = layer.op("Gemm", rows, *weights, transB=1, shape=(rows.shape[0], num_output))
    return y if axis == 1 else layer.reshape(y, (*leading, num_output))


@caffe_layer("Embed", block="embed_param")
def embed(layer: Layer, x: Blob, *, num_output: int, input_dim: int, bias_term: bool = True) -> Blob:
    table = layer.weights(input_dim, num_output)
    table = table + layer.weights(num_output) if bias_term else table
    return layer.op("Gather", table, layer.op("Cast", x, to=ir.DataType.INT32), shape=(*x.shape, num_output))


@caffe_layer("Scale", block="scale_param")
def scale(
    layer: Layer,
    x: Blob,
    factor: Blob | None = None,
    *,
    axis: int = 1,
    num_axes: int = 1,
    bias_term: bool = False,
) -> Blob:
    shape, spread = _span(x, factor, axis, num_axes)
    weights = layer.reshape(factor, spread) if factor else layer.weights(*shape).reshape(spread)
    bias = layer.weights(*shape).reshape(spread) if bias_term else None
    if isinstance(weights, np.ndarray) and x.rank > 2 and spread == (x.shape[1], *[1] * (x.rank - 2)):
        # In this form optimisers fold it into the convolution, as they do the BatchNorm before it.
        zero, unit = np.zeros(x.shape[1]), np.ones(x.shape[1])
        shift = zero if bias is None else bias.ravel()
        return layer.op("BatchNormalization", x, weights.ravel(), shift, zero, unit, epsilon=0.0)
    y = layer.op("Mul", x, weights)
    return y if bias is None else layer.op("Add", y, bias)


@caffe_layer("Bias", block="bias_param")
def bias(layer: Layer, x: Blob, term: Blob | None = None, *, axis: int = 1, num_axes: int = 1) -> Blob:
    shape, spread = _span(x, term, axis, num_axes)
    return layer.op("Add", x, layer.reshape(term, spread) if term else layer.weights(*shape).reshape(spread))


def _span(x: Blob, other: Blob | None, axis: int, num_axes: int) -> tuple[Shape, Shape]:
    """The shape of what meets `x` from `axis` on, and that shape as broadcasting wants it."""
    if not (other.rank if other else num_axes):
        return (), ()
    axis = x.axis(axis)
    count = other.rank if other else x.rank - axis if num_axes == -1 else num_axes
    shape = x.shape[axis : axis + count]
    require(len(shape) == count, f"spans {count} axes from axis {axis} of a blob of shape {list(x.shape)}")
    given = other.shape if other else shape
    require(given == shape, f"needs a second bottom of shape {list(shape)}, not {list(given)}")
    return shape, shape + (1,) * (x.rank - axis - count)


@caffe_layer("Eltwise", block="eltwise_param", no_effect=["stable_prod_grad"])
def eltwise(layer: Layer, x: Blob, *others: Blob, operation: Join = Join.SUM, coeff: Floats = ()) -> Blob:
    terms = [x, *others]
    shapes = [list(term.shape) for term in terms]
    require(all(term.shape == x.shape for term in others), f"has bottoms of different shapes: {shapes}")
    require(len(coeff) in (0, len(terms)), f"has {len(coeff)} values of coeff for {len(terms)} bottoms")
    require(operation is not Join.PROD or not coeff, "has coeff, which only a sum takes")
    if coeff and operation is Join.SUM:
        terms = [layer.affine(term, factor) for term, factor in zip(terms, coeff, strict=True)]
    op = {Join.PROD: "Mul", Join.SUM: "Add", Join.MAX: "Max"}[operation]
    return functools.reduce(lambda left, right: layer.op(op, left, right), terms)


@caffe_layer("Axpy")
def axpy(layer: Layer, gate: Blob, x: Blob, y: Blob) -> Blob:
    """SENet's `gate * x + y`, with one gate for each sample and channel."""
    require(x.shape == y.shape and gate.shape[:2] == x.shape[:2], "has bottoms whose shapes do not match")
    spread = x.shape[:2] + (1,) * (x.rank - 2)
    gate = gate if gate.shape == spread else layer.reshape(gate, spread)
    return layer.op("Add", layer.op("Mul", x, gate), y)


@caffe_layer("Reduction", block="reduction_param")
def reduction(
    layer: Layer, x: Blob, *, operation: Reduce = Reduce.SUM, axis: int = 0, coeff: float = 1.0
) -> Blob:
    axes, shape = list(range(x.axis(axis), x.rank)), x.shape[: x.axis(axis)]
    if operation is Reduce.MEAN:
        return layer.affine(layer.op("ReduceMean", x, axes=axes, keepdims=0, shape=shape), coeff)
    if operation is not Reduce.SUM:
        x = layer.op("Abs", x) if operation is Reduce.ASUM else layer.op("Mul", x, x)
    return layer.affine(layer.op("ReduceSum", x, axes, keepdims=0, shape=shape), coeff)


@caffe_layer("ArgMax", block="argmax_param")
def argmax(
    layer: Layer, x: Blob, *, out_max_val: bool = False, top_k: int = 1, axis: int | None = None
) -> Blob:
    if axis is not None:
        values, indices = _top(layer, x, x.axis(axis), top_k)
        return values if out_max_val else indices
    batch = x.shape[x.axis(0)]
    values, y = _top(layer, layer.reshape(x, (batch, 1, math.prod(x.shape[1:]))), 2, top_k)
    if out_max_val:
        y = layer.op("Concat", y, values, axis=1, shape=(batch, 2, top_k))
    return layer.reshape(y, y.shape + (1,) * (x.rank - 3)) if x.rank > 3 else y


def _top(layer: Layer, x: Blob, axis: int, count: int) -> tuple[Blob, Blob]:
    """The largest values and their indices. Of equals Caffe takes the last and ONNX the first."""
    size, shape = x.shape[axis], resized(x.shape, axis, count)
    require(0 < count <= size and not varies(size), f"takes the top {count} of {size} values")
    backwards = layer.op("Slice", x, [size - 1], [-size - 1], [axis], [-1])
    values, indices = layer.build.node("TopK", backwards.value, [count], outputs=2, axis=axis).outputs
    from_the_end = layer.op("Cast", indices, to=ir.DataType.FLOAT, shape=shape)
    return Blob(values, shape), layer.op("Sub", float(size - 1), from_the_end)
