"""This module keeps a build's kernel timings while it runs, and says how far it is.

Both go by TensorRT's verbose log, whose messages arrive on the builder's own thread between two timings.
"""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import files
from .causes import TIMING
from .machine import Machine

_SECONDS_APART = 20
_LAYERS = re.compile(r"After [\w -]+: (\d+) layers")
_NEXT_LAYER, _FUSED_NODE = "=== Computing costs for", "Timing Runner: {ForeignNode"


class TimingCache:
    """The timing cache is only a hint: one that is damaged or another device's is replaced."""

    def __init__(self, machine: Machine, config: Any, path: Path) -> None:
        self._log, self._config, self._path = machine.log, config, path
        before = path.read_bytes() if path.is_file() else b""
        self.reused = bool(before) and self._attach(before)
        if not self.reused:
            self._attach(b"")
        self._before = self._checkpoint = before if self.reused else b""
        # 8.5 cannot read back the timings of some fused nodes, and then drops every other model's too.
        self._spoils, self._is_spoilt = machine.version < (10,), False
        self._layers, self._timed, self._told = 0, 0, time.monotonic()
        machine.log.clear()
        machine.log.follower = self._hear

    def save(self) -> None:
        """Writes the latest timings that TensorRT can read."""
        self._log.follower = None
        content = bytes(self._timings.serialize())
        if self._read(content) is None:
            print(
                "TensorRT cannot read the last timings of this build back, so they are not kept", flush=True
            )
            content = self._before if self._read(self._checkpoint) is None else self._checkpoint
        files.write_whole(self._path, content)

    def _hear(self, message: str) -> None:
        counted = _LAYERS.match(message)
        if counted:
            self._layers, self._timed = int(counted.group(1)), 0
        elif self._spoils and _FUSED_NODE in message:
            self._keep()
            self._is_spoilt = True
        elif _NEXT_LAYER in message:
            self._timed += 1
            if time.monotonic() - self._told >= _SECONDS_APART:
                self._keep()
                self._told = time.monotonic()
                print(f"{TIMING} {self._timed} of {max(self._layers, self._timed)}", flush=True)

    def _keep(self) -> None:
        if not self._is_spoilt:
            self._checkpoint = bytes(self._timings.serialize())
            with suppress(OSError):
                files.write_whole(self._path, self._checkpoint)

    def _read(self, content: bytes) -> Any:
        errors = len(self._log.errors)
        timings = self._config.create_timing_cache(content)
        return timings if len(self._log.errors) == errors else None

    def _attach(self, content: bytes) -> bool:
        self._timings = self._read(content)
        return self._timings is not None and bool(self._config.set_timing_cache(self._timings, False))
