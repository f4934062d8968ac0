"""This module takes the blobs and the wiring out of a .caffemodel, and no settings.

Forks gave the same field numbers to different settings, so no one schema reads every file. They all agree
on where a layer keeps its name, its bottoms and tops, and its blobs.
"""

import math
from collections.abc import Collection
from pathlib import Path

import numpy as np

from converters.errors import EngineryError
from converters.frontends import wire
from converters.frontends.files import check_file, truncated

Blobs = dict[str, list[np.ndarray]]

_LAYER, _V1_LAYER, _V0_LAYER = 100, 2, 1
_NAME_AND_BLOBS = {_LAYER: (1, 7), _V1_LAYER: (4, 6), _V0_LAYER: (1, 50)}
_BOTTOM_AND_TOP = {_LAYER: (3, 4), _V1_LAYER: (2, 3)}
_DATA_TYPES = {5: "<f4", 8: "<f8"}
_SHAPE, _LEGACY_SHAPE = 7, (1, 2, 3, 4)


def read_blobs(path: Path) -> Blobs:
    """Each layer's arrays, by its name, in the file's order."""
    check_file(path, "source.weights")
    data = wire.mapped(path)
    if data[:4] == b"\x89HDF":
        raise EngineryError(
            f"'{path.name}' is an HDF5 snapshot, not a binary .caffemodel.",
            "In pycaffe, call net.load_hdf5 on it, then net.save.",
        )
    layers = []
    try:
        for index, field in enumerate(wire.fields(data)):
            if field.number in (_LAYER, _V1_LAYER) and field.kind == wire.BYTES:
                layers.append(_layer(data, field, field.number))
            elif not index and field.kind != wire.BYTES:
                raise wire.Malformed("it begins like a .solverstate")
    except wire.Malformed as fault:
        if isinstance(fault, wire.Truncated) and wire.varint(data[:2] + b"\0", 0)[0] >> 3 in _NAME_AND_BLOBS:
            raise truncated(path, f"it ends inside layer number {len(layers) + 1}") from fault
        raise EngineryError(
            f"'{path.name}' is not a .caffemodel, or is damaged: {fault}.", "Check source.weights."
        ) from fault
    return {name: blobs for name, blobs in layers if blobs}


def layers_between(path: Path, used: Collection[str]) -> set[str]:
    """The layers that, in the trained network, took from one of the used layers and fed another."""
    data = wire.mapped(path)
    between: set[str] = set()
    since: dict[bytes, set[str]] = {}  # for each blob behind a used layer, the other layers since then
    for layer in wire.fields(data):
        if layer.number in _BOTTOM_AND_TOP and layer.kind == wire.BYTES:
            names, bottoms, tops = (
                [data[each.start : each.end] for each in wire.fields(data, layer) if each.number == number]
                for number in (_NAME_AND_BLOBS[layer.number][0], *_BOTTOM_AND_TOP[layer.number])
            )
            name = b"".join(names).decode(errors="replace")
            passed = {other for bottom in bottoms for other in since.get(bottom, ())}
            if name in used:
                between |= passed
                since |= {top: set() for top in tops}
            elif any(bottom in since for bottom in bottoms):
                since |= dict.fromkeys(tops, passed | {name})
    return between


def _layer(data: wire.Buffer, layer: wire.Field, generation: int) -> tuple[str, list[np.ndarray]]:
    name_number, blob_number = _NAME_AND_BLOBS[generation]
    name, blobs = "", []
    for field in wire.fields(data, layer):
        if generation == _V1_LAYER and field.number == _V0_LAYER:
            return _layer(data, field, _V0_LAYER)
        if field.number == name_number:
            name = data[field.start : field.end].decode(errors="replace")
        elif field.number == blob_number:
            blobs.append(_blob(data, field, name))
    return name, blobs


def _blob(data: wire.Buffer, blob: wire.Field, layer: str) -> np.ndarray:
    parts: list[np.ndarray] = []
    shape: list[int] = []
    legacy: dict[int, int] = {}
    for field in wire.fields(data, blob):
        if field.number in _DATA_TYPES:
            dtype = np.dtype(_DATA_TYPES[field.number])
            parts.append(np.frombuffer(data, dtype, (field.end - field.start) // dtype.itemsize, field.start))
        elif field.number == _SHAPE:
            shape = [size for dims in wire.fields(data, field) for size in _numbers(data, dims)]
        elif field.number in _LEGACY_SHAPE:
            legacy[field.number] = wire.varint(data, field.start)[0]
    values = np.concatenate(parts or [np.zeros(0)], dtype=np.float32)
    if any(legacy.values()):
        shape = [legacy.get(number, 0) for number in _LEGACY_SHAPE]
    if values.size != math.prod(shape):
        fault = f"a blob of layer '{layer}' has the shape {shape}, but {values.size} float values"
        raise wire.Malformed(fault)
    return values.reshape(shape)


def _numbers(data: wire.Buffer, field: wire.Field) -> list[int]:
    numbers, at = [], field.start
    while at < field.end:
        number, at = wire.varint(data, at)
        numbers.append(number)
    return numbers
