"""Data as a whole build meets it."""

from tests.pipelines.project import Project, tasks_run, write_pictures


def test_a_new_thumbnail_redoes_nothing_and_a_broken_link_names_its_key(tmp_path):
    project = Project(tmp_path).add(precision="fp16")
    project.built()
    write_pictures(tmp_path / "pictures/@eaDir/0.png", 2, first_seed=50)
    assert not tasks_run(project.built())
    (tmp_path / "pictures/new.png").symlink_to("gone.png")
    error = project.build().builds[0].error
    assert "models.tiny.calibration.data" in error and "new.png' is a broken link" in error
