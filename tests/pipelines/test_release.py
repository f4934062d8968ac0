import gzip
import io
import os
import subprocess
import tarfile

import onnx
import pytest

import pipelines
from pipelines.plan.history import differences
from pipelines.plan.steps import READS
from pipelines.release.archive import verify_archive
from pipelines.stages import STAGES
from tests.pipelines.project import Project, pretend_installed, write_model, write_picture

ARCHIVE = "release/enginery-1.0.tar.gz"


def full_project(folder):
    project = Project(folder).add(precision=["fp32", "int8"])
    xavier = {"board": "jetson-xavier-nx", "release": "jetpack-5.1", "bundles": ["deepstream", "triton"]}
    return project.target("xavier", **xavier, precision="int8")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = full_project(tmp_path_factory.mktemp("original"))
    report = pipelines.run_release("1.0", project.request(), allow_incomplete=True)
    assert report.ok, report.error
    return project


@pytest.fixture
def released(original, tmp_path):
    return original.copy_to(tmp_path / "copy")


def verdicts(printed):
    rows = (
        line.split(None, 2)
        for line in printed.splitlines()
        if line.startswith("tiny/") and not line.split()[0].endswith(":")
    )
    return {row[0]: " ".join(row[1:]) for row in rows}


def test_a_release_holds_its_lock_and_checks_offline(original, enginery):
    folder = original.out / "release"
    assert sorted(path.name for path in folder.iterdir()) == [
        "SHA256SUMS",
        "enginery-1.0.tar.gz",
        "enginery.lock",
    ]
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder, check=True)
    lock = original.read("release/enginery.lock")
    steps = lock["builds"]["tiny/desktop-int8"]["steps"]
    assert lock["samples"][steps["calibrate"]["inputs"]["calibration.data"]]["files"] == 20
    assert (
        steps["clean"]["tools"]["onnxsim"] and steps["plan"]["settings"]["calibration"]["method"] == "minmax"
    )
    assert {"tiny/desktop-int8/model.engine", "tiny/xavier-int8/calibration.cache"} <= set(lock["files"])
    assert original.report()["release"]["never_ran"] == ["tiny/desktop-fp32", "tiny/desktop-int8"]
    status, printed = enginery("verify", folder)
    assert status == 0 and "Never ran on a device: tiny/desktop-fp32" in printed


def test_another_folder_user_zone_and_hash_seed_give_the_same_bytes(original, tmp_path):
    other = full_project(tmp_path / "else where" / "ünï")
    environment = {
        "TZ": "Asia/Tokyo",
        "PYTHONHASHSEED": "42",
        "USER": "other",
        "LOGNAME": "other",
        "HOME": str(tmp_path),
        "LC_ALL": "C.UTF-8",
    }
    options = (*other.options, "--version", "1.0", "--allow-incomplete", "--workers", 2)
    status, printed = other.run(
        "luigi", "--module", "pipelines", "Release", *options, env=environment, umask=0o077
    )
    assert status == 0, printed
    ours, theirs = (project.read("release/enginery.lock")["files"] for project in (original, other))
    assert {name for name in ours if ours[name] != theirs[name]} <= {
        name for name in ours if name.endswith((".engine", ".plan"))
    }
    # TensorRT-RTX repeats its bytes for a network this small, so the whole archive must too.
    assert (other.out / ARCHIVE).read_bytes() == (original.out / ARCHIVE).read_bytes()
    assert str(original.folder).encode() not in gzip.decompress((original.out / ARCHIVE).read_bytes())


def test_kits_and_failures_are_refused_unless_allowed(project, enginery):
    project.add().add("bad", seed=1, outputs="nothing").target("far", tensorrt="8.5")
    status, printed = enginery("release", "2", *project.options)
    assert status == 1 and "tiny/far-fp32 is still a kit" in printed and "bad/desktop-fp32 failed" in printed
    assert not (project.out / "release").exists()
    assert "Left out: bad/desktop-fp32" in enginery("release", "2", "--allow-incomplete", *project.options)[1]
    assert project.read("release/enginery.lock")["left_out"] == ["bad/desktop-fp32", "bad/far-fp32"]
    assert "cannot be a version" in enginery("release", "../2", *project.options)[1]


