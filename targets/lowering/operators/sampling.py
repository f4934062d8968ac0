"""These lowerings write GridSample and AffineGrid, by reading a tensor between its pixels.

    grid ─ to pixels ─ Floor ─ to integers ─ flat index ─ Gather, for each corner ─ weighted sum

Coordinates stay in FP32, since FP16 places a point only to half a pixel beyond 512. Indices are formed in
integers, so they stay whole even where a builder overrules that.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import onnx_ir as ir

from converters.graph.editing import Builder, required
from converters.graph.shapes import fixed_sizes, is_float
from targets.lowering.indices import Size, counting, flat_index, on_sizes, product, reshaped, sizes_of
from targets.lowering.rewrite import Results, Target, keep_in_fp32, lowers

T = ir.DataType
_MIRROR_GAPS = {"centres": 0, "edges": 1}
_Pixel = tuple[ir.Value, ir.Value]
"""An index along one axis, and its weight."""


def as_float(build: Builder, value: Size) -> ir.Value:
    return build.constant(float(value)) if isinstance(value, int) else build.as_type(value, T.FLOAT)


def _neighbours(build: Builder, at: ir.Value, size: Size, mode: str, padding: str) -> Iterator[_Pixel]:
    """The one, two or four pixels, along one axis, that each point reads."""
    nearest = mode == "nearest"
    # Bounded first, because a point far outside would overflow the integers.
    at = build.op("Min", build.op("Max", at, -3.0), build.op("Add", as_float(build, size), 2.0))
    whole = keep_in_fp32(build.op("Round" if nearest else "Floor", keep_in_fp32(at)))
    first = build.cast(whole, T.INT64)
    if nearest:
        pixels = [(first, build.constant(1.0))]
    else:
        fraction = keep_in_fp32(build.op("Sub", at, whole))
        pixels = [(first, build.op("Sub", 1.0, fraction)), (build.op("Add", first, 1), fraction)]
    if mode == "cubic":
        pixels = [(build.op("Add", first, by), _cubic(build, fraction, by)) for by in range(-1, 3)]
    zeros, last = padding == "zeros", on_sizes(build, "Sub", size, 1)
    for index, weight in pixels:
        if padding in _MIRROR_GAPS:
            gap = _MIRROR_GAPS[padding]
            index = build.op("Max", index, build.op("Sub", -gap, index))
            index = build.op(
                "Min", index, build.op("Sub", build.op("Add", build.op("Mul", last, 2), gap), index)
            )
        bounded = build.op("Min", build.op("Max", index, 0), last)
        yield bounded, build.op("Where", build.op("Equal", bounded, index), weight, 0.0) if zeros else weight


def _cubic(build: Builder, fraction: ir.Value, by: int) -> ir.Value:
    """The weight of the pixel `by` places on, in Keys' kernel with a = -0.75."""
    distance = build.op("Abs", build.op("Sub", fraction, float(by)))
    first, *others = (1.25, -2.25, 0.0, 1.0) if by in (0, 1) else (-0.75, 3.75, -6.0, 3.0)
    weight = build.constant(first)
    for coefficient in others:
        weight = build.op("Add", build.op("Mul", weight, distance), coefficient)
    return weight


def sampled(
    build: Builder,
    x: ir.Value,
    image: ir.Value,
    points: Sequence[ir.Value],
    rank: int,
    *,
    mode: str = "linear",
    padding: str = "border",
    join: str = "Add",
) -> ir.Value:
    """[..., channels]: `x` at each point. `padding` says what lies outside, and `join` combines the corners.

    `image` holds each point's place in the batch, and `points` its float32 coordinates in pixels, the height
    before the width. Together they broadcast to `rank` axes.
    """
    batch, channels, *space = sizes_of(build, x)
    pixels = build.op("Transpose", x, perm=[0, *range(2, len(space) + 2), 1])
    rows = reshaped(build, pixels, [product(build, [batch, *space]), channels])
    axes = [_neighbours(build, at, size, mode, padding) for at, size in zip(points, space, strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        term = build.op("Gather", rows, flat_index(build, [image, *indices], [batch, *space]))
        if padding == "zeros" or mode != "nearest":
            weight = reduce(partial(build.op, "Mul"), weights)
            weight = weight if x.dtype == T.FLOAT else build.cast(weight, x.dtype or T.FLOAT)
            term = build.op("Mul", term, build.along("Unsqueeze", weight, [rank]))
        terms.append(term)
    return reduce(partial(build.op, join), terms)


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
    mode = node.attributes.get_string("mode", "linear").removeprefix("bi")
    padding = node.attributes.get_string("padding_mode", "zeros")
    sizes, corners = sizes_of(build, x), bool(node.attributes.get_int("align_corners"))
    if not sizes or not is_float(x):
        return None
    last, units, points = len(sizes) - 1, as_float(build, grid), []
    for axis in range(2, len(sizes)):
        size = as_float(build, sizes[axis])
        at = _in_pixels(build, build.op("Gather", units, last - axis, axis=last), size, corners)
        points.append(_reflected(build, at, size, corners) if padding == "reflection" else at)
    image = counting(build, sizes[0], last - 1)
    if padding == "reflection":  # only a cubic's outer pixels can still lie beyond the mirror
        padding = ("centres" if corners else "edges") if mode == "cubic" else "border"
    result = sampled(build, x, image, points, last, mode=mode, padding=padding)
    return [build.op("Transpose", result, perm=[0, last, *range(1, last)])]


@lowers("AffineGrid")
def _affine_grid(build: Builder, node: ir.Node, theta: ir.Value, shape: ir.Value) -> Results:
    """Each coordinate is a sum of terms that vary along one axis each."""
    count = next(iter(fixed_sizes(theta)[1:]), None)
    if not count:
        return None
    fixed = fixed_sizes(node.outputs[0])[1:-1] or [None] * count
    columns = build.op("Reshape", as_float(build, theta), [-1, *[1] * count, count, count + 1])
    total = build.op("Gather", columns, count, axis=count + 2)
    for axis, known in enumerate(fixed):
        size = known or build.op("Gather", shape, axis + 2)
        doubled = build.op("Mul", build.cast(counting(build, size, count - axis), T.FLOAT), 2.0)
        if node.attributes.get_int("align_corners"):
            span = build.op("Max", build.op("Sub", as_float(build, size), 1.0), 1.0)
        else:
            doubled, span = build.op("Add", doubled, 1.0), as_float(build, size)
        steps = build.op("Sub", build.op("Div", doubled, span), 1.0)
        factors = build.op("Gather", columns, count - 1 - axis, axis=count + 2)
        total = keep_in_fp32(build.op("Add", total, build.op("Mul", factors, steps)))
    return [total if theta.dtype in (None, T.FLOAT) else build.cast(total, theta.dtype)]
