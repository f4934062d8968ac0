"""These lowerings write RoiAlign, MaxRoiPool and DeformConv, which read where the data tells them to."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, Operand, constant_of, input_of
from converters.graph.shapes import fixed_sizes
from targets.lowering.indices import Size, counting, flat_index, product, reshaped, shape_of, sizes_of
from targets.lowering.operators.pooling import excess_at_the_end
from targets.lowering.operators.sampling import as_float, sampled
from targets.lowering.parser_bug import ParserBug
from targets.lowering.rewrite import Results, keep_in_fp32, like, lowers

_POINTS_NEAR_A_PIXEL = 6


@lowers("RoiAlign")
def _roi_align(build: Builder, node: ir.Node, x: ir.Value, regions: ir.Value, images: ir.Value) -> Results:
    given, sizes = node.attributes, sizes_of(build, x)
    ratio = given.get_int("sampling_ratio", 0)
    is_mean = given.get_string("mode", "avg") == "avg"
    if (ratio < 1 and not is_mean) or not sizes or x.dtype is None:
        return None
    default = "half_pixel" if build.opset >= 16 else "output_half_pixel"
    centred = given.get_string("coordinate_transformation_mode", default) == "half_pixel"
    edges = build.op("Mul", as_float(build, regions), given.get_float("spatial_scale", 1.0))
    edges = build.op("Reshape", build.op("Sub", edges, 0.5) if centred else edges, [-1, 4, 1, 1, 1])
    points, within = [], []
    for axis, name in enumerate(("output_height", "output_width")):
        start, end = (build.slice(edges, 1, at - axis, at - axis + 1) for at in (1, 3))
        length, bins = build.op("Sub", end, start), given.get_int(name, 1)
        length = length if centred else build.op("Max", length, 1.0)
        if ratio < 1:
            points.append(_pixel_weights(build, start, length, bins, sizes[axis + 2]))
            continue
        # The points are [regions, rows, points down a bin, columns, points across a bin].
        shares = ((np.arange(bins * ratio) + 0.5) / (bins * ratio)).astype(np.float32)
        shares = shares.reshape((1, 1, 1, bins, ratio) if axis else (1, bins, ratio, 1, 1))
        at = build.op("Add", start, build.op("Mul", length, shares))
        # A point up to a pixel outside reads the border, and one further out counts as zero.
        beyond = build.op("Greater", at, as_float(build, sizes[axis + 2]))
        outside = build.op("Or", build.op("Less", at, -1.0), beyond)
        within.append(build.cast(build.op("Not", outside), x.dtype))
        points.append(_clamped(build, at, sizes[axis + 2]))
    if ratio < 1:
        return [_weighed(build, x, images, *(build.as_type(each, x.dtype) for each in points))]
    image = build.op("Reshape", build.cast(images, ir.DataType.INT64), [-1, 1, 1, 1, 1])
    mask = build.along("Unsqueeze", build.op("Mul", *within), [5])
    values = build.op("Mul", sampled(build, x, image, points, 5, join="Add" if is_mean else "Max"), mask)
    pooled = build.along("ReduceMean" if is_mean else "ReduceMax", values, [2, 4], keepdims=0)
    return [build.op("Transpose", pooled, perm=[0, 3, 1, 2])]


def _clamped(build: Builder, at: ir.Value, size: Size) -> ir.Value:
    return build.op("Min", build.op("Max", at, 0.0), build.op("Sub", as_float(build, size), 1.0))


def _pixel_weights(build: Builder, start: ir.Value, length: ir.Value, bins: int, size: Size) -> ir.Value:
    """[regions, bins, pixels]: each pixel's share in a bin along one axis, with no `sampling_ratio`.

    A bin then has as many points as it is pixels long. They are over half a pixel apart, so that however many
    there are, a few reach any one pixel.
    """
    start, width = (build.op("Reshape", each, [-1, 1, 1, 1]) for each in (start, length))
    width = build.op("Div", width, float(bins))
    count = build.op("Ceil", width)
    divisor = build.op("Max", count, 1.0)
    step = build.op("Div", width, divisor)
    begin = build.op(
        "Add", start, build.op("Mul", width, np.arange(bins, dtype=np.float32).reshape(-1, 1, 1))
    )
    pixels = build.cast(counting(build, size, 1), ir.DataType.FLOAT)
    ahead = build.op("Sub", build.op("Sub", pixels, 1.0), begin)
    skipped = build.op("Floor", build.op("Sub", build.op("Div", ahead, build.op("Max", step, 0.5)), 0.5))
    first = build.op("Where", build.op("Greater", count, 1.0), build.op("Max", skipped, 0.0), 0.0)
    turns = build.op("Add", first, np.arange(_POINTS_NEAR_A_PIXEL, dtype=np.float32))
    at = build.op("Add", begin, build.op("Mul", build.op("Add", turns, 0.5), step))
    outside = build.op("Or", build.op("Less", at, -1.0), build.op("Greater", at, as_float(build, size)))
    counts = build.op("And", build.op("Less", turns, count), build.op("Not", outside))
    nearness = build.op("Sub", 1.0, build.op("Abs", build.op("Sub", _clamped(build, at, size), pixels)))
    shares = build.op("Div", build.op("Where", counts, build.op("Relu", nearness), 0.0), divisor)
    result = keep_in_fp32(build.along("ReduceSum", shares, [3], keepdims=0))
    result.dtype = ir.DataType.FLOAT
    return result


def _weighed(build: Builder, x: ir.Value, images: ir.Value, down: ir.Value, across: ir.Value) -> ir.Value:
    """Two matrix products. The images are stacked as one tall one, so none is copied for each region."""
    batch, channels, height, width = sizes_of(build, x)
    owner = build.op("Reshape", build.cast(images, ir.DataType.INT64), [-1, 1, 1, 1])
    is_own = build.cast(build.op("Equal", owner, counting(build, batch, 1)), x.dtype or ir.DataType.FLOAT)
    rows = build.op("Reshape", build.op("Mul", build.along("Unsqueeze", down, [2]), is_own), [0, 0, -1])
    tall = build.op("Transpose", x, perm=[0, 2, 1, 3])
    tall = reshaped(build, tall, [product(build, [batch, height]), product(build, [channels, width])])
    bands = build.op("Reshape", build.op("MatMul", rows, tall), shape_of(build, [0, 0, channels, width]))
    columns = build.along("Unsqueeze", build.op("Transpose", across, perm=[0, 2, 1]), [1])
    return build.op("Transpose", build.op("MatMul", bands, columns), perm=[0, 2, 1, 3])


@lowers("MaxRoiPool")
def _roi_pool(
    build: Builder,
    node: ir.Node,
    x: ir.Value,
    regions: ir.Value,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float = 1.0,
) -> Results:
    """A table has the maximum of every block whose sides are powers of two. Four such blocks cover a bin."""
    sizes, space = sizes_of(build, x), [size or 0 for size in fixed_sizes(x)[2:]]
    if len(space) != 2 or not all(space):
        return None
    table = build.along("Unsqueeze", build.op("Transpose", x, perm=[0, 2, 3, 1]), [1, 3])
    rows = build.op("Reshape", as_float(build, regions), [-1, 5, 1, 1])
    scaled = build.op("Mul", rows, spatial_scale)
    edges = build.op(
        "Mul", build.op("Sign", scaled), build.op("Floor", build.op("Add", build.op("Abs", scaled), 0.5))
    )
    corners, has_pixels, extents = [], [], [sizes[0]]
    for axis, (size, bins) in enumerate(zip(space, pooled_shape, strict=True)):
        levels = [table]
        for level in range(size.bit_length() - 1):
            on = build.op(
                "Gather", levels[-1], np.minimum(np.arange(size) + 2**level, size - 1), axis=2 + 2 * axis
            )
            levels.append(build.op("Max", levels[-1], on))
        table = build.op("Concat", *levels, axis=1 + 2 * axis)
        extents.append(len(levels) * size)
        start, end = (build.op("Gather", edges, at - axis, axis=1) for at in (2, 4))
        length = build.op("Max", build.op("Add", build.op("Sub", end, start), 1.0), 1.0)
        width, turns = build.op("Div", length, float(bins)), np.arange(bins, dtype=np.float32)
        ends = []
        for rounding, turn in (("Floor", turns), ("Ceil", turns + 1)):
            offset = build.op(rounding, build.op("Mul", width, turn if axis else turn[:, None]))
            edge = keep_in_fp32(build.op("Clip", build.op("Add", start, offset), 0.0, float(size)))
            ends.append(build.cast(edge, ir.DataType.INT64))
        span = build.op("Sub", ends[1], ends[0])
        has_pixels.append(build.op("Greater", build.along("Unsqueeze", span, [3]), 0))
        fitting = np.array([max(each.bit_length() - 1, 0) for each in range(size + 1)])
        base, side = (build.op("Gather", each, span) for each in (fitting * size, 2**fitting))
        firsts = (ends[0], build.op("Sub", ends[1], side))
        corners.append(
            [build.op("Add", base, build.op("Min", build.op("Max", at, 0), size - 1)) for at in firsts]
        )
    image = build.cast(build.op("Gather", rows, 0, axis=1), ir.DataType.INT64)
    table = reshaped(build, table, [product(build, extents), sizes[1]])
    blocks = [
        build.op("Gather", table, flat_index(build, [image, *at], extents))
        for at in itertools.product(*corners)
    ]
    largest = build.op("Where", build.op("And", *has_pixels), build.op("Max", *blocks), like(x, 0))
    return [build.op("Transpose", largest, perm=[0, 3, 1, 2])]


def _undeformed(build: Builder, node: ir.Node, kernel: list[int], output: list[Size], axis: int) -> ir.Value:
    """[kernel cells, rows or 1, columns or 1]: where a plain convolution reads, along one axis."""
    stride, step, pad = (
        (node.attributes.get_ints(name) or [default] * len(kernel))[axis]
        for name, default in (("strides", 1), ("dilations", 1), ("pads", 0))
    )
    cells = np.indices(kernel)[axis].reshape(-1, *[1] * len(kernel)) * step - pad
    starts = build.op("Mul", counting(build, output[axis], len(kernel) - 1 - axis), stride)
    return build.cast(build.op("Add", cells.astype(np.int64), starts), ir.DataType.FLOAT)


@ParserBug(
    ("DeformConv",),
    lambda node: any(excess_at_the_end(node)),
    "needs equal padding at both ends",
    "{op} as plain operators",
)
@lowers("DeformConv")
def _deform_conv(build: Builder, node: ir.Node, x: ir.Value, weights: ir.Value, offsets: ir.Value) -> Results:
    """What each kernel cell reads becomes a channel, weighed by a 1×1 convolution."""
    sizes, output, kernel = sizes_of(build, x), sizes_of(build, offsets)[2:], fixed_sizes(weights)[2:]
    if not sizes or not isinstance(channels := sizes[1], int) or not output or not kernel or None in kernel:
        return None
    window, count = [size or 0 for size in kernel], len(kernel)
    cells, groups = math.prod(window), node.attributes.get_int("offset_group", 1)
    # Each group of channels that shares its offsets is taken as an image of its own.
    images = product(build, [sizes[0], groups])
    parts = reshaped(build, x, [images, channels // groups, *sizes[2:]])
    parts.type, parts.shape = x.type, ir.Shape([None, channels // groups, *fixed_sizes(x)[2:]])
    moves = reshaped(build, as_float(build, offsets), [images, cells, count, *output])
    points = [
        build.op(
            "Add", build.op("Gather", moves, axis, axis=2), _undeformed(build, node, window, output, axis)
        )
        for axis in range(count)
    ]
    values = sampled(build, parts, counting(build, images, count + 1), points, count + 2, padding="zeros")
    if (mask := input_of(node, 4)) is not None:
        values = build.op("Mul", values, reshaped(build, mask, [images, cells, *output, 1]))
    values = build.op("Transpose", values, perm=[0, count + 2, *range(1, count + 2)])
    stacked, ones = reshaped(build, values, [sizes[0], channels * cells, *output]), [1] * count
    if (fixed := constant_of(weights)) is None:
        flat: Operand = build.op("Reshape", weights, [0, -1, *ones])
    else:
        flat = fixed.reshape(len(fixed), -1, *ones)
    bias, group = filter(None, node.inputs[3:4]), node.attributes.get_int("group", 1)
    return [build.op("Conv", stacked, flat, *bias, kernel_shape=ones, group=group)]
