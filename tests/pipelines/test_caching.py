"""What a change redoes, and what `enginery why` says of it."""

import os
import shutil
import sys

import onnx
import pytest

from pipelines.plan import code
from pipelines.plan.tools import Installed
from pipelines.stages import STAGES
from pipelines.store.memo import Memo
from tests.pipelines.project import Project, pretend_installed, ran, tasks_run, write_model, write_picture
from tests.targets.kit.boards import FakeBoard

ALL = ["fp32", "fp16", "int8"]


def test_a_second_run_a_touched_file_and_a_moved_project_redo_nothing(project, tmp_path):
    first = project.add(precision=ALL).built()
    tasks = ["ExportOnnx", "CleanOnnx", "Calibrate", "PlanPrecision", "PrepareTarget", "BuildEngine"]
    assert [(stage.task, stage.cached) for stage in first.builds[2].stages] == [(t, False) for t in tasks]
    assert [stage.task for stage in first.builds[0].stages] == [*tasks[:2], *tasks[4:]]
    assert not ran(project.built())

    for path in (project.config, project.folder / "tiny.onnx", project.folder / "pictures/3.png"):
        os.utime(path, (1, 1))
    assert not ran(project.built())

    shutil.copytree(project.folder, tmp_path / "moved", ignore=shutil.ignore_patterns("out", "store"))
    moved = Project(tmp_path / "moved")
    assert not ran(moved.built(store=project.store))
    assert moved.products() == project.products()


