"""Attributes and inputs that an old parser passes over, though its opset has them.

Most of these would build without a word, and compute something else.
"""

import onnx_ir as ir

from converters.editing import Builder
from targets.check.special_cases import has_no_axes, misses_allow_zero, misses_kernel_shape
from targets.lowering.rewrite import Goal, Results, Rewrite, fixed_sizes, operands, settings_of

_INT32_MAX = 2**31 - 1


def _lacks_shape_range(goal: Goal, node: ir.Node) -> bool:
    return goal.refuses_attribute(node) or (goal.opset < 15 and bool(node.attributes))


def _shape_then_slice(build: Builder, node: ir.Node) -> Results:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", _INT32_MAX)
    return [build.slice(build.op("Shape", node.inputs[0]), 0, start, min(end, _INT32_MAX))]


def _largest_of_negatives(build: Builder, node: ir.Node) -> Results:
    x, count = operands(node, 2)
    values, indices = build.node(
        "TopK", build.op("Neg", x), count, outputs=2, **settings_of(node, "largest")
    ).outputs
    return [build.op("Neg", values), indices]


def _sum_without_axes(build: Builder, node: ir.Node) -> Results:
    if node.attributes.get_int("noop_with_empty_axes"):
        return [build.op("Identity", node.inputs[0])]
    return [build.op("ReduceSum", node.inputs[0], **settings_of(node))]


def _with_kernel_shape(build: Builder, node: ir.Node) -> Results:
    kernel = fixed_sizes(operands(node, 2)[1])[2:]
    if not kernel or None in kernel:
        return None
    return [build.op(node.op_type, *node.inputs, kernel_shape=kernel, **settings_of(node))]


def _with_allow_zero(build: Builder, node: ir.Node) -> Results:
    return [build.op("Reshape", *node.inputs, allowzero=0)]


REWRITES = (
    Rewrite(("Shape",), _shape_then_slice, _lacks_shape_range, "Shape's start and end as a Slice"),
    Rewrite(("TopK",), _largest_of_negatives, Goal.refuses_attribute, "TopK's smallest as the largest of -x"),
    Rewrite(
        ("ReduceSum",),
        _sum_without_axes,
        lambda goal, node: has_no_axes(goal.platform, node),
        "ReduceSum's empty list of axes spelled out",
    ),
    Rewrite(
        ("Conv", "ConvTranspose"),
        _with_kernel_shape,
        lambda goal, node: misses_kernel_shape(goal.platform, node),
        "{op}'s kernel_shape written out",
    ),
    Rewrite(
        ("Reshape",),
        _with_allow_zero,
        lambda goal, node: misses_allow_zero(goal.platform, goal.opset, node),
        "Reshape's default allowzero written out",
    ),
)
