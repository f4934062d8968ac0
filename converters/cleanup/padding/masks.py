"""NonZero and Compress give as many rows as their mask has, the selected ones first."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.padder import Padder
from converters.cleanup.padding.sizes import Size
from converters.errors import Unsupported
from converters.graph.editing import Builder, required
from converters.graph.shapes import Dims

INT32 = ir.DataType.INT32
_MOST_BRANCHES = 16


def non_zero(pad: Padder, node: ir.Node) -> None:
    shape = pad.example(required(node)).shape
    positions, rows = _selected(pad, node, required(node))
    pad.replace(node, _coordinates(pad.build, positions, shape), [len(shape), rows])


def compress(pad: Padder, node: ir.Node) -> None:
    build, data, axis = pad.build, required(node), node.attributes.get_int("axis")
    if axis is None and data in pad.shapes:
        raise Unsupported("flattens rows that are padded")
    if axis is None:
        data, axis = build.op("Reshape", data, [-1]), 0
    shape = pad.shape(data)
    positions, shape[axis] = _selected(pad, node, required(node, 1))
    pad.replace(node, build.op("Gather", data, positions, axis=axis), shape)


def _selected(pad: Padder, node: ir.Node, mask: ir.Value) -> tuple[ir.Value, Size]:
    """Nodes that share a mask share their size, so that their rows may be joined."""
    if mask in pad.masks:
        return pad.masks[mask]
    build, example = pad.build, pad.example(mask)
    if not example.size or not example.ndim:
        raise Unsupported("has no rows to choose from")
    chosen = pad.blanked(mask, axes=range(example.ndim))
    chosen = chosen if example.dtype.kind == "b" else build.cast(chosen, ir.DataType.BOOL)
    ones = build.op("Reshape", build.cast(chosen, INT32), [example.size])
    count = ones if example.size == 1 else build.along("ReduceSum", ones, [0], keepdims=1)
    pad.masks[mask] = _selected_positions(build, ones, example.size), pad.select(node, count, example.size)
    return pad.masks[mask]


def _coordinates(build: Builder, positions: ir.Value, shape: Dims) -> ir.Value:
    """By division, since a look-up table here makes TensorRT-RTX's compiler fail."""
    rest, rows = build.op("Reshape", positions, [1, -1]), []
    for axis in range(1, len(shape)):
        stride = np.int32(math.prod(shape[axis:]))
        rows.append(build.op("Div", rest, stride))
        rest = build.op("Sub", rest, build.op("Mul", rows[-1], stride))
    return build.cast(build.op("Concat", *rows, rest, axis=0) if rows else rest, ir.DataType.INT64)


def _selected_positions(build: Builder, mask: ir.Value, size: int) -> ir.Value:
    """The positions of the mask's ones, in order. Each row finds its own, by descending a tree of counts.

    TopK stops at 3840, releases before 8.2 have no scatter, and their CumSum is a loop over the values.
    """
    depth = next(depth for depth in itertools.count(1) if _MOST_BRANCHES**depth >= size)
    width = next(width for width in itertools.count(2) if width**depth >= size)
    if spare := width**depth - size:
        mask = build.op("Concat", mask, np.zeros(spare, np.int32), axis=0)
    earlier, levels = np.tri(width, k=-1, dtype=np.int32), []
    for _ in range(depth):
        groups = build.op("Reshape", mask, [-1, 1, width])
        levels.append(build.along("ReduceSum", build.op("Mul", groups, earlier), [2], keepdims=0))
        mask = build.along("ReduceSum", groups, [2], keepdims=0)

    rank, place = build.constant(np.arange(size, dtype=np.int32)), build.constant(np.zeros(size, np.int32))
    for starts in reversed(levels):
        later = build.op("Greater", build.op("Gather", starts, place), build.op("Reshape", rank, [size, 1]))
        beyond = build.along("ReduceSum", build.cast(later, INT32), [1], keepdims=0)
        last = build.op("Add", build.op("Mul", place, np.int32(width)), np.int32(width - 1))
        place = build.op("Sub", last, beyond)
        rank = build.op("Sub", rank, build.op("Gather", build.op("Reshape", starts, [-1]), place))
    return build.op("Where", build.op("Less", place, np.int32(size)), place, np.int32(0))
