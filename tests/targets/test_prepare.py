import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from converters.cleanup.stage import clean_model
from converters.errors import EngineryError
from converters.graph.files import load_graph, save_graph
from converters.graph.interface import Interface
from converters.heads.nms.node import append_nms
from converters.heads.nms.rules import Nms
from converters.precision.calibrate import calibrate
from converters.precision.plan import plan_precision
from converters.settings.cleanup import CleanSettings
from converters.settings.precision import CalibrateSettings, PlanSettings
from targets.prepare import prepare_target
from targets.prepared import Prepared
from targets.scheme import scheme_for
from targets.settings.graph import GraphOptions, PrepareSettings
from tests.conftest import ROOT
from tests.converters.caffe.face_network import INPUT, write_face_network
from tests.converters.cleanup.graphs import build_engine
from tests.converters.exports import export
from tests.targets.graphs import graph, platform, prepared, saved
from tests.targets.lowering.cases import case, detectors


def network(opset=20):
    activation = "Gelu" if opset >= 20 else "Relu"
    nodes = f"c = Conv(x, w)  g = {activation}(c)  y = Conv(g, v)"
    return case(nodes, "float[batch,4,8,8]", opset=opset, w=(16, 4, 1, 1), v=(4, 16, 1, 1))


def small_detector():
    model = graph(
        """(float[batch,4,8,8] x) => (float[batch,64,4] boxes, float[batch,64,4] scores)
        <int64[3] s = {0, 64, 4}> {
        c = Conv(x, w)  r = Relu(c)  b = Conv(r, u)  k = Conv(r, v)
        p = Sigmoid(b)  q = Sigmoid(k)  boxes = Reshape(p, s)  scores = Reshape(q, s) }""",
        w=(16, 4, 1, 1), u=(4, 16, 1, 1), v=(4, 16, 1, 1),
    )  # fmt: skip
    boxes, scores = model.graph.outputs
    model.graph.outputs.clear()
    nms = Nms(score_threshold=0.5, iou_threshold=0.5, max_detections=10)
    model.graph.outputs.extend(append_nms(model, boxes, scores, nms))
    return model


def in_low_precision(folder, clean, target, precision, exported=None, samples=8, **options):
    """Calibrates, plans and prepares, as the pipeline does."""
    spec = Interface.beside(clean).inputs[0]
    data = folder / "data.npy"
    np.save(data, np.random.default_rng(0).uniform(-1, 1, (samples, *spec.shape[1:])).astype(np.float32))
    statistics, plan, out = folders = [folder / name for name in ("statistics", "plan", "out")]
    for each in folders:
        each.mkdir()
    options = GraphOptions(**options)
    calibrate(clean, CalibrateSettings(calibration={"data": data}), statistics)
    scheme = scheme_for(target, options, precision)
    plan_precision(clean, statistics, PlanSettings(calibration={"data": data}), scheme, plan)
    settings = PrepareSettings(platform=target, options=options, precision=precision, data=data)
    findings = prepare_target(clean, plan, settings, out, exported)
    return out, Prepared.read(out / "prepared.json"), findings


def test_a_graph_that_fits_is_passed_on_as_it_is(tmp_path):
    clean, out, findings = prepared(tmp_path, network(), "rtx")
    assert (out / "model.onnx").read_bytes() == clean.read_bytes()
    assert sorted(path.name for path in out.iterdir()) == ["model.json", "model.onnx", "prepared.json"]
    assert [check.name for check in findings.checks] == ["fits TensorRT-RTX"]


def test_it_fails_with_every_blocker_at_once(tmp_path):
    model = case(
        "t, i = TopK(x, k)  n = NonZero(t)  f = Cast <to=1> (n)  g = Gelu(f)  y = Det(g)",
        "float[batch,50000]", "float[1]", "int64[1] k = {40000}",
    )  # fmt: skip
    with pytest.raises(EngineryError, match="3 things") as raised:
        prepared(tmp_path, model, "8.2")
    for words in (
        "'t': TopK keeps 40000",
        "'n': TensorRT 8.2 has no NonZero",
        "'y': TensorRT 8.2 has no Det",
    ):
        assert words in raised.value.cause
    assert raised.value.cause.count("Fix:") == 3


@pytest.mark.parametrize(
    ("version", "header"), [("7.0", "TRT-7000-"), ("8.5.3", "TRT-8503-"), ("10.3", "TRT-100300-")]
)
def test_the_cache_has_the_targets_header_and_the_lowered_graphs_names(version, header, tmp_path):
    out, record, _ = in_low_precision(
        tmp_path, saved(network(), tmp_path / "clean.onnx"), platform(version), "int8"
    )
    first, *lines = (out / "calibration.cache").read_text().splitlines()
    names = {line.rpartition(":")[0] for line in lines}
    assert first.startswith(header)
    assert (
        {"x", "g"} <= names <= set(ir.convenience.create_value_mapping(load_graph(out / "model.onnx").graph))
    )
    assert (record.int8, record.typed) == ("cache", False)


