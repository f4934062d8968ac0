"""Writes Caffe networks with seeded weights, with no Caffe."""

import math
import zlib

import numpy as np

from converters.caffe.definition import read_definition
from converters.caffe.importer import import_network
from converters.caffe.network import wire_network
from converters.caffe.registry import bind_layers, layer_types
from converters.caffe.weights import Weights

SOURCE = {"path": "deploy.prototxt", "weights": "weights.caffemodel"}


def data(*dims, name="data"):
    return f'input: "{name}" input_shape {{ {" ".join(f"dim: {dim}" for dim in dims)} }}\n'


def layer(kind, settings="", bottom="data", top="out", name=None):
    """`bottom` and `top` hold names with spaces between them."""
    ends = [f'bottom: "{blob}"' for blob in bottom.split()] + [f'top: "{blob}"' for blob in top.split()]
    return f'layer {{ name: "{name or top.split()[0]}" type: "{kind}" {" ".join(ends)} {settings} }}\n'


def write_network(folder, text):
    """Writes deploy.prototxt and weights.caffemodel, and returns seeded inputs of the file's shapes."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SOURCE["path"]).write_text(text)
    types = layer_types()
    network = wire_network(read_definition(folder / SOURCE["path"]), None, types)
    shapes, drawn = {feed.name: feed.shape for feed in network.feeds}, _Drawn()
    import_network(network, bind_layers(network, types, ()), drawn, shapes)
    (folder / SOURCE["weights"]).write_bytes(caffemodel(drawn.blobs))
    return {name: _input(name, shape) for name, shape in shapes.items()}


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))  # this generator's numbers never change


def _input(name, shape):
    """An input called `indices` holds 0, 1 and 2. The others hold multiples of 1/128."""
    values = (
        _random(name).randint(0, 3, shape)
        if name == "indices"
        else _random(name).randint(-128, 128, shape) / 128
    )
    return values.astype(np.float32)


class _Drawn(Weights):
    def __init__(self):
        super().__init__(None, {}, ())

    def take(self, layer, index, shape):
        random = _random(f"{layer.name}{index}")
        if layer.type == "BatchNorm":
            blob = [random.normal(0, 0.3, shape), random.uniform(2, 5, shape), np.full(shape, 3.0)][index]
        elif index:
            blob = random.normal(0, 0.1, shape)
        elif len(shape) > 1:
            blob = random.normal(0, math.sqrt(1.4 / math.prod(shape[1:])), shape)
        else:
            blob = random.uniform(0.5, 1.3, shape)
        self.blobs.setdefault(layer.name, []).append(blob.astype(np.float32))
        return self.blobs[layer.name][-1]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def blob_bytes(array):
    return field(7, field(1, b"".join(map(varint, array.shape)))) + field(5, array.astype("<f4").tobytes())


def caffemodel(blobs):
    layers = (
        field(100, field(1, name.encode()) + b"".join(field(7, blob_bytes(array)) for array in arrays))
        for name, arrays in blobs.items()
    )
    return field(1, b"net") + b"".join(layers)
