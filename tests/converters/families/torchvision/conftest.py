import os
import socket
import subprocess
from pathlib import Path

import pytest

from converters.errors import EngineryError
from converters.isolation.channel import Channel
from tests.conftest import ROOT


@pytest.fixture(scope="package")
def in_torch(vision_python, tmp_path_factory):
    """Calls `module:function` in the one process that also serves the exports. Its cache starts empty."""
    ours, theirs = socket.socketpair()
    environment = {"PYTHONPATH": str(ROOT), "TORCH_HOME": str(tmp_path_factory.mktemp("torch"))}
    command = [vision_python, str(Path(__file__).with_name("server.py")), str(theirs.fileno())]
    with theirs:
        server = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=os.environ | environment)
    channel = Channel(ours)

    def call(function, arguments, *_):
        channel.send((function, dict(arguments)))
        if isinstance(answer := channel.receive(), EngineryError):
            raise answer
        return answer

    yield call
    channel.send(None)
    server.wait(60)
    channel.close()


@pytest.fixture
def shared_process(in_torch, monkeypatch):
    monkeypatch.setattr("converters.pytorch.export.call_isolated", in_torch)
