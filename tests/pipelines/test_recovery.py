"""Failures, kills, damage and races: the next run is right, and nothing half-written passes for a result."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from converters.errors import EngineryError, TransientError
from pipelines import session
from pipelines.stages import STAGES
from tests.pipelines.project import Project, ran, tasks_run, wait_for, write_model


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    """The same project, built undisturbed."""
    project = Project(tmp_path_factory.mktemp("truth")).add(precision=["fp32", "int8"])
    project.built()
    return project


@pytest.fixture
def twin(project):
    return project.add(precision=["fp32", "int8"])


def assert_right(project, truth):
    report = project.built()
    assert project.products() == truth.products()
    for ours, theirs in zip(report.builds, truth.built().builds, strict=True):
        assert ours.engine.read_bytes()[:4] == theirs.engine.read_bytes()[:4]
        assert ours.engine.stat().st_size == pytest.approx(theirs.engine.stat().st_size, rel=0.05)
    return report


def sabotage(monkeypatch, kind, before):
    """Runs `before` in the step's process, ahead of the real stage."""
    real = STAGES[kind].work
    monkeypatch.setattr(STAGES[kind], "work", lambda job: (before(job), real(job))[1])


def test_a_bad_setting_fails_its_stage_and_the_fixed_run_resumes_there(project, enginery):
    project.add().target(tensorrt="rtx", plugins="/nowhere/libmine.so")
    build = project.build().builds[0]
    assert build.status == "failed" and "BuildEngine failed" in build.error and "libmine.so" in build.error
    assert not (build.folder / "model.engine").exists()
    assert "libmine.so" in (build.folder / "error.log").read_text()
    assert project.read("tiny/desktop-fp32/manifest.json")["status"] == "failed"
    assert "it failed last time" in enginery("why", "tiny", *project.options)[1]

    assert tasks_run(project.target(tensorrt="rtx").built()) == {"BuildEngine"}
    assert not (build.folder / "error.log").exists() and not (build.folder / "kit").exists()


def test_one_models_failure_does_not_stop_the_others_and_takes_its_old_engine_away(project):
    project.add("broken").add("absent", seed=1).add("sound", seed=2).built()
    (project.folder / "broken.onnx").write_bytes(b"not a model")
    (project.folder / "absent.onnx").unlink()
    (project.out / "broken/desktop-fp32/notes.txt").write_text("mine")
    broken, absent, sound = project.build().builds
    assert (broken.status, absent.status, sound.status) == ("failed", "failed", "built")
    assert "enginery.yaml:10: models.absent.source.path" in absent.error and "does not exist" in absent.error
    assert [stage.task for stage in broken.stages] == ["ExportOnnx"]
    left = {path.name for path in (project.out / "broken").rglob("*") if path.is_file()}
    assert left == {"notes.txt", "error.log", "manifest.json", "measurements.json"}


def test_a_crash_in_native_code_is_a_failed_stage_with_a_log(project, monkeypatch):
    sabotage(monkeypatch, "clean", lambda job: os.kill(os.getpid(), signal.SIGSEGV))
    build = project.add().build().builds[0]
    assert "CleanOnnx failed" in build.error and "SIGSEGV" in build.error
    assert "Segmentation fault" in (build.folder / "error.log").read_text()


def test_a_stage_that_hangs_is_stopped_with_all_its_processes(project, monkeypatch, tmp_path):
    def hang(job):
        (tmp_path / "pid").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)

    sabotage(monkeypatch, "export", hang)
    assert "stopped after 2 s" in project.add(timeout="2s").build().builds[0].error
    wait_for(lambda: is_gone(int((tmp_path / "pid").read_text())), 10)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("error", "status", "tries"), [(TransientError, "built", 2), (EngineryError, "failed", 1)]
)
def test_only_passing_faults_are_retried(project, monkeypatch, tmp_path, error, status, tries):
    def fail_once(job):
        with (tmp_path / "tries").open("a") as file:
            file.write("x")
        if (tmp_path / "tries").read_text() == "x":
            raise error("The link dropped.")

    sabotage(monkeypatch, "engine", fail_once)
    assert project.add().build().builds[0].status == status
    assert len((tmp_path / "tries").read_text()) == tries


def test_a_file_that_changes_under_a_stage_is_not_stored_under_its_old_key(project, monkeypatch):
    path = project.add().folder / "tiny.onnx"
    with monkeypatch.context() as patch:
        sabotage(patch, "export", lambda job: write_model(path, seed=7))
        assert "changed while the run was reading it" in project.build().builds[0].error
    write_model(path, seed=0)
    assert "ExportOnnx" in tasks_run(project.built())


def test_sigkill_at_any_point_loses_nothing_and_leaves_no_process(twin, truth):
    """Each run is killed a moment after it has stored one more step, until one gets to the end."""
    rng, kills = random.Random(0), 0

    def records():
        return len(list(twin.store.glob("recipes/*.json")))

    while kills < 12:
        before, process = (
            records(),
            twin.start("enginery", "build", *twin.options, "--workers", 1 + kills % 2),
        )
        wait_for(lambda: records() > before or process.poll() is not None)  # noqa: B023
        time.sleep(rng.uniform(0, 0.15))
        if process.poll() is not None:
            assert process.returncode == 0, process.stdout.read()
            break
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        kills += 1
        wait_for(lambda: all(is_gone(member.pid) for member in family), 60)  # noqa: B023
    assert kills >= 3
    assert_right(twin, truth)
    assert not list(twin.store.glob("machines/*/scratch/*/"))


