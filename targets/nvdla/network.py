"""This module describes a Caffe network for NVDLA's compiler, and writes its two files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Blob:
    name: str
    shape: Shape
    """Channels, height and width: the compiler has no other rank."""
    tensor: str
    """The tensor of the graph whose range it has."""


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    bottoms: Sequence[Blob]
    top: Blob
    settings: str = ""
    weights: Sequence[np.ndarray] = field(default=(), compare=False)


def prototxt(layers: Iterable[Layer]) -> str:
    blocks = []
    for layer in layers:
        texts = [("name", layer.name), ("type", layer.type)]
        texts += [*(("bottom", bottom.name) for bottom in layer.bottoms), ("top", layer.top.name)]
        lines = [*(f"{key}: {_quoted(text)}" for key, text in texts), *filter(None, [layer.settings])]
        blocks.append("layer {\n" + "".join(f"  {line}\n" for line in lines) + "}\n")
    return "".join(blocks)


def caffemodel(layers: Iterable[Layer]) -> bytes:
    """NetParameter.layer is field 100; in it, the name is 1 and the blobs are 7."""
    return b"".join(
        _field(100, _field(1, layer.name.encode()), *(_field(7, _blob(array)) for array in layer.weights))
        for layer in layers
        if layer.weights
    )


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _blob(array: np.ndarray) -> bytes:
    return _field(7, _field(1, *map(_varint, array.shape))) + _field(5, array.astype("<f4").tobytes())


def _field(number: int, *parts: bytes) -> bytes:
    return b"".join([_varint(number << 3 | 2), _varint(sum(map(len, parts))), *parts])


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
