"""These layers move values without changing them."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from converters.caffe.layer import ANY_BATCH, ANY_COUNT, Blob, Layer, caffe_layer, require, resized, varies
from converters.caffe.parameters import BlobShape, Ints
from converters.findings import Repair


@caffe_layer("Reshape", block="reshape_param")
def reshape(layer: Layer, x: Blob, *, shape: BlobShape, axis: int = 0, num_axes: int = -1) -> Blob:
    start = axis if axis >= 0 else x.rank + axis + 1
    end = x.rank if num_axes == -1 else start + num_axes
    require(0 <= start <= end <= x.rank, f"has axis and num_axes outside a blob of shape {list(x.shape)}")
    require(0 not in shape.dim[x.rank - start :], f"copies an axis that the shape {list(x.shape)} lacks")
    require([size for size in shape.dim if size < 0] in ([], [-1]), "may have one dim of -1, and none below")
    dims = [size or x.shape[start + at] for at, size in enumerate(shape.dim)]
    if start == 0 < end and x.shape[0] == ANY_BATCH and dims[:1] == [layer.file_batch]:
        dims[0] = ANY_BATCH
        detail = f"Reshape's first dim was the file's batch of {shape.dim[0]}, and now follows the input's"
        layer.findings.repairs.append(Repair(name="caffe_batch", detail=detail, nodes=(layer.text.name,)))
    dims = [*x.shape[:start], *dims, *x.shape[end:]]
    dims = [math.prod(x.shape) // -math.prod(dims) if size == -1 else size for size in dims]
    return layer.reshape(x, dims)


@caffe_layer("Flatten", block="flatten_param")
def flatten(layer: Layer, x: Blob, *, axis: int = 1, end_axis: int = -1) -> Blob:
    start, end = x.axis(axis), x.axis(end_axis) + 1
    return layer.reshape(x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


@caffe_layer("Permute", block="permute_param")
def permute(layer: Layer, x: Blob, *, order: Ints = ()) -> Blob:
    """Axes that `order` leaves out follow in their own order."""
    axes = [*order, *(axis for axis in range(x.rank) if axis not in order)]
    require(sorted(axes) == list(range(x.rank)), f"has the order {list(order)} for {x.rank} axes")
    return layer.op("Transpose", x, perm=axes, shape=[x.shape[axis] for axis in axes])


@caffe_layer("ShuffleChannel", block="shuffle_channel_param")
def shuffle_channel(layer: Layer, x: Blob, *, group: int = 1) -> Blob:
    channels = x.shape[x.axis(1)]
    require(group > 0 and not channels % group, f"cannot divide {channels} channels into {group} groups")
    if any(map(varies, x.shape[2:])):
        return layer.op("Gather", x, np.arange(channels).reshape(group, -1).T.ravel(), axis=1)
    grouped = layer.reshape(x, (x.shape[0], group, channels // group, math.prod(x.shape[2:])))
    return layer.reshape(permute(layer, grouped, order=(0, 2, 1)), x.shape)


@caffe_layer("Concat", block="concat_param")
def concat(layer: Layer, x: Blob, *others: Blob, axis: int = 1, concat_dim: int | None = None) -> Blob:
    axis, parts = x.axis(axis if concat_dim is None else concat_dim), (x, *others)
    fit = len({(part.rank, resized(part.shape, axis, 1)) for part in parts}) == 1
    require(fit, f"cannot join the shapes {[list(part.shape) for part in parts]} along axis {axis}")
    total = sum(part.shape[axis] for part in parts)
    require(varies(total) == any(varies(part.shape[axis]) for part in parts), "lengthens an axis that varies")
    constants = [part.constant for part in parts if part.constant is not None]
    if len(constants) == len(parts):
        return layer.constant(np.concatenate(constants, axis))
    return layer.op("Concat", *parts, axis=axis, shape=resized(x.shape, axis, total))


@caffe_layer("Slice", block="slice_param")
def slices(
    layer: Layer, x: Blob, *, axis: int = 1, slice_dim: int | None = None, slice_point: Ints = ()
) -> list[Blob]:
    axis = x.axis(axis if slice_dim is None else slice_dim)
    size = x.shape[axis]
    require(slice_point or not size % layer.tops, f"cannot cut {size} into {layer.tops} equal parts")
    points = [0, *slice_point, size] if slice_point else range(0, size + 1, size // layer.tops)
    return [layer.slice(x, axis, start, end) for start, end in itertools.pairwise(points)]


@caffe_layer("Split")
def split(layer: Layer, x: Blob) -> list[Blob]:
    return [x] * layer.tops


@caffe_layer("Crop", block="crop_param")
def crop(layer: Layer, x: Blob, like: Blob, *, axis: int = 2, offset: Ints = ()) -> Blob:
    axes = range(x.axis(axis), x.rank)
    require(like.rank == x.rank, "has bottoms with different numbers of axes")
    require(len(offset) in (0, 1, len(axes)), f"has {len(offset)} offsets for {len(axes)} axes")
    for each, start in zip(axes, itertools.cycle(offset or (0,))):
        size = like.shape[each]
        if each and (varies(size) or varies(x.shape[each])):
            end = layer.op("Add", layer.size(like, each), [start])
            x = layer.op("Slice", x, [start], end, [each], shape=resized(x.shape, each, size))
        else:
            x = layer.slice(x, each, start, start + size)
    return x


@caffe_layer("Tile", block="tile_param")
def tile(layer: Layer, x: Blob, *, tiles: int, axis: int = 1) -> Blob:
    axis = x.axis(axis)
    repeats = list(resized((1,) * x.rank, axis, tiles))
    return layer.op("Tile", x, repeats, shape=resized(x.shape, axis, x.shape[axis] * tiles))


@caffe_layer("BatchReindex")
def batch_reindex(layer: Layer, x: Blob, indices: Blob) -> Blob:
    require(indices.rank == 1, "needs a second bottom with one axis")
    whole = layer.op("Cast", indices, to=ir.DataType.INT32)
    return layer.op("Gather", x, whole, shape=indices.shape + x.shape[1:])


@caffe_layer("Filter")
def filter_samples(layer: Layer, x: Blob, second: Blob, *others: Blob) -> list[Blob]:
    """Keeps the samples for which the last bottom is not zero."""
    bottoms = [x, second, *others]
    blobs, selector = bottoms[:-1], bottoms[-1]
    kept = layer.op("NonZero", layer.reshape(selector, x.shape[:1]), shape=(1, ANY_COUNT))
    indices = layer.reshape(kept, (ANY_COUNT,))
    return [layer.op("Gather", blob, indices, shape=resized(blob.shape, 0, ANY_COUNT)) for blob in blobs]
