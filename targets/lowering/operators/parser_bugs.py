"""Valid nodes that a release's parser would misread, written in a way that it reads rightly.

Most of these would build without a word, and compute something else.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, input_of, settings_of
from targets.check.rules import parser_bugs as misread
from targets.check.rules.parser_bugs import INT32_MAX, INT32_MIN
from targets.check.rules.special_cases import misses_allow_zero
from targets.lowering.indices import product, reshaped, sizes_of
from targets.lowering.operators.definitions import defaults_of
from targets.lowering.rewrite import (
    Results,
    Rewrite,
    Target,
    fixed_sizes,
    keep_in_fp32,
    like,
    mending,
    operands,
)
from targets.tracing.annotation import traced_shapes


def _lacks_shape_range(target: Target, node: ir.Node) -> bool:
    return target.refuses_attribute(node) or (target.opset < 15 and bool(node.attributes))


def _shape_then_slice(build: Builder, node: ir.Node) -> Results:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", INT32_MAX)
    return [build.slice(build.op("Shape", node.inputs[0]), 0, start, min(end, INT32_MAX))]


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


def _without(attribute: str) -> Callable[[Builder, ir.Node], Results]:
    def rewritten(build: Builder, node: ir.Node) -> Results:
        settings = settings_of(node, attribute)
        return build.node(node.op_type, *node.inputs, outputs=len(node.outputs), **settings).outputs

    return rewritten


def _with_channel_axis(build: Builder, node: ir.Node) -> Results:
    return [build.op(node.op_type, *node.inputs, axis=1, **settings_of(node))]


def _as_matrix(build: Builder, node: ir.Node) -> Results:
    (x,) = operands(node, 1)
    sizes, axis = sizes_of(build, x), node.attributes.get_int("axis", 1)
    return [reshaped(build, x, [product(build, sizes[:axis]), product(build, sizes[axis:])])]


def _with_axes(build: Builder, node: ir.Node) -> Results:
    """Only where the same axes have size 1 at every size of the inputs."""
    (x,) = operands(node, 1)
    found = {tuple(axis for axis, size in enumerate(shape) if size == 1) for shape in traced_shapes(x)}
    if len(found) != 1:
        return None
    (axes,) = found
    return [build.along("Squeeze", x, axes) if axes else build.op("Identity", x)]


def _reversed_then_forwards(build: Builder, node: ir.Node) -> Results:
    """Place `i` of an axis is place `-1 - i` of its reversal, whichever end it is counted from."""
    steps = np.asarray(constant_of(node.inputs[4]))
    axes = np.arange(len(steps)) if node.inputs[3] is None else constant_of(node.inputs[3])
    if axes is None:
        return None
    back = steps < 0
    whole = [[each] * int(back.sum()) for each in (-1, INT32_MIN, -1)]
    turned = build.op("Slice", node.inputs[0], *whole[:2], axes[back].tolist(), whole[2])

    def mirrored(bound: ir.Value) -> ir.Value:
        if (fixed := constant_of(bound)) is not None:
            return build.constant(np.where(back, -1 - fixed, fixed).clip(INT32_MIN, INT32_MAX).tolist())
        wide = bound if bound.dtype == ir.DataType.INT64 else build.cast(bound, ir.DataType.INT64)
        both = build.op("Concat", wide, build.op("Sub", [-1], wide), axis=0)
        return build.op("Gather", both, (np.arange(len(back)) + len(back) * back).tolist())

    bounds = map(mirrored, operands(node, 3)[1:])
    return [build.op("Slice", turned, *bounds, axes.tolist(), np.abs(steps).tolist())]


def _fully_connected(build: Builder, node: ir.Node) -> Results:
    x, weights = operands(node, 2)
    matrix, bias = np.asarray(constant_of(weights)), input_of(node, 2)
    row = np.zeros(matrix.shape[0 if node.attributes.get_int("transB") else 1], matrix.dtype)
    given = row if bias is None else constant_of(bias)
    whole = row + given if given is not None and given.ndim == 1 else bias
    if node.attributes.get_int("transA"):
        x = build.op("Transpose", x, perm=[1, 0])
    return [build.op("Gemm", x, weights, whole, **settings_of(node, "transA"))]


def _product_of_matrices(build: Builder, node: ir.Node) -> Results:
    left, right = operands(node, 2)
    rank = max(len(fixed_sizes(each)) for each in (left, right))
    if len(fixed_sizes(left)) == 1:
        left, added = build.along("Unsqueeze", left, [0]), rank - 2
    else:
        right, added = build.along("Unsqueeze", right, [1]), rank - 1
    return [build.along("Squeeze", build.op("MatMul", left, right), [added])]


def _of_magnitudes(build: Builder, node: ir.Node) -> Results:
    return [build.op(node.op_type, build.op("Abs", node.inputs[0]), **settings_of(node))]


def _shifted_log_sum_exp(build: Builder, node: ir.Node) -> Results:
    """The parser takes Exp of the values as they are, which overflows above 88."""
    (x,), axes, settings = operands(node, 1), node.inputs[1:], settings_of(node)
    if x.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return None
    largest = np.finfo(x.dtype.numpy()).max

    def peak(**changed: int) -> ir.Value:
        # Finite, since a row that is masked throughout would otherwise give NaN.
        found = build.op("ReduceMax", x, *axes, **settings | changed)
        return build.op("Clip", found, like(x, -largest), like(x, largest))

    powers = build.op("Exp", build.op("Sub", x, peak(keepdims=1)))
    return [build.op("Add", build.op("ReduceLogSum", powers, *axes, **settings), peak())]


def _shifted_log_softmax(build: Builder, node: ir.Node) -> Results:
    """The parser takes Log of Softmax, which is infinite wherever a probability rounds to zero."""
    (x,) = operands(node, 1)
    axis, rank = node.attributes.get_int("axis", -1 if build.opset >= 13 else 1), len(fixed_sizes(x))
    if build.opset >= 13 or axis == -1:
        axes = [axis % rank if rank else axis]
    elif rank:
        axes = list(range(axis % rank, rank))
    else:
        return None
    shifted = build.op("Sub", x, build.along("ReduceMax", x, axes))
    total = build.along("ReduceSum", build.op("Exp", shifted), axes)
    return [keep_in_fp32(build.op("Sub", shifted, build.op("Log", total)))]


def _always(target: Target, node: ir.Node) -> bool:
    return not node.domain


def _names_linear_anew(target: Target, node: ir.Node) -> bool:
    is_linear = node.attributes.get_string("mode") == "linear"
    return is_linear and misread.GRID_MODE.is_possible(target.platform, node)


def _needs_axes(target: Target, node: ir.Node) -> bool:
    shape = operands(node, 1)[0].shape
    is_read = target.platform.at_least("7.2") and shape is not None and shape.is_static()
    return misread.SQUEEZE_ALL.shows(node) and not is_read


def _needs_allow_zero(target: Target, node: ir.Node) -> bool:
    return misses_allow_zero(target.platform, target.opset, node)


_DEFAULTS = "{op}'s defaults written out"

REWRITES = (
    Rewrite(("Shape",), _shape_then_slice, _lacks_shape_range, "Shape's start and end as a Slice"),
    Rewrite(
        ("TopK",), _largest_of_negatives, Target.refuses_attribute, "TopK's smallest as the largest of -x"
    ),
    Rewrite(("Constant",), _tensor_constant, Target.refuses_attribute, "Constant's integers as a tensor"),
    mending(misread.INDEX_FROM_THE_END, _counted_from_the_start, "Gather counts from the start"),
    mending(
        replace(misread.NO_AXES, op_types=("ReduceSum",)),
        _sum_without_axes,
        "ReduceSum without its empty axes",
    ),
    mending(misread.KERNEL_SHAPE, _with_kernel_shape, "Conv's kernel_shape written out"),
    mending(misread.UPPER, _with_defaults, _DEFAULTS),
    mending(misread.SAMPLING_RATIO, _with_defaults, _DEFAULTS),
    mending(misread.FLAT_EDGE, _as_matrix, "Flatten as Reshape", by_shape=True),
    Rewrite(("Squeeze",), _with_axes, _needs_axes, "Squeeze's axes written out"),
    mending(misread.BACKWARDS, _reversed_then_forwards, "Slice's negative step as a reversal"),
    mending(misread.NO_BIAS, _fully_connected, "Gemm with a bias of zeros"),
    mending(misread.FULLY_CONNECTED, _fully_connected, "Gemm with a bias for each output, and no transA"),
    mending(misread.VECTOR, _product_of_matrices, "MatMul's vector as a matrix", by_shape=True),
    mending(misread.ODD_POWER, _of_magnitudes, "GlobalLpPool's absolute value written out"),
    Rewrite(("ReduceLogSumExp",), _shifted_log_sum_exp, _always, "ReduceLogSumExp less its largest value"),
    Rewrite(("LogSoftmax",), _shifted_log_softmax, _always, "LogSoftmax less its largest value"),
    Rewrite(("Reshape",), _with_defaults, _needs_allow_zero, _DEFAULTS),
    mending(misread.IDLE_REDUCTION, _without("reduction"), "{op}'s reduction left to its default"),
    mending(misread.IDLE_PADS, _without("pads"), "{op}'s pads left to its auto_pad"),
    mending(misread.IDLE_AXIS, _without("axis"), "{op} of a scalar without its axis"),
    mending(misread.CHANNEL_AXIS, _with_channel_axis, _DEFAULTS),
    # Linear is the default under either name.
    Rewrite(("GridSample",), _without("mode"), _names_linear_anew, "GridSample's mode left to its default"),
)
