"""These lowerings write GridSample and AffineGrid, by reading a tensor between its pixels.

    grid ─ to pixels ─ Floor ─ to integers ─ flat index ─ Gather, for each corner ─ weighted sum

Coordinates stay in FP32, since FP16 places a point only to half a pixel beyond 512. Indices are formed in
integers, so they stay whole even where a builder overrules that.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, required
from converters.graph.shapes import fixed_sizes, is_float
from targets.lowering.indices import Size, counting, flat_index, on_sizes, product, reshaped, sizes_of
from targets.lowering.rewrite import Results, Target, keep_in_fp32, like, lowers

T = ir.DataType
_Pixel = tuple[ir.Value, ir.Value]
"""An index along one axis, and its weight."""


def as_float(build: Builder, value: Size) -> ir.Value:
    return build.constant(float(value)) if isinstance(value, int) else build.as_type(value, T.FLOAT)


def _neighbours(build: Builder, at: ir.Value, size: Size, nearest: bool, zeros: bool) -> Iterator[_Pixel]:
    """The one or two pixels, along one axis, that each point reads."""
    # Bounded first, because a point far outside would overflow the integers.
    at = build.op("Min", build.op("Max", at, -2.0), build.op("Add", as_float(build, size), 1.0))
    whole = keep_in_fp32(build.op("Round" if nearest else "Floor", keep_in_fp32(at)))
    first = build.cast(whole, T.INT64)
    if nearest:
        pixels = [(first, build.constant(1.0))]
    else:
        fraction = keep_in_fp32(build.op("Sub", at, whole))
        pixels = [(first, build.op("Sub", 1.0, fraction)), (build.op("Add", first, 1), fraction)]
    for index, weight in pixels:
        last = on_sizes(build, "Sub", size, 1)
        bounded = build.op("Min", build.op("Max", index, 0), last)
        yield bounded, build.op("Where", build.op("Equal", bounded, index), weight, 0.0) if zeros else weight


def sampled(
    build: Builder,
    x: ir.Value,
    image: ir.Value,
    points: Sequence[ir.Value],
    rank: int,
    *,
    nearest: bool = False,
    zeros: bool = False,
) -> ir.Value:
    """[..., channels]: `x` at each point. Outside it is zero, or else the nearest border's value.

    `image` holds each point's place in the batch, and `points` its float32 coordinates in pixels, the height
    before the width. Together they broadcast to `rank` axes.
    """
    batch, channels, *space = sizes_of(build, x)
    pixels = build.op("Transpose", x, perm=[0, *range(2, len(space) + 2), 1])
    rows = reshaped(build, pixels, [product(build, [batch, *space]), channels])
    axes = [_neighbours(build, at, size, nearest, zeros) for at, size in zip(points, space, strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        term = build.op("Gather", rows, flat_index(build, [image, *indices], [batch, *space]))
        if zeros or not nearest:
            weight = reduce(partial(build.op, "Mul"), weights)
            weight = weight if x.dtype == T.FLOAT else build.cast(weight, x.dtype or T.FLOAT)
            term = build.op("Mul", term, build.along("Unsqueeze", weight, [rank]))
        terms.append(term)
    return reduce(partial(build.op, "Add"), terms)


def _in_pixels(build: Builder, unit: ir.Value, size: ir.Value, corners: bool) -> ir.Value:
    """From -1..1. The order of the steps is PyTorch's, so that a point between two pixels rounds alike."""
    shifted = build.op("Add", unit, 1.0)
    if corners:
        return build.op("Mul", build.op("Mul", shifted, 0.5), build.op("Sub", size, 1.0))
    return build.op("Mul", build.op("Sub", build.op("Mul", shifted, size), 1.0), 0.5)


def _reflected(build: Builder, at: ir.Value, size: ir.Value, corners: bool) -> ir.Value:
    """The mirrors stand on the outer pixels' centres, or on their edges."""
    low = 0.0 if corners else -0.5
    span = build.op("Max", build.op("Sub", size, 1.0), 1.0) if corners else size
    period, offset = build.op("Mul", span, 2.0), build.op("Sub", at, low)
    laps = build.op("Floor", build.op("Div", offset, period))
    within = build.op("Sub", offset, build.op("Mul", laps, period))
    return build.op("Add", build.op("Sub", span, build.op("Abs", build.op("Sub", within, span))), low)


def _lacks_sampling(target: Target, node: ir.Node) -> bool:
    is_volume = len(fixed_sizes(required(node))) == 5
    return target.lacks(node) or (is_volume and not target.platform.at_least("11.2"))


@lowers("GridSample", when=_lacks_sampling)
def _grid_sample(build: Builder, node: ir.Node, x: ir.Value, grid: ir.Value) -> Results:
    mode = node.attributes.get_string("mode", "linear")
    padding = node.attributes.get_string("padding_mode", "zeros")
    sizes, corners = sizes_of(build, x), bool(node.attributes.get_int("align_corners"))
    if not sizes or not is_float(x) or mode.endswith("cubic"):
        return None
    last, units, points = len(sizes) - 1, as_float(build, grid), []
    for axis in range(2, len(sizes)):
        size = as_float(build, sizes[axis])
        at = _in_pixels(build, build.op("Gather", units, last - axis, axis=last), size, corners)
        points.append(_reflected(build, at, size, corners) if padding == "reflection" else at)
    image = counting(build, sizes[0], last - 1)
    result = sampled(build, x, image, points, last, nearest=mode == "nearest", zeros=padding == "zeros")
    return [build.op("Transpose", result, perm=[0, last, *range(1, last)])]


@lowers("AffineGrid")
def _affine_grid(build: Builder, node: ir.Node, theta: ir.Value) -> Results:
    sizes = [size or 0 for size in fixed_sizes(node.outputs[0])[1:-1]]
    if not sizes or not all(sizes):
        return None
    if node.attributes.get_int("align_corners"):
        steps = [np.linspace(-1, 1, size) for size in sizes]
    else:
        steps = [(2 * np.arange(size) + 1) / size - 1 for size in sizes]
    base = np.stack([*np.meshgrid(*steps, indexing="ij")[::-1], np.ones(sizes)], axis=-1)
    flat = like(theta, base.reshape(1, -1, len(sizes) + 1))
    moved = build.op("MatMul", flat, build.op("Transpose", theta, perm=[0, 2, 1]))
    return [keep_in_fp32(build.op("Reshape", moved, [-1, *sizes, len(sizes)]))]
