"""Before 8.2, Gather doesn't count a negative index from the end. This is for indices that are computed.

    Gather(x, i)  ->  Gather(x, Where(i < 0, i + size, i))

It runs once, on the model's own nodes: the indices that other lowerings compute are never negative.
"""

import onnx_ir as ir

from converters.findings import Repair
from converters.graph.editing import Builder, Operand, constant_of, required
from converters.graph.names import label
from converters.graph.shapes import fixed_sizes
from targets.lowering.indices import from_start
from targets.lowering.operators.parser_bugs import NEGATIVE_INDEX
from targets.lowering.rewrite import drop_unused
from targets.platform import Platform
from targets.tracing.annotation import annotate, traced
from targets.tracing.sizes import Sizes

_NEVER_NEGATIVE = {"Abs", "ArgMax", "ArgMin", "NonZero", "Relu", "Shape", "Size"}
# These give nothing negative unless their first input, or one of their inputs, has something negative.
_AS_THE_FIRST = {"Cast", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"}
_AS_THE_FIRST |= {"Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_AS_ALL = {"Add", "Concat", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Range"}


def count_from_start(model: ir.Model, platform: Platform, sizes: Sizes) -> list[Repair]:
    nodes = (node for node in model.graph.all_nodes() if NEGATIVE_INDEX.concerns(platform, node))
    gathers = [node for node in nodes if constant_of(node.inputs[1]) is None]
    if not gathers:
        return []
    annotate(model, sizes)
    build, natural = Builder(model.graph, "lowered"), _never_negative(model.graph)
    doubtful = [node for node in gathers if node.inputs[1] not in natural]
    if not doubtful:
        return []
    for node in doubtful:
        node.replace_input_with(1, _counted(build.at(node, label(node)), node))
    drop_unused(model)
    return [Repair(name="lower_operator", detail=NEGATIVE_INDEX.detail, nodes=tuple(map(label, doubtful)))]


def _counted(build: Builder, node: ir.Node) -> ir.Value:
    x, index, axis = required(node), required(node, 1), node.attributes.get_int("axis", 0)
    size: int | ir.Value | None = fixed_sizes(x)[axis] if fixed_sizes(x) else None
    if size is None:
        shape = build.op("Shape", x)
        place: Operand = axis if axis >= 0 else build.op("Add", build.op("Size", shape), axis)
        size = build.op("Gather", shape, place)
    # Such a release has no Where in its arithmetic on sizes.
    if index.dtype == ir.DataType.INT64 and _signs(index) == {-1}:
        return build.op("Add", index, size)
    return from_start(build, index, size)


def _signs(value: ir.Value) -> set[int]:
    """-1 and 1, for what is negative and what is not, at every size that was traced. Both if unknown."""
    arrays = [known.value for known in traced(value)] if (fixed := constant_of(value)) is None else [fixed]
    if not arrays or any(array is None or array.dtype.kind not in "iuf" for array in arrays):
        return {-1, 1}
    tests = [array < 0 for array in arrays if array is not None]
    return {-1 for each in tests if each.any()} | {1 for each in tests if not each.all()}


def _never_negative(graph: ir.Graph) -> set[ir.Value | None]:
    found: set[ir.Value | None] = set()

    def is_natural(value: ir.Value | None) -> bool:
        return value in found or (value is not None and -1 not in _signs(value))

    for node in graph.all_nodes():
        if node.op_type == "TopK":
            found.add(node.outputs[1])
        elif (
            node.op_type in _NEVER_NEGATIVE
            or (node.op_type in _AS_THE_FIRST and is_natural(node.inputs[0]))
            or (node.op_type in _AS_ALL and all(map(is_natural, node.inputs)))
        ):
            found.update(node.outputs)
        elif node.op_type != "Constant":
            found.update(value for value in node.outputs if -1 not in _signs(value))
    return found
