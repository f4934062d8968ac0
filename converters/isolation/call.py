"""This module calls a function in a fresh interpreter, where a framework's imports and crashes stay."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from converters.depfile.collect import Depfile
from converters.depfile.native import opens
from converters.errors import EngineryError
from converters.isolation.channel import Channel, Question

_ENTRY = Path(__file__).with_name("entry.py")


class Crashed(EngineryError):
    """The child ended with no answer, as native code does when it aborts."""


def call_isolated(
    function: str, arguments: Mapping[str, Any], python: str | None = None, depfile: Depfile | None = None
) -> Any:
    """Calls `module:function` with keyword arguments in a `Child`, and returns its result."""
    with Child(python, depfile) as child:
        child.call(function, arguments)
        return child.result()


class Child:
    """This is a process that serves one call. Arguments and results are messages of a `Channel`.

    Another interpreter sees the `converters` package and its own libraries, not ours: the function's module
    may import only what that environment has. The child's output goes where ours does. What it reads is added
    to `depfile`.
    """

    def __init__(self, python: str | None = None, depfile: Depfile | None = None) -> None:
        interpreter = python or sys.executable
        if not shutil.which(interpreter):
            raise EngineryError(
                f"source.python names '{interpreter}', which is not an executable here.",
                "Give the path of the environment's interpreter, such as .venv/bin/python.",
            )
        self._depfile, self._resources = depfile, ExitStack()
        ours, theirs, our_opens, their_opens = ends = (*socket.socketpair(), *socket.socketpair())
        for end in map(self._resources.enter_context, ends):
            end.setblocking(True)  # whatever default timeout the user's program has set
        self.channel = Channel(ours)
        self._resources.callback(self.channel.close)
        passed = [their_opens.fileno()] if depfile else []
        # Exporters walk sets of names, and the order of a walk shows in their output.
        environment = os.environ | {"PYTHONHASHSEED": "0"}
        # Threads that spin while they wait take the cores of other stages, and of each other.
        environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        with their_opens:
            command = [interpreter, str(_ENTRY), *map(str, passed)]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment, pass_fds=passed)
        watcher = self._resources.enter_context(ThreadPoolExecutor(1))
        self._status = watcher.submit(self._watch, theirs, our_opens)
        self._resources.callback(self._process.kill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def call(self, function: str, arguments: Mapping[str, Any]) -> None:
        self._send(function)
        self._send(dict(arguments))

    def result(self, answer: Callable[[Any], Any] | None = None) -> Any:
        """Waits for the function to return. `answer` replies to whatever it asks meanwhile."""
        while isinstance(message := self._receive(), Question):
            assert answer
            self._send(answer(message.content))
        if isinstance(message, EngineryError):
            raise message
        self._status.result()
        if self._depfile:
            self._depfile.add(message.recording)
        return message.value

    def _send(self, message: Any) -> None:
        with suppress(ConnectionError):  # the child has ended, and `result` says how
            self.channel.send(message)

    def _receive(self) -> Any:
        try:
            return self.channel.receive()
        except EOFError:
            status = self._status.result()
            raise Crashed(f"The exporter's process {ending(status)}.", crash_fix(status)) from None

    def _watch(self, their_end: socket.socket, our_opens: socket.socket) -> int:
        """Follows the process to its end, and then shuts the pipe, which a fork of it may still hold open."""
        try:
            if self._depfile:
                for opened in opens(our_opens, self._process.pid, lambda: self._process.poll() is None):
                    self._depfile.native_open(*opened)
            return self._process.wait()
        finally:
            their_end.shutdown(socket.SHUT_RDWR)


def ending(status: int) -> str:
    """How a child process ended, in words."""
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def crash_fix(status: int) -> str:
    if status == -9:
        return "The system does that when memory runs out. Free some, or run fewer workers, and run again."
    return "The log holds its last output."
