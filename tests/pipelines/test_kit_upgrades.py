"""An engine costs a trip to a board, so kits and imported engines outlive an upgrade.

formats/kits-1.tar.xz is what 0.1.0 wrote: a project, its two kits as run on the fake board, and the store
that imported them. Its model's doc string names a folder, which today's export removes. Never rewrite it.
"""

import json
import shutil
import sys
import tarfile
from collections import namedtuple
from pathlib import Path

import onnx
import pytest
import yaml

import pipelines
from converters.precision.quantization.cache import read_cache, write_cache
from pipelines.kits import imported_key
from pipelines.store.store import Store
from targets.kit import identity
from targets.kit.first_release import first_release_identities
from targets.kit.script import files, spec
from tests.pipelines.project import write_model
from tests.targets.kit.boards import FakeBoard


@pytest.fixture
def kits(project):
    with tarfile.open(Path(__file__).parent / "formats/kits-1.tar.xz") as stored:
        stored.extractall(project.folder, filter="data")
    return project.folder / "kits"


def assert_complete(build, kit):
    assert (build.status, build.verified) == ("built", True)
    assert build.engine.read_bytes() == (kit / "result/model.engine").read_bytes()


def relist(kit, name):
    listed = files.read_json(kit / "kit.json")
    listed["files"][name] = files.sha256(kit / name)
    files.write_json(kit / "kit.json", listed)


def test_old_kits_import_with_their_checks_unless_the_graph_differs(project, enginery, kits):
    shutil.rmtree(project.store)
    for kit in kits.iterdir():
        status, printed = enginery("import", kit, *project.options)
        assert status == 0, printed
    for build in project.built().builds:
        assert_complete(build, kits / build.precision)
        today = build.done["kit"].result.files[files.MODEL]
        assert today.sha256 != files.sha256(kits / build.precision / files.MODEL)

    write_model(project.folder / "tiny.onnx", seed=3)
    status, printed = enginery("import", kits / "fp32", *project.options, "--precision", "fp32")
    assert status == 1 and "upgrade of Enginery" in printed and "`enginery build` for a new kit" in printed
    assert project.built(precision="fp32").builds[0].status == "kit"


@pytest.mark.parametrize(
    ("factor", "other", "taken"),
    [(1 + 2e-6, None, True), (1.001, None, False), (1 + 2e-6, "setting", False), (1, "tensor", False)],
)
def test_a_kit_calibrated_on_another_cpu_is_taken(factor, other, taken, project, enginery, kits, tmp_path):
    shutil.rmtree(project.store)
    kit = shutil.copytree(project.built(precision="int8").builds[0].folder / "kit", tmp_path / "carried")
    ranges = {name: value * factor for name, value in read_cache(kit / files.CALIBRATION).items()}
    if other == "tensor":
        ranges.popitem()
    (kit / files.CALIBRATION).write_text(write_cache(ranges, (8, 5)))
    if other == "setting":
        files.write_json(kit / files.BUILD_SPEC, files.read_json(kit / files.BUILD_SPEC) | {"tf32": False})
    for name in (files.CALIBRATION, files.BUILD_SPEC):
        relist(kit, name)
    assert project.run(FakeBoard(tmp_path).python, kit / "build.py")[0] == 0

    status, printed = enginery("import", kit, *project.options)
    assert (status == 0, "belongs to no build" not in printed) == (taken, taken), printed
    assert project.built(precision="int8").builds[0].status == ("built" if taken else "kit")


@pytest.mark.parametrize("imported_by", ["0.1.0", "today's import"])
def test_an_engine_taken_for_rounded_scales_is_still_found_for_its_own(imported_by, project, enginery, kits):
    def calibrate_to(factor):
        ranges = {name: factor * old for name, old in read_cache(kits / "int8" / files.CALIBRATION).items()}
        (project.folder / "given.cache").write_text(write_cache(ranges, (8, 5)))

    config = yaml.safe_load(project.config.read_text())
    config["models"]["tiny"]["calibration"]["cache"] = "given.cache"
    project.config.write_text(yaml.safe_dump(config))
    calibrate_to(1 + 2e-6)
    if imported_by != "0.1.0":
        shutil.rmtree(project.store)
        assert enginery("import", kits / "int8", *project.options)[0] == 0
    for factor, status in ((1.01, "kit"), (1 + 2e-6, "built"), (1, "built")):
        calibrate_to(factor)
        assert project.built().builds[1].status == status
        assert enginery("gc", "--max-size", "0", "--store", project.store)[0] == 0


def test_a_cache_without_scales_is_like_no_other(kits):
    (empty := kits / "empty.cache").write_text(write_cache({}, (8, 5)))
    cache = kits / "int8" / files.CALIBRATION
    assert identity.have_same_scales(cache, cache) and not identity.have_same_scales(empty, cache)


def test_old_imports_are_found_and_gc_keeps_them(project, enginery, kits):
    for _ in ("before the first build", "after it"):
        assert enginery("gc", "--max-size", "0", "--store", project.store)[0] == 0
        fp32, int8 = project.built().builds
        assert_complete(fp32, kits / "fp32")
        assert_complete(int8, kits / "int8")


