"""What users stored must open in every later release.

Each file in formats/ is a project, its store and a release, as first written. Never rewrite one.
"""

import re
import tarfile
from pathlib import Path

import pytest
import yaml

import pipelines
from pipelines.release.lock import read_lock
from pipelines.store.gc import collect
from pipelines.store.store import Store


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("formats/*.tar.gz")), ids=lambda path: path.name
)
def test_a_stored_project_opens_whole(archive, project, enginery):
    with tarfile.open(archive) as stored:
        stored.extractall(project.folder, filter="data")
    assert enginery("verify", project.out / "release")[0] == 0
    assert "tiny/desktop-int8" in read_lock(project.out / "release/enginery.lock").builds

    store = Store(str(project.store))
    assert collect(store, 0, 0).results == 0  # the release's pin still holds
    records = [store.done(name.rpartition("/")[2]) for name in store.names("recipes")]
    assert len(records) == 5 and all(store.result(done.content_key) == done.result for done in records)

    (project.folder / "tiny.onnx").rename(project.folder / "aside")
    assert [change.text for change in pipelines.run_nightly(project.request()).changes] == ["newly failing"]
    (project.folder / "aside").rename(project.folder / "tiny.onnx")
    assert project.built().builds[0].status == "calibrated"


def test_a_lock_of_format_1_still_names_the_sample_that_changed(project, enginery):
    with tarfile.open(Path(__file__).parent / "formats/1.tar.gz") as stored:
        stored.extractall(project.folder, filter="data")
    assert "It holds the names of the samples" in enginery("verify", project.out / "release")[1]
    assert "2.png" not in enginery("build", "--locked", *project.options)[1]
    (project.folder / "pictures/2.png").unlink()
    assert "file 2.png (calibration.data) is gone" in enginery("build", "--locked", *project.options)[1]
    assert "released already" in enginery("release", "1.0", *project.options)[1]


def test_settings_that_an_old_lock_lacks_are_drift_only_if_the_config_sets_them(project, enginery):
    with tarfile.open(Path(__file__).parent / "formats/1.tar.gz") as stored:
        stored.extractall(project.folder, filter="data")

    def changed():
        told = enginery("build", "--locked", *project.options)[1]
        assert "own code for this stage changed" in told
        return set(re.findall(r"setting (\S+) changed", told))

    assert changed() == set()
    config = yaml.safe_load(project.config.read_text())
    model = config["models"]["tiny"]
    model |= {"task": "classify", "inputs": {"x": {"range": [0, 1]}}}
    model["preprocess"] = model.get("preprocess", {}) | {"antialias": False}
    project.config.write_text(yaml.safe_dump(config))
    assert changed() == {"task", "preprocess.antialias", "inputs.x.range"}
