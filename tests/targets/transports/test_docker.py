"""The Docker command line. No Docker engine is run."""

import os
import sys
from pathlib import Path

import pytest

from converters.errors import EngineryError
from targets.settings.build import Transport
from targets.transports.docker import docker_command
from targets.transports.job import Job
from tests.targets.kit.boards import build
from tests.targets.kit.graphs import make_kit
from tests.targets.transports.processes import install_fake_docker


def command(shared_memory=False, **settings):
    job = Job(
        Path(), Path(), Transport(docker="tensorrt:23.03", **settings), False, shared_memory, print, "abc"
    )
    return " ".join(docker_command(job, "/a/kit", "/a/result", 60))


def test_the_whole_command_line():
    assert command(gpu=1, timeout="10m") == (
        "docker run --rm --init --name enginery-abc --interactive --gpus all "
        '--mount type=bind,"source=/a/kit",target=/enginery/kit,readonly '
        '--mount type=bind,"source=/a/result",target=/enginery/result '
        "--volume /tmp/enginery-locks:/tmp/enginery-locks --entrypoint python3 tensorrt:23.03 "
        "/enginery/kit/build.py --out /enginery/result --timeout 600 --lifeline 60 --gpu 1 "
        "--locks /tmp/enginery-locks"
    )


def test_the_gpu_is_asked_for_as_the_board_needs():
    assert "--interactive --runtime nvidia --mount" in command(shared_memory=True)
    assert "--interactive --device nvidia.com/gpu=0 --mount" in command(
        docker_options=["--device", "nvidia.com/gpu=0"]
    )


def test_the_command_builds_an_engine_from_an_awkward_folder(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    install_fake_docker(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    kit = make_kit(tmp_path / 'a, "b": c')
    assert (build(kit, Transport(docker="trt", python=sys.executable)) / "model.engine").stat().st_size
    with pytest.raises(EngineryError, match=r"could not be started.*pull access denied"):
        build(kit, Transport(docker="missing"), "second")


def test_without_docker_the_error_says_so(tmp_path, monkeypatch):
    kit = make_kit(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EngineryError, match="'docker' cannot be started"):
        build(kit, Transport(docker="trt"))
