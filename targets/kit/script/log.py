"""The log hears all that TensorRT says, prints what is worth reading, and keeps what the builder needs."""

import os
import re
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Callable, Iterator, List, Optional

from .causes import REQUEST

_LEVELS = "FEWIV"
_WORTH_KEEPING = re.compile(REQUEST.pattern + r"|Scratch Memory|GpuLayer\]|^Layer\(", re.M)
_OLD_LINE = re.compile(r"\[TensorRT\] (INTERNAL ERROR|INTERNAL_ERROR|ERROR|WARNING|INFO|VERBOSE): (.*)")


class Log:
    def __init__(self, trt: Any, version: tuple, verbose: bool) -> None:
        self.errors: List[str] = []
        self.notes: List[str] = []
        """Warnings, and the lesser messages that tell of memory or of the finished layers."""
        self.follower: Optional[Callable[[str], None]] = None
        """It hears the verbose messages."""
        self._shown = _LEVELS if verbose else _LEVELS[:4]
        self._stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace", buffering=1)
        self._subclassed = version >= (8,)
        self.logger = self._listener(trt) if version >= (8,) else trt.Logger(trt.Logger.VERBOSE)

    def clear(self) -> None:
        self.errors, self.notes = [], []

    def hear(self, level: str, message: str) -> None:
        if level in "FE":
            self.errors.append(message.strip())
        elif level == "W" or _WORTH_KEEPING.search(message):
            self.notes += message.strip().splitlines()  # the list of layers is one message
        if level == "V" and self.follower:
            self.follower(message)
        # The sizes that tactics asked for are verbose messages, yet they explain a failed build.
        if level in self._shown or REQUEST.search(message):
            self._stdout.write(f"[{level}] {message.rstrip()}\n")

    def _listener(self, trt: Any) -> Any:
        hear = self.hear

        class Listener(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                hear(_LEVELS[int(severity)], message)

        return Listener()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """TensorRT 7 takes no logger written in Python, so what its own prints is read back from a file."""
        if self._subclassed:
            yield
            return
        done = threading.Event()
        with tempfile.NamedTemporaryFile() as sink, Path(sink.name).open("rb") as source:
            reader = threading.Thread(target=self._follow, args=(source, done), daemon=True)
            saved = [os.dup(1), os.dup(2)]
            for descriptor in (1, 2):
                os.dup2(sink.fileno(), descriptor)
            reader.start()
            try:
                yield
            finally:
                for descriptor, original in zip((1, 2), saved):
                    os.dup2(original, descriptor)
                    os.close(original)
                done.set()
                reader.join()

    def _follow(self, source: BinaryIO, done: threading.Event) -> None:
        rest, finished = b"", False
        while not finished:
            finished = done.wait(0.2)
            *lines, rest = (rest + source.read() + (b"\n" if finished else b"")).split(b"\n")
            for line in filter(None, lines):
                text = line.decode(errors="replace")
                match = _OLD_LINE.match(text)
                if match:
                    self.hear("E" if "ERROR" in match.group(1) else match.group(1)[0], match.group(2))
                else:
                    self.hear("I", text)
