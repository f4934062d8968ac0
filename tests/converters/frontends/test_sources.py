import json
import subprocess
import sys
import zipfile

import pytest

from converters.errors import EngineryError
from converters.frontends.sources import frontend_of, source_files
from converters.settings.source import Source
from tests.conftest import ROOT
from tests.converters.onnx.models import write_cnn


def files_read(folder, tree, **source):
    for name, text in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    dumped = Source.model_validate(source, context={"folder": folder}).model_dump(mode="json")
    return sorted(file.relative_to(folder).as_posix() for file in source_files(dumped))


@pytest.mark.parametrize(
    ("source", "framework"),
    [
        ({"path": "a.v2.ONNX"}, "onnx"),
        ({"path": "deploy.pt", "weights": "a.caffemodel"}, "caffe"),
        ({"path": "deploy.prototxt.txt"}, "caffe"),
        ({"path": "best.pth.tar"}, "pytorch"),
        ({"module": "a.b"}, "pytorch"),
        ({"path": "."}, "tensorflow"),
        ({"path": "a.pb", "framework": "onnx"}, "onnx"),
    ],
)
def test_the_framework_is_inferred(source, framework):
    assert frontend_of(source).name == framework


def test_a_ckpt_is_lightnings_if_it_is_an_archive(tmp_path):
    source = {"path": str(tmp_path / "last.ckpt")}
    assert frontend_of(source).name == "tensorflow"
    zipfile.ZipFile(source["path"], "w").close()
    assert frontend_of(source).name == "pytorch"


@pytest.mark.parametrize("source", [{}, {"path": "model.xyz"}])
def test_a_source_that_tells_nothing_is_refused(source):
    with pytest.raises(EngineryError, match=r"source\."):
        frontend_of(source)


def test_an_onnx_files_external_data_is_found_and_damage_is_left_to_the_export(tmp_path):
    model = write_cnn(tmp_path / "m.onnx", external=True)
    assert files_read(tmp_path, {"other.bin": ""}, path="m.onnx") == ["m.onnx", "weights.bin"]
    model.write_bytes(model.read_bytes()[:40])
    assert files_read(tmp_path, {}, path="m.onnx") == ["m.onnx"]


def test_a_factorys_file_and_the_shards_of_its_weights_are_named(tmp_path):
    used = {"net.py": "", "w.index.json": json.dumps({"weight_map": {"a": "w1.bin"}}), "w1.bin": ""}
    keys = {"path": "net.py", "factory": "build", "weights": "w.index.json"}
    assert files_read(tmp_path, used | {"train.py": ""}, **keys) == sorted(used)


def test_tensorflows_folders_and_checkpoints_are_covered(tmp_path):
    saved = ["saved/saved_model.pb", "saved/variables/variables.index"]
    checkpoint = ["model.ckpt-1.data-00000-of-00001", "model.ckpt-1.index", "model.ckpt-1.meta"]
    tree = dict.fromkeys([*saved, *checkpoint, "model.ckpt-10.index", "saved/.DS_Store"], "")
    assert files_read(tmp_path, tree, path="saved") == files_read(tmp_path, tree, path=saved[0]) == saved
    assert (
        files_read(tmp_path, tree, path="model.ckpt-1")
        == files_read(tmp_path, tree, path=checkpoint[2])
        == checkpoint
    )


def test_the_scheduler_can_ask_with_the_standard_library_alone():
    assert (
        subprocess.run(
            [sys.executable, "-S", "-c", "import converters.frontends.sources"], cwd=ROOT
        ).returncode
        == 0
    )
