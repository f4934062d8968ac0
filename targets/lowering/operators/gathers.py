"""These lowerings write GatherElements, GatherND and running totals with a plain Gather."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from converters.graph.shapes import fixed_sizes
from targets.lowering.indices import (
    columns,
    counting,
    element_places,
    flat_index,
    product,
    reshaped,
    sizes_of,
)
from targets.lowering.rewrite import Results, like, lowers
from targets.tracing.annotation import traced_constant, traced_shapes

_CHANGES_NOTHING = {"CumSum": 0.0, "CumProd": 1.0, "LogCumSumExp": -np.inf}


@lowers("GatherElements", before="8.2")  # 8.0 has the operator, but not at a dynamic batch
def _gather_elements(build: Builder, node: ir.Node, x: ir.Value, index: ir.Value) -> Results:
    sizes, picked = sizes_of(build, x), sizes_of(build, index)
    if not sizes or len(picked) != len(sizes):
        return None
    axis = node.attributes.get_int("axis", 0) % len(sizes)
    return [build.op("Gather", build.op("Reshape", x, [-1]), element_places(build, index, sizes, axis))]


@lowers("GatherND")
def _gather_nd(build: Builder, node: ir.Node, x: ir.Value, indices: ir.Value) -> Results:
    sizes, picked = sizes_of(build, x), fixed_sizes(indices)
    if not sizes or not picked or not picked[-1]:
        return None
    shared = node.attributes.get_int("batch_dims", 0)
    merged = shared + picked[-1]
    coordinates = [counting(build, sizes[axis], len(picked) - 2 - axis) for axis in range(shared)]
    coordinates += columns(build, indices, sizes[shared:merged])
    rows = reshaped(build, x, [product(build, sizes[:merged]), *sizes[merged:]])
    return [build.op("Gather", rows, flat_index(build, coordinates, sizes[:merged]))]


@lowers("CumSum", "CumProd", "LogCumSumExp")
def _cumulative(build: Builder, node: ir.Node, x: ir.Value, named: ir.Value | None = None) -> Results:
    """Combines the tensor with itself moved by 1, 2, 4... places, up to the axis's greatest length.

    A product with a triangle of ones would take no integers, and would spread an infinity backwards.
    """
    given = np.array(node.attributes.get_int("axis", 0)) if named is None else traced_constant(named)
    sizes = sizes_of(build, x)
    shapes = traced_shapes(node.outputs[0])
    if given is None or not sizes or not shapes or x.dtype is None:
        return None
    axis = int(given.item()) % len(sizes)
    places, idle = counting(build, sizes[axis]), _CHANGES_NOTHING[node.op_type]

    def moved(value: ir.Value, by: int) -> ir.Value:
        if node.attributes.get_int("reverse"):
            source = build.op("Add", places, by)
            inside = build.op("Less", source, sizes[axis])
        else:
            source = build.op("Sub", places, by)
            inside = build.op("Greater", source, -1)
        taken = build.op("Gather", value, build.op("Where", inside, source, places), axis=axis)
        # The mask is made from reshaped integers, since TensorRT 7 moves no booleans about.
        marks = build.op("Reshape", build.op("Where", inside, 1, 0), [-1, *[1] * (len(sizes) - 1 - axis)])
        return build.op("Where", build.op("Greater", marks, 0), taken, like(x, idle))

    total = moved(x, 1) if node.attributes.get_int("exclusive") else build.op("Identity", x)
    for step in range(max(max(shape[axis] for shape in shapes) - 1, 0).bit_length()):
        if node.op_type == "LogCumSumExp":
            total = _log_of_sum(build, total, moved(total, 2**step), like(x, 1))
        else:
            total = build.op("Mul" if idle else "Add", total, moved(total, 2**step))
    return [total]


def _log_of_sum(build: Builder, one: ir.Value, other: ir.Value, unit: np.ndarray) -> ir.Value:
    """Equal infinities have no difference, so it is taken as zero."""
    gap = build.op(
        "Where", build.op("Equal", one, other), 0 * unit, build.op("Abs", build.op("Sub", one, other))
    )
    share = build.op("Log", build.op("Add", build.op("Exp", build.op("Neg", gap)), unit))
    return build.op("Add", build.op("Max", one, other), share)
