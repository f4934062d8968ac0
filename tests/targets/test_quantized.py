"""Models that bring their own Q/DQ nodes, and the form of INT8 that TensorRT 10.3 can build."""

import ml_dtypes
import numpy as np
import pytest

from converters.errors import EngineryError
from converters.graph.editing import constant_of
from converters.graph.files import load_graph
from targets.check.report import check_graph
from targets.kit.specs import build_spec
from targets.kit.trtexec import trtexec_line
from targets.platform import Platform
from targets.prepare import prepare_target
from targets.prepared import Prepared
from targets.settings.build import BuilderOptions
from targets.settings.graph import GraphOptions, PrepareSettings
from tests.converters.cleanup.graphs import build_engine
from tests.targets.graphs import platform, prepared, saved
from tests.targets.kit.boards import FakeBoard, build
from tests.targets.kit.graphs import classic, make_kit
from tests.targets.lowering.cases import case
from tests.targets.test_prepare import in_low_precision, network, small_detector

IMAGE = "float[batch,4,8,8]"
ROUNDED = """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
    p = QuantizeLinear(w, s, z)  k = DequantizeLinear(p, s, z)  """
LEVELS = np.array([-70000, 3, 0, 41], np.int32)


def quantized(nodes="y = Conv(d, k)", dtype=np.int8, opset=13, **weights):
    scale, zero = np.array(0.02, np.float32), np.zeros((), dtype)
    return case(ROUNDED + nodes, IMAGE, opset=opset, w=(4, 4, 1, 1), s=scale, z=zero, **weights)


def fp8():
    return quantized(dtype=ml_dtypes.float8_e4m3fn, opset=19)


def errors(path, target, precision="fp32", **options):
    found = check_graph(path, target, GraphOptions(**options), precision)
    return " ".join(each.cause for each in found if each.severity == "error")


@pytest.mark.parametrize("version", ["8.5", "10.3", "rtx"])
@pytest.mark.parametrize(
    ("bias", "steps"),
    [
        ("b = DequantizeLinear(levels, steps)", [1e-4]),
        ("b = DequantizeLinear <axis=0> (levels, steps, zeros)", [1e-4, 2e-3, 1, 0.5]),
        ("c = Cast <to=6> (levels)  b = DequantizeLinear(c, steps)", 1e-4),
    ],
)
def test_an_int32_bias_is_folded_to_float(bias, steps, version, tmp_path):
    steps = np.array(steps, np.float32)
    model = quantized(f"{bias}  y = Conv(d, k, b)", levels=LEVELS, steps=steps, zeros=0 * LEVELS)
    clean, out, findings = prepared(tmp_path, model, version)
    assert "dequantizes no int32" in errors(clean, platform(version))
    (conv,) = (node for node in load_graph(out / "model.onnx").graph if node.op_type == "Conv")
    np.testing.assert_array_equal(constant_of(conv.inputs[2]), LEVELS.astype(np.float32) * steps)
    assert [check.status for check in findings.checks] == ["passed", "passed"]
    assert version != "rtx" or build_engine(out / "model.onnx")


def test_a_level_that_rounds_the_other_way_does_not_fail_the_proof(tmp_path):
    nodes = "g = LayerNormalization(x, w)  r = QuantizeLinear(g, s, z)  y = DequantizeLinear(r, s, z)"
    given = {"w": (1024,), "s": np.array(0.01, np.float32), "z": np.zeros((), np.int8)}
    model = case(nodes, "float[batch,1024,1024]", opset=17, **given)
    assert [check.status for check in prepared(tmp_path, model, "8.5")[2].checks] == ["passed", "passed"]


def test_a_wrong_bias_fails_the_proof(tmp_path, monkeypatch):
    def doubled(value, opset):
        return None if value is None else 2 * constant_of(value)

    monkeypatch.setattr("targets.lowering.operators.bias._fixed", doubled)
    nodes = "b = DequantizeLinear(levels, step)  y = Conv(d, k, b)"
    with pytest.raises(EngineryError, match="'lowered graph' failed"):
        prepared(tmp_path, quantized(nodes, levels=LEVELS, step=np.array(1e-4, np.float32)), "8.5")


def test_the_builder_is_allowed_int8_for_a_models_own_qdq_in_fp32(tmp_path):
    out = prepared(tmp_path, quantized(), "8.5")[1]
    words = trtexec_line(build_spec(out, platform("8.5"), BuilderOptions())).split()
    assert "--int8" in words and "--fp16" not in words
    board = FakeBoard(tmp_path)
    kit = make_kit(tmp_path, classic("8.5"), int8=Prepared.read(out / "prepared.json").int8)
    build(kit, board.transport(), out="built")
    assert board.builds[0]["flags"] == ["INT8"]
    assert "has no INT8" in errors(out / "model.onnx", platform(board="jetson-nano"))


def test_the_axis_of_the_scales_is_written_out(tmp_path):
    weights = {"w": np.arange(16, dtype=np.int8).reshape(4, 4), "s": np.float32([1, 2, 3, 4])}
    model = case("k = DequantizeLinear(w, s)  y = MatMul(x, k)", "float[batch,4]", opset=13, **weights)
    clean, out, _ = prepared(tmp_path, model, "8.5")
    assert "takes `axis` for 0" in errors(clean, platform("8.5"))
    assert load_graph(out / "model.onnx").graph[0].attributes.get_int("axis") == 1


