"""This is the child's side of `call_isolated`. It keeps to Python 3.6 and the standard library."""

import gc
import importlib
import importlib.util
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import Any


def _expose_package() -> None:
    """Makes `converters` importable without exposing the site-packages folder that holds it."""
    package = Path(__file__).resolve().parents[1]
    # Python puts this folder on the path, where its modules would hide the user's.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != package / "isolation"]
    spec = importlib.util.spec_from_file_location("converters", str(package / "__init__.py"))
    assert spec
    sys.modules["converters"] = importlib.util.module_from_spec(spec)


def connect() -> None:
    """The pipe arrives as standard input, which any wrapper of an interpreter passes on."""
    from converters.isolation import channel

    channel.parent = channel.Channel(socket.socket(socket.AF_UNIX, fileno=os.dup(0)))
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)


def serve(recorder: Any = None) -> None:
    """Answers one call."""
    from converters.errors import EngineryError
    from converters.isolation.channel import Result, parent

    def reply(message: Any) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        assert parent
        parent.send(message)

    assert parent
    try:
        module, name = parent.receive().split(":")
        # Its module says what to install, so that comes before arguments that need NumPy.
        gc.disable()  # a framework's import makes a million objects, and hardly any garbage
        function = getattr(importlib.import_module(module), name)
        if sys.version_info >= (3, 7):
            gc.freeze()
        gc.enable()
        reply(Result(function(**parent.receive()), recorder and recorder.finish()))
    except EngineryError as error:
        traceback.print_exc()
        reply(EngineryError(error.cause, error.fix, error.findings))  # its own class may need the framework
    except Exception as error:
        traceback.print_exc()
        reply(EngineryError(f"{type(error).__name__}: {error}"[:2000], "The log holds the traceback."))


def _start_recording(descriptor: int) -> Any:
    from converters.depfile.native import report_opens
    from converters.depfile.recorder import Recorder

    recorder = Recorder()
    with socket.socket(fileno=descriptor) as parent:
        recorder.start(report_opens(parent))
    return recorder


if __name__ == "__main__":
    _expose_package()
    connect()
    serve(_start_recording(int(sys.argv.pop())) if sys.argv[1:] else None)
    os._exit(0)  # the frameworks take a second or more to tear themselves down
