"""These layers pool. Caffe's rounding is written out as padding, so that no `ceil_mode` is relied on."""

import itertools
import math
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from converters.caffe.layer import Blob, Layer, Shape, caffe_layer, require, varies
from converters.caffe.layers.convolution import per_axis
from converters.caffe.parameters import Ints

_LOWEST = float(np.finfo(np.float32).min)
_TINY = float(np.finfo(np.float32).tiny)


class Method(Enum):
    MAX = 0
    AVE = 1
    STOCHASTIC = 2


class Rounding(Enum):
    CEIL = 0
    FLOOR = 1


@dataclass(frozen=True)
class Grid:
    """This says where the windows lie on an input of some size."""

    size: Shape
    kernel: Shape
    stride: Shape
    pad: Shape
    round_up: bool = True

    @property
    def counts(self) -> Shape:
        counts = []
        for size, kernel, stride, pad in zip(self.size, self.kernel, self.stride, self.pad, strict=True):
            steps = (math.ceil if self.round_up else math.floor)((size + 2 * pad - kernel) / stride)
            starts_in_padding = any(self.pad) and steps * stride >= size + pad
            counts.append(size if varies(size) and kernel != size else steps + 1 - starts_in_padding)
        return tuple(counts)

    @property
    def overhang(self) -> Shape:
        """How far the last window reaches past the padding."""
        axes = zip(self.counts, self.size, self.kernel, self.stride, self.pad, strict=True)
        return tuple(
            self._most_overhang(kernel, stride, pad)
            if varies(size)
            else max((count - 1) * stride + kernel - size - 2 * pad, 0)
            for count, size, kernel, stride, pad in axes
        )

    @property
    def end_pad(self) -> Shape:
        return tuple(map(sum, zip(self.pad, self.overhang, strict=True)))

    def reaches_a_kernel(self, margins: Shape) -> bool:
        return any(margin >= kernel for margin, kernel in zip(margins, self.kernel, strict=True))

    def _most_overhang(self, kernel: int, stride: int, pad: int) -> int:
        """With this much more padding, rounding down gives Caffe's count at every size."""
        if not self.round_up:
            return 0
        return min(stride - 1, kernel - 1 - pad) if any(self.pad) else stride - 1


@dataclass(frozen=True)
class Winners:
    """This is the place of each window's maximum, counted row by row. Small numbers are exact in FP16."""

    place: Blob
    grid: Grid


@caffe_layer("Pooling", block="pooling_param")
def pooling(
    layer: Layer,
    x: Blob,
    *,
    pool: Method = Method.MAX,
    global_pooling: bool = False,
    kernel_size: Ints = (),
    kernel_h: int | None = None,
    kernel_w: int | None = None,
    stride: Ints = (),
    stride_h: int | None = None,
    stride_w: int | None = None,
    pad: Ints = (),
    pad_h: int | None = None,
    pad_w: int | None = None,
    round_mode: Rounding = Rounding.CEIL,
    ceil_mode: bool = True,
) -> list[Blob]:
    size = x.shape[2:]
    require(size, f"needs spatial axes, but its bottom has the shape {list(x.shape)}")
    grid = Grid(
        size,
        size if global_pooling else per_axis("kernel", kernel_size, kernel_h, kernel_w, len(size), 0),
        per_axis("stride", stride, stride_h, stride_w, len(size), 1),
        per_axis("pad", pad, pad_h, pad_w, len(size), 0),
        round_up=ceil_mode and round_mode is Rounding.CEIL,
    )
    y = pooled(layer, x, pool, grid)
    return [y, _mask(layer, x, y, grid)] if layer.tops == 2 and pool is Method.MAX else [y]