@pytest.mark.parametrize(
    ("lowest", "version", "refused"), [(-1, "8.5", True), (0, "8.5", False), (-1, "rtx", False)]
)
def test_a_quantized_hardtanh_is_refused_where_it_is_built_wrongly(lowest, version, refused, tmp_path):
    nodes = "c = Conv(d, k)  h = Clip(c, low)  r = QuantizeLinear(h, s, z)  y = DequantizeLinear(r, s, z)"
    path = saved(quantized(nodes, low=np.array(lowest, np.float32)), tmp_path / "model.onnx")
    assert ("would be wrong" in errors(path, platform(version))) == refused


def test_a_scalar_loses_its_axis(tmp_path):
    nodes = "k = DequantizeLinear <axis=1> (w, s)  y = Mul(x, k)"
    model = case(nodes, opset=13, w=np.array(3, np.int8), s=np.array(0.5, np.float32))
    assert not load_graph(prepared(tmp_path, model, "8.5")[1] / "model.onnx").graph[0].attributes


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ({"board": "jetson-agx-orin", "release": "jetpack-7.2"}, "jetson-agx-orin has no FP8"),
        ({"release": "jetpack-6.2"}, "jetpack-6.2 has no FP8"),
        ({"tensorrt": "8.6"}, "has no float8e4m3fn"),
        ({"tensorrt": "9.3"}, "Use TensorRT 10.0"),
    ],
)
def test_fp8_is_refused_where_the_gpu_or_the_release_lacks_it(names, said, tmp_path):
    clean = saved(fp8(), tmp_path / "clean.onnx")
    with pytest.raises(EngineryError) as raised:
        prepare_target(clean, None, PrepareSettings(platform=platform(**names)), tmp_path)
    assert said in raised.value.cause + raised.value.fix


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_fp8_graph_is_built_strongly_typed(precision, tmp_path):
    thor = platform(board="jetson-agx-thor", release="jetpack-7.1")
    if precision == "fp32":
        out = prepared(tmp_path, fp8(), thor.tensorrt)[1]
    else:
        out = in_low_precision(tmp_path, saved(fp8(), tmp_path / "clean.onnx"), thor, precision)[0]
    assert "--stronglyTyped" in trtexec_line(build_spec(out, thor, BuilderOptions()))
    assert build_engine(out / "model.onnx")


@pytest.mark.parametrize(("capability", "builds"), [("8.6", False), ("8.9", True), ("12.0", True)])
def test_the_check_of_fp8_agrees_with_rtx(capability, builds, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    target = Platform(builder="rtx", tensorrt=None, compute_capability=capability, opset=24)
    text = """g (float[1,16] x) => (float[1,16] y) <float s = {0.1}, float8e4m3fn z = {0}> {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""
    kit = make_kit(tmp_path, target, text=text, opset=19)
    assert ("has no FP8" not in errors(kit / "model.onnx", target)) == builds
    if builds:
        assert (build(kit) / "model.engine").exists()
    else:
        with pytest.raises(EngineryError, match="this GPU has no FP8"):
            build(kit)


def headed(head):
    nodes = f"c = Conv(x, w)  r = Relu(c)  e = Conv(r, v)  {head}"
    return case(
        nodes, IMAGE, "float[batch,1,8,8]", "int64[1] one = {1}", 13, w=(16, 4, 1, 1), v=(4, 16, 1, 1)
    )


TOPK = "y, i = TopK <axis=1> (e, one)"


@pytest.mark.parametrize(
    ("model", "names", "form"),
    [
        (headed(TOPK), {"release": "jetpack-6.2"}, "qdq"),
        (headed("i = ArgMax <axis=1> (e)  y = Cast <to=1> (i)"), {"release": "jetpack-6.1"}, "qdq"),
        (small_detector(), {"release": "jetpack-6.2"}, "qdq"),
        (network(), {"release": "jetpack-6.2"}, "cache"),
        (headed(TOPK), {"tensorrt": "10.7"}, "cache"),
        (headed(TOPK), {"release": "jetpack-6.0"}, "cache"),
    ],
)
def test_a_graph_with_a_topk_gets_qdq_where_a_cache_fails(model, names, form, tmp_path):
    clean = saved(model, tmp_path / "clean.onnx")
    out, record, _ = in_low_precision(tmp_path, clean, platform(**names), "int8")
    operators = {node.op_type for node in load_graph(out / "model.onnx").graph}
    assert record.int8 == form
    assert (out / "calibration.cache").exists() == ("QuantizeLinear" not in operators) == (form == "cache")


@pytest.mark.parametrize(("options", "fix"), [({"int8": "cache"}, "Remove `int8"), ({"dla": 0}, "Use FP16")])
def test_a_cache_that_must_fail_is_refused(options, fix, tmp_path):
    orin = platform(board="jetson-agx-orin", release="jetpack-6.2")
    with pytest.raises(EngineryError, match="fails in checkLinks") as raised:
        in_low_precision(tmp_path, saved(headed(TOPK), tmp_path / "clean.onnx"), orin, "int8", **options)
    assert fix in raised.value.fix
