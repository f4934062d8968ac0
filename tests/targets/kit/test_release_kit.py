"""A kit for a release has no sample to check its engine on. The board here is a fake TensorRT."""

import numpy as np
import onnx_ir as ir
import pytest

from converters.graph.files import load_graph, refreshed, save_graph
from converters.graph.interface import Interface
from converters.heads.nms.node import append_nms, inline_nms
from converters.heads.nms.rules import Nms
from converters.settings.precision import Accuracy
from targets.kit.identity import engine_identity
from targets.kit.script import files
from targets.kit.script.spec import read_check_spec
from targets.kit.write import write_kit
from targets.settings.build import KitSettings
from tests.targets.kit.boards import FakeBoard, build
from tests.targets.kit.graphs import classic, prepare

# Each of its 16 cells finds an object where it is far more red than green.
DETECTOR = """
detector (float[batch,3,128,128] image) => (float[batch,16,4] boxes, float[batch,16,1] scores)
<float[1,3,1,1] redness = {8, -8, 0}, float[1] bias = {BIAS}, int64[3] rows = {0, 16, 1},
 float[1,16,4] cells = {CELLS}, float zero = {0}> {
    pooled = AveragePool <kernel_shape = [32, 32], strides = [32, 32]> (image)
    logits = Conv (pooled, redness, bias)
    flat = Reshape (logits, rows)
    scores = Sigmoid (flat)
    nothing = Mul (flat, zero)
    boxes = Add (nothing, cells)
}"""


def detector(folder, bias):
    cells = [side / 4 for y in range(4) for x in range(4) for side in (y, x, y + 1, x + 1)]
    text = DETECTOR.replace("CELLS", ", ".join(map(str, cells))).replace("BIAS", str(bias))
    graph = prepare(folder, text, picture={"layout": "nchw", "range": (-1, 1)}, typed=False) / "model.onnx"
    model, rules = load_graph(graph), Nms(score_threshold=0.3, iou_threshold=0.5, max_detections=8)
    model.graph.outputs[:] = append_nms(model, *model.graph.outputs, rules)
    inline_nms(model)
    for output in model.graph.outputs:
        output.dtype = ir.DataType.FLOAT
    save_graph(model, graph)
    refreshed(Interface.beside(graph), model).write_beside(graph)
    return folder


def kit_of(prepared, name, for_release, **settings):
    (kit := prepared.with_name(name)).mkdir()
    return kit, write_kit(prepared, KitSettings(platform=classic("8.5"), **settings), kit, for_release)


def verdict(kit, board):
    return files.read_json(build(kit, board.transport()) / files.CHECK_RECORD)["status"]


def test_a_detector_that_sees_nothing_in_noise_is_still_judged(tmp_path):
    prepared, board = detector(tmp_path / "prepared", bias=-9), FakeBoard(tmp_path)
    plain, _ = kit_of(prepared, "plain", for_release=False)
    kit, findings = kit_of(prepared, "released", for_release=True)
    assert not findings.warnings and engine_identity(kit) == engine_identity(plain)
    assert files.contents(kit) == files.contents(kit_of(prepared, "again", for_release=True)[0])
    assert (verdict(plain, board), verdict(kit, board)) == ("not_run", "passed")
    board.set(fault="writes nothing")
    assert verdict(kit, board) == "failed"


def test_a_detector_that_no_drawing_rouses_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("targets.kit.drawing._MOST_SHAPES", 20)
    _, findings = kit_of(detector(tmp_path / "prepared", bias=-40), "released", for_release=True)
    assert "cannot judge its engine's outputs" in findings.warnings[0]


@pytest.mark.parametrize(("budget", "limit"), [(50, 25), (10, 7)])
def test_a_budget_for_the_samples_only_loosens_the_check_on_generated_inputs(tmp_path, budget, limit):
    np.save(tmp_path / "data.npy", np.random.default_rng(0).random((5, 3, 8, 8), np.float32))
    prepared = prepare(tmp_path / "prepared", precision="fp16")
    kit, _ = kit_of(prepared, "kit", True, data=tmp_path / "data.npy", accuracy=Accuracy(sqnr_db=budget))
    assert read_check_spec(kit).limits.sqnr_db == limit


@pytest.mark.parametrize("picture", [None, {"layout": "nchw"}])
def test_generated_inputs_lie_where_the_samples_do(tmp_path, picture):
    samples = np.random.default_rng(0).uniform(0.02, 0.05, (5, 3, 8, 8)).astype(np.float32)
    np.save(tmp_path / "data.npy", samples)
    prepared = prepare(tmp_path / "prepared", precision="fp16", picture=picture)
    kit, _ = kit_of(prepared, "kit", True, data=tmp_path / "data.npy")
    values = np.load(kit / read_check_spec(kit).runs[-1].inputs["image"])
    assert 0.02 <= values.min() < values.max() <= 0.05 and np.isin(values, samples).mean() < 0.01
