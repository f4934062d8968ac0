"""This module has the front end for models that are ONNX already, and lists their external data files."""

import re
from collections.abc import Iterator
from pathlib import Path

from converters.frontends import wire
from converters.frontends.frontend import Frontend

_ONNX_GRAPH, _GRAPH_INITIALIZER = 7, 5
_EXTERNAL_LOCATION = re.compile(rb"\x0a\x08location\x12")


class OnnxFrontend(Frontend):
    name = "onnx"
    exporter = "converters.onnx.export"
    suffixes = (".onnx",)
    keys = ("repair_ssd",)

    def files_behind(self, named: Path) -> list[Path]:
        return external_data(named) if named.is_file() else []


def external_data(path: Path) -> list[Path]:
    """The files in which an ONNX model keeps its weights."""
    data = wire.mapped(path)
    names = set()
    try:
        for part in _parts_without_weights(data):
            for match in _EXTERNAL_LOCATION.finditer(data, part.start, part.end):
                length, start = wire.varint(data, match.end())
                names.add(data[start : start + min(length, 255)].decode(errors="replace"))
    except wire.Malformed:
        return []
    return [path.parent / name for name in sorted(names) if name.isprintable()]


def _parts_without_weights(data: wire.Buffer) -> Iterator[wire.Field]:
    """A large initializer holds its own data, so it need not be read at all."""
    for field in wire.fields(data):
        if (field.number, field.kind) != (_ONNX_GRAPH, wire.BYTES):
            yield field
            continue
        for part in wire.fields(data, field):
            if part.number != _GRAPH_INITIALIZER or part.end - part.start < 1 << 14:
                yield part
