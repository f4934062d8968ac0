"""The stages as Luigi tasks: what they require, what they give, and how they run under a user's task."""

import os
import pty
import re
from pathlib import Path

import luigi
import onnx
import pytest

import pipelines
from converters.precision.statistics.tables import Statistics
from pipelines.stages import STAGES
from tests.pipelines.project import tasks_run, write_model


def options(project):
    return {"config": project.config, "out": project.out, "store": project.store}


def chains(task):
    above = [chain for each in luigi.task.flatten(task.requires()) for chain in chains(each)]
    return [[*chain, type(task).__name__] for chain in above or [[]]]


def test_requires_leads_through_every_stage_to_the_export(project):
    project.add(precision="int8").target(tensorrt="8.5", bundles="triton")
    found = chains(pipelines.BuildEngine(**options(project)))
    assert {chain[0] for chain in found} == {"ExportOnnx"}
    longest = "ExportOnnx CleanOnnx Calibrate PlanPrecision PrepareTarget WriteKit BuildEngine CheckEngine"
    assert [*longest.split(), "WriteBundles", "BuildEngine"] in found
    assert chains(pipelines.CleanOnnx(**options(project))) == [["ExportOnnx", "CleanOnnx", "CleanOnnx"]]
    assert not project.out.exists()


def test_a_users_task_finds_the_graph_and_the_statistics_in_its_input(project):
    project.add(precision="int8")
    seen = {}

    class Look(luigi.Task):
        def requires(self):
            return [pipelines.ExportOnnx(**options(project)), pipelines.Calibrate(**options(project))]

        def run(self):
            exported, calibrated = self.input()
            seen["graph"] = onnx.load(exported["tiny/exported.onnx"].path)
            seen["statistics"] = Statistics.read(Path(calibrated["tiny/statistics.npz"].path).parent)
            assert all(target.exists() for target in luigi.task.flatten(self.input()))

    assert luigi.build([Look()], local_scheduler=True, no_lock=True)
    assert seen["graph"].graph.input[0].name == "image" and "image" in seen["statistics"].tensors
    project.built()
    assert pipelines.Calibrate(**options(project)).complete()
    (project.out / "tiny/exported.onnx").unlink()
    assert not pipelines.ExportOnnx(**options(project)).complete()


def test_statistics_outlast_an_fp32_run_but_not_their_graph(project):
    project.add(precision="int8").built(until="Calibrate")
    project.settings["models"]["tiny"]["precision"] = ["fp32", "int8"]
    project.save().built(precision="fp32", until="CleanOnnx")
    assert (project.out / "tiny/statistics.npz").exists()
    write_model(project.folder / "tiny.onnx", seed=1)
    project.built(precision="fp32", until="CleanOnnx")
    assert not list(project.out.glob("tiny/statistics.*"))


# Each export waits for the other one to start, which it can only on a second worker.
MEETING = """
import os, time, luigi, pipelines
from pathlib import Path
from pipelines.stages import STAGES

real = STAGES["export"].work

def meet(job):
    Path(f"here-{os.getpid()}").touch()
    for _ in range(600):
        if len(list(Path().glob("here-*"))) == 2:
            return real(job)
        time.sleep(0.1)

STAGES["export"].work = meet

class Mine(luigi.WrapperTask):
    def requires(self):
        return pipelines.CleanOnnx(config="enginery.yaml", store="store")
"""


@pytest.mark.parametrize("more", [(), ("--parallel-scheduling",)])
def test_as_a_dependency_the_stages_run_on_that_runs_workers(project, more):
    (project.add("a").add("b", seed=1).folder / "meeting.py").write_text(MEETING)
    command = ("luigi", "--module", "meeting", "Mine", "--local-scheduler", "--workers", 2, *more)
    _, printed = project.run(*command, env={"PYTHONPATH": "."})
    assert "2 enginery.ExportOnnx" in printed and "2 enginery.CleanOnnx" in printed, printed
    assert project.report()["ok"], printed


