"""One TensorFlow process for many tests, since importing it takes longer than a small export."""

import json
import os
import subprocess
import sys
from pathlib import Path

from converters.errors import EngineryError

ROOT = Path(__file__).parents[3]


class Worker:
    """Stands in for `call_isolated`, and calls this package's model makers."""

    def __init__(self):
        environment = os.environ | {"PYTHONHASHSEED": "0", "KERAS_BACKEND": "tensorflow"}
        environment |= {
            "CUDA_VISIBLE_DEVICES": "-1",
            "TF_CPP_MIN_LOG_LEVEL": "3",
            "TF_ENABLE_ONEDNN_OPTS": "1",
        }
        command = [sys.executable, "-m", __name__]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT, env=environment, text=True
        )

    def call(self, function, arguments, python=None, depfile=None):
        assert python is None
        print(
            json.dumps({"function": function, "arguments": arguments}, default=str), file=self._process.stdin
        )
        self._process.stdin.flush()
        answer = json.loads(self._process.stdout.readline())
        if "cause" in answer:
            raise EngineryError(answer["cause"], answer["fix"])
        return answer["result"]

    def make(self, maker, **arguments):
        """Calls `module:function` of this package."""
        return self.call(f"tests.converters.tensorflow.{maker}", arguments)

    def close(self):
        self._process.kill()
        self._process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _serve():
    from converters.isolation.entry import _answer

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        print(json.dumps(_answer(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
