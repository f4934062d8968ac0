import os
import shutil
import time

import pytest

import pipelines
from pipelines.stages import STAGES
from pipelines.store.gc import collect
from pipelines.store.store import Store
from tests.pipelines.project import ran


def age(store, days):
    then = time.time() - days * 86400
    for path in store.rglob("*"):
        os.utime(path, (then, then))


def blobs(store):
    return {path.name: path.stat().st_size for path in store.glob("blobs/*/*")}


def models_run(report):
    return {model for model, _, _ in ran(report)}


def test_by_age_of_last_use_with_a_dry_run(project, enginery):
    project.add("used").add("stale", seed=1).built()
    age(project.store, 40)
    project.built(model="used")
    before = blobs(project.store)
    _, dry = enginery("gc", "--older-than", "30d", "--dry-run", "--store", project.store)
    assert dry.startswith("Would remove 6 results") and blobs(project.store) == before
    _, wet = enginery("gc", "--older-than", "30d", "--store", project.store)
    assert wet == dry.replace("Would remove", "Removed") and len(blobs(project.store)) < len(before)
    assert models_run(project.built()) == {"stale"}


def test_by_size_the_least_recently_used_goes_first(project):
    project.add("old").add("new", seed=1).built(model="new")
    store = Store(str(project.store))
    one_model = collect(store, None, 1 << 40).kept
    project.built(model="old")
    age(project.store, 1)
    project.built(model="new")
    assert collect(store, None, one_model).kept <= one_model * 1.05
    assert models_run(project.built()) == {"old"}


def test_what_a_release_needs_stays(project, enginery):
    project.add("released").add("loose", seed=1).built()
    assert pipelines.run_release("1.0", project.request(model="released")).ok
    age(project.store, 400)
    shutil.rmtree(project.out)
    assert enginery("gc", "--max-size", "0", "--older-than", "1s", "--store", project.store)[0] == 0
    assert models_run(project.built()) == {"loose"}


def test_files_that_are_not_ours_stay(project, enginery):
    theirs = [
        project.store / name for name in ("plans/q3.txt", "logs/run.log", "blobs/w.bin", "results/a.json")
    ]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("mine")
    assert enginery("gc", "--max-size", "0", "--older-than", "0", "--store", project.store)[0] == 0
    assert [path.read_text() for path in theirs] == ["mine"] * 4


def test_a_running_build_loses_nothing(project, monkeypatch, tmp_path):
    """Every step first empties the store as far as gc will."""

    def after_gc(stage):
        def run(job):
            with (tmp_path / "ran").open("a") as file:
                print(job.kind, collect(Store(job.store.location), 0, 0).results, file=file)
            return stage(job)

        return run

    for stage in STAGES.values():
        monkeypatch.setattr(stage, "work", after_gc(stage.work))
    project.add().built()
    kinds = ("export", "clean", "prepare", "kit", "engine", "check")
    assert (tmp_path / "ran").read_text().splitlines() == [f"{kind} 0" for kind in kinds]
    assert collect(Store(str(project.store)), 0, 0).results == 6 and not blobs(project.store)


@pytest.mark.parametrize(
    "options", [[], ["--older-than", "30"], ["--older-than", "soon"], ["--max-size", "big"]]
)
def test_an_unclear_limit_is_refused(project, enginery, options):
    status, printed = enginery("gc", "--store", project.store, *options)
    assert status == 1 and "Fix:" in printed
