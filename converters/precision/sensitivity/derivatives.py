"""These rules carry a gradient from a node's result back to one of its inputs, in NumPy.

They only rank layers, so a rule may be rough where little depends on it, as the one for Resize is.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx_ir as ir

from converters.errors import Unsupported
from converters.graph.editing import constant_of, input_of
from converters.graph.operators import RESHAPES, op


@dataclass(frozen=True)
class Call:
    """A call is a node with the tensors of one run. Those that its rule does not read have only a shape."""

    node: ir.Node
    tensors: Mapping[ir.Value, np.ndarray]
    gradients: list[np.ndarray | None]
    """Of the node's results."""

    def x(self, index: int = 0) -> np.ndarray:
        found = self.optional(index)
        assert found is not None
        return found

    def optional(self, index: int) -> np.ndarray | None:
        value = input_of(self.node, index)
        return self.tensors[value] if value and value in self.tensors else constant_of(value)

    def integers(self, name: str, index: int | None = None) -> list[int]:
        """A setting, which is an attribute in some opsets and an input in others. Empty if it is left out."""
        given = None if index is None else self.optional(index)
        return list(self.node.attributes.get_ints(name, ())) if given is None else given.ravel().tolist()

    def axis(self, default: int) -> int:
        return self.node.attributes.get_int("axis", default) % self.x().ndim

    def number(self, name: str, default: float) -> float:
        return self.node.attributes.get_float(name, default)

    @property
    def y(self) -> np.ndarray:
        return self.tensors[self.node.outputs[0]]

    @property
    def g(self) -> np.ndarray:
        if self.gradients[0] is None:
            raise Unsupported("only its later results count")
        return self.gradients[0]


Rule = Callable[[Call, int], np.ndarray]
"""Gives the gradient of the input with this index, before any broadcast is undone."""


def gradient_of(call: Call, index: int) -> np.ndarray:
    """An operator without a rule passes the gradient's energy on, spread evenly over its input."""
    shape = call.x(index).shape
    try:
        if rule := _RULES.get(op(call.node)):
            return _unbroadcast(rule(call, index), shape)
    except (Unsupported, ValueError, IndexError):  # a rare attribute must not fail the build
        pass
    energy = sum(float(np.square(each).sum()) for each in call.gradients if each is not None)
    return random_signs(shape, index) * np.float32(math.sqrt(energy / max(math.prod(shape), 1)))