@pytest.mark.parametrize("name", ["SHA256SUMS", "enginery.lock"])
def test_a_users_file_in_the_release_folder_is_refused_before_any_work(project, name):
    (project.out / "release").mkdir(parents=True)
    (project.out / "release" / name).write_text("mine")
    report = pipelines.run_release("1.0", project.add().request())
    assert name in report.error and "move it away" in report.error and not report.builds
    assert (project.out / "release" / name).read_text() == "mine"


def test_a_version_is_never_overwritten_with_other_bytes(project):
    assert pipelines.run_release("1.0", project.add().request()).ok
    first = (project.out / ARCHIVE).read_bytes()
    (project.out / "tiny/clean.onnx").write_bytes(b"edited")
    assert pipelines.run_release("1.0", project.request()).ok

    task = pipelines.Release(config=project.config, out=project.out, store=project.store, version="1.0")
    assert task.complete()

    write_model(project.folder / "tiny.onnx", seed=4)
    project.built()
    assert not task.complete()
    assert "other bytes in tiny/clean.onnx" in pipelines.run_release("1.0", project.request()).error
    assert (
        "released already"
        in pipelines.run_release("1.0", project.request(store=project.folder / "other")).error
    )
    assert (
        "released already"
        in pipelines.run_release("1.0", project.request(out=project.folder / "elsewhere")).error
    )
    assert pipelines.run_release("1.1", project.request()).ok
    assert (project.out / ARCHIVE).read_bytes() == first
    assert len((project.out / "release/SHA256SUMS").read_text().splitlines()) == 3


def test_a_locked_build_names_every_drift_before_it_runs(released, enginery, monkeypatch, tmp_path):
    assert enginery("build", "--locked", *released.options)[0] == 0
    write_picture(released.folder / "pictures/2.png", seed=77)
    released.settings["models"]["tiny"]["batch"] = 2
    del released.settings["targets"]["xavier"]
    pretend_installed(tmp_path, monkeypatch, "onnxsim", "99.0")
    status, printed = enginery("build", "--locked", *released.save().options)
    assert status == 1 and "done in" not in printed
    for drift in (
        "file 2.png",
        "setting batch.max changed from 1 to 2",
        "tool onnxsim",
        "tiny/xavier-int8 is in the lock",
    ):
        assert drift in printed
    assert "no lock file" in enginery("build", "--lock", "absent.lock", *released.options)[1]


def change_clean_graph(monkeypatch, change):
    """Stands for a machine on which the same tools give other bytes."""
    real = STAGES["clean"].work

    def clean(job):
        findings = real(job)
        model = onnx.load(job.out / "clean.onnx")
        change(model)
        onnx.save(model, job.out / "clean.onnx")
        return findings

    monkeypatch.setattr(STAGES["clean"], "work", clean)


def test_a_locked_build_also_fails_on_other_outputs(released, monkeypatch):
    change_clean_graph(monkeypatch, lambda model: setattr(model, "doc_string", "other"))
    report = released.build(
        store=released.folder / "empty", lock=released.out / "release/enginery.lock", until="CleanOnnx"
    )
    assert "tiny/clean.onnx came out with other bytes" in report.error


def test_a_rebuild_tells_identical_from_equivalent_and_different(released, enginery, monkeypatch):
    def rebuilt(*more):
        status, printed = enginery("verify", "--rebuild", *released.options, *more)
        return status, verdicts(printed)

    status, said = rebuilt()
    assert (
        status == 0
        and set(said.values()) == {"identical"}
        and set(said) == set(released.read("release/enginery.lock")["files"])
    )

    with monkeypatch.context() as patch:
        change_clean_graph(patch, lambda model: setattr(model, "doc_string", "other"))
        _, said = rebuilt("--precision", "fp32")
        assert said["tiny/exported.onnx"] == "identical" and said["tiny/clean.onnx"].startswith("equivalent")

    def zero_a_filter(model):
        weights = model.graph.initializer[0]
        weights.raw_data = bytes(100) + weights.raw_data[100:]

    with monkeypatch.context() as patch:
        change_clean_graph(patch, zero_a_filter)
        status, said = rebuilt("--precision", "fp32")
        assert status == 1 and said["tiny/clean.onnx"].startswith("different output 'logits'")
        assert said["tiny/desktop-fp32/model.engine"].startswith("different its graph differs")

    write_model(released.folder / "tiny.onnx", seed=9)
    status, said = rebuilt("--precision", "fp32")
    assert status == 1 and "file tiny.onnx (source) changed" in said["tiny/desktop-fp32/model.engine"]


