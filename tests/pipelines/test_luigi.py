"""The `luigi` command and `luigi.build`, with our tasks and with a user's own."""

import os
import shutil
from pathlib import Path

import luigi
import pytest

import pipelines

ROOT = Path(__file__).parents[2]
EXAMPLE_TASK = ROOT / "docs/examples/publish.py"


def run_luigi(project, task, *more, **options):
    return project.run("luigi", "--module", "pipelines", task, *project.options, *more, **options)


def test_the_report_follows_the_contract_after_a_failed_and_a_fully_cached_run(project):
    project.add("good").add("bad", seed=1, outputs="logitz")
    status, printed = run_luigi(project, "BuildEngine")
    assert status == 1 and "Traceback" not in printed and "DEBUG" not in printed
    good, bad = project.report()["builds"]
    assert {"model", "target", "precision", "status", "verified", "error", "stages"} <= set(good)
    assert (good["status"], good["verified"], good["error"]) == ("built", False, None)
    assert set(good["stages"][0]) == {"task", "cached", "seconds"}
    assert bad["status"] == "failed" and bad["error"] in printed and "logits" in bad["error"]
    assert "built but not run" in printed

    shutil.rmtree(project.out)
    status, printed = run_luigi(project, "BuildEngine", "--model", "good", "--precision", "FP32")
    (good,) = project.report()["builds"]
    assert status == 0 and all(stage["cached"] for stage in good["stages"])
    manifest = project.read("good/desktop-fp32/manifest.json")
    assert manifest["tools"]["tensorrt-rtx"] and list(manifest["inputs"]["source"]["files"]) == ["good.onnx"]
    image = manifest["interface"]["inputs"][0]
    assert (image["layout"], image["preprocess"]["color"], image["preprocess"]["mean"]) == (
        "nchw",
        "rgb",
        [128],
    )
    checks = project.read("good/desktop-fp32/measurements.json")["checks"]
    assert [check["status"] for check in checks if check["name"] == "device"] == ["not_run"]


def test_each_task_stops_at_its_own_product(project):
    project.add(precision="int8")
    products = {
        "ExportOnnx": "exported.onnx",
        "CleanOnnx": "clean.onnx",
        "Calibrate": "clean.onnx",
        "PlanPrecision": "clean.onnx",
        "PrepareTarget": "desktop-int8/model.onnx",
        "BuildEngine": "desktop-int8/model.engine",
    }
    for name, product in products.items():
        assert not (project.out / "tiny/desktop-int8/model.engine").exists()
        assert luigi.build(
            [getattr(pipelines, name)(config=project.config, out=project.out, store=project.store)]
        )
        (build,) = project.report()["builds"]
        assert [stage["task"] for stage in build["stages"] if not stage["cached"]] == [name]
        assert build["status"] == ("built" if name == "BuildEngine" else "partial")
        assert (project.out / "tiny" / product).exists()


def test_the_terminal_says_what_was_not_checked_and_why_says_what_is_blocked(project, enginery):
    project.add(precision="int8").target("old", board="jetson-nano", release="jetpack-4.2")
    assert "Not checked: tiny: accuracy" in enginery("build", *project.options)[1]
    said = enginery("why", "tiny", *project.options)[1]
    assert "would fail" in said and "blocked" in said and "would run" not in said


def test_a_config_error_is_told_plainly_and_replaces_the_last_report(project):
    project.add().built()
    project.config.write_text("modles: {}")
    status, printed = run_luigi(project, "BuildEngine")
    assert status == 1 and "Did you mean 'models'" in printed and "Traceback" not in printed
    assert project.report()["builds"] == [] and "modles" in project.report()["error"]
    assert (project.out / "tiny/desktop-fp32/model.engine").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "tny"}, "Did you mean 'tiny'"),
        ({"target": "desktp"}, "Did you mean 'desktop'"),
        ({"precision": "fp61"}, "fp16"),
        ({"precision": "int8"}, "tiny/desktop-fp32"),
        ({"take": "builds"}, "--scheduler"),
    ],
)
def test_a_wrong_selection_names_the_right_ones(project, options, words):
    assert words in project.add().build(**options).error


