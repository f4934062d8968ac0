import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from converters.precision.formats.fp8 import FP8
from targets.kit.script.files import BUILD_SPEC
from tests.converters.precision.networks import Net, inputs


def test_its_rounding_is_that_of_the_real_type():
    values = (np.random.default_rng(0).normal(size=5000) * np.geomspace(1e-4, 600, 5000)).astype(np.float32)
    real = values.clip(-448, 448).astype(ir.DataType.FLOAT8E4M3FN.numpy()).astype(np.float32)
    np.testing.assert_array_equal(FP8.round(values), real)


@pytest.fixture
def line(tmp_path):
    net = Net()
    spread = net.conv("depthwise", net.conv("wide", net.conv("stem", net.x, 3, 32), 32, 32), 1, 32, group=32)
    model = net.save(tmp_path, net.classify(net.conv("last", spread, 32, 64), 64))
    np.save(tmp_path / "data.npy", inputs())
    places = ("--out", tmp_path / "out", "--store", tmp_path / "store")
    return ("build", model, "--precision", "fp8", "--data", tmp_path / "data.npy", *places)


def test_it_is_calibrated_judged_and_built_by_rtx(enginery, line, tmp_path):
    status, said = enginery(*line)[:2]
    assert status == 0, said
    (build,) = json.loads((tmp_path / "out/report.json").read_text())["builds"]
    assert build["status"] == "built" and 25 < build["figures"]["logit_sqnr_db"] < 55
    graph = onnx.load(tmp_path / "out" / build["folder"] / "model.onnx").graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    makers = {node.output[0]: node for node in graph.node}
    weights = {node.output[0]: makers.get(node.input[1]) for node in graph.node if node.op_type == "Conv"}
    found = {name: types[maker.input[2]] for name, maker in weights.items() if maker}
    assert found == dict.fromkeys(("wide", "last"), onnx.TensorProto.FLOAT8E4M3FN)


def test_thor_gets_a_kit_whose_graph_carries_the_types(enginery, line, tmp_path):
    status, said = enginery(*line, "--target", "jetson-agx-thor:jetpack-7.1")[:2]
    assert status == 0, said
    spec = json.loads(next((tmp_path / "out").glob(f"*/*/kit/{BUILD_SPEC}")).read_text())
    assert (spec["precision"], spec["typed"], spec["int8"]) == ("fp8", True, None)


@pytest.mark.parametrize(
    ("target", "cause"),
    [("jetson-orin-nano:jetpack-6.2", "jetson-orin-nano has no FP8"), ("tensorrt:8.6", "FP8 needs opset 19")],
)
def test_a_target_without_it_is_refused_by_name(enginery, line, target, cause):
    status, said = enginery(*line, "--target", target)[:2]
    assert status != 0 and cause in said
