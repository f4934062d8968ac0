"""Calls a function in a fresh interpreter, so that a framework's imports and crashes stay there."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from converters.depfile.collect import Depfile
from converters.depfile.native import opens
from converters.errors import EngineryError

_ENTRY = Path(__file__).with_name("entry.py")


class Crashed(EngineryError):
    """The child ended with no answer, as native code does when it aborts."""


def call_isolated(
    function: str, arguments: Mapping[str, Any], python: str | None = None, depfile: Depfile | None = None
) -> Any:
    """Calls `module:function` with JSON keyword arguments, and returns its JSON result.

    Another interpreter sees the `converters` package and its own libraries, not ours: the module may
    import only what that environment has. The child's output goes where ours does. What it reads is added
    to `depfile`.
    """
    interpreter = python or sys.executable
    if not shutil.which(interpreter):
        raise EngineryError(
            f"source.python names '{interpreter}', which is not an executable here.",
            "Give the path of the environment's interpreter, such as .venv/bin/python.",
        )
    with tempfile.TemporaryDirectory(prefix="enginery-") as folder:
        request, reply = Path(folder, "request.json"), Path(folder, "reply.json")
        request.write_text(json.dumps({"function": function, "arguments": arguments}, default=str))
        command = [interpreter, str(_ENTRY), str(request), str(reply)]
        # Exporters walk sets of names, and the order of a walk shows in their output.
        environment = os.environ | {"PYTHONHASHSEED": "0"}
        if depfile:
            status = _run_recording(command, environment, depfile)
        else:
            status = subprocess.run(
                command, stdin=subprocess.DEVNULL, env=environment, check=False
            ).returncode
        if not reply.exists():
            raise Crashed(f"The exporter's process {ending(status)}.", crash_fix(status))
        answer = json.loads(reply.read_text())
    if "cause" in answer:
        raise EngineryError(answer["cause"], answer["fix"])
    if depfile:
        depfile.add(answer["noted"])
    return answer["result"]


def _run_recording(command: list[str], environment: dict[str, str], depfile: Depfile) -> int:
    ours, theirs = socket.socketpair()
    with theirs:
        channel = [theirs.fileno()]
        command = [*command, str(theirs.fileno())]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, pass_fds=channel)
    try:
        for opened in opens(ours, child.pid, lambda: child.poll() is None):
            depfile.native_open(*opened)
        return child.wait()
    finally:
        child.kill()


def ending(status: int) -> str:
    """How a child process ended, in words."""
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def crash_fix(status: int) -> str:
    if status == -9:
        return "The system does that when memory runs out. Free some, or run fewer workers, and run again."
    return "The log holds its last output."
