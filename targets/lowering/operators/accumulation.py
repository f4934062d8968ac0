"""These lowerings write scatters that add, multiply or take an extreme, and TensorScatter.

Indices that are known beforehand become a table of the updates that each place gets. Others are compared with
every place that they could name.
"""

import math

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, Operand, required, settings_of
from converters.graph.shapes import fixed_sizes, is_float
from targets.lowering.indices import (
    columns,
    counting,
    element_places,
    flat_index,
    from_start,
    product,
    reshaped,
    sizes_of,
)
from targets.lowering.operators.scatters import MOST_COMPARISONS, is_alike
from targets.lowering.rewrite import Results, Target, like, lowers
from targets.tracing.annotation import traced_shapes
from targets.tracing.folding import folded

_OPERATORS = {
    "add": ("ReduceSum", "Add"),
    "mul": ("ReduceProd", "Mul"),
    "max": ("ReduceMax", "Max"),
    "min": ("ReduceMin", "Min"),
}


def _reduces(target: Target, node: ir.Node) -> bool:
    is_refused = target.lacks(node) or target.refuses_attribute(node)
    return is_refused and node.attributes.get_string("reduction", "none") in _OPERATORS


def _averages(target: Target, node: ir.Node) -> bool:
    return node.attributes.get_string("reduction") == "mean"


def _combined(build: Builder, old: ir.Value, offers: ir.Value, axis: int, reduction: str) -> ir.Value:
    over_offers, with_old = _OPERATORS[reduction]
    return build.op(with_old, old, build.along(over_offers, offers, [axis], keepdims=0))


def _idle(build: Builder, x: ir.Value, old: ir.Value, axis: int, reduction: str) -> Operand:
    """The offer that changes nothing. For an extreme that is the old value, which every type can hold."""
    return (
        like(x, reduction == "mul") if reduction in ("add", "mul") else build.along("Unsqueeze", old, [axis])
    )


@lowers("ScatterND", when=_reduces, detail="{op}'s reduction as plain operators")
def _accumulated_rows(
    build: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value, *, reduction: str
) -> Results:
    sizes, picked, shapes = sizes_of(build, x), sizes_of(build, indices), traced_shapes(node.outputs[0])
    counts = [math.prod(shape[:-1]) for shape in traced_shapes(indices)]
    if not sizes or not picked or not isinstance(depth := picked[-1], int) or not shapes or not counts:
        return None
    size, count, row = (
        product(build, sizes[:depth]),
        product(build, picked[:-1]),
        product(build, sizes[depth:]),
    )
    old, new = reshaped(build, x, [size, row]), reshaped(build, updates, [count, row])
    idle, known = _idle(build, x, old, 1, reduction), folded(indices, build.opset)
    if isinstance(size, int) and known and all(np.array_equal(known[0], each) for each in known):
        points = known[0].reshape(-1, depth).T
        table = _table(np.ravel(np.ravel_multi_index(tuple(points), shapes[0][:depth], mode="wrap")), size)
        if table.size <= MOST_COMPARISONS:
            is_offer = build.op("Greater", table[..., None], -1)
            offers = build.op("Where", is_offer, build.op("Gather", new, table.clip(0)), idle)
            return [reshaped(build, _combined(build, old, offers, 1, reduction), sizes)]
    places = flat_index(build, columns(build, indices, sizes[:depth]), sizes[:depth])
    if max(counts) * max(map(math.prod, shapes)) <= MOST_COMPARISONS:
        named = build.op("Equal", build.op("Reshape", places, [-1, 1]), counting(build, size, 2))
        result = _combined(build, old, build.op("Where", named, new, idle), 1, reduction)
        return [reshaped(build, result, sizes)]
    comparisons = max(counts) * max(math.prod(shape[:depth]) for shape in shapes)
    if reduction != "add" or not is_float(x) or x.dtype is None or comparisons > MOST_COMPARISONS:
        return None
    named = build.op("Equal", build.op("Reshape", places, [1, -1]), counting(build, size, 1))
    return [reshaped(build, build.op("Add", old, build.op("MatMul", build.cast(named, x.dtype), new)), sizes)]


def _table(places: np.ndarray, size: int) -> np.ndarray:
    """[places, the most that one gets]: the updates of each place, and then -1."""
    order = np.argsort(places, kind="stable")
    turns = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    table = np.full((size, turns.max(initial=0) + 1), -1, np.int64)
    table[places[order], turns] = order
    return table


@lowers("ScatterElements", when=_reduces, detail="{op}'s reduction as plain operators")
def _accumulated_elements(
    build: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value, *, reduction: str
) -> Results:
    shapes, picked, sizes = traced_shapes(node.outputs[0]), traced_shapes(indices), sizes_of(build, x)
    if not shapes or not picked or not sizes or not fixed_sizes(indices):
        return None
    axis = node.attributes.get_int("axis", 0) % len(sizes)
    if all(is_alike(shape, given, axis) for shape, given in zip(shapes, picked, strict=True)):
        index = build.along("Unsqueeze", from_start(build, indices, sizes[axis]), [axis])
        named = build.op("Equal", index, counting(build, sizes[axis], len(sizes) - axis))
        idle = _idle(build, x, x, axis + 1, reduction)
        offers = build.op("Where", named, build.along("Unsqueeze", updates, [axis]), idle)
        return [_combined(build, x, offers, axis + 1, reduction)]
    places = build.op("Reshape", element_places(build, indices, sizes, axis), [-1, 1])
    flat, new = (build.op("Reshape", each, [-1]) for each in (x, updates))
    return [reshaped(build, build.op("ScatterND", flat, places, new, **settings_of(node, "axis")), sizes)]


@lowers("ScatterElements", "ScatterND", when=_averages, detail="{op}'s mean as a sum and a count")
def _averaged(build: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, updates: ir.Value) -> Results:
    """The old value counts among the updates."""
    if not is_float(x):
        return None
    old, new = (build.op("Expand", like(x, 1), build.op("Shape", each)) for each in (x, updates))
    counts = build.rebuilt(node, old, indices, new, reduction="add")
    return [build.op("Div", *build.rebuilt(node, reduction="add"), *counts)]


def _is_refused(target: Target, node: ir.Node) -> bool:
    """TensorRT's own layer updates an input of four axes in place."""
    cache = required(node)
    is_own = cache.is_graph_input() and len(fixed_sizes(cache)) == 4
    return target.lacks(node) or target.refuses_attribute(node) or not is_own


@lowers("TensorScatter", when=_is_refused)
def _cache_update(
    build: Builder,
    node: ir.Node,
    cache: ir.Value,
    update: ir.Value,
    starts: ir.Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Results:
    sizes, given = sizes_of(build, cache), sizes_of(build, update)
    if not sizes or not given:
        return None
    axis %= len(sizes)
    steps = counting(build, sizes[axis], len(sizes) - 1 - axis)
    if starts is not None:
        first = build.op("Reshape", starts, [-1, *[1] * (len(sizes) - 1)])
        steps = build.op("Sub", steps, first)
    if mode == "circular":
        steps = build.op("Mod", steps, sizes[axis])
    inside = build.op("And", build.op("Greater", steps, -1), build.op("Less", steps, given[axis]))
    sources = build.op("Expand", build.op("Where", inside, steps, 0), build.op("Shape", cache))
    return [build.op("Where", inside, build.op("GatherElements", update, sources, axis=axis), cache)]
