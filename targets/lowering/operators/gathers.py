"""These lowerings write GatherElements, GatherND and CumSum with the one Gather that every release has."""

import onnx_ir as ir

from converters.graph.editing import Builder
from converters.graph.shapes import fixed_sizes
from targets.lowering.indices import columns, counting, flat_index, from_start, product, reshaped, sizes_of
from targets.lowering.rewrite import Results, like, lowers
from targets.tracing.annotation import traced_constant, traced_shapes


@lowers("GatherElements", before="8.2")  # 8.0 has the operator, but not at a dynamic batch
def _gather_elements(build: Builder, node: ir.Node, x: ir.Value, index: ir.Value) -> Results:
    sizes, picked = sizes_of(build, x), sizes_of(build, index)
    if not sizes or len(picked) != len(sizes):
        return None
    axis = node.attributes.get_int("axis", 0) % len(sizes)
    last = len(sizes) - 1
    coordinates = [
        from_start(build, index, sizes[axis]) if each == axis else counting(build, count, last - each)
        for each, count in enumerate(picked)
    ]
    return [build.op("Gather", build.op("Reshape", x, [-1]), flat_index(build, coordinates, sizes))]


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


@lowers("CumSum")
def _cumulative_sum(build: Builder, node: ir.Node, x: ir.Value, named: ir.Value) -> Results:
    """Adds the tensor to itself moved by 1, 2, 4... places, up to the greatest length that the axis can have.

    A product with a triangle of ones would take no integers, and would spread an infinity backwards.
    """
    given, sizes = traced_constant(named), sizes_of(build, x)
    shapes = traced_shapes(node.outputs[0])
    if given is None or not sizes or not shapes or x.dtype is None:
        return None
    axis = int(given.item()) % len(sizes)
    places = counting(build, sizes[axis])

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
        return build.op("Where", build.op("Greater", marks, 0), taken, like(x, 0))

    total = moved(x, 1) if node.attributes.get_int("exclusive") else build.op("Identity", x)
    for step in range(max(max(shape[axis] for shape in shapes) - 1, 0).bit_length()):
        total = build.op("Add", total, moved(total, 2**step))
    return [total]
