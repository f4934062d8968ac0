"""The child's side of `call_isolated`. Runs on Python 3.6 and later, with the standard library alone."""

import importlib
import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any, Dict


def _expose_package() -> None:
    """Makes `converters` importable without exposing the site-packages folder that holds it."""
    package = Path(__file__).resolve().parents[1]
    # Python puts this folder on the path, where its modules would hide the user's.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != package / "isolation"]
    spec = importlib.util.spec_from_file_location("converters", str(package / "__init__.py"))
    assert spec
    sys.modules["converters"] = importlib.util.module_from_spec(spec)


def _answer(request: Dict[str, Any]) -> Dict[str, Any]:
    from converters.errors import EngineryError

    module, function = request["function"].split(":")
    try:
        return {"result": getattr(importlib.import_module(module), function)(**request["arguments"])}
    except EngineryError as error:
        traceback.print_exc()
        return {"cause": error.cause, "fix": error.fix}
    except Exception as error:
        traceback.print_exc()
        return {"cause": f"{type(error).__name__}: {error}"[:2000], "fix": "The log holds the traceback."}


def _recorded_answer(request: Dict[str, Any], channel: int) -> Dict[str, Any]:
    import socket

    from converters.depfile.native import report_opens
    from converters.depfile.recorder import Recorder

    recorder = Recorder()
    with socket.socket(fileno=channel) as parent:
        recorder.start(report_opens(parent))
    return dict(_answer(request), noted=recorder.finish())


if __name__ == "__main__":
    _expose_package()
    asked, reply, channels = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]), sys.argv[3:]
    del sys.argv[3:]
    reply.write_text(json.dumps(_recorded_answer(asked, int(channels[0])) if channels else _answer(asked)))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # the frameworks take a second or more to tear themselves down
