"""This module walks a protobuf message with no schema and no copy, using the standard library alone."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

Buffer = bytes | mmap.mmap

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5


class Malformed(ValueError):
    """The bytes are not a protobuf message."""


class Truncated(Malformed):
    """A field runs past the end of the bytes."""


class Field(NamedTuple):
    number: int
    kind: int
    start: int
    """Where the payload begins."""
    end: int


def mapped(path: Path) -> Buffer:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


def varint(data: Buffer, at: int) -> tuple[int, int]:
    """The number at an offset, and the offset after it."""
    value = 0
    for shift in range(0, 70, 7):
        if at >= len(data):
            raise Truncated("a number is cut short")
        byte = data[at]
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value, at
    raise Malformed("a number is too long")


def fields(data: Buffer, within: Field | None = None) -> Iterator[Field]:
    """The fields of the whole buffer, or of the message that one field holds."""
    at, limit = (within.start, within.end) if within else (0, len(data))
    while at < limit:
        tag, start = varint(data, at)
        number, kind = tag >> 3, tag & 7
        if not number or kind not in (VARINT, FIXED64, BYTES, FIXED32):
            raise Malformed(f"byte {at} starts no field")
        if kind == VARINT:
            at = varint(data, start)[1]
        elif kind == BYTES:
            length, start = varint(data, start)
            at = start + length
        else:
            at = start + (8 if kind == FIXED64 else 4)
        if at > limit:
            raise (Malformed if within else Truncated)(f"a field ends at byte {at}, past {limit}")
        yield Field(number, kind, start, at)
