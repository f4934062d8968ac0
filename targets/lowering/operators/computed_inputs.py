"""These lowerings rewrite operators whose parser wants a constant, where the model computes that input."""

import onnx_ir as ir

from converters.graph.editing import Builder, input_of, required
from converters.graph.shapes import rank_of
from targets.lowering.operators.definitions import needs_constants
from targets.lowering.operators.normalization import normalized
from targets.lowering.rewrite import Results, Target, like, lowers
from targets.tracing.annotation import traced_constant

_DETAIL = "{op} with computed inputs as plain operators"


def _is_computed(node: ir.Node, *indices: int) -> bool:
    """One that only looks computed is written out by a later lowering."""
    return any((value := input_of(node, at)) and traced_constant(value) is None for at in indices)


def _by_channel(build: Builder, value: ir.Value, rank: int) -> ir.Value:
    return build.op("Reshape", value, [1, -1, *[1] * (rank - 2)])


@lowers("Clip", when=needs_constants, detail=_DETAIL)
def _clip(
    build: Builder, node: ir.Node, x: ir.Value, low: ir.Value | None = None, high: ir.Value | None = None
) -> Results:
    if not _is_computed(node, 1, 2):
        return None
    raised = x if low is None else build.op("Max", x, low)
    return [raised if high is None else build.op("Min", raised, high)]


@lowers("Conv", "ConvTranspose", when=needs_constants, detail="{op}'s computed bias as an Add")
def _bias_apart(build: Builder, node: ir.Node, x: ir.Value, weights: ir.Value) -> Results:
    if not _is_computed(node, 2) or not (rank := rank_of(x)):
        return None
    return [build.op("Add", *build.rebuilt(node, x, weights), _by_channel(build, required(node, 2), rank))]


@lowers("BatchNormalization", when=needs_constants, detail=_DETAIL)
def _batch(build: Builder, node: ir.Node, x: ir.Value, *, epsilon: float = 1e-5) -> Results:
    if (
        not _is_computed(node, 1, 2, 3, 4)
        or not (rank := rank_of(x))
        or node.attributes.get_int("training_mode")
    ):
        return None
    scale, bias, mean, variance = (_by_channel(build, required(node, at), rank) for at in range(1, 5))
    factor = build.op("Div", scale, build.op("Sqrt", build.op("Add", variance, like(x, epsilon))))
    return [build.op("Add", build.op("Mul", build.op("Sub", x, mean), factor), bias)]


def _instance_refused(target: Target, node: ir.Node) -> bool:
    rank, rules = rank_of(required(node)), target.restrictions(node)
    is_misshapen = any(each.static or (rank and each.ranks and rank not in each.ranks) for each in rules)
    return is_misshapen or needs_constants(target, node)


@lowers("InstanceNormalization", when=_instance_refused)
def _instance(
    build: Builder, node: ir.Node, x: ir.Value, scale: ir.Value, bias: ir.Value, *, epsilon: float = 1e-5
) -> Results:
    if not (rank := rank_of(x)):
        return None
    result = normalized(build, x, x.dtype, range(2, rank), epsilon)[0]
    scaled = build.op("Mul", result, _by_channel(build, scale, rank))
    return [build.op("Add", scaled, _by_channel(build, bias, rank))]


@lowers("Split", when=needs_constants, detail="Split into computed sizes as Slice")
def _slices(build: Builder, node: ir.Node, x: ir.Value, sizes: ir.Value, *, axis: int = 0) -> Results:
    if not _is_computed(node, 1):
        return None
    start, parts = build.constant([0]), []
    for index in range(len(node.outputs)):
        end = build.op("Add", start, build.slice(sizes, 0, index, index + 1))
        parts.append(build.op("Slice", x, start, end, [axis]))
        start = end
    return parts
