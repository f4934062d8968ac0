"""This module writes files that appear whole or not at all."""

import contextlib
import errno
import json
import os
import re
from collections.abc import Iterator
from typing import IO, Any

from pipelines.store.hashing import StrPath

PARTIAL = ".partial"

_PARTIAL_NAME = re.compile(r"\..+\.[0-9a-f]{12}\.partial")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[IO[bytes]]:
    """Opens a hidden neighbour of `path`, and renames it to `path` once the block has ended well."""
    folder, name = os.path.split(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name[:100]}.{os.urandom(6).hex()}{PARTIAL}")
    try:
        with open(partial, "wb") as file:
            yield file
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError) and (error.errno in _NO_ROOM or error.filename == partial):
            error.filename = os.path.join(folder, name)  # a failed write names no file
        raise


def remove_partial(folder: StrPath) -> None:
    """Removes what a killed `replacing` left in a folder."""
    with contextlib.suppress(FileNotFoundError):
        for name in filter(_PARTIAL_NAME.fullmatch, os.listdir(folder)):
            os.unlink(os.path.join(folder, name))


def write_bytes(path: StrPath, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