def test_sigkill_while_out_is_laid_out_leaves_no_manifest_beside_other_files(twin, truth):
    twin.built()
    shutil.rmtree(twin.out)
    script = (
        "import os, sys, pipelines.cli, pipelines.store.folder as store\n"
        "def half(source, copy): copy.write(source.read(10)); copy.flush(); os.kill(os.getpid(), 9)\n"
        "store.copy_and_digest = half\n"
        "pipelines.cli.main(sys.argv[1:])"
    )
    assert twin.run("python", "-c", script, "build", *twin.options)[0] == -signal.SIGKILL
    assert [path.name[0] for path in twin.out.glob("tiny/**/*") if path.is_file()] == ["."]
    assert not ran(assert_right(twin, truth))


def test_a_full_disk_is_named_and_the_next_run_goes_on(twin, truth, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        twin.store = disk / "store"
        report = twin.build()
        said = " ".join(filter(None, [report.error, *(build.error for build in report.builds)]))
        assert not report.ok and "No space left on device" in said and "Free some space" in said
        assert twin.report()["ok"] is False
        subprocess.run(["mount", "-o", "remount,size=50m", disk], check=True)
        assert_right(twin, truth)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_out_disk_is_named_and_leaves_no_passed_report(project, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        project.out = disk / "out"
        project.add().built(until="ExportOnnx")
        write_model(project.folder / "tiny.onnx", width=2048)
        error = project.build(until="ExportOnnx").error
        assert f"No space left on device: {project.out}/tiny/exported.onnx" in error
        assert project.report()["ok"] is False
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_writes_that_are_cut_short_are_not_results(twin, truth):
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    status, printed = twin.run(
        "enginery", "build", *twin.options, preexec_fn=small_files_only, env={"PYTHONDONTWRITEBYTECODE": "1"}
    )
    assert status == 1 and "File too large" in printed and "Traceback" not in printed
    assert not list(twin.out.rglob("*.engine"))
    assert_right(twin, truth)


def flip_a_byte(path):
    content = bytearray(path.read_bytes() or b" ")
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "harm", [flip_a_byte, os.unlink, lambda path: os.truncate(path, 5)], ids=["flipped", "deleted", "cut"]
)
@pytest.mark.parametrize("pattern", ["blobs/*/*", "recipes/*", "**/*"])
def test_damaged_entries_are_made_again(twin, truth, harm, pattern):
    shutil.copytree(truth.store, twin.store)
    for path in [path for path in twin.store.glob(pattern) if path.is_file()]:
        harm(path)
    report = assert_right(twin, truth)
    assert bool(ran(report)) == (pattern != "recipes/*")  # recipes alone are found again by content


def test_one_damaged_file_redoes_its_own_stage_alone(project, enginery):
    digest = project.add().built().builds[0].done["clean"].result.files["clean.json"].sha256
    flip_a_byte(project.store / "blobs" / digest[:2] / digest)
    assert "its stored result is damaged" in enginery("why", "tiny", *project.options)[1]
    assert tasks_run(project.built()) == {"CleanOnnx"}


def test_edits_in_out_are_kept_aside_and_do_not_reach_the_store(twin, truth):
    twin.built()
    edited = [path for path in twin.out.rglob("[!.]*") if path.is_file()]
    for path in edited:
        path.write_bytes(b"scribble")
    report = twin.built()
    assert len(report.notes) == len(edited) and not ran(report)
    for path in edited:
        aside = path.with_name(f"{path.name}.edited")
        assert aside.read_bytes() == b"scribble"
        aside.unlink()
    (twin.out / "tiny/clean.onnx").unlink()
    assert not ran(assert_right(twin, truth))
    assert (twin.out / "report.html").read_text().startswith("<!doctype")


def test_two_runs_at_once_do_each_stage_once(twin, truth):
    runs = [twin.start("luigi", "--module", "pipelines", "BuildEngine", *twin.options) for _ in range(2)]
    printed = [run.communicate(timeout=600)[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], printed
    done = [line.partition(" done in")[0] for line in "".join(printed).splitlines() if " done in" in line]
    assert len(done) == len(set(done)) == 13
    assert not ran(assert_right(twin, truth))


def test_a_store_of_a_later_format_is_refused(project):
    project.add().store.mkdir()
    (project.store / "enginery-store.json").write_text('{"format": 2}')
    assert "Upgrade Enginery" in project.build().error


def test_a_failure_counts_even_if_another_run_clears_it(project, monkeypatch):
    real = session.outcomes_of

    def after_another_start(*arguments):
        shutil.rmtree(project.store / "failures", ignore_errors=True)
        return real(*arguments)

    monkeypatch.setattr(session, "outcomes_of", after_another_start)
    report = project.add(outputs="nothing").build()
    assert not report.ok and "nothing" in report.builds[0].error


def test_an_interrupted_run_does_not_leave_the_last_report_standing(project, monkeypatch):
    project.add().built(until="ExportOnnx")
    monkeypatch.setattr(session, "run_steps", lambda *_: signal.default_int_handler(0, None))
    with pytest.raises(KeyboardInterrupt):
        project.build()
    assert project.report()["ok"] is False
