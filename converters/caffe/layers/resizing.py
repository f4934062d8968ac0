"""These layers, from Caffe's forks, change a feature map's size."""

from enum import Enum

import numpy as np

from converters.caffe.layer import Blob, Layer, Shape, any_side, caffe_layer, require, varies
from converters.caffe.layers.pooling import Winners


class Mode(Enum):
    NEAREST = 0


@caffe_layer("Upsample", block="upsample_param")
def upsample(
    layer: Layer,
    x: Blob,
    mask: Blob | None = None,
    *,
    scale: float | None = None,
    scale_h: int | None = None,
    scale_w: int | None = None,
    upsample_h: int | None = None,
    upsample_w: int | None = None,
    pad_out_h: bool = False,
    pad_out_w: bool = False,
    mode: Mode = Mode.NEAREST,
) -> Blob:
    """With one bottom, YOLO's nearest neighbour. With a pooling layer's mask too, SegNet's unpooling."""
    require(x.rank == 4, "needs a 4-D bottom")
    require(mask or scale or scale_h or upsample_h, "has no scale, and the forks' defaults differ")
    size = (
        upsample_h or int(x.shape[2] * (scale_h or scale or 2)) - pad_out_h,
        upsample_w or int(x.shape[3] * (scale_w or scale or 2)) - pad_out_w,
    )
    if mask:
        return _unpooled(layer, x, mask, size)
    require(not size[0] % x.shape[2] and not size[1] % x.shape[3], "does not enlarge by a whole factor")
    return _repeated(layer, x, (size[0] // x.shape[2], size[1] // x.shape[3]))


@caffe_layer("Interp", block="interp_param")
def interp(
    layer: Layer,
    x: Blob,
    like: Blob | None = None,
    *,
    height: int = 0,
    width: int = 0,
    zoom_factor: int = 0,
    shrink_factor: int = 0,
    pad_beg: int = 0,
    pad_end: int = 0,
) -> Blob:
    """DeepLab's and PSPNet's bilinear resize, in which the corner pixels stay where they are."""
    require(x.rank == 4, "needs a 4-D bottom")
    for axis in (2, 3):  # the padding can only be negative, and crops
        x = layer.slice(x, axis, -pad_beg, x.shape[axis] + pad_end)
    sides: list[int | Blob]
    if like:
        sides = [_side(layer, like, axis) for axis in (2, 3)]
    elif height and width and bool(zoom_factor) == bool(shrink_factor):
        sides = [height, width]
    else:
        require(zoom_factor > 0 or shrink_factor > 0, "has neither a size nor a factor")
        sides = [_side(layer, x, axis, shrink_factor or 1, zoom_factor or 1) for axis in (2, 3)]
    size = [side if isinstance(side, int) else any_side(axis) for axis, side in enumerate(sides, 2)]
    parts = [size] if size == sides else [[side] if isinstance(side, int) else side for side in sides]
    # TensorRT 7 aligns corners only when it is given sizes, not scales.
    leading = layer.op("Slice", layer.op("Shape", x, shape=[4]), [0], [2], shape=[2])
    sizes = layer.op("Concat", leading, *parts, axis=0, shape=[4])
    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return layer.op("Resize", x, None, None, sizes, shape=(*x.shape[:2], *size), **attributes)


def _side(layer: Layer, x: Blob, axis: int, shrink: int = 1, zoom: int = 1) -> int | Blob:
    """A number, or if the axis varies, a tensor. The factors apply to the gaps between pixels."""
    if not varies(x.shape[axis]):
        return (x.shape[axis] - 1) // shrink * zoom + 1
    gaps = layer.op("Sub", layer.size(x, axis), [1])
    return layer.op("Add", layer.op("Mul", layer.op("Div", gaps, [shrink]), [zoom]), [1])


def _repeated(layer: Layer, x: Blob, factors: Shape) -> Blob:
    sides = (side if varies(side) else side * by for side, by in zip(x.shape[2:], factors, strict=True))
    attributes = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    scales = [1.0, 1.0, *map(float, factors)]
    return layer.op("Resize", x, None, scales, shape=(*x.shape[:2], *sides), **attributes)


def _unpooled(layer: Layer, x: Blob, mask: Blob, size: Shape) -> Blob:
    """Spreads each value over its window, and keeps it only in the place that had won."""
    require(isinstance(mask.origin, Winners), "needs the second top of a max pooling as its second bottom")
    winners: Winners = mask.origin
    grid, kernel = winners.grid, winners.grid.kernel
    require(kernel == grid.stride and not any(grid.pad), "undoes windows that overlap or are padded")
    require(x.shape == mask.shape, f"has bottoms of the shapes {list(x.shape)} and {list(mask.shape)}")
    require(size == grid.size, f"gives {list(size)}, but its pooling took {list(grid.size)}")
    places = np.tile(np.arange(kernel[0] * kernel[1], dtype=np.float32).reshape(kernel), x.shape[2:])
    won = layer.op("Equal", _repeated(layer, winners.place, kernel), places)
    y = layer.op("Where", won, _repeated(layer, x, kernel), 0.0)
    return layer.slice(layer.slice(y, 2, 0, size[0]), 3, 0, size[1])
