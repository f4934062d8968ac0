"""Real models of every framework, from their own files to engines in all three precisions."""

import shutil
import sys

import onnx
import pytest

from tests.pipelines.project import write_pictures

ALL = ["fp32", "fp16", "int8"]
ULTRAFACE = {"mean": 127, "std": 128}

NETWORK = """\
import torch
from torch import nn

def build():
    body = [nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU()]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save(build().state_dict(), "weights.pt")
"""


def assert_three_engines(project):
    builds = project.save().built().builds
    assert [(build.precision, build.status) for build in builds] == [(name, "built") for name in ALL]
    assert all(build.engine.stat().st_size > 5000 for build in builds)
    fp32, fp16, int8 = (onnx.load(build.folder / "model.onnx").graph for build in builds)
    halves = [
        any(w.data_type == onnx.TensorProto.FLOAT16 for w in graph.initializer) for graph in (fp32, fp16)
    ]
    assert halves == [False, True]
    assert "QuantizeLinear" in {node.op_type for node in int8.node}
    passed = {check["task"] for check in builds[2].gathered("checks") if check["status"] == "passed"}
    assert passed >= {"CleanOnnx", "PlanPrecision", "PrepareTarget"}
    return passed


@pytest.mark.parametrize(
    ("source", "preprocess"),
    [
        (
            {
                "path": "caffe/trained/ultraface_rfb/deploy.prototxt",
                "weights": "caffe/trained/ultraface_rfb/weights.caffemodel",
            },
            ULTRAFACE,
        ),
        ({"path": "tensorflow/face_mask/frozen.pb"}, {"std": 255}),
        ({"path": "onnx/ultraface_rfb_320.onnx"}, ULTRAFACE),
    ],
    ids=["caffe", "tensorflow", "onnx"],
)
def test_a_corpus_model(project, corpus, source, preprocess):
    (project.folder / "photos").mkdir()
    for photo in sorted((corpus / "images/scenes").iterdir())[:40]:
        shutil.copy(photo, project.folder / "photos")
    (project.folder / "held-out").mkdir()
    for photo in sorted((project.folder / "photos").iterdir())[:16]:
        shutil.move(photo, project.folder / "held-out")
    project.settings["models"]["real"] = {
        "source": {key: str(corpus / path) for key, path in source.items()},
        "preprocess": preprocess,
        "calibration": {"data": "photos"},
        "validation": {"data": "held-out"},
        "precision": ALL,
    }
    assert_three_engines(project)


def test_a_pytorch_cnn(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)  # other tests import it
    (project.folder / "nets.py").write_text(NETWORK)
    assert project.run("python", "nets.py")[0] == 0
    source = {"path": "nets.py", "factory": "build", "weights": "weights.pt"}
    project.add(precision=ALL, source=source, inputs={"image": {"shape": [3, 32, 32]}}, batch={"max": 4})
    write_pictures(project.folder / "held-out", 16, first_seed=100)
    project.settings["models"]["tiny"]["validation"] = {"data": "held-out"}
    assert "ExportOnnx" in assert_three_engines(project)
    assert "torch" not in sys.modules and "tensorflow" not in sys.modules
