"""These lowerings write ScatterND and ScatterElements for releases before 8.2.

PyTorch writes `y[..., 0:2] = new` as a scatter whose indices list every element of the slice. Such indices
are worked out here, and the scatter becomes

    Concat(new, y[..., 2:])

Indices that come from the data are compared with every place that they could name.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.graph.shapes import fixed_sizes
from targets.lowering.indices import (
    Size,
    columns,
    counting,
    element_places,
    flat_index,
    from_start,
    product,
    reshaped,
    shape_of,
    sizes_of,
)
from targets.lowering.rewrite import Results, Target, lowers
from targets.tracing.annotation import traced_shapes
from targets.tracing.folding import folded

MOST_COMPARISONS = 2**24
"""Of indices with places, at the largest size: 64 MiB of int32."""

_Block = dict[int, list[int]]
"""The places written along each axis. An axis that is left out is written whole."""


def _points(node: ir.Node, indices: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """[axes, updates]: where each update goes, along the leading axes."""
    if node.op_type == "ScatterND":
        points = indices.reshape(-1, indices.shape[-1]).T
    else:
        points = np.indices(indices.shape).reshape(indices.ndim, -1)
        points[node.attributes.get_int("axis", 0)] = indices.ravel()
    return points % np.reshape(shape[: len(points)], (-1, 1))


def _places(points: np.ndarray) -> list[list[int]] | None:
    """The places along each axis, if the points are all their combinations, in the order of a tensor."""
    places = [row[np.sort(np.unique(row, return_index=True)[1])] for row in points]
    if math.prod(map(len, places)) != points.shape[1]:
        return None
    grid = np.meshgrid(*places, indexing="ij", copy=False)
    in_order = all(np.array_equal(each.ravel(), row) for each, row in zip(grid, points, strict=True))
    return [each.tolist() for each in places] if in_order else None


def _block(points: np.ndarray, shape: Sequence[int], merged: int) -> _Block | None:
    """With the points' axes from `merged` on seen as one."""
    tail = shape[merged : len(points)]
    places = _places(np.vstack([points[:merged], np.ravel_multi_index(tuple(points[merged:]), tail)]))
    if places is None:
        return None
    sizes = [*shape[:merged], math.prod(tail)]
    return {axis: each for axis, each in enumerate(places) if each != list(range(sizes[axis]))}


def _overwrites(target: Target, node: ir.Node) -> bool:
    return target.lacks(node) and node.attributes.get_string("reduction", "none") == "none"


@lowers("ScatterElements", "ScatterND", when=_overwrites, detail="{op} as a slice assignment")
def _assignment(build: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value) -> Results:
    shapes, fixed = traced_shapes(node.outputs[0]), fixed_sizes(x)
    known = folded(indices, build.opset) if shapes and fixed else None
    if known is None or not all(each.size for each in known):
        return None
    points = [_points(node, each, shape) for each, shape in zip(known, shapes, strict=True)]
    depth = len(points[0])
    # Scattered points, such as a diagonal, are a block once the axes that they cross are merged.
    for merged in reversed(range(depth)):
        if merged < depth - 1 and None in fixed[merged:depth]:
            break
        block, *again = (_block(each, shape, merged) for each, shape in zip(points, shapes, strict=True))
        if block is not None and all(block == each for each in again) and all(fixed[axis] for axis in block):
            sizes = sizes_of(build, x)
            view = [*sizes[:merged], product(build, sizes[merged:depth]), *sizes[depth:]]
            part = shape_of(build, [len(block.get(axis, ())) or size for axis, size in enumerate(view)])
            new = build.op("Reshape", updates, part)
            if len(view) == len(sizes):
                return [_written(build, x, new, block, view)]
            return [reshaped(build, _written(build, reshaped(build, x, view), new, block, view), sizes)]
    return None


