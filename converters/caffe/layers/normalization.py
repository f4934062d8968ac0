"""These layers normalise."""

from enum import Enum

import numpy as np

from converters.caffe.layer import Blob, Layer, caffe_layer, require
from converters.caffe.layers.pooling import Grid, Method, pooled


class Region(Enum):
    ACROSS_CHANNELS = 0
    WITHIN_CHANNEL = 1


@caffe_layer("BatchNorm", block="batch_norm_param", no_effect=["moving_average_fraction"])
def batch_norm(layer: Layer, x: Blob, *, use_global_stats: bool = True, eps: float = 1e-5) -> Blob:
    channels = x.shape[1] if x.rank > 1 else 1
    mean, variance, (count,) = layer.weights(channels), layer.weights(channels), layer.weights(1)
    if not use_global_stats:
        layer.warn("has use_global_stats: false, so as in Caffe it normalises by each batch's own statistics")
        centred, spread = _moments(layer, x, [axis for axis in range(x.rank) if axis != 1])
        return layer.op("Div", centred, layer.op("Sqrt", layer.affine(spread, shift=eps)))
    # The first two blobs are running sums, and the third is their weight.
    factor = np.float32(1 / count if count else 0)
    unit, zero = np.ones(channels), np.zeros(channels)
    return layer.op("BatchNormalization", x, unit, zero, mean * factor, variance * factor, epsilon=eps)


@caffe_layer("LRN", block="lrn_param")
def local_response(
    layer: Layer,
    x: Blob,
    *,
    local_size: int = 5,
    alpha: float = 1.0,
    beta: float = 0.75,
    k: float = 1.0,
    norm_region: Region = Region.ACROSS_CHANNELS,
) -> Blob:
    require(x.rank == 4 and local_size > 0 and local_size % 2, "needs a 4-D bottom and an odd local_size")
    if norm_region is Region.ACROSS_CHANNELS:
        return layer.op("LRN", x, size=local_size, alpha=alpha, beta=beta, bias=k)
    grid = Grid(x.shape[2:], (local_size,) * 2, (1, 1), (local_size // 2,) * 2)
    energy = pooled(layer, layer.op("Mul", x, x), Method.AVE, grid)
    # Within a channel Caffe ignores k.
    return layer.op("Mul", x, layer.op("Pow", layer.affine(energy, alpha, 1.0), -beta))


@caffe_layer("MVN", block="mvn_param")
def mean_variance(
    layer: Layer,
    x: Blob,
    *,
    normalize_variance: bool = True,
    across_channels: bool = False,
    eps: float = 1e-9,
) -> Blob:
    axes = list(range(1 if across_channels else 2, x.rank))
    require(axes, f"has no axis to normalise in a bottom of shape {list(x.shape)}")
    centred, variance = _moments(layer, x, axes)
    if not normalize_variance:
        return centred
    return layer.op("Div", centred, layer.affine(layer.op("Sqrt", variance), shift=eps))


@caffe_layer("Normalize", block="norm_param")
def normalize(
    layer: Layer, x: Blob, *, across_spatial: bool = True, channel_shared: bool = True, eps: float = 1e-10
) -> Blob:
    """SSD's L2 normalisation, with a learned scale."""
    scale = layer.weights(1 if channel_shared else x.shape[x.axis(1)])
    axes = list(range(1, x.rank)) if across_spatial else [1]
    energy = layer.op("ReduceSum", layer.op("Mul", x, x), axes, shape=_reduced(x, axes))
    unit = layer.op("Div", x, layer.op("Sqrt", layer.affine(energy, shift=eps)))
    return layer.op("Mul", unit, scale.reshape(-1, *[1] * (x.rank - 2)))


@caffe_layer("Softmax", block="softmax_param")
def softmax(layer: Layer, x: Blob, *, axis: int = 1) -> Blob:
    return layer.op("Softmax", x, axis=x.axis(axis))


def _reduced(x: Blob, axes: list[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def _moments(layer: Layer, x: Blob, axes: list[int]) -> tuple[Blob, Blob]:
    """The values less their mean, and their variance."""
    shape = _reduced(x, axes)
    centred = layer.op("Sub", x, layer.op("ReduceMean", x, axes=axes, shape=shape))
    return centred, layer.op("ReduceMean", layer.op("Mul", centred, centred), axes=axes, shape=shape)
