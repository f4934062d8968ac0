"""This module takes the SHA-256 of values and files."""

import hashlib
import json
import os
from typing import IO, Any

StrPath = str | os.PathLike[str]

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest_of(value: Any) -> str:
    """The hash of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(_canonical(value).encode()).hexdigest()


def digest_of_file(path: StrPath) -> str:
    with open(path, "rb") as file:
        return digest_of_stream(file)


def digest_of_stream(stream: Any) -> str:
    return hashlib.file_digest(stream, "sha256").hexdigest()


def copy_and_digest(source: IO[bytes], destination: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(1 << 20):
        digest.update(chunk)
        destination.write(chunk)
    return digest.hexdigest()