def test_a_task_that_is_run_by_hand_builds_what_is_missing(project):
    pipelines.CleanOnnx(**options(project.add())).run()
    assert project.report()["ok"] and not tasks_run(project.built(until="CleanOnnx"))


def test_a_terminal_shows_running_stages_and_keeps_only_the_table(project):
    primary, secondary = pty.openpty()
    arguments = ("build", *project.add("a").add("b", seed=1).options, "--workers", 2)
    process = project.start("enginery", *arguments, stdout=secondary, env={"TERM": "xterm", "COLUMNS": "120"})
    os.close(secondary)
    shown = b""
    with pytest.raises(OSError):  # which is how a terminal ends
        while chunk := os.read(primary, 1 << 16):
            shown += chunk
    assert process.wait() == 0
    live, _, table = shown.decode().partition("Model")
    assert "desktop-fp32: BuildEngine" in live and "done in" not in live
    assert live.count("\n") - live.count("\x1b[1A") <= 2  # each line that was drawn is taken back
    assert len(re.findall(r"fp32 +built", table)) == 2
    assert "\x1b[1mTarget" in table and "\x1b[32m" not in table  # nothing is green until a device has run it


@pytest.mark.parametrize("hider", ["pipelines.py", "targets/__init__.py", "converters.py"])
def test_a_module_that_hides_ours_is_named(project, hider):
    (project.folder / hider).parent.mkdir(exist_ok=True)
    (project.folder / hider).touch()
    commands = [("enginery", "build")]
    if hider != "pipelines.py":
        commands.append(("luigi", "--module", "pipelines", "BuildEngine"))
    for command in commands:
        status, printed = project.run(*command, env={"PYTHONPATH": "."})
        assert status and f"{project.folder}/{hider.partition('/')[0]} hides Enginery's own" in printed


LATE_IMPORT = """
import luigi

class Mine(luigi.WrapperTask):
    def requires(self):
        import pipelines

        return [pipelines.ExportOnnx(config="enginery.yaml", store="store", model=name) for name in "ab"]
"""


def test_a_task_that_imports_us_late_still_gets_a_report_after_a_failure(project):
    (project.add("a").add("b").folder / "late.py").write_text(LATE_IMPORT)
    (project.folder / "b.onnx").write_bytes(b"no model")
    command = ("luigi", "--module", "late", "Mine", "--local-scheduler", "--workers", 2)
    _, printed = project.run(*command, env={"PYTHONPATH": "."})
    statuses = {build["model"]: build["status"] for build in project.report()["builds"]}
    assert statuses == {"a": "partial", "b": "failed"} and not project.report()["error"], printed


def test_a_stage_whose_worker_dies_under_a_users_task_is_a_failure_in_the_report(project, monkeypatch):
    class Mine(luigi.WrapperTask):
        def requires(self):
            return pipelines.ExportOnnx(**options(project))

    project.add()
    monkeypatch.setattr(STAGES["export"], "run", lambda task: os._exit(9))
    luigi.build([Mine()], local_scheduler=True, no_lock=True, workers=2)
    (build,) = project.report()["builds"]
    assert build["status"] == "failed" and "exit code 9" in build["error"]


def test_a_std_for_each_channel_is_folded_for_deepstream_unasked(project):
    project.add(preprocess={"mean": [120, 110, 100], "std": [58, 57, 56]})
    project.target(board="jetson-orin-nano", release="jetpack-6.2", bundles=["deepstream"]).built()
    config = (project.out / "tiny/desktop-fp32/deepstream/config_infer.txt").read_text()
    assert "net-scale-factor=1\n" in config and "offsets=0;0;0\n" in config
    assert "preprocess.fold" in [
        repair["name"] for repair in project.read("tiny/desktop-fp32/manifest.json")["repairs"]
    ]