def test_one_weight_redoes_that_model_alone_even_behind_the_old_date(project, enginery):
    project.add("a").add("b", seed=1).built()
    path = project.folder / "a.onnx"
    before, model = path.stat(), onnx.load(path)
    weights = model.graph.initializer[0]
    weights.raw_data = b"\0\0\0\0" + weights.raw_data[4:]
    onnx.save(model, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size

    _, said = enginery("why", "a", *project.options)
    assert "would run" in said.splitlines()[0] and "file a.onnx (source) changed" in said
    assert "may run" in said.splitlines()[1]
    assert "run" not in enginery("why", "b", *project.options)[1]
    expected = {("a", "fp32", task) for task in ("ExportOnnx", "CleanOnnx", "PrepareTarget", "BuildEngine")}
    assert ran(project.built()) == expected


def test_one_picture_redoes_only_what_depends_on_calibration(project, enginery):
    project.add(precision=ALL).built()
    write_picture(project.folder / "pictures/3.png", seed=99)
    assert "file 3.png (calibration.data) changed" in enginery("why", "tiny", *project.options)[1]
    redone = ran(project.built())
    assert ("tiny", "int8", "Calibrate") in redone
    assert not {task for _, precision, task in redone if precision == "fp32"}
    assert not {task for _, _, task in redone} & {"ExportOnnx", "CleanOnnx"}
    assert ("tiny", "fp16", "BuildEngine") not in redone  # its plan came out the same


@pytest.mark.parametrize(("tool", "task"), [("onnxsim", "CleanOnnx"), ("tensorrt_rtx", "BuildEngine")])
def test_a_new_version_of_a_tool_redoes_its_own_stage(project, enginery, monkeypatch, tmp_path, tool, task):
    project.add().built()
    pretend_installed(tmp_path, monkeypatch, tool, "99.0")
    said = enginery("why", "tiny", *project.options)[1]
    assert f"tool {tool.replace('_', '-')} changed from" in said and "to 99.0" in said
    assert tasks_run(project.built()) == {task}


@pytest.mark.parametrize("metadata", ["tool.egg-info/PKG-INFO", "Tool-1.0-py3.11.egg-info"])
def test_an_egg_info_install_has_its_version(tmp_path, metadata):
    file, memo = tmp_path / "site" / metadata, Memo(str(tmp_path / "memo"))
    file.parent.mkdir(parents=True)
    for version in ("1.0", "1.0.1"):
        file.write_text(f"Metadata-Version: 1.1\nName: tool\nVersion: {version}\n")
        assert Installed([str(tmp_path / "site")], memo).versions(["tool", "absent"]) == {"tool": version}


def test_another_method_keeps_the_statistics_and_targets_share_a_plan(project, enginery):
    project.add(precision="int8").target("second", tensorrt="rtx", precision="int8")
    first, second = project.built().builds
    assert first.build.steps["plan"] is second.build.steps["plan"]
    project.settings["models"]["tiny"]["calibration"]["method"] = "mse"
    said = enginery("why", "tiny", *project.save().options)[1]
    assert "setting calibration.method changed from minmax to mse" in said
    assert tasks_run(project.built()) == {"PlanPrecision", "PrepareTarget", "BuildEngine"}


def test_another_batch_size_reuses_the_calibration_and_the_plans_that_it_would_make(project, tmp_path):
    project.add(precision=ALL, batch=2).built()
    project.settings["models"]["tiny"]["batch"] = {"min": 1, "max": 8}
    assert tasks_run(project.save().built()) == {"ExportOnnx", "CleanOnnx", "PrepareTarget", "BuildEngine"}
    reused = project.products()
    project.built(store=tmp_path / "fresh")
    assert project.products() == reused


def test_a_bundle_setting_does_not_rebuild_the_engine(project, tmp_path):
    board = FakeBoard(tmp_path)
    target = {"tensorrt": "8.5", "python": str(board.python)}
    (project.folder / "labels.txt").write_text("a\nb\nc\nd\n")
    project.add(labels="labels.txt").target(**target, bundles="triton").built()
    folder = project.out / "tiny/desktop-fp32"
    assert (folder / "triton/tiny/1/model.plan").read_bytes() == (folder / "model.engine").read_bytes()
    (project.folder / "labels.txt").write_text("w\nx\ny\nzebra\n")
    assert not ran(project.built())
    project.target(**target, bundles="deepstream").built()
    assert len(board.builds) == 1
    assert "zebra" in (folder / "deepstream/labels.txt").read_text()
    assert not (folder / "triton").exists()


def test_the_same_files_in_other_roles_are_another_model(project):
    project.add("a").add("b", seed=1)
    for name in "ab":
        project.settings["models"][name]["source"]["depends"] = ["a.onnx", "b.onnx"]
    project.save().built(until="ExportOnnx")
    assert (project.out / "a/exported.onnx").read_bytes() != (project.out / "b/exported.onnx").read_bytes()


def test_a_new_tensorrt_in_a_targets_own_interpreter_is_seen(project, enginery, monkeypatch, tmp_path):
    project.add().target(tensorrt="rtx", python=sys.executable).built()
    with monkeypatch.context() as ours:
        pretend_installed(tmp_path, ours, "tensorrt_rtx", "99.0")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert "tool tensorrt-rtx changed" in enginery("why", "tiny", *project.options)[1]


def test_an_engine_that_fails_on_the_device_is_withheld_and_can_be_checked_again(project, tmp_path):
    board = FakeBoard(tmp_path)
    (build,) = project.add(batch=2).target(tensorrt="8.5", python=str(board.python)).built().builds
    assert build.verified and build.figures["latency_ms"] > 0
    board.set(fault="first sample for all")
    assert project.built().builds[0].verified  # a rerun doesn't call the board
    (build,) = project.build(recheck=True).builds
    assert build.status == "failed" and not (build.folder / "model.engine").exists()
    board.set()
    assert project.built(recheck=True).builds[0].verified and len(board.builds) == 1


def test_going_back_to_old_weights_finds_the_old_engine(project):
    engine = project.add().built().builds[0].engine.read_bytes()
    write_model(project.folder / "tiny.onnx", seed=5)
    assert project.built().builds[0].engine.read_bytes() != engine
    write_model(project.folder / "tiny.onnx", seed=0)
    report = project.built()
    assert not ran(report) and report.builds[0].engine.read_bytes() == engine


def test_a_change_to_our_code_touches_only_the_stages_that_import_it(tmp_path, monkeypatch):
    for package in ("converters", "targets", "pipelines"):
        shutil.copytree(
            code.ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__", "example")
        )
    monkeypatch.setattr(code, "ROOT", tmp_path)
    memo = Memo(str(tmp_path / "memo"))
    before = code.code_digests(memo)

    def changed_by(path):
        nonlocal before
        path.write_text(path.read_text() + "\n# changed\n")
        old, before = before, code.code_digests(memo)
        return {kind for kind in old if old[kind] != before[kind]} - {"config"}

    assert changed_by(tmp_path / "converters/caffe/frontend.py") == {"export"}
    assert changed_by(tmp_path / "converters/cleanup/stage.py") == {"clean"}
    assert "kit" in changed_by(tmp_path / "targets/kit/script/workspace.py")
    assert "prepare" in changed_by(next((tmp_path / "targets/catalogue").rglob("*.toml")))
    every = set(STAGES)
    assert changed_by(tmp_path / "pipelines/stages/stage.py") == every
    assert changed_by(tmp_path / "pipelines/stages/clean.py") == {"clean"}
    assert changed_by(tmp_path / "pipelines/execution/job.py") == every
    assert changed_by(tmp_path / "converters/pytorch/__init__.py") == {"export"}
    assert not changed_by(tmp_path / "pipelines/report/page.py")
    # What only the wiring imports, or nothing does, or an import that shares its line.
    wiring = tmp_path / "pipelines/stages/engine.py"
    wiring.write_text(
        wiring.read_text().replace("        transport = T", "        import targets.a\n        transport = T")
    )
    (tmp_path / "targets/a.py").write_text("if True: import targets.b")
    for name in ("b.py", "kit/script/unused.py"):
        (tmp_path / "targets" / name).touch()
    changed_by(wiring)
    assert changed_by(tmp_path / "targets/b.py") == {"engine"}
    assert "kit" in changed_by(tmp_path / "targets/kit/script/unused.py")
    for name in ("cuda", "engine", "agreement"):
        assert "kit" in changed_by(tmp_path / f"converters/predictor/{name}.py"), name
    assert not changed_by(tmp_path / "converters/predictor/drawing.py")
    assert "export" not in changed_by(tmp_path / "converters/predictor/engine.py")
    # Modules that are only named in a string, for a child process, count too.
    for path in sorted((tmp_path / "converters/pytorch").rglob("[a-z]*.py"))[:3]:
        assert changed_by(path) == {"export"}, path


def test_a_rerun_imports_no_ml_library(project):
    project.add(precision="int8").built()
    status, printed = project.run(
        "luigi",
        "--module",
        "pipelines",
        "BuildEngine",
        *project.options,
        env={"PYTHONPROFILEIMPORTTIME": "1"},
    )
    imported = {
        line.rpartition("|")[2].strip() for line in printed.splitlines() if line.startswith("import time")
    }
    assert status == 0 and "luigi" in imported and "reused" in printed
    assert not imported & {
        "numpy",
        "onnx",
        "onnxruntime",
        "PIL",
        "torch",
        "tensorflow",
        "tensorrt_rtx",
        "pydantic",
    }
