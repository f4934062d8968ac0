"""Exports with a real Ultralytics."""

import subprocess

import numpy as np
import pytest

from converters.errors import EngineryError
from tests.converters.exports import export

MAKE = """
import copy, os, sys
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=os.getcwd())
import numpy as np, torch, ultralytics
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel, PoseModel

def tiny(head, **keys):
    halving = [-1, 1, "Conv", [8, 3, 2]]
    trunk = [halving, halving, [-1, 1, "C2f", [8]], halving]
    return {"nc": 2, "backbone": trunk, "head": [[[2, 3], 1, *head]], **keys}

def random(network):
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_var.fill_(0.1)
    network.names, network.args = {0: "cat", 1: "dog"}, get_cfg()
    network.criterion = network.init_criterion()
    return network.half()

torch.manual_seed(0)
shape = tiny(["Pose26", ["nc", "kpt_shape"]], kpt_shape=[4, 3], end2end=True, reg_max=1)
pose, other = (random(PoseModel(copy.deepcopy(shape), verbose=False)) for _ in range(2))
arguments = {"imgsz": 64, "task": "pose"}
torch.save({"best_fitness": np.float64(0.5), "model": other, "ema": pose, "train_args": arguments}, "last.pt")
picture = torch.rand(1, 3, 64, 64)
yolo = ultralytics.YOLO("last.pt")
yolo.predict(picture, verbose=False)
np.savez("predicted.npz", picture=picture, table=yolo.predictor.model(picture)[0].detach())

open("own_layers.py", "w").write("import torch\\nclass Gate(torch.nn.Tanh): pass\\n")
sys.dont_write_bytecode = True
import own_layers
detector = random(DetectionModel(tiny(["Detect", ["nc"]]), verbose=False))
detector.model[0].act = own_layers.Gate()
torch.save({"model": detector, "train_args": {"imgsz": 32}}, "own.pt")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, vision_python):
    folder = tmp_path_factory.mktemp("ultralytics")
    subprocess.run([vision_python, "-c", MAKE], cwd=folder, check=True)
    return folder


def test_an_unstripped_checkpoint_gives_what_predict_runs_and_leaves_no_trace(
    folder, vision_python, tmp_path, monkeypatch
):
    for name in ("YOLO_CONFIG_DIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    before = set(folder.iterdir())
    exported = export(folder, {"path": "last.pt", "python": vision_python}, batch={"max": 2})
    assert not list(tmp_path.iterdir()) and set(folder.iterdir()) - before == {exported.graph.parent}
    assert (exported.parity.status, exported.findings.warnings) == ("passed", [])
    assert exported.shapes["images"] == ("batch", 3, 64, 64)
    card = exported.interface.card
    assert (card.task, card.labels, card.detection.keypoints) == ("pose", ("cat", "dog"), (4, 3))
    predicted = np.load(folder / "predicted.npz")
    table = exported.run({"images": predicted["picture"]})["output0"]
    assert card.detection.head == ("yolov8" if table.shape[1] == 18 else "end_to_end")
    np.testing.assert_allclose(table, predicted["table"], rtol=1e-4, atol=1e-4)


def test_a_layer_of_ones_own_needs_allow_pickle(folder, vision_python):
    source = {"path": "own.pt", "python": vision_python}
    with pytest.raises(EngineryError, match=r"names own_layers\.Gate"):
        export(folder, source)
    sized = {"inputs": {"images": {"shape": [3, 32, 64]}}}
    trusted = export(folder, source | {"allow_pickle": True, "framework": "ultralytics"}, **sized)
    assert trusted.shapes == {"images": (1, 3, 32, 64), "output0": (1, 6, 160)}
    assert trusted.interface.card.task == "detect"


def test_a_config_for_any_pickled_network_keeps_its_outputs(folder, vision_python, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(folder))
    source = {"path": "own.pt", "python": vision_python, "allow_pickle": True, "exporter": "trace"}
    exported = export(folder, source, inputs={"x": {"shape": [3, 32, 32]}})
    assert (exported.shapes["output_0"], exported.interface.card) == ((1, 6, 80), None)
    assert len(exported.interface.outputs) > 1
