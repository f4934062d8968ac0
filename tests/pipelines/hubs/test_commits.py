import shutil
import tarfile
import time

import pytest

import pipelines
from pipelines.plan.planner import make_plan
from pipelines.store.store import Store
from tests.pipelines.project import tasks_run


@pytest.fixture
def named(project, vision_python):
    def name(text):
        project.settings["models"]["m"] = {
            "source": {"name": text, "python": vision_python},
            "task": "classify",
            "inputs": {"images": {"shape": [3, 64, 64]}},
        }
        return project.save()

    return name


def planned(project, **options):
    request = project.request(**options)
    return make_plan(request, Store(request.store)).builds[0].steps["export"]


def test_a_branch_stays_at_its_commit_until_it_is_refreshed(hub, named, saved):
    first = hub.push("me/m", saved / "timm")
    project = named("hf:me/m")
    before = planned(project)
    assert before.settings["source"]["name"] == f"hf:me/m@{first}"
    second, asked = hub.push("me/m", saved / "timm"), len(hub.requests)
    assert planned(project).key == before.key and len(hub.requests) == asked
    after = planned(project, refresh=True)
    assert after.portable["commit"] == second and after.key != before.key
    assert planned(project).key == after.key


def test_a_silent_hub_gives_way_to_the_cache(hub, named, saved, tmp_path):
    commit = hub.push("me/m", saved / "timm", branch="v2")
    project = named("hf:me/m@v2")
    planned(project)
    hub.answering.clear()
    began = time.monotonic()
    assert planned(project, store=tmp_path / "empty").portable["commit"] == commit
    assert time.monotonic() - began < 25
    hub.stop()
    assert "did not answer" in planned(project, refresh=True).problem.cause


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("hf:me/other", "no repo 'me/other'"),
        ("hf:me/m@v9", "no revision 'v9'"),
        ("hf:a/b/c", "a repo's name"),
    ],
)
def test_a_wrong_name(hub, named, saved, name, words):
    hub.push("me/m", saved / "timm")
    assert words in planned(named(name)).problem.cause


def test_a_release_keeps_its_commit_and_builds_offline(hub, named, saved, enginery):
    commit = hub.push("me/m", saved / "timm")
    project = named("hf:me/m")
    report = pipelines.run_release("1", project.request())
    assert report.ok, [report.error, report.builds[0].error]
    assert project.read("m/desktop-fp32/manifest.json")["settings"]["export"]["commit"] == commit
    assert {token for _, token in hub.requests} == {"Bearer hf_madeUpToken"}
    archive = next(project.out.glob("release/*.tar.gz"))
    with tarfile.open(archive) as unpacked:
        contents = [unpacked.extractfile(member).read() for member in unpacked if member.isfile()]
    contents += [path.read_bytes() for path in project.folder.rglob("*") if path.is_file()]
    assert not any(b"madeUpToken" in content for content in contents)
    assert not tasks_run(pipelines.run_nightly(project.request()))

    moved = hub.push("me/m", saved / "vit")
    planned(project, refresh=True)
    assert f"commit changed from {commit} to {moved}" in enginery("why", *project.options)[1]
    assert not tasks_run(project.built(lock=project.out / "release/enginery.lock"))

    asked = len(hub.requests)
    shutil.rmtree(project.store)
    _, printed = enginery("verify", archive, "--rebuild", "--config", project.config)
    assert "identical" in next(line for line in printed.splitlines() if "exported.onnx" in line)
    assert len(hub.requests) == asked
