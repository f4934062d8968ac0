"""This module keeps a build's kernel timings while it runs, and says how far it is.

Both go by TensorRT's verbose log, whose messages arrive on the builder's own thread between two timings.
"""

import re
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import files
from .causes import TIMING
from .machine import Machine

_SECONDS_APART = 20
_LAYERS = re.compile(r"After [\w -]+: (\d+) layers")
_NEXT_LAYER, _NEXT_REFORMAT = "=== Computing costs for", "=== Computing reformatting costs"
_HEADER_BYTES, _MYELIN = 24, b"file_format_version="


def without_myelin(content: bytes) -> bytes:
    """TensorRT 8.5 can fail to read the last part of its own cache, and then drops the whole of it.

    That part has the few timings of its graph compiler, Myelin. This empties it, and leaves any file
    that is not laid out as 8.5's as it is.
    """
    start = content.rfind(_MYELIN)
    rest, found, _ = content.rpartition(_byte_string(content[start:]))
    if not found:
        return content
    body = rest[_HEADER_BYTES:] + _byte_string(b"")
    return rest[: _HEADER_BYTES - 8] + struct.pack("<Q", len(body)) + body


def _byte_string(content: bytes) -> bytes:
    size = struct.pack("<Q", len(content))
    return b"\x08\x80\x01\x00" + size + b"\x01\x80\x03\x80\x01\x00" + size + content


class TimingCache:
    """The timing cache is only a hint: one that is damaged or another device's is replaced."""

    def __init__(self, machine: Machine, config: Any, path: Path) -> None:
        self._log, self._config, self._path = machine.log, config, path
        before = path.read_bytes() if path.is_file() else b""
        if machine.version < (8, 6):
            before = without_myelin(before)
        self.reused = bool(before) and self._attach(before)
        if not self.reused:
            self._attach(b"")
        self._layers, self._timed, self._told = 0, 0, time.monotonic()
        machine.log.clear()
        machine.log.follower = self._hear

    def save(self) -> None:
        self._log.follower = None
        self._keep()

    def _hear(self, message: str) -> None:
        counted = _LAYERS.match(message)
        if counted:
            self._layers, self._timed = int(counted.group(1)), 0
        elif _NEXT_LAYER in message or _NEXT_REFORMAT in message:
            self._timed += _NEXT_LAYER in message
            if time.monotonic() - self._told >= _SECONDS_APART:
                self._tell()

    def _tell(self) -> None:
        with suppress(OSError):
            self._keep()
        self._told = time.monotonic()
        layer = f"of layer {self._timed} of {max(self._layers, self._timed)}"
        print(TIMING, layer if self._timed else "that convert between formats", flush=True)

    def _keep(self) -> None:
        files.write_whole(self._path, bytes(self._timings.serialize()))

    def _read(self, content: bytes) -> Any:
        errors = len(self._log.errors)
        timings = self._config.create_timing_cache(content)
        return timings if len(self._log.errors) == errors else None

    def _attach(self, content: bytes) -> bool:
        self._timings = self._read(content)
        return self._timings is not None and bool(self._config.set_timing_cache(self._timings, False))
