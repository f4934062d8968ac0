"""A run that is stopped leaves no process, no traceback and no report that says it passed."""

import json
import os
import signal
from types import SimpleNamespace
from xml.etree import ElementTree

import psutil
import pytest

import pipelines
from pipelines.execution.execute import _on_device
from tests.pipelines.project import wait_for, write_model
from tests.pipelines.test_recovery import is_gone
from tests.targets.kit.boards import FakeBoard

# Each export hangs in native code, holding the GIL.
HANGING = """
import ctypes, os, luigi, pipelines
from pathlib import Path
from pipelines.stages import STAGES

def hang(job):
    Path(f"hung-{os.getpid()}").touch()
    ctypes.PyDLL(None).sleep(600)

STAGES["export"].work = hang

class Mine(luigi.WrapperTask):
    def requires(self):
        return [pipelines.BuildEngine(config="enginery.yaml", store="store", model=name) for name in "ab"]
"""
OPTIONS = ("--config", "enginery.yaml", "--store", "store")


def as_in_a_terminal():
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.parametrize(
    ("task", "number"),
    [
        (("Nightly", *OPTIONS), signal.SIGTERM),
        (("BuildEngine", *OPTIONS), signal.SIGKILL),
        (("BuildEngine", *OPTIONS), signal.SIGINT),
        (("Mine", "--local-scheduler"), signal.SIGKILL),
        (("Mine", "--local-scheduler"), signal.SIGINT),
    ],
)
def test_a_stopped_run(project, task, number):
    project.add("a").add("b", seed=1)
    assert pipelines.run_nightly(project.request(until="ExportOnnx")).ok
    for seed, name in enumerate("ab", 2):
        write_model(project.folder / f"{name}.onnx", seed)
    (project.folder / "hanging.py").write_text(HANGING)
    arguments = ("--module", "hanging", *task, "--workers", 2)

    run = project.start("luigi", *arguments, env={"PYTHONPATH": "."}, preexec_fn=as_in_a_terminal)
    try:
        wait_for(lambda: len(list(project.folder.glob("hung-*"))) == 2 or run.poll() is not None)
        family = psutil.Process(run.pid).children(recursive=True)
        (os.killpg if number == signal.SIGINT else os.kill)(run.pid, number)
        printed, _ = run.communicate(timeout=60)
    finally:
        run.kill()
    wait_for(lambda: all(is_gone(member.pid) for member in family), 20)
    assert run.returncode == (130 if number == signal.SIGINT else -number) and "Traceback" not in printed

    assert project.report()["ok"] is False
    assert "passed</title>" not in (project.out / "report.html").read_text()
    assert "passed" not in (project.out / "summary.md").read_text()
    assert ElementTree.parse(project.out / "junit.xml").find("testsuite").get("errors") == "1"
    project.built(until="ExportOnnx")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_resumes_from_the_timings_of_its_build(project, tmp_path, number):
    board = FakeBoard(tmp_path, build_seconds=600, slow_layers=1)
    project.add().target(tensorrt="8.5", python=str(board.python))
    run = project.start("enginery", "build", *OPTIONS, preexec_fn=as_in_a_terminal)
    try:
        wait_for(lambda: list(project.folder.glob("store/timing/[!.]*")))  # not a write still under way
        os.killpg(run.pid, number)
        run.communicate(timeout=60)
    finally:
        run.kill()
    board.set()
    (build,) = project.built().builds
    steps = json.loads((build.folder / "measurements.json").read_text())["steps"]
    assert steps["engine"]["build"]["timing_cache_used"]


def test_timings_that_the_store_failed_to_take_are_offered_again_and_others_only_once(tmp_path):
    offered = []

    def keep(name, timings):
        offered.append(timings)
        if len(offered) == 1:
            raise OSError("the share is away")

    step = SimpleNamespace(device=None, stage=SimpleNamespace(builds_engine=True), timing_cache_name="board")
    job = SimpleNamespace(timing_cache=tmp_path / "timing.cache")
    store = SimpleNamespace(timing_cache=lambda name: b"old", keep_timing_cache=keep)
    with _on_device(step, job, store) as keep_timings:
        keep_timings()
        job.timing_cache.write_bytes(b"newer")
        for _ in range(3):
            keep_timings()
    assert offered == [b"newer", b"newer"]
