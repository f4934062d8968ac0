"""Valid nodes that a release's parser would misread, written in a way that it reads rightly.

Most of these would build without a word, and compute something else.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from converters.editing import Builder, constant_of
from targets.check import misread
from targets.check.special_cases import misses_allow_zero
from targets.lowering.definitions import defaults_of
from targets.lowering.indices import sizes_of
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


def _tensor_constant(build: Builder, node: ir.Node) -> Results:
    return [build.constant(constant_of(node.outputs[0]))]


def _counted_from_the_start(build: Builder, node: ir.Node) -> Results:
    x, indices = operands(node, 2)
    sizes, given = sizes_of(build, x), np.asarray(constant_of(indices), np.int64)
    if not sizes:
        return None
    size, wraps = sizes[node.attributes.get_int("axis", 0)], np.asarray(given < 0, np.int64)
    counted = (
        given + wraps * size
        if isinstance(size, int)
        else build.op("Add", given, build.op("Mul", wraps, size))
    )
    return [build.op("Gather", x, counted, **settings_of(node))]


def _sum_without_axes(build: Builder, node: ir.Node) -> Results:
    if node.attributes.get_int("noop_with_empty_axes"):
        return [build.op("Identity", node.inputs[0])]
    return [build.op("ReduceSum", node.inputs[0], **settings_of(node))]


def _with_kernel_shape(build: Builder, node: ir.Node) -> Results:
    kernel = fixed_sizes(operands(node, 2)[1])[2:]
    if not kernel or None in kernel:
        return None
    return [build.op("Conv", *node.inputs, kernel_shape=kernel, **settings_of(node))]


def _with_defaults(build: Builder, node: ir.Node) -> Results:
    attributes = defaults_of(node.op_type, build.opset) | settings_of(node)
    return [build.op(node.op_type, *node.inputs, **attributes)]


def _with_default_mode(build: Builder, node: ir.Node) -> Results:
    """Linear is the default under either name."""
    return [build.op("GridSample", *node.inputs, **settings_of(node, "mode"))]


def _risks(misreading: misread.Misreading) -> Callable[[Goal, ir.Node], bool]:
    return lambda goal, node: misreading.is_possible(goal.platform, node)


def _names_linear_anew(goal: Goal, node: ir.Node) -> bool:
    is_linear = node.attributes.get_string("mode") == "linear"
    return is_linear and misread.GRID_MODE.is_possible(goal.platform, node)


def _needs_allow_zero(goal: Goal, node: ir.Node) -> bool:
    return misses_allow_zero(goal.platform, goal.opset, node)


_DEFAULTS = "{op}'s defaults written out"

REWRITES = (
    Rewrite(("Shape",), _shape_then_slice, _lacks_shape_range, "Shape's start and end as a Slice"),
    Rewrite(("TopK",), _largest_of_negatives, Goal.refuses_attribute, "TopK's smallest as the largest of -x"),
    Rewrite(("Constant",), _tensor_constant, Goal.refuses_attribute, "Constant's integers as a tensor"),
    Rewrite(
        None, _counted_from_the_start, _risks(misread.INDEX_FROM_THE_END), "Gather counts from the start"
    ),
    Rewrite(("ReduceSum",), _sum_without_axes, _risks(misread.NO_AXES), "ReduceSum without its empty axes"),
    Rewrite(None, _with_kernel_shape, _risks(misread.KERNEL_SHAPE), "Conv's kernel_shape written out"),
    Rewrite(None, _with_defaults, _risks(misread.UPPER), _DEFAULTS),
    Rewrite(None, _with_defaults, _risks(misread.SAMPLING_RATIO), _DEFAULTS),
    Rewrite(("Reshape",), _with_defaults, _needs_allow_zero, _DEFAULTS),
    Rewrite(("GridSample",), _with_default_mode, _names_linear_anew, "GridSample's mode left to its default"),
)
