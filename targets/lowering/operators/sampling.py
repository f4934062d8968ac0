"""GridSample and AffineGrid, and the reading of a tensor between its pixels.

    grid ─ to pixels ─ Floor ─ to integers ─ flat index ─ Gather, for each corner ─ weighted sum

Coordinates stay in FP32, since FP16 places a point only to half a pixel beyond 512. Indices are formed in
integers, so they stay whole even where a builder overrules that.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder
from targets.lowering.indices import Size, counting, flat_index, product, reshaped, sizes_of
from targets.lowering.rewrite import Results, Rewrite, Target, fixed_sizes, keep_in_fp32, like, operands

T = ir.DataType


@dataclass(frozen=True)
class _Tap:
    """One of the pixels, along one axis, that each point reads."""

    index: ir.Value
    weight: ir.Value


def as_float(build: Builder, value: Size) -> ir.Value:
    if isinstance(value, int):
        return build.constant(float(value))
    return value if value.dtype == T.FLOAT else build.cast(value, T.FLOAT)


def _taps(build: Builder, at: ir.Value, size: Size, nearest: bool, zeros: bool) -> list[_Tap]:
    # Bounded first, because a point far outside would overflow the integers.
    at = build.op("Min", build.op("Max", at, -2.0), build.op("Add", as_float(build, size), 1.0))
    whole = keep_in_fp32(build.op("Round" if nearest else "Floor", keep_in_fp32(at)))
    first = build.cast(whole, T.INT64)
    if nearest:
        taps = [_Tap(first, build.constant(1.0))]
    else:
        fraction = keep_in_fp32(build.op("Sub", at, whole))
        taps = [_Tap(first, build.op("Sub", 1.0, fraction)), _Tap(build.op("Add", first, 1), fraction)]
    return [_inside(build, tap, size, zeros) for tap in taps]


def _inside(build: Builder, tap: _Tap, size: Size, zeros: bool) -> _Tap:
    last = size - 1 if isinstance(size, int) else build.op("Sub", size, 1)
    index = build.op("Min", build.op("Max", tap.index, 0), last)
    if not zeros:
        return _Tap(index, tap.weight)
    return _Tap(index, build.op("Where", build.op("Equal", index, tap.index), tap.weight, 0.0))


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
    axes = [_taps(build, at, size, nearest, zeros) for at, size in zip(points, space, strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        index = flat_index(build, [image, *(tap.index for tap in corner)], [batch, *space])
        term = build.op("Gather", rows, index)
        if zeros or not nearest:
            weight = reduce(lambda one, other: build.op("Mul", one, other), (tap.weight for tap in corner))
            weight = weight if x.dtype == T.FLOAT else build.cast(weight, x.dtype or T.FLOAT)
            term = build.op("Mul", term, build.along("Unsqueeze", weight, [rank]))
        terms.append(term)
    return reduce(lambda one, other: build.op("Add", one, other), terms)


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


def _grid_sample(build: Builder, node: ir.Node) -> Results:
    x, grid = operands(node, 2)
    mode, padding = (
        node.attributes.get_string("mode", "linear"),
        node.attributes.get_string("padding_mode", "zeros"),
    )
    sizes, corners = sizes_of(build, x), bool(node.attributes.get_int("align_corners"))
    if not sizes or not (x.dtype and x.dtype.is_floating_point()) or mode.endswith("cubic"):
        return None
    last, units, points = len(sizes) - 1, as_float(build, grid), []
    for axis in range(2, len(sizes)):
        size = as_float(build, sizes[axis])
        at = _in_pixels(build, build.op("Gather", units, last - axis, axis=last), size, corners)
        points.append(_reflected(build, at, size, corners) if padding == "reflection" else at)
    image = counting(build, sizes[0], last - 1)
    result = sampled(build, x, image, points, last, nearest=mode == "nearest", zeros=padding == "zeros")
    return [build.op("Transpose", result, perm=[0, last, *range(1, last)])]


def _affine_grid(build: Builder, node: ir.Node) -> Results:
    (theta,) = operands(node, 1)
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


def _lacks_sampling(target: Target, node: ir.Node) -> bool:
    is_volume = len(fixed_sizes(operands(node, 1)[0])) == 5
    return target.lacks(node) or (is_volume and not target.platform.at_least("11.2"))


REWRITES = (
    Rewrite(("GridSample",), _grid_sample, _lacks_sampling),
    Rewrite(("AffineGrid",), _affine_grid),
)
