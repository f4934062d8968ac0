"""A kit's round trip. TensorRT-RTX plays the board, since it builds for real with no GPU."""

import shutil

import pytest

from tests.pipelines.project import ran, write_model
from tests.targets.kit.boards import FakeBoard


@pytest.fixture
def finished(project, tmp_path):
    """A kit that was carried off and run."""
    (build,) = project.add().target(tensorrt="rtx", local=False).built().builds
    assert (build.status, build.engine, build.verified) == ("kit", None, False)
    assert not list(project.out.rglob("*.engine"))
    shutil.copytree(build.folder / "kit", tmp_path / "carried")
    status, printed = project.run("python", tmp_path / "carried/build.py")
    assert status == 0, printed
    return tmp_path / "carried"


def test_importing_completes_the_build_and_gc_keeps_it(project, enginery, finished):
    assert "for its kit" in enginery("why", "tiny", *project.options)[1]
    status, printed = enginery("import", finished, "--store", project.store)
    assert status == 0 and project.report()["builds"][0]["status"] == "built", printed
    engine = (finished / "result/model.engine").read_bytes()
    assert not ran(project.built())

    assert enginery("gc", "--max-size", "0", "--store", project.store)[0] == 0
    shutil.rmtree(project.out)
    assert project.built().builds[0].engine.read_bytes() == engine


def test_importing_puts_the_engine_into_the_bundles(project, enginery, tmp_path):
    (build,) = project.add().target(tensorrt="8.5", local=False, bundles="triton").built().builds
    kit = shutil.copytree(build.folder / "kit", tmp_path / "carried")
    assert project.run(FakeBoard(tmp_path).python, kit / "build.py")[0] == 0
    assert enginery("import", kit, *project.options)[0] == 0
    assert (build.folder / "triton/tiny/1/model.plan").read_bytes() == (
        kit / "result/model.engine"
    ).read_bytes()


def test_a_kit_is_taken_back_into_an_emptied_store(project, enginery, finished):
    shutil.rmtree(project.store)
    assert enginery("import", finished, *project.options)[0] == 0
    assert project.report()["builds"][0]["status"] == "built"


def test_a_kit_run_in_place_survives_the_next_build(project, enginery):
    kit = project.add().target(tensorrt="rtx", local=False).built().builds[0].folder / "kit"
    assert "holds no engine" in enginery("import", kit, *project.options)[1]
    assert project.run("python", kit / "build.py")[0] == 0
    (kit.parent / "manifest.json").unlink()
    project.built()
    assert enginery("import", kit, *project.options)[0] == 0
    assert (kit / "result/model.engine").read_bytes() == (kit.parent / "model.engine").read_bytes()


def test_a_kit_of_another_model_and_a_swapped_engine_are_refused(project, enginery, finished):
    write_model(project.folder / "tiny.onnx", seed=3)
    project.built()
    status, printed = enginery("import", finished, *project.options)
    assert status == 1 and "belongs to no build" in printed

    write_model(project.folder / "tiny.onnx", seed=0)
    (finished / "result/model.engine").write_bytes(b"something else")
    status, printed = enginery("import", finished, *project.options)
    assert status == 1 and "not the file that the builder wrote" in printed
    assert project.built().builds[0].status == "kit"
    assert enginery("import", project.folder, *project.options)[0] == 1


def test_a_dead_board_fails_its_own_builds_and_leaves_a_kit(project, free_port):
    (project.folder / "ssh_config").write_text(f"Host board\n  HostName 127.0.0.1\n  Port {free_port()}\n")
    project.add().target("board", tensorrt="rtx", ssh="board", ssh_config="ssh_config")
    here, board = project.build().builds
    assert (here.status, board.status) == ("built", "failed")
    assert (board.folder / "kit/build.py").exists()
