"""Data as a whole build meets it."""

import time

from pipelines.plan.planner import make_plan
from pipelines.store.store import Store
from tests.converters.data.data_sets import write
from tests.pipelines.project import Project, tasks_run, write_pictures


def test_a_new_thumbnail_redoes_nothing_and_a_broken_link_names_its_key(tmp_path):
    project = Project(tmp_path).add(precision="fp16")
    project.built()
    write_pictures(tmp_path / "pictures/@eaDir/0.png", 2, first_seed=50)
    assert not tasks_run(project.built())
    (tmp_path / "pictures/new.png").symlink_to("gone.png")
    error = project.build().builds[0].error
    assert "models.tiny.calibration.data" in error and "new.png' is a broken link" in error


def test_a_label_file_is_in_the_key_and_a_rerun_does_not_read_the_data_set_again(project, monkeypatch):
    project.add(calibration={"data": "set/data.yaml"}, validation={"data": "set/data.yaml"}, precision="int8")
    for name in ("images/train/a.jpg", "images/val/b.jpg", "images/val/c.jpg", "labels/val/b.txt"):
        write(project.folder / "set" / name)
    write(project.folder / "set/data.yaml", "train: images/train\nval: images/val\nnc: 1")
    store = Store(str(project.store))

    def keys():
        time.sleep(0.03)  # for the files' stamps to settle
        (build,) = make_plan(project.request(), store).builds
        return build.steps["calibrate"].key, build.steps["plan"].key

    seen = [keys()]
    for name, text in (("b.txt", "0 0.5 0.5 1 1"), ("c.txt", "")):
        write(project.folder / "set/labels/val" / name, text)
        seen.append(keys())
    assert [len(set(each)) for each in zip(*seen, strict=True)] == [1, 3]
    monkeypatch.setattr("converters.data.listing.listing", None)
    assert keys() == seen[-1]