@caffe_layer("SPP", block="spp_param")
def spatial_pyramid(layer: Layer, x: Blob, *, pyramid_height: int, pool: Method = Method.MAX) -> Blob:
    require(x.rank == 4 and pyramid_height > 0, "needs a 4-D bottom and a pyramid_height above 0")
    require(not any(map(varies, x.shape[2:])), "sizes its windows by its bottom")
    levels = []
    for bins in (2**level for level in range(pyramid_height)):
        kernel = tuple(math.ceil(size / bins) for size in x.shape[2:])
        pad = tuple((side * bins - size + 1) // 2 for side, size in zip(kernel, x.shape[2:], strict=True))
        levels.append(pooled(layer, x, pool, Grid(x.shape[2:], kernel, kernel, pad)))
    if len(levels) == 1:
        return levels[0]
    flat = [layer.reshape(level, (x.shape[0], math.prod(level.shape[1:]))) for level in levels]
    return layer.op("Concat", *flat, axis=1, shape=(x.shape[0], sum(each.shape[1] for each in flat)))


def pooled(layer: Layer, x: Blob, method: Method, grid: Grid) -> Blob:
    require(not grid.reaches_a_kernel(grid.pad), "pads by a whole kernel")
    if method is Method.STOCHASTIC:  # at test time, an average that each value weights by itself
        squares, values = (pooled(layer, each, Method.AVE, grid) for each in (layer.op("Mul", x, x), x))
        return layer.op("Div", squares, layer.affine(values, shift=_TINY))
    op = "MaxPool" if method is Method.MAX else "AveragePool"
    shape = (*x.shape[:2], *grid.counts)
    if grid.kernel == grid.size and not any(grid.pad):
        return layer.op(f"Global{op}", x, shape=shape)
    before, after = grid.pad, grid.end_pad
    none = (0,) * len(before)
    attributes = {"kernel_shape": grid.kernel, "strides": grid.stride}
    outside = grid.reaches_a_kernel(grid.overhang)
    require(not (outside and any(map(varies, grid.size))), "has a window outside its input at some sizes")
    if method is Method.MAX:
        if outside:
            layer.warn("has a last window that lies outside its input, where Caffe gives -3.4e38")
        if grid.reaches_a_kernel(after):
            x, before, after = _padded(layer, x, before, after, _LOWEST), none, none
        return layer.op(op, x, shape=shape, pads=before + after, **attributes)
    require(not outside, "has a last window that lies outside its input, where Caffe divides by zero")
    # The divisor counts the padding that the file asks for, but not the overhang.
    if not any(grid.overhang):
        return layer.op(op, x, shape=shape, pads=before * 2, count_include_pad=int(any(before)), **attributes)
    x = _padded(layer, x, before, before, 0.0) if any(before) else x
    return layer.op(op, x, shape=shape, pads=none + grid.overhang, count_include_pad=0, **attributes)


def _padded(layer: Layer, x: Blob, before: Shape, after: Shape, value: float) -> Blob:
    axes = zip(x.shape[2:], before, after, strict=True)
    sizes = (size if varies(size) else first + size + last for size, first, last in axes)
    return layer.op("Pad", x, [0, 0, *before, 0, 0, *after], value, shape=(*x.shape[:2], *sizes))


def _mask(layer: Layer, x: Blob, y: Blob, grid: Grid) -> Blob:
    """The index of each window's first maximum. TensorRT's MaxPool has no such output."""
    require(x.rank == 4, "has a mask, which needs a 4-D bottom")
    require(not any(map(varies, grid.size)), "has a mask")
    width = x.shape[3]
    padded = _padded(layer, x, grid.pad, grid.end_pad, _LOWEST) if any(grid.end_pad) else x
    place = offset = layer.op("Sub", y, y)
    for number, (row, column) in reversed(list(enumerate(itertools.product(*map(range, grid.kernel))))):
        shifted = padded
        for axis, start in enumerate((row, column)):
            end = start + (grid.counts[axis] - 1) * grid.stride[axis] + 1
            shifted = layer.slice(shifted, axis + 2, start, end, grid.stride[axis])
        wins = layer.op("Equal", shifted, y)
        place = layer.op("Where", wins, float(number), place)
        offset = layer.op("Where", wins, float(row * width + column), offset)
    rows, columns = (np.arange(grid.counts[axis]) * grid.stride[axis] - grid.pad[axis] for axis in (0, 1))
    mask = layer.op("Add", offset, (rows[:, None] * width + columns).astype(np.float32))
    return replace(mask, origin=Winners(place, grid))
