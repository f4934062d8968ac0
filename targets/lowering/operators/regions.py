"""These lowerings write RoiAlign and DeformConv, which read between pixels as GridSample does."""

import math

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, Operand, constant_of, input_of
from converters.graph.shapes import fixed_sizes
from targets.lowering.indices import counting, sizes_of
from targets.lowering.operators.pooling import excess_at_the_end
from targets.lowering.operators.sampling import as_float, sampled
from targets.lowering.parser_bug import FIX_SIZES, ParserBug
from targets.lowering.rewrite import Results, lowers


@lowers("RoiAlign")
def _roi_align(build: Builder, node: ir.Node, x: ir.Value, regions: ir.Value, images: ir.Value) -> Results:
    """Only with a `sampling_ratio`. Without one, the number of points follows each region's size."""
    given, sizes = node.attributes, sizes_of(build, x)
    ratio = given.get_int("sampling_ratio", 0)
    if ratio < 1 or given.get_string("mode", "avg") != "avg" or not sizes or x.dtype is None:
        return None
    default = "half_pixel" if build.opset >= 16 else "output_half_pixel"
    centred = given.get_string("coordinate_transformation_mode", default) == "half_pixel"
    edges = build.op("Mul", as_float(build, regions), given.get_float("spatial_scale", 1.0))
    edges = build.op("Reshape", build.op("Sub", edges, 0.5) if centred else edges, [-1, 4, 1, 1, 1])
    points, within = [], []
    for axis, name in enumerate(("output_height", "output_width")):
        start, end = (build.slice(edges, 1, at - axis, at - axis + 1) for at in (1, 3))
        length, bins = build.op("Sub", end, start), given.get_int(name, 1)
        # The points are [regions, rows, points down a bin, columns, points across a bin].
        shares = ((np.arange(bins * ratio) + 0.5) / (bins * ratio)).astype(np.float32)
        shares = shares.reshape((1, 1, 1, bins, ratio) if axis else (1, bins, ratio, 1, 1))
        length = length if centred else build.op("Max", length, 1.0)
        at = build.op("Add", start, build.op("Mul", length, shares))
        # A point up to a pixel outside reads the border, and one further out counts as zero.
        beyond = build.op("Greater", at, as_float(build, sizes[axis + 2]))
        outside = build.op("Or", build.op("Less", at, -1.0), beyond)
        within.append(build.cast(build.op("Not", outside), x.dtype))
        points.append(at)
    image = build.op("Reshape", build.cast(images, ir.DataType.INT64), [-1, 1, 1, 1, 1])
    mask = build.along("Unsqueeze", build.op("Mul", *within), [5])
    values = build.op("Mul", sampled(build, x, image, points, 5), mask)
    return [build.op("Transpose", build.along("ReduceMean", values, [2, 4], keepdims=0), perm=[0, 3, 1, 2])]


def _undeformed(node: ir.Node, kernel: list[int], output: list[int], axis: int) -> np.ndarray:
    """[1, kernel cells, rows or 1, columns or 1]: where a plain convolution reads, along one axis."""
    stride, step, pad = (
        (node.attributes.get_ints(name) or [default] * 2)[axis]
        for name, default in (("strides", 1), ("dilations", 1), ("pads", 0))
    )
    cells = np.indices(kernel)[axis].reshape(1, -1, 1, 1) * step
    starts = (np.arange(output[axis]) * stride - pad).reshape((1, -1) if axis else (-1, 1))
    return (cells + starts).astype(np.float32)


@ParserBug(
    ("DeformConv",),
    lambda node: any(excess_at_the_end(node)),
    "needs equal padding at both ends",
    "{op} as plain operators",
    fix=FIX_SIZES,
)
@lowers("DeformConv")
def _deform_conv(build: Builder, node: ir.Node, x: ir.Value, weights: ir.Value, offsets: ir.Value) -> Results:
    """What each kernel cell reads becomes a channel, weighed by a 1×1 convolution. Needs fixed sizes."""
    shapes = [fixed_sizes(each) for each in (x, weights, offsets)]
    if any(len(shape) != 4 or None in shape[1:] for shape in shapes):
        return None
    (channels, *space), (_, *kernel), (_, *output) = ([size or 0 for size in shape[1:]] for shape in shapes)
    cells, groups = math.prod(kernel), node.attributes.get_int("offset_group", 1)
    # Each group of channels that shares its offsets is taken as an image of its own.
    parts = build.op("Reshape", x, [-1, channels // groups, *space])
    parts.type, parts.shape = x.type, ir.Shape([None, channels // groups, *space])
    moves = build.op("Reshape", as_float(build, offsets), [-1, cells, 2, *output])
    points = [
        build.op("Add", build.op("Gather", moves, axis, axis=2), _undeformed(node, kernel, output, axis))
        for axis in (0, 1)
    ]
    values = sampled(build, parts, counting(build, sizes_of(build, parts)[0], 3), points, 4, zeros=True)
    if (mask := input_of(node, 4)) is not None:
        values = build.op("Mul", values, build.op("Reshape", mask, [-1, cells, *output, 1]))
    values = build.op("Transpose", values, perm=[0, 4, 1, 2, 3])
    stacked = build.op("Reshape", values, [-1, channels * cells, *output])
    if (fixed := constant_of(weights)) is None:
        flat: Operand = build.op("Reshape", weights, [0, -1, 1, 1])
    else:
        flat = fixed.reshape(len(fixed), -1, 1, 1)
    bias, group = filter(None, node.inputs[3:4]), node.attributes.get_int("group", 1)
    return [build.op("Conv", stacked, flat, *bias, kernel_shape=[1, 1], group=group)]
