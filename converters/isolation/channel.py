"""This module carries messages between our process and a child. It keeps to Python 3.6.

A message is made of Python's plain values, our own record classes, paths and NumPy's arrays. The two sides
may have different versions of Python and NumPy, whose own pickles of paths and arrays do not mix.
"""

import importlib
import io
import pickle
import socket
from pathlib import Path
from typing import Any, NamedTuple, Optional, Tuple

_PROTOCOL = 4


class Question(NamedTuple):
    """The child sends this in the middle of a call, and waits for the answer."""

    content: Any


class Result(NamedTuple):
    """The child sends this when its function returns. If that fails, it sends an `EngineryError`."""

    value: Any
    recording: Any
    """What the process read, if it was asked to record that."""


class Channel:
    """This is one end of the pipe."""

    def __init__(self, end: socket.socket) -> None:
        self._end, self._incoming = end, end.makefile("rb")

    def send(self, message: Any) -> None:
        whole = io.BytesIO()  # so that a fault in one message leaves no part of it in the pipe
        _Encoder(whole, _PROTOCOL).dump(message)
        self._end.sendall(whole.getbuffer())

    def receive(self) -> Any:
        """Raises `EOFError` if the other side has gone, even in the middle of a message."""
        try:
            return _Decoder(self._incoming).load()
        except (ConnectionError, pickle.UnpicklingError) as error:
            raise EOFError(str(error)) from error

    def close(self) -> None:
        self._incoming.close()
        self._end.close()


parent: Optional[Channel] = None
"""In a child, its end of the pipe."""


def ask(question: Any) -> Any:
    """In a child, gives what our process answers."""
    assert parent
    parent.send(Question(question))
    return parent.receive()


class _Encoder(pickle.Pickler):
    def persistent_id(self, value: Any) -> Optional[Tuple[Any, ...]]:
        if isinstance(value, Path):
            return "path", str(value)
        if type(value).__module__ != "numpy":
            return None
        if type(value).__name__ == "ndarray":
            return "array", value.tobytes(), value.dtype.str, value.shape
        return "scalar", value.item()


class _Decoder(pickle.Unpickler):
    def persistent_load(self, parts: Tuple[Any, ...]) -> Any:
        kind, content, *layout = parts
        if kind == "array":
            dtype, shape = layout
            return importlib.import_module("numpy").frombuffer(content, dtype).reshape(shape).copy()
        return Path(content) if kind == "path" else content

    def find_class(self, module: str, name: str) -> Any:
        """Any other class would bring a framework's imports, or a model's code, into our process."""
        found = super().find_class(module, name) if module.startswith("converters.") else None
        if not isinstance(found, type) or found.__module__ != module:
            raise TypeError(f"{module}.{name} cannot be part of a message")
        return found