@pytest.mark.parametrize("model", [network(11), small_detector()], ids=["opset 11", "detector"])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_rtx_builds_the_typed_graph(model, precision, tmp_path):
    clean = saved(model, tmp_path / "clean.onnx")
    out, record, findings = in_low_precision(tmp_path, clean, platform("rtx"), precision)
    built, reference = (load_graph(out / name).graph for name in ("model.onnx", "reference.onnx"))
    assert ("QuantizeLinear" in {node.op_type for node in built}) == (precision == "int8")
    assert precision == "int8" or ir.DataType.FLOAT16 in {node.outputs[0].dtype for node in built}
    assert not {ir.DataType.FLOAT16, ir.DataType.INT8} & {node.outputs[0].dtype for node in reference}
    assert record.typed
    assert not (out / "calibration.cache").exists()
    assert [check.name for check in findings.checks if check.status != "passed"] == []
    assert set(build_engine(out / "model.onnx")) == {value.name for value in model.graph.outputs}


def test_the_nms_plugin_is_held_in_fp32(tmp_path):
    clean = saved(small_detector(), tmp_path / "clean.onnx")
    out, record, findings = in_low_precision(tmp_path, clean, platform("8.5"), "int8")
    assert record.layer_precisions["nms/EfficientNMS_TRT"] == "fp32"
    assert "nms/" not in (out / "calibration.cache").read_text()
    assert {"lowered graph", "lowered NMS"} <= {
        check.name for check in findings.checks if check.status == "passed"
    }


def test_nvdla_gets_a_cache_and_a_table_of_every_caffe_layer_from_three_samples(tmp_path):
    write_face_network(tmp_path)
    exported = export(tmp_path, {"path": "deploy.prototxt", "weights": "weights.caffemodel"})
    clean_model(exported.graph, CleanSettings(), tmp_path)
    target = platform("7.0", board="nvdla")
    out, _, findings = in_low_precision(
        tmp_path, tmp_path / "clean.onnx", target, "int8", exported.graph, samples=3
    )
    table = json.loads((out / "nvdla" / "calibration.json").read_text())
    assert set(table) >= {INPUT, *exported.interface.layers}
    assert (out / "calibration.cache").read_text().startswith("TRT-7000-")
    assert (out / "model.onnx").read_bytes() == (tmp_path / "clean.onnx").read_bytes()
    assert not findings.warnings


@pytest.mark.parametrize("has_twin", [True, False])
def test_a_declared_plugin_passes_through(has_twin, tmp_path):
    save_graph(case("y = Softmax <axis=1> (x)"), tmp_path / "twin.onnx")
    model = case("p = local.Mine(x)  y = Gelu(p)")
    plugin_ops = {"Mine": {"twin": tmp_path / "twin.onnx"} if has_twin else {"shapes": [[4, 7, 8]]}}
    clean_model(saved(model, tmp_path / "exported.onnx"), CleanSettings(plugin_ops=plugin_ops), tmp_path)
    (out := tmp_path / "out").mkdir()
    settings = PrepareSettings(platform=platform("7.2"), plugin_ops=plugin_ops)
    findings = prepare_target(tmp_path / "clean.onnx", None, settings, out)
    assert Prepared.read(out / "prepared.json").plugin_ops == ("Mine",)
    assert not onnx.load(out / "model.onnx").functions
    assert findings.checks[-1].status == ("passed" if has_twin else "not_run")
    with pytest.raises(EngineryError, match=r"has no local\.Mine"):
        prepared(tmp_path / "undeclared", model, "7.2")


def test_external_weights_pass_through(tmp_path, monkeypatch):
    monkeypatch.setattr("converters.graph.files.EXTERNAL_DATA_FROM", 1)
    for version in ("rtx", "8.5"):
        model = case("m = MatMul(x, w)  y = Gelu(m)", "float[batch,64]", w=(64, 64))
        clean, out, _ = prepared(tmp_path / version, model, version)
        clean.with_name("clean.onnx.data").unlink()
        assert list(build_engine(out / "model.onnx")) == ["y"]


def test_the_result_is_the_same_bytes_in_any_process(tmp_path):
    clean = saved(detectors()["tensorflow_clips_after"], tmp_path / "clean.onnx")
    code = (
        "import sys; from pathlib import Path; from tests.targets.graphs import *;"
        "settings = PrepareSettings(platform=platform('7.2'));"
        "print(prepare_target(Path(sys.argv[1]), None, settings, Path(sys.argv[2])))"
    )
    results = []
    for seed in "12":
        (out := tmp_path / seed).mkdir()
        environment = os.environ | {"PYTHONHASHSEED": seed}
        said = subprocess.check_output([sys.executable, "-c", code, clean, out], cwd=ROOT, env=environment)
        results.append((said, {path.name: path.read_bytes() for path in out.iterdir()}))
    assert results[0] == results[1]


def test_a_float16_models_own_rounding_is_not_blamed_on_its_lowering(tmp_path):
    """Below 2048, float16 counts in whole numbers, so the sum loses all of x's fraction."""
    model = graph(
        """(float[batch,8] x) => (float[batch,16] y) {
        h = Cast<to=10>(x)  s = Add(h, big)  t = Concat<axis=1>(s, h)
        f = Cast<to=1>(t)  y = Sub(f, back) }""",
        big=np.float16([1500]), back=np.float32([1500] * 8 + [0] * 8),
    )  # fmt: skip
    checks = prepared(tmp_path, model, "8.2.1")[2].checks
    assert [check.status for check in checks if check.name == "lowered graph"] == ["passed"]