def _written(build: Builder, old: ir.Value, new: ir.Value, block: _Block, sizes: Sequence[Size]) -> ir.Value:
    if not block:
        return new
    (axis, places), *others = block.items()
    size, start, end = sizes[axis], places[0], places[-1] + 1
    assert isinstance(size, int)
    is_run = places == list(range(start, end))
    if others:
        part = build.slice(old, axis, start, end) if is_run else build.op("Gather", old, places, axis=axis)
        new = _written(build, part, new, dict(others), sizes)
    if is_run:
        before = [build.slice(old, axis, 0, start)] if start else []
        after = [build.slice(old, axis, end, size)] if end < size else []
        return build.op("Concat", *before, new, *after, axis=axis)
    order = np.arange(size, dtype=np.int64)
    order[places] = size + np.arange(len(places))
    return build.op("Gather", build.op("Concat", old, new, axis=axis), order, axis=axis)


def _sources(build: Builder, index: ir.Value, size: Size, count: Size, axis: int, rank: int) -> ir.Value:
    """For each of `size` places along the axis, where its value lies in Concat(old, updates).

    That is the last of the `count` updates to name the place, or else the place itself.
    """
    later = rank - 1 - axis
    places = counting(build, size, later + 1)
    named = build.op("Equal", build.along("Unsqueeze", index, [axis]), places)
    offers = build.op("Where", named, build.op("Add", counting(build, count, later), size), places)
    return build.along("ReduceMax", offers, [axis + 1], keepdims=0)


@lowers("ScatterND", when=_overwrites)
def _searched_rows(
    build: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value
) -> Results:
    sizes, picked, shapes = sizes_of(build, x), sizes_of(build, indices), traced_shapes(node.outputs[0])
    if not sizes or not picked or not isinstance(depth := picked[-1], int) or not shapes:
        return None
    counts = [math.prod(shape[:-1]) for shape in traced_shapes(indices)]
    if not counts or max(counts) * max(math.prod(shape[:depth]) for shape in shapes) > MOST_COMPARISONS:
        return None
    size, count = product(build, sizes[:depth]), product(build, picked[:-1])
    places = flat_index(build, columns(build, indices, sizes[:depth]), sizes[:depth])
    index = build.op("Reshape", places, [-1])
    rows = (reshaped(build, each, [length, *sizes[depth:]]) for each, length in ((x, size), (updates, count)))
    result = build.op("Gather", build.op("Concat", *rows, axis=0), _sources(build, index, size, count, 0, 1))
    return [reshaped(build, result, sizes)]


@lowers("ScatterElements", when=_overwrites)
def _searched_elements(
    build: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value
) -> Results:
    shapes, picked, sizes = traced_shapes(node.outputs[0]), traced_shapes(indices), sizes_of(build, x)
    if not shapes or not picked or not sizes or not fixed_sizes(indices):
        return None
    rank = len(sizes)
    axis = node.attributes.get_int("axis", 0) % rank
    if not all(is_alike(shape, given, axis) for shape, given in zip(shapes, picked, strict=True)):
        if max(map(math.prod, shapes)) * max(map(math.prod, picked)) > MOST_COMPARISONS:
            return None
        places = build.op("Reshape", element_places(build, indices, sizes, axis), [-1, 1])
        flat, new = (build.op("Reshape", each, [-1]) for each in (x, updates))
        return [reshaped(build, build.op("ScatterND", flat, places, new), sizes)]
    size, count = sizes[axis], sizes_of(build, indices)[axis]
    sources = _sources(build, from_start(build, indices, size), size, count, axis, rank)
    return [build.op("GatherElements", build.op("Concat", x, updates, axis=axis), sources, axis=axis)]


def is_alike(shape: tuple[int, ...], given: tuple[int, ...], axis: int) -> bool:
    """Whether indices of the `given` shape differ from the tensor's only on the axis, and are few enough."""
    others_agree = shape[:axis] + shape[axis + 1 :] == given[:axis] + given[axis + 1 :]
    return others_agree and math.prod(shape) * given[axis] <= MOST_COMPARISONS