def test_an_engine_with_other_bytes_is_built_again(project, enginery, monkeypatch):
    def with_other_bytes(job):
        findings = real(job)
        with (job.out / "model.engine").open("ab") as engine:
            engine.write(os.urandom(4))
        return findings

    real = STAGES["engine"].work
    assert pipelines.run_release("1", project.add().request()).ok
    monkeypatch.setattr(STAGES["engine"], "work", with_other_bytes)
    status, printed = enginery("verify", "--rebuild", *project.options)
    assert status == 0 and verdicts(printed)["tiny/desktop-fp32/model.engine"].startswith(
        "identical on build 2"
    )

    monkeypatch.setattr("pipelines.release.rebuild._MOST_TRIES", 2)
    assert pipelines.run_release("2", project.request(store=project.folder / "other")).ok
    status, printed = enginery("verify", "--rebuild", *project.options)
    assert status == 1 and "no device has run both" in verdicts(printed)["tiny/desktop-fp32/model.engine"]


def repacked(original, path, change):
    with tarfile.open(original.out / ARCHIVE) as archive:
        members = [(member, archive.extractfile(member).read()) for member in archive]
    with tarfile.open(path, "w:gz") as archive:
        for member, content in change(members):
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def extra(name, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.type = kind
    return lambda members: [*members, (member, b"")]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: [*m[:-1], (m[-1][0], m[-1][1][::-1])], "does not match its hash"),
        (lambda m: [*m[:-1], (m[-1][0], bytes(10**7))], "has another size"),
        (lambda m: m[:-1], "is missing"),
        (lambda m: [*m, m[-1]], "is there twice"),
        (lambda m: m[1:], "not an Enginery release"),
        (lambda m: [(m[0][0], b"{}"), *m[1:]], "not a lock file"),
        (lambda m: [(m[0][0], m[0][1].replace(b'"format": 2', b'"format": 3', 1)), *m[1:]], "Upgrade"),
        (extra("enginery-1.0/more"), "is not in the lock"),
        (extra("enginery-1.0/../../up"), "not a plain file inside"),
        (extra("/tmp/absolute"), "not a plain file inside"),
        (extra("enginery-1.0/link", tarfile.SYMTYPE), "not a plain file inside"),
    ],
)
def test_a_changed_archive_is_refused(original, tmp_path, change, words):
    with pytest.raises(pipelines.EngineryError, match=words):
        verify_archive(repacked(original, tmp_path / "a.tar.gz", change), tmp_path / "unpacked")
    assert {path.name for path in tmp_path.iterdir()} <= {"a.tar.gz", "unpacked"}


def test_cut_foreign_and_unlisted_archives_are_refused(released, enginery):
    archive = released.out / ARCHIVE
    whole = archive.read_bytes()
    huge_header = tarfile.TarInfo("x")
    huge_header.type, huge_header.size = tarfile.XHDTYPE, 1 << 32
    for content in (
        whole[: len(whole) // 2],
        whole[:-4],
        b"",
        b"plain text",
        gzip.compress(huge_header.tobuf()),
    ):
        archive.write_bytes(content)
        status, printed = enginery("verify", archive)
        assert status == 1 and "is damaged" in printed
    archive.write_bytes(gzip.compress(gzip.decompress(whole)))
    assert "does not match SHA256SUMS" in enginery("verify", archive)[1]


def test_changed_code_counts_as_other_inputs_behind_any_number_of_upgraded_libraries():
    def ingredients(version, code):
        reads = {f"library {name}": version for name in "abcdef"} | {"file model.py": code}
        return {"files": {READS: reads}, "settings": {}, "tools": {"onnx": version}, "code": version}

    released = ingredients("1", "old")
    assert not any(change.of_inputs for change in differences(released, ingredients("2", "old")))
    assert any(change.of_inputs for change in differences(released, ingredients("2", "new")))
