"""out/ holds nothing outdated, and nothing of the user's is lost there."""

import json
import shutil

import pytest

import pipelines
from pipelines.report.out_folder import RECORD
from tests.pipelines.project import ran, write_model

ORIN = {"board": "jetson-orin-nano", "release": "jetpack-6.2"}


def put(path, content=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    "name",
    [
        "report.html",
        "report.json",
        "junit.xml",
        "summary.md",
        "tiny",
        "tiny/clean.onnx",
        "tiny/exported.onnx.data",
        "tiny/desktop-fp32",
        "tiny/desktop-fp32/model.engine",
        "tiny/desktop-fp32/manifest.json",
        "tiny/desktop-fp32/error.log",
        "tiny/desktop-fp32/triton/tiny/config.pbtxt",
    ],
)
def test_a_users_file_in_the_way_is_refused_before_any_work(project, name):
    mine = put(project.add().target(tensorrt="8.5", bundles="triton").out / name)
    report = pipelines.run_nightly(project.request())
    assert not report.ok and "/".join(name.split("/")[:3]) in report.error and "--out" in report.error
    assert mine.read_bytes() == b"mine" and not list(project.store.glob("recipes/*"))
    assert name == "report.json" or project.report()["ok"] is False


def test_a_users_other_files_stay(project):
    names = ["junit.xml", ".notes.partial", "tiny/tiny.txt", "tiny/desktop-fp32/calibration.cache"]
    names += ["tiny/desktop-fp32/deepstream/own.engine", "tiny/desktop-int8/model.engine"]
    files = [put(project.out / name) for name in names]
    project.add().built()
    assert not project.add(outputs="nothing").build().ok
    assert [file.read_bytes() for file in files] == [b"mine"] * len(names)


@pytest.mark.parametrize("linked", [False, True])
def test_a_source_under_the_name_of_a_product_is_refused(project, linked):
    project.add().built(until="CleanOnnx")
    source = project.out / "tiny/clean.onnx"
    before = source.read_bytes()
    (project.folder / "link.onnx").symlink_to(source)
    report = project.add(source="link.onnx" if linked else str(source)).build(until="ExportOnnx")
    assert "would write over that file" in report.error and source.read_bytes() == before


def test_a_source_may_lie_in_its_models_folder(project):
    project.out = project.folder
    project.add(source="tiny/weights.onnx")
    source = put(project.folder / "tiny/weights.onnx", (project.folder / "tiny.onnx").read_bytes())
    project.built(until="CleanOnnx")
    assert not ran(project.built(until="CleanOnnx")) and source.is_file()


def test_a_dropped_precision_or_target_is_taken_out(project):
    project.add(precision=["fp32", "fp16"]).target("orin", **ORIN).built()
    notes = put(project.out / "tiny/orin-fp32/kit/notes.txt")
    del project.settings["targets"]["orin"]
    task = pipelines.BuildEngine(config=project.save().config, out=project.out, store=project.store)
    assert not task.complete()
    report = project.add().built()
    left = {path for path in project.out.glob("tiny/*/**/*") if path.is_file()}
    assert {path for path in left if "desktop-fp32" not in path.parts} == {notes}
    assert "tiny/desktop-fp16" in report.notes[0] and task.complete()
    project.target("orin", **ORIN).built()  # the user's file in kit/ is not in the way


def test_builds_that_were_not_selected_stay_until_their_weights_change(project):
    project.add(precision=["fp32", "fp16"]).add("other", seed=1).built()
    engine = project.out / "tiny/desktop-fp16/model.engine"
    assert not project.built(model="tiny", precision="fp32").notes and engine.exists()
    write_model(project.folder / "tiny.onnx", seed=5)
    project.built(model="tiny", precision="fp32")
    assert not engine.parent.exists() and (project.out / "other/desktop-fp32/model.engine").exists()


def test_two_configs_may_build_one_model_for_their_own_targets(project):
    project.add().built(until="PrepareTarget")
    project.config, project.settings["targets"] = project.folder / "orin.yaml", {"orin": ORIN}
    project.save().built(until="PrepareTarget")
    assert (project.out / "tiny/desktop-fp32/model.onnx").exists()


def test_a_folder_with_no_record_is_known_by_its_manifests(project, tmp_path):
    """As Enginery 0.1 left it, and as a copy without hidden files is."""
    project.add(precision=["fp32", "fp16"]).target("orin", **ORIN)
    assert pipelines.run_nightly(project.request()).ok
    (project.out / RECORD).unlink()
    project.add(seed=3)
    report = pipelines.run_nightly(project.request(), accept=True)
    assert report.ok, report.error
    assert not list(project.out.rglob("*.edited")) and not list(project.out.glob("tiny/*-fp16"))

    (project.out / RECORD).unlink()
    shutil.rmtree(project.store)
    assert not project.built(until="PrepareTarget").error
    assert not list(project.out.rglob("*.edited"))


def test_a_record_of_a_later_format_is_refused(project):
    put(project.add().out / RECORD, json.dumps({"format": 2}).encode())
    assert "Upgrade Enginery" in project.build().error
