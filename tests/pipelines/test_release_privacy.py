"""Every byte of a release is searched for what must not leave the team that made it."""

import gzip
import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

import pipelines
from pipelines.plan.planner import make_plan
from pipelines.plan.steps import Input
from pipelines.release.privacy import _public_files, _public_step
from pipelines.stages import STAGES
from pipelines.store.hashing import digest_of_file
from pipelines.store.store import Store
from tests.pipelines.project import BIN, Project, write_picture
from tests.targets.kit.boards import FakeBoard

ARCHIVE = "release/enginery-1.tar.gz"
BOARD = "tiny/board-int8"


def talkative(stage, folder):
    def run(job):
        findings = stage(job)
        findings.warnings += [
            "ward seven/patient 03.png is dark.",
            "Skipped: 'ward nine/visitor one.HEIC', visitor_two.heic.",
            f"See {folder}/notes.",
        ]
        return findings

    return run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("clinic")).add(precision=["fp32", "int8"])
    shutil.rmtree(project.folder / "pictures")
    (project.folder / "scans/ward seven").mkdir(parents=True)
    for index in range(20):
        write_picture(project.folder / f"scans/ward seven/patient {index:02}.png", index)
    for index in range(16):
        write_picture(project.folder / f"biopsy-{index:02}.png", 100 + index)
    (project.folder / "cohort.txt").write_text("".join(f"biopsy-{index:02}.png\n" for index in range(16)))

    model = onnx.load(project.folder / "tiny.onnx")
    model.graph.node[0].doc_string = f'File "{project.folder}/train.py", line 3'
    model.graph.node[2].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f"{project.folder}/net.py")
    model.metadata_props.add(key="description", value=f"trained on {project.folder}/data.yaml")
    onnx.save(model, project.folder / "tiny.onnx")

    (project.folder / "python").write_text(f'#!/bin/sh\nexec "{BIN}/python" "$@"\n')
    (project.folder / "python").chmod(0o755)
    project.settings["models"]["tiny"] |= {
        "calibration": {"data": str(project.folder / "scans"), "method": "minmax"},
        "validation": {"data": "cohort.txt"},
        "deepstream": {"source": "rtsp://admin:hunter2@camera/live?token=sesame&channel=1"},
    }
    project.target(tensorrt="rtx", python=str(project.folder / "python"), precision="fp32")
    project.target("board", tensorrt="8.5", local=False, bundles=["deepstream", "triton"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(STAGES["calibrate"], "work", talkative(STAGES["calibrate"].work, project.folder))
        report = pipelines.run_release("1", project.request(), allow_incomplete=True)
    assert report.ok, [report.error, *(build.error for build in report.builds)]
    return project


@pytest.fixture
def released(original, tmp_path):
    project = original.copy_to(tmp_path / "copy")
    project.settings["models"]["tiny"]["calibration"]["data"] = "scans"
    return project.save()


def unpacked(name, content):
    """A file, and all that is packed inside it, at any depth."""
    yield name, name.encode() + content
    if content.startswith(b"\x1f\x8b"):
        yield from unpacked(f"{name}!", gzip.decompress(content))
    elif content[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            for member in archive:
                yield from unpacked(member.name, archive.extractfile(member).read())
    elif content.startswith(b"PK\3\4"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                yield from unpacked(member, archive.read(member))


def secrets(project):
    """Each kind of secret, in the forms that it could take."""
    pictures = [*project.folder.glob("scans/*/*.png"), *project.folder.glob("biopsy-*.png")]
    arrays = [np.asarray(Image.open(path)) for path in pictures]
    rows = [row for array in arrays for row in (array[8].ravel(), array[8, :, 0])]
    scaled = [form for row in rows for form in (np.float32(row), (np.float32(row) - 128) / 128)]
    recorded = [np.load(path) for path in project.out.glob("*/*/kit/recorded/*-output-*")]
    return {
        "pixels": [form.tobytes() for form in (*rows, *scaled, *map(np.float16, scaled))],
        "files": [b"\x89PNG", b"iVBORw0KGgo", b"data:image"],
        "answers": [array[0].tobytes() for array in recorded],
        "names": [b"patient", b"biopsy", b"ward ", b"visitor", b"cohort"],
        "hashes": [digest_of_file(path).encode() for path in pictures],
        "paths": [project.folder.name.encode(), str(BIN.parent).encode()],
        "passwords": [b"hunter2", b"admin:", b"sesame"],
    }


def leaks(project, folder):
    wanted = secrets(project)
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        (kind, name)
        for path in files
        for name, content in unpacked(path.name, path.read_bytes())
        for kind, forms in wanted.items()
        if any(form in content for form in forms)
    }


def kinds(found):
    return {kind for kind, _ in found}


def extracted(project, folder):
    with tarfile.open(project.out / ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder / "enginery-1"


def test_no_byte_of_a_release_gives_anything_away(original, tmp_path):
    assert leaks(original, original.out / "release") == set()
    # The same search finds each kind in the team's own folder.
    assert kinds(leaks(original, original.out / "tiny")) == set(secrets(original)) - {"files"}
    folder = extracted(original, tmp_path) / BOARD
    assert "(withheld) is dark." in json.loads((folder / "manifest.json").read_text())["warnings"]
    configs = "".join(path.read_text() for path in folder.glob("deepstream/*.txt"))
    assert "rtsp://camera/live?token=&channel=1" in configs


def test_samples_are_included_on_request(original, released, enginery):
    assert "holds the names" not in enginery("verify", released.out / "release")[1]
    shutil.rmtree(released.out / "release")
    assert enginery("release", "2", "--allow-incomplete", "--include-samples", *released.options)[0] == 0
    found = kinds(leaks(released, released.out / "release"))
    assert found >= {"pixels", "answers", "names", "hashes"} and "passwords" not in found
    assert "holds the names of the samples" in enginery("verify", released.out / "release")[1]
    assert enginery("build", "--locked", *released.options)[0] == 0
    options = {"config": released.config, "out": released.out, "store": released.store, "version": "2"}
    assert pipelines.Release(**options, include_samples=True).complete()
    assert not pipelines.Release(**options).complete()


def test_a_released_kit_builds_and_its_check_can_fail(released, enginery, tmp_path):
    """The board is a fake TensorRT."""
    kit, board = extracted(released, tmp_path) / "tiny/board-fp32/kit", FakeBoard(tmp_path)
    assert "These are generated inputs." in (kit / "README.md").read_text()
    board.set(fault="writes nothing")
    status, printed = released.run(board.python, kit / "build.py")
    assert status == 3 and "Check failed" in printed, printed
    status, printed = enginery("import", kit, *released.options)
    assert status == 1 and "The check 'device' failed" in printed

    board.set()
    status, printed = released.run(board.python, kit / "build.py")
    assert status == 0 and "on generated inputs\nCheck passed" in printed, printed
    assert enginery("import", kit, *released.options)[0] == 0
    assert [(b["status"], b["verified"]) for b in released.report()["builds"]] == [("built", False)]


def test_the_lock_still_proves_the_samples(released, enginery):
    def locked(store):
        return released.build(store=store, lock=released.out / "release/enginery.lock").error

    assert locked(released.store) is None
    stranger, scan = released.folder / "empty", released.folder / "scans/ward seven/patient 03.png"
    scan = scan.rename(scan.with_name("other.png"))
    assert "calibration.data are not the release's: the same files have other names" in locked(stranger)
    write_picture(scan, seed=77)
    assert "one or more of the 20 files has other content" in locked(stranger)
    scan.unlink()
    assert "it had 20 files, and there are 19" in locked(stranger)
    assert "file ward seven/patient 03.png (calibration.data) is gone" in locked(released.store)


def test_a_rebuild_tells_other_samples_though_no_graph_changes(released, enginery):
    rebuild = ("verify", "--rebuild", "--target", "board", "--precision", "fp32", *released.options)
    status, printed = enginery(*rebuild)
    assert status == 0 and "equivalent" not in printed, printed
    write_picture(released.folder / "biopsy-00.png", seed=77)
    status, printed = enginery(*rebuild)
    assert status == 1 and "the samples of validation.data are not the release's" in printed


def test_hosts_and_a_factorys_secrets_are_withheld(project):
    (project.folder / "net.py").write_text("")
    arguments = {"hf_token": "hunter2", "layout": "/home/kim/nets/a.yaml", "tokenizer": "bert/base", "n": 2}
    project.add(source={"path": "net.py", "factory": "make", "args": arguments})
    project.target(tensorrt="8.5", ssh="kim@orin.corp", docker="registry.corp/trt:8.5", python="/home/kim/py")

    (build,) = make_plan(project.request(), Store(str(project.store))).builds
    public = {kind: _public_step(step).portable for kind, step in build.steps.items()}
    assert not any(word in json.dumps(public) for word in ("hunter2", "kim", "corp"))
    assert public["export"]["source"]["args"] == arguments | {
        "hf_token": "(withheld)",
        "layout": ".../a.yaml",
    }
    assert public["engine"]["declared"]["docker"] == "trt:8.5"
    assert build.steps["engine"].portable["declared"]["ssh"] == "kim@orin.corp"


def test_what_a_models_code_read_is_listed_without_folders_or_pictures():
    read = [
        "file /home/kim/a.yaml",
        "file ~/nets/a.yaml",
        "file lib/b.py",
        "file scans/x.JPG",
        "variable DB_PASSWORD",
    ]
    files = _public_files(Input("", {name: str(index) for index, name in enumerate(read)}, [], 0)).files
    assert files.pop("(pictures)")
    assert files == {
        "file .../a.yaml": "0",
        "file .../a.yaml#1": "1",
        "file lib/b.py": "2",
        "variable DB_PASSWORD": "(withheld)",
    }
