"""These layers have no bottom, and their tops never change."""

import numpy as np

from converters.caffe.layer import Blob, Layer, caffe_layer, require
from converters.caffe.parameters import BlobShape, Ints, scalar
from converters.caffe.prototxt import Message


@caffe_layer("Parameter", block="parameter_param")
def parameter(layer: Layer, *, shape: BlobShape) -> Blob:
    return layer.constant(layer.weights(*shape.dim))


@caffe_layer("DummyData", block="dummy_data_param")
def dummy_data(
    layer: Layer,
    *,
    shape: tuple[BlobShape, ...] = (),
    data_filler: tuple[Message, ...] = (Message(),),
    num: Ints = (),
    channels: Ints = (),
    height: Ints = (),
    width: Ints = (),
) -> list[Blob]:
    """A setting that is given once holds for every top."""
    require(shape or (num and channels and height and width), "has no shape")
    blobs = []
    for top in range(layer.tops):
        filler = data_filler[top % len(data_filler)]
        require(filler.text("type", "constant") == "constant", "draws random numbers")
        legacy = (sizes[top % len(sizes)] for sizes in (num, channels, height, width))
        dims = shape[top % len(shape)].dim if shape else tuple(legacy)
        blobs.append(layer.constant(np.full(dims, scalar(float, filler.text("value", "0")))))
    return blobs