def test_the_users_own_luigi_settings_win(project):
    project.add(outputs="nothing")
    (project.folder / "luigi.cfg").write_text("[retcode]\ntask_failed=7\n[core]\nlog_level=INFO\n")
    status, printed = run_luigi(project, "BuildEngine")
    assert status == 7 and "INFO: " in printed


def test_a_named_luigid_that_is_not_there_is_an_error(project, free_port):
    status, printed = run_luigi(
        project.add(), "BuildEngine", "--scheduler-url", f"http://127.0.0.1:{free_port()}"
    )
    assert status == 1 and "No luigid answers" in printed


def test_other_peoples_tasks_keep_luigis_defaults(project):
    source = "import luigi, pipelines\nclass Mine(luigi.Task):\n    def run(self): raise ValueError('mine')\n"
    (project.folder / "mine.py").write_text(source)
    status, printed = project.run(
        "luigi", "--module", "mine", "Mine", "--local-scheduler", env={"PYTHONPATH": "."}
    )
    assert status == 0 and "DEBUG" in printed and "ValueError: mine" in printed
    assert not project.out.exists()


def test_a_users_task_can_depend_on_build_engine(project):
    shutil.copy(EXAMPLE_TASK, project.add().folder)
    (project.folder / "luigi.cfg").write_text("[worker]\nping_interval=0.01\n")  # a ping takes the fork lock
    command = (
        "luigi",
        "--module",
        "publish",
        "Publish",
        "--config",
        project.config,
        "--local-scheduler",
        "--workers",
        2,
    )
    environment = {"PYTHONPATH": f".{os.pathsep}{ROOT}", "ENGINERY_STORE": str(project.store)}
    _, printed = project.run(*command, env=environment)
    published = project.folder / "published/tiny-desktop-fp32.engine"
    assert published.read_bytes() == (project.out / "tiny/desktop-fp32/model.engine").read_bytes(), printed

    task = pipelines.BuildEngine(config=project.config, out=project.out, store=project.store)
    assert task.complete()
    (project.out / "tiny/desktop-fp32/model.engine").unlink()
    assert not task.complete()

    shutil.rmtree(project.folder / "published")
    project.add(outputs="nothing").run(*command, env=environment)
    assert not published.exists() and project.report()["builds"][0]["status"] == "failed"


TWO_BUILDS = """
import json, luigi, pipelines

class Both(luigi.Task):
    def requires(self):
        return [pipelines.BuildEngine(config="enginery.yaml", store="store", model=name) for name in "ab"]

    def run(self):
        print("Seen:", sorted(build["model"] for build in json.load(open("out/report.json"))["builds"]))
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_a_task_that_requires_two_builds_gets_one_report_of_both(project, workers):
    (project.add("a").add("b", seed=1).folder / "both.py").write_text(TWO_BUILDS)

    def run():
        arguments = ("--module", "both", "Both", "--local-scheduler", "--workers", workers)
        printed = project.run("luigi", *arguments, env={"PYTHONPATH": "."})[1]
        builds = {build["model"]: build for build in project.report()["builds"]}
        return printed, {name: (b["status"], b["stages"][0]["cached"]) for name, b in builds.items()}

    printed, builds = run()
    assert "Seen: ['a', 'b']" in printed and builds == {"a": ("built", False), "b": ("built", False)}
    assert project.report()["ok"]
    (project.folder / "a.onnx").write_bytes(b"no model")
    assert run()[1] == {"a": ("failed", False), "b": ("built", True)} and not project.report()["ok"]


def test_two_tasks_given_to_luigi_build_share_a_report(project):
    options = {"config": project.add("a").add("b").config, "out": project.out, "store": project.store}
    assert luigi.build([pipelines.ExportOnnx(model=name, **options) for name in "ab"])
    assert sorted(build["model"] for build in project.report()["builds"]) == ["a", "b"]