def random_signs(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return np.where(np.random.default_rng(seed).integers(0, 2, shape, bool), np.float32(1), np.float32(-1))


def _unbroadcast(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    if axes := tuple(axis for axis, size in enumerate(gradient.shape) if padded[axis] == 1 != size):
        gradient = gradient.sum(axes, keepdims=True)
    return np.broadcast_to(gradient, padded).reshape(shape)


def _windows(
    call: Call, kernel: tuple[int, ...], wide: tuple[int, ...], narrow: tuple[int, ...]
) -> Iterator[tuple[tuple, tuple, tuple]]:
    """For each tap of a kernel: the tap, the part of the narrow map that it touches, and that of the wide."""
    rank = len(kernel)
    strides, dilations = (call.integers(name) or [1] * rank for name in ("strides", "dilations"))
    pads = call.integers("pads") or [0] * rank
    if (mode := call.node.attributes.get_string("auto_pad", "")).startswith("SAME"):
        spans = zip(narrow, strides, kernel, dilations, wide, strict=True)
        totals = (max((n - 1) * s + (k - 1) * d + 1 - w, 0) for n, s, k, d, w in spans)
        pads = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
    for tap in product(*map(range, kernel)):
        inner, outer = [], []
        for axis, stride in enumerate(strides):
            offset = tap[axis] * dilations[axis] - pads[axis]
            first = max(-(offset // stride), 0)
            end = max(min((wide[axis] - 1 - offset) // stride + 1, narrow[axis]), first)
            inner.append(slice(first, end))
            outer.append(slice(first * stride + offset, max(end * stride + offset - stride + 1, 0), stride))
        if all(part.stop > part.start for part in inner):
            yield (..., *tap), (..., *inner), (..., *outer)


def _mixed(weights: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """[group, to, from] weights times the channels of [N, group × from, ...] maps."""
    if weights.shape[1:] == (1, 1):
        return maps * weights.reshape(-1, *(1,) * (maps.ndim - 2))
    rows = maps.reshape(len(maps), len(weights), weights.shape[2], -1)
    return (np.ascontiguousarray(weights) @ rows).reshape(len(maps), -1, *maps.shape[2:])


def _convolution(call: Call, index: int) -> np.ndarray:
    if index:
        raise Unsupported("its weights are computed")
    weights, shape, g = call.x(1), call.x().shape, call.g
    kernel = weights.shape[2:]
    weights = weights.reshape(call.node.attributes.get_int("group", 1), -1, *weights.shape[1:])
    if math.prod(kernel) == 1 and shape[2:] == g.shape[2:] and op(call.node) == "Conv":
        return _mixed(weights.reshape(weights.shape[:3]).swapaxes(1, 2), g)
    gradient = np.zeros(shape, np.float32)
    if op(call.node) == "Conv":
        for tap, inner, outer in _windows(call, kernel, shape[2:], g.shape[2:]):
            gradient[outer] += _mixed(weights[tap].swapaxes(1, 2), g)[inner]
    else:
        for tap, inner, outer in _windows(call, kernel, g.shape[2:], shape[2:]):
            gradient[inner] += _mixed(weights[tap], g[outer])
    return gradient


def _pool(call: Call, index: int) -> np.ndarray:
    x, g, kernel = call.x(), call.g, tuple(call.integers("kernel_shape"))
    gradient, left = np.zeros(x.shape, np.float32), g.copy()
    for _, inner, outer in _windows(call, kernel, x.shape[2:], g.shape[2:]):
        if op(call.node) == "AveragePool":
            gradient[outer] += g[inner] / math.prod(kernel)
        else:  # the first of equal values takes it
            taken = left[inner] * (x[outer] == call.y[inner])
            gradient[outer] += taken
            left[inner] -= taken
    return gradient


def _matrix_product(call: Call, index: int) -> np.ndarray:
    other, attributes = call.x(1 - index), call.node.attributes
    if min(call.x(0).ndim, call.x(1).ndim) < 2:
        raise Unsupported("it multiplies a vector")
    turned = [attributes.get_int(name, 0) for name in ("transA", "transB")]
    other = other if turned[1 - index] else other.swapaxes(-1, -2)
    gradient = other @ call.g if index else call.g @ other
    return (gradient.T if turned[index] else gradient) * np.float32(call.number("alpha", 1))


def _reduction(call: Call, index: int) -> np.ndarray:
    x, kind = call.x(), op(call.node)
    every = range(2, x.ndim) if kind.startswith("Global") else range(x.ndim)
    axes = [axis % x.ndim for axis in call.integers("axes", 1) or every]
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    g = call.g.reshape(kept)
    if "Max" in kind or "Min" in kind:
        return g * (x == call.y.reshape(kept))
    if kind == "ReduceL2":
        return g * x / call.y.reshape(kept)
    return g if kind == "ReduceSum" else g * np.float32(g.size / x.size)


def _normalisation(call: Call, index: int) -> np.ndarray:
    if index:
        raise Unsupported("its factors are computed")
    x = call.x()
    if op(call.node) == "LayerNormalization":
        g, rows = call.g * call.x(1), math.prod(x.shape[: call.axis(-1)])
    else:
        groups = call.node.attributes.get_int("num_groups", x.shape[1])
        g, rows = call.g * _by_channel(call.x(1).repeat(x.shape[1] // call.x(1).size), x), len(x) * groups
    g, centred = g.reshape(rows, -1), x.reshape(rows, -1) - x.reshape(rows, -1).mean(1, keepdims=True)
    variance = np.square(centred).mean(1, keepdims=True) + np.float32(call.number("epsilon", 1e-5))
    along = (g * centred).mean(1, keepdims=True) / variance
    return ((g - g.mean(1, keepdims=True) - centred * along) / np.sqrt(variance)).reshape(x.shape)


def _by_channel(vector: np.ndarray, like: np.ndarray) -> np.ndarray:
    return vector.reshape(-1, *(1,) * (like.ndim - 2))


def _concat(call: Call, index: int) -> np.ndarray:
    axis = call.axis(0)
    start = sum(call.x(before).shape[axis] for before in range(index))
    return call.g[(slice(None),) * axis + (slice(start, start + call.x(index).shape[axis]),)]


def _split(call: Call, index: int) -> np.ndarray:
    parts = zip(call.node.outputs, call.gradients, strict=True)
    filled = [np.zeros_like(call.tensors[value]) if g is None else g for value, g in parts]
    return np.concatenate(filled, call.axis(0))


def _slice(call: Call, index: int) -> np.ndarray:
    starts, ends = call.integers("starts", 1), call.integers("ends", 2)
    axes, steps = (
        call.integers("axes", 3) or range(len(starts)),
        call.integers("steps", 4) or [1] * len(starts),
    )
    gradient = np.zeros(call.x().shape, np.float32)
    where = [slice(None)] * gradient.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        where[axis] = slice(*bounds)
    gradient[tuple(where)] = call.g
    return gradient


def _pad(call: Call, index: int) -> np.ndarray:
    pads, shape = call.integers("pads", 1), call.x().shape
    if index or len(pads) != 2 * len(shape) or min(pads) < 0:
        raise Unsupported("it crops, or pads only some axes")
    return call.g[tuple(slice(pad, pad + size) for pad, size in zip(pads, shape, strict=False))]


def _gather(call: Call, index: int) -> np.ndarray:
    """Each element's own number, gathered, says where its gradient goes."""
    shape, kind = call.x().shape, op(call.node)
    numbers = np.arange(math.prod(shape)).reshape(shape)
    if kind == "Gather":
        places = numbers.take(call.x(1), call.axis(0))
    else:
        indices = call.tensors[call.node.outputs[1]] if kind == "TopK" else call.x(1)
        axis = call.axis(-1 if kind == "TopK" else 0)
        within = tuple(slice(None if at == axis else size) for at, size in enumerate(indices.shape))
        places = np.take_along_axis(numbers[within], indices, axis)
    return np.bincount(places.ravel(), call.g.ravel(), numbers.size).astype(np.float32).reshape(shape)


def _resize(call: Call, index: int) -> np.ndarray:
    """As if it took the nearest value."""
    g = call.g
    for axis, (before, after) in enumerate(zip(call.x().shape, g.shape, strict=True)):
        if before != after:
            chosen = np.eye(before, dtype=np.float32)[np.arange(after) * before // after]
            g = np.moveaxis(np.moveaxis(g, axis, -1) @ chosen, -1, axis)
    return g


def _clip(call: Call, index: int) -> np.ndarray:
    low, high = call.optional(1), call.optional(2)
    return call.g * ((low is None or call.y > low) & (high is None or call.y < high))


def _gate(x: np.ndarray, steepness: float) -> np.ndarray:
    """The slope of x × Sigmoid(steepness × x), to which GELU and Mish are close."""
    half = np.tanh(x * np.float32(steepness / 2))
    return (1 + half + x * np.float32(steepness / 2) * (1 - half * half)) / 2


def _slope(of: Callable[[Call], np.ndarray | float]) -> Rule:
    return lambda call, index: call.g * np.asarray(of(call), np.float32)


_FROM_INPUTS: dict[str, Rule] = {
    "Mul": lambda call, index: call.g * call.x(1 - index),
    "Div": lambda call, index: call.g / call.x(1) * (-call.x(0) / call.x(1) if index else np.float32(1)),
    "Where": lambda call, index: call.g * (call.x(0) == (index == 1)),
    "Pow": _slope(lambda call: call.x(1) * call.x() ** (call.x(1) - 1)),
    "Abs": _slope(lambda call: np.sign(call.x())),
    "Log": _slope(lambda call: 1 / call.x()),
    "Erf": _slope(lambda call: 2 / math.sqrt(math.pi) * np.exp(-np.square(call.x()))),
    "Gelu": _slope(lambda call: _gate(call.x(), 1.702)),
    "Mish": _slope(lambda call: _gate(call.x(), 1.2)),
    "Swish": _slope(lambda call: _gate(call.x(), call.number("alpha", 1))),
    "HardSwish": _slope(lambda call: (call.x() / 3 + 0.5) * (abs(call.x()) < 3) + (call.x() >= 3)),
    "PRelu": _slope(lambda call: np.where(call.x() > 0, np.float32(1), call.x(1))),
    **dict.fromkeys(("LayerNormalization", "InstanceNormalization", "GroupNormalization"), _normalisation),
}
_FROM_RESULTS: dict[str, Rule] = {
    "Relu": lambda call, index: call.g * (call.y > 0),
    "Clip": _clip,
    "LeakyRelu": _slope(lambda call: np.where(call.y > 0, 1, np.float32(call.number("alpha", 0.01)))),
    "Elu": _slope(lambda call: np.where(call.y > 0, 1, call.y + call.number("alpha", 1))),
    "Sigmoid": _slope(lambda call: call.y * (1 - call.y)),
    "HardSigmoid": _slope(lambda call: ((call.y > 0) & (call.y < 1)) * np.float32(call.number("alpha", 0.2))),
    "Tanh": _slope(lambda call: 1 - np.square(call.y)),
    "Softplus": _slope(lambda call: -np.expm1(-call.y)),
    "Exp": _slope(lambda call: call.y),
    "Sqrt": _slope(lambda call: 0.5 / call.y),
    "Reciprocal": _slope(lambda call: -np.square(call.y)),
    "Softmax": lambda call, _: call.y * (call.g - (call.g * call.y).sum(call.axis(-1), keepdims=True)),
    "LogSoftmax": lambda call, _: call.g - np.exp(call.y) * call.g.sum(call.axis(-1), keepdims=True),
    "TopK": _gather,
}
_FROM_BOTH: dict[str, Rule] = {
    "MaxPool": _pool,
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax", "ReduceMin", "ReduceL2"), _reduction),
    **dict.fromkeys(("Max", "Min"), lambda call, index: call.g * (call.x(index) == call.y)),
}
_LINEAR: dict[str, Rule] = {
    **dict.fromkeys(("Add", "Sum", "Cast", "Expand", "Dropout"), lambda call, index: call.g),
    **dict.fromkeys(RESHAPES, lambda call, index: call.g.reshape(call.x().shape)),
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean", "ReduceSum"), _reduction),
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    "MatMul": _matrix_product,
    "Gemm": lambda call, index: call.g if index == 2 else _matrix_product(call, index),
    "Sub": lambda call, index: -call.g if index else call.g,
    "Neg": lambda call, index: -call.g,
    "Transpose": lambda call, _: call.g.transpose(
        np.argsort(call.integers("perm") or range(call.g.ndim)[::-1])
    ),
    "BatchNormalization": _slope(
        lambda call: _by_channel(call.x(1) / np.sqrt(call.x(4) + call.number("epsilon", 1e-5)), call.g)
    ),
    "AveragePool": _pool,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Resize": _resize,
}
_RULES = _FROM_INPUTS | _FROM_RESULTS | _FROM_BOTH | _LINEAR


def values_read(node: ir.Node, live: set[ir.Value]) -> list[ir.Value]:
    """The tensors whose values the node's rule reads. Of the others it needs at most the shapes."""
    kind, inputs = op(node), [value for value in node.inputs if value is not None]
    if kind not in _RULES:
        return []
    is_product = kind in ("Mul", "MatMul", "Gemm")
    reads_inputs = (
        sum(value in live for value in inputs) > 1 if is_product else kind in _FROM_INPUTS | _FROM_BOTH
    )
    results = [value for value in node.outputs if value.name and kind in _FROM_RESULTS | _FROM_BOTH]
    return [value for value in inputs if reads_inputs or value not in live] + results