def test_an_old_import_is_found_after_the_old_gc_took_its_kit(project, kits):
    for folder in ("recipes", "results"):
        for record in (project.store / folder).iterdir():
            if not (project.store / "pins/imported" / record.name).exists():
                record.unlink()
    # Today's kit is all there is to go by, so it needs the very bytes of the old graph and its outputs.
    store, old = Store(str(project.store)), kits / "fp32"
    build = project.built(precision="fp32").builds[0]
    assert build.status == "kit"
    today = shutil.copytree(build.folder / "kit", kits / "today")
    for path in (old / "model.onnx", *old.glob("recorded/*-output-*")):
        name = path.relative_to(old).as_posix()
        shutil.copyfile(path, today / name)
        relist(today, name)
    assert first_release_identities(today) == (identity.engine_identity(old), identity.check_identity(old))

    kit = store.publish("0" * 64, today, build.done["kit"].result.findings)
    found = store.result(imported_key(build.build.steps["engine"], kit, store))
    assert found.files["model.engine"].sha256 == files.sha256(old / "result/model.engine")


def test_lasting_identities_ignore_formatting_and_new_defaults(kits, monkeypatch):
    kit = kits / "int8"
    stored = (
        "77e34dac13d20b5e9a7e23af6cc449f01478dd4eb0755d4625379afb1c8e158c",
        "7f22b302c5ba526ab59dc17fa965f937a20c0a61377c09489e01a1ab3b561392"
        "0a730cd92adb4655c583f473e730d1529165fa65e9b268e03a60810c6423d786",
    )
    assert (identity.source_identity(kit), identity.runs_identity(kit)) == stored

    values = files.read_json(kit / files.BUILD_SPEC)
    later = namedtuple("BuildSpec", [*spec.BuildSpec._fields, "sparse"], defaults=[False])
    monkeypatch.setattr(spec, "BuildSpec", later)
    for changes, same in (
        ({}, True),
        ({"sparse": False}, True),
        ({"sparse": True}, False),
        ({"tf32": 0}, False),
    ):
        (kit / files.BUILD_SPEC).write_text(json.dumps(values | changes, sort_keys=True))
        assert (identity.source_identity(kit) == stored[0]) == same


def test_the_source_identity_follows_the_cache_and_not_a_nodes_remarks(kits):
    kit = kits / "int8"
    before, model = identity.source_identity(kit), onnx.load(kit / files.MODEL)
    model.producer_version = model.graph.node[0].doc_string = "later"
    model.graph.initializer[0].metadata_props.add(key="from", value="conv1")
    onnx.save(model, kit / files.MODEL)
    assert identity.source_identity(kit) == before
    files.write_json(kit / "kit.json", {"files": files.contents(kit) | {files.CALIBRATION: "0" * 64}})
    assert identity.source_identity(kit) != before


def test_an_old_check_stands_for_other_generated_inputs_but_not_for_other_samples(kits):
    def stands_for(inputs):
        today = shutil.copytree(kits / "fp32", kits / inputs)
        files.write_json(
            today / files.CHECK_SPEC, files.read_json(today / files.CHECK_SPEC) | {"inputs": inputs}
        )
        files.write_json(
            today / "kit.json", {"files": files.contents(today) | {"recorded/0-input-0.npy": "0"}}
        )
        return identity.runs_identity(kits / "fp32").startswith(identity.runs_identity(today))

    assert stands_for(spec.GENERATED) and not stands_for("samples")


def test_a_kit_of_a_later_format_is_refused(project, enginery, kits):
    listed = files.read_json(kits / "fp32/kit.json")
    files.write_json(kits / "fp32/kit.json", listed | {"format": files.FORMAT + 1})
    status, printed = enginery("import", kits / "fp32", *project.options)
    assert status == 1 and f"has format {files.FORMAT + 1}" in printed and "Upgrade Enginery" in printed


def test_new_builder_code_keeps_an_imported_engine_and_rebuilds_a_reachable_one(project, enginery, tmp_path):
    board = FakeBoard(tmp_path)
    project.add().target(tensorrt="8.5", local=False).target("near", tensorrt="8.5", python=str(board.python))
    far = project.built().builds[0]
    kit = shutil.copytree(far.folder / "kit", tmp_path / "carried")
    assert project.run(board.python, kit / "build.py")[0] == 0
    assert enginery("import", kit, *project.options, "--target", "desktop")[0] == 0
    assert len(board.builds) == 2

    upgraded = tmp_path / "upgraded"
    for package in ("converters", "targets", "pipelines"):
        shutil.copytree(Path(pipelines.__file__).parents[1] / package, upgraded / package)
    for module in (upgraded / "targets/kit/script").glob("*.py"):
        module.write_text(module.read_text() + "# upgraded\n")
    status, printed = project.run(
        sys.executable, "-m", "pipelines", "build", *project.options, env={"PYTHONPATH": str(upgraded)}
    )
    assert status == 0 and len(board.builds) == 3, printed
    assert [(build["status"], build["verified"]) for build in project.report()["builds"]] == [
        ("built", True)
    ] * 2
    assert (far.folder / "model.engine").read_bytes() == (kit / "result/model.engine").read_bytes()
