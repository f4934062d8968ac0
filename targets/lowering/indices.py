"""This module computes sizes and positions. It is all in integers, which no precision rounds."""

import operator
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.graph.shapes import fixed_sizes

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
_ON_INTEGERS = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.floordiv}

Size = int | ir.Value
"""A fixed size, or the int64 scalar that holds a dynamic one."""


def sizes_of(build: Builder, value: ir.Value) -> list[Size]:
    """Empty if the rank is unknown. The nodes of a size that nobody reads are dropped later."""
    sizes = enumerate(fixed_sizes(value))
    return [build.op("Gather", build.op("Shape", value), at) if size is None else size for at, size in sizes]


def shape_of(build: Builder, sizes: Sequence[Size]) -> ir.Value:
    if all(isinstance(size, int) for size in sizes):
        return build.constant(np.array(sizes, np.int64))
    parts = ([size] if isinstance(size, int) else build.along("Unsqueeze", size, [0]) for size in sizes)
    return build.op("Concat", *parts, axis=0)


def reshaped(build: Builder, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
    """A lone dynamic size is left for Reshape to work out, which keeps the others known to the parser."""
    loose = [size if isinstance(size, int) else -1 for size in sizes]
    return build.op("Reshape", value, shape_of(build, loose if loose.count(-1) == 1 else sizes))


def on_sizes(build: Builder, op_type: str, one: Size, other: Size) -> Size:
    """Add, Sub, Mul or Div. It takes a node only where a size is dynamic."""
    if isinstance(one, int) and isinstance(other, int):
        return _ON_INTEGERS[op_type](one, other)
    return build.op(op_type, one, other)


def product(build: Builder, sizes: Sequence[Size]) -> Size:
    return reduce(partial(on_sizes, build, "Mul"), [1, *sizes])


def swapped(rank: int, axis: int) -> list[int]:
    """The permutation that swaps an axis with the last."""
    return [{axis: rank - 1, rank - 1: axis}.get(each, each) for each in range(rank)]


def counting(build: Builder, size: Size, later_axes: int = 0) -> ir.Value:
    """0, 1, 2... along an axis that is followed by `later_axes` of size 1."""
    shape = [-1, *[1] * later_axes]
    if isinstance(size, int):
        return build.constant(np.arange(size, dtype=np.int64).reshape(shape))
    return build.op("Reshape", build.op("Range", 0, size, 1), shape)


def from_start(build: Builder, index: ir.Value, size: Size) -> ir.Value:
    """A negative index counts from the end."""
    return build.from_start(build.as_type(index, ir.DataType.INT64), size)


def flat_index(build: Builder, coordinates: Sequence[ir.Value], sizes: Sequence[Size]) -> ir.Value:
    """The place of each point once these axes are merged into one. The coordinates broadcast."""
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        flat = build.op("Add", build.op("Mul", flat, size), coordinate)
    return flat


def columns(build: Builder, indices: ir.Value, sizes: Sequence[Size]) -> list[ir.Value]:
    """The coordinates that GatherND and ScatterND list along the last axis of their indices."""
    last = len(fixed_sizes(indices)) - 1
    picked = (build.op("Gather", indices, column, axis=last) for column in range(len(sizes)))
    return [from_start(build, column, size) for column, size in zip(picked, sizes, strict=True)]


def element_places(build: Builder, index: ir.Value, sizes: Sequence[Size], axis: int) -> ir.Value:
    """The place in the flattened tensor that each index of GatherElements or ScatterElements names."""
    last = len(sizes) - 1
    coordinates = [
        from_start(build, index, sizes[axis]) if each == axis else counting(build, count, last - each)
        for each, count in enumerate(sizes_of(build, index))
    ]
    return flat_index(build, coordinates, sizes)
