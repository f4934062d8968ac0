"""One TensorFlow process for many tests, since importing it takes longer than a small export."""

import os
import socket
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

from converters.errors import EngineryError
from converters.isolation import entry
from converters.isolation.channel import Channel, Question

ROOT = Path(__file__).parents[3]


class Worker:
    """Stands in for `Child`, and calls this package's model makers."""

    def __init__(self, onednn=True):
        environment = os.environ | {"PYTHONHASHSEED": "0", "KERAS_BACKEND": "tensorflow"}
        environment |= {
            "CUDA_VISIBLE_DEVICES": "-1",
            "TF_CPP_MIN_LOG_LEVEL": "3",
            "TF_ENABLE_ONEDNN_OPTS": str(int(onednn)),
        }
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            command = [sys.executable, "-m", __name__]
            self._process = subprocess.Popen(command, stdin=theirs, cwd=ROOT, env=environment)

    def as_child(self, python=None, depfile=None):
        assert python is None
        return nullcontext(self)

    def call(self, function, arguments):
        self._channel.send(function)
        self._channel.send(arguments)

    def result(self, answer=None):
        while isinstance(message := self._channel.receive(), Question):
            try:
                self._channel.send(answer(message.content))
            except EngineryError:
                # A real child would be killed. This one fails on the empty answer, and serves the next test.
                self._channel.send(None)
                with suppress(EngineryError):
                    self.result()
                raise
        if isinstance(message, EngineryError):
            raise message
        return message.value

    def make(self, maker, **arguments):
        """Calls `module:function` of this package."""
        plain = {key: str(value) if isinstance(value, Path) else value for key, value in arguments.items()}
        self.call(f"tests.converters.tensorflow.{maker}", plain)
        return self.result()

    def close(self):
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


if __name__ == "__main__":
    entry.connect()
    while True:
        entry.serve()
