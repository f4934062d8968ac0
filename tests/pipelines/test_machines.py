"""Several workers, each with its own local folders, around a real luigid and a real S3 server on loopback."""

import uuid
from pathlib import Path

import fsspec
import luigi.rpc
import pytest

from tests.pipelines.project import BIN, Project, pretend_installed, wait_for
from tests.pipelines.servers import serve


@pytest.fixture
def luigid(tmp_path, free_port):
    (tmp_path / "luigi.cfg").write_text("[scheduler]\nworker_disconnect_delay=6\nprune_on_get_work=true\n")
    port = free_port()
    server = serve(
        [BIN / "luigid", "--address", "127.0.0.1", "--port", port, "--state-path", tmp_path / "state"],
        tmp_path,
        port,
    )
    yield f"http://127.0.0.1:{port}"
    server.kill()
    server.wait()


@pytest.fixture(params=["folder", "s3"])
def shared(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return str(tmp_path / "shared")
    for name, value in request.getfixturevalue("s3_server").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("ENGINERY_LEASE_SECONDS", "8")
    bucket = uuid.uuid4().hex
    fsspec.filesystem("s3", skip_instance_cache=True).mkdir(bucket)
    return f"s3://{bucket}/store"


@pytest.fixture
def machine(tmp_path, luigid):
    """Starts a command on a `machine`: a folder and a cache of its own."""
    started = []

    def start(name, store, *arguments, env=None):
        home = Project(tmp_path / name)
        environment = {"XDG_CACHE_HOME": str(home.folder / "cache")} | (env or {})
        with (home.folder / "log").open("w") as log:
            home.process = home.start(
                "enginery", *arguments, "--store", store, "--scheduler", luigid, env=environment, stdout=log
            )
        home.log = (home.folder / "log").read_text
        started.append(home.process)
        return home

    yield start
    for process in started:
        process.kill()
        process.wait()


def steps_done(*homes):
    lines = "".join(home.log() for home in homes).splitlines()
    return [line.partition(" done in")[0].strip() for line in lines if " done in" in line]


def test_machines_share_a_night_and_each_stage_runs_once(project, shared, machine, enginery):
    project.add("a").add("b", seed=1)
    gpu = machine("gpu", shared, "worker", "--take", "builds", "--target", "desktop")
    machine("idle", shared, "worker", "--take", "builds", "--target", "another")
    night = ("nightly", "--config", project.config, "--take", "graphs", "--workers", 1)
    first, second = machine("first", shared, *night), machine("second", shared, *night)
    assert [first.process.wait(600), second.process.wait(600)] == [0, 0], (
        first.log() + second.log() + gpu.log()
    )

    done = steps_done(first, second, gpu)
    assert len(done) == len(set(done)) == 12
    assert {step.rpartition(" ")[2] for step in steps_done(gpu)} == {"BuildEngine", "CheckEngine"}
    assert not any("Engine" in step for step in steps_done(first, second))
    engines = [(home.out / "b/desktop-fp32/model.engine").read_bytes() for home in (first, second)]
    assert engines[0] == engines[1] and first.products() == second.products()

    # luigid still takes every task for done; the store knows better.
    assert "Removed 12 results" in enginery("gc", "--max-size", "0", "--store", shared)[1]
    again = machine("again", shared, "build", "--config", project.config, "--model", "a")
    assert again.process.wait(600) == 0 and again.products().items() <= first.products().items(), again.log()


def test_a_worker_killed_mid_stage_loses_nothing(project, shared, machine, tmp_path):
    """The target's interpreter is a script that hangs the first time, so the kill lands inside the build."""
    marker, python = tmp_path / "started", tmp_path / "python"
    hang = f'case "$*" in *build.py*) mkdir "{marker}" 2>/dev/null && sleep 600;; esac'
    python.write_text(f'#!/bin/sh\n{hang}\nexec "{BIN}/python" "$@"\n')
    python.chmod(0o755)
    project.add().target(tensorrt="rtx", python=str(python))
    doomed = machine("doomed", shared, "worker", "--take", "builds")
    asker = machine("asker", shared, "build", "--config", project.config, "--take", "graphs")
    wait_for(marker.exists, 300)
    doomed.process.kill()
    heir = machine("heir", shared, "worker")
    assert asker.process.wait(600) == 0, asker.log() + heir.log()
    assert steps_done(heir) == ["tiny/desktop-fp32: BuildEngine", "tiny/desktop-fp32: CheckEngine"]
    assert (asker.out / "tiny/desktop-fp32/model.engine").stat().st_size > 1000


def test_a_worker_with_other_tools_refuses_the_stage(project, machine, tmp_path, monkeypatch):
    pretend_installed(tmp_path, monkeypatch, "tensorrt_rtx", "99.0")
    odd = machine(
        "odd",
        project.store,
        "worker",
        "--take",
        "builds",
        env={"PYTHONPATH": f"{tmp_path}/site:{Path(__file__).parents[2]}"},
    )
    asker = machine(
        "asker", project.store, "build", "--config", project.add().config, "--take", "graphs", "--wait", 8
    )
    wait_for(lambda: "Refusing BuildEngine: tensorrt-rtx is 99.0 here" in odd.log())
    assert asker.process.wait(300) == 1 and "No worker took this step" in asker.log()
    assert not steps_done(odd)

    for old in (tmp_path / "site").iterdir():
        old.rename(old.with_name("onnxsim-99.0.dist-info"))
    machine("later", project.store, "build", "--config", project.config, "--take", "graphs")
    assert odd.process.wait(120) == 1 and "upgraded under this worker" in odd.log()


def test_luigids_graph_shows_the_chain(project, luigid):
    project.add(precision="int8").built(scheduler=luigid)
    graph = luigi.rpc.RemoteScheduler(luigid).graph()

    def longest(task):
        above = max((longest(graph[name]) for name in sorted(task["deps"])), key=len, default=[])
        return [*above, task["name"].removeprefix("enginery.")]

    assert max(map(longest, graph.values()), key=len) == [
        *("ExportOnnx", "CleanOnnx", "Calibrate", "PlanPrecision", "PrepareTarget"),
        *("WriteKit", "BuildEngine", "CheckEngine"),
    ]
