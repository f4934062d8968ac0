"""Models in float16, and those of ONNX Runtime's quantizers, come back to float32."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16

from converters.cleanup.widening import dequantizer, float16
from converters.cleanup.widening.grid import Grid
from converters.data.generated import probe
from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from converters.graph.editing import constant_of
from tests.converters.cleanup.graphs import build_engine, clean, write_graph

NETWORK = """(float[1,3,12,12] x) => (float[1,5] y, float[1,8,6,6] map) {
    a = Conv <pads=[1,1,1,1]> (x, w, b)  r = Relu(a)
    p = MaxPool <kernel_shape=[2,2], strides=[2,2]> (r)
    c = Conv <group=4, pads=[1,1,1,1]> (p, dw, db)  h = Clip(c, low, high)
    s = Sigmoid(h)  m = Mul(h, s)  e = Add(m, p)  l = LeakyRelu <alpha=0.1> (e)
    j = Concat <axis=1> (l, p)  q = Pad(j, pads)  v = AveragePool <kernel_shape=[3,3]> (q)
    u = Resize <mode="linear"> (v, , twice)  map = AveragePool <kernel_shape=[2,2], strides=[2,2]> (u)
    g = GlobalAveragePool(map)  f = Flatten(g)  t = MatMul(f, mw)  k = Gemm <transB=1> (t, gw, gb)
    y = Softmax(k) }"""
WEIGHTS = {
    "w": (4, 3, 3, 3),
    "b": (4,),
    "dw": (4, 1, 3, 3),
    "db": (4,),
    "mw": (8, 6),
    "gw": (5, 6),
    "gb": (5,),
    "low": np.float32(-0.7),
    "high": np.float32(1.3),
    "pads": [0, 0, 1, 1] * 2,
    "twice": np.float32([1, 1, 2, 2]),
}
U8, S8 = QuantType.QUInt8, QuantType.QInt8


class Pictures(quantization.CalibrationDataReader):
    def __init__(self, interface):
        self.feeds = (probe(interface, "min", seed=seed) for seed in range(40, 60))

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return clean(write_graph(tmp_path_factory.mktemp("float") / "m.onnx", NETWORK, **WEIGHTS), batch=1)


def static(original, folder, form=QuantFormat.QDQ, activations=U8, **options):
    path = folder / "quantized.onnx"
    pictures = Pictures(original.interface)
    quantization.quantize_static(
        original.exported, path, pictures, form, activation_type=activations, **options
    )
    return path


def dynamic(source, folder, **options):
    quantization.quantize_dynamic(source, folder / "quantized.onnx", **options)
    return folder / "quantized.onnx"


def assert_float_again(cleaned, original, name="dequantize", error=0.04):
    assert cleaned.checks[name] == cleaned.checks["batch independence"] == "passed"
    assert not [kind for kind in cleaned.ops if kind.startswith(("Q", "Deq", "Dynamic", "Round", "Cast"))]
    for node in cleaned.model.graph:
        if node.op_type in ("Conv", "Gemm"):
            assert constant_of(node.inputs[1]).dtype == np.float32
    feeds = probe(original.interface, "min", seed=45)
    results = cleaned.run(feeds)
    for output, wanted in original.run(feeds).items():
        np.testing.assert_allclose(results[output], wanted, atol=error * np.abs(wanted).max())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activations": S8, "per_channel": True},
        {"weight_type": U8, "extra_options": {"AddQDQPairToWeight": True}},
        {"activations": QuantType.QUInt16, "extra_options": {"UseQDQContribOps": True}},
        {"form": QuantFormat.QOperator, "per_channel": True},
        {"form": QuantFormat.QOperator, "weight_type": U8},
        {"form": QuantFormat.QOperator, "activations": S8},
    ],
    ids=str,
)
def test_a_calibrated_model_computes_what_its_float_model_did(options, original, tmp_path):
    path = static(original, tmp_path, **options)
    assert {"Relu", "Clip"}.isdisjoint(node.op_type for node in onnx.load(path).graph.node)
    assert_float_again(clean(path), original)


def test_a_dynamically_quantized_model_has_its_own_layers_again(original, tmp_path):
    cleaned = clean(dynamic(original.exported, tmp_path, weight_type=U8))
    assert_float_again(cleaned, original)
    assert cleaned.ops.count("Mul") == 1 and not cleaned.warnings
    assert "quantized for a CPU" in cleaned.findings.repairs[0].detail
    assert build_engine(cleaned.path)


@pytest.mark.parametrize("fused", [False, True])
def test_products_and_an_lstm_are_float_again(fused, tmp_path):
    text = """(float[1,6,16] x) => (float[1,6,6] y, float[1,6,8] z, float[1,6,8] n) {
        q = MatMul(x, u)  k = MatMul(x, v)  t = Transpose <perm=[0,2,1]> (k)  y = MatMul(q, t)
        p = MatMul(q, w)  z = Add(p, b)  r = Relu(z)  e = MatMul(r, w)  s = Transpose <perm=[1,0,2]> (e)
        o = LSTM <hidden_size=4, direction="bidirectional"> (s, lw, lr)  n = Reshape(o, rows) }"""
    weights = {"u": (16, 8), "v": (16, 8), "w": (8, 8), "b": (8,), "lw": (2, 16, 8), "lr": (2, 16, 4)}
    source = write_graph(tmp_path / "m.onnx", text, rows=[1, 6, 8], **weights)
    path = dynamic(source, tmp_path, per_channel=fused, extra_options={"MatMulConstBOnly": fused})
    if fused:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        onnxruntime.InferenceSession(path, options)
        path = tmp_path / "fused.onnx"
        kinds = {node.op_type for node in onnx.load(path).graph.node}
        assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat", "DynamicQuantizeLSTM"} <= kinds
    cleaned, original = clean(path, batch=1), clean(source, batch=1)
    feeds = probe(original.interface, "min", seed=45)
    assert cleaned.checks["dequantize"] == "passed" and "LSTM" in cleaned.ops and "Round" not in cleaned.ops
    for name, wanted in original.run(feeds).items():
        np.testing.assert_allclose(cleaned.run(feeds)[name], wanted, atol=0.1 * np.abs(wanted).max())


@pytest.mark.parametrize("zero", [[], [np.arange(8, dtype=np.uint8) * 31]])
def test_weights_of_four_bits_are_unpacked(zero, tmp_path):
    text = f"""(float[1,24] x) => (float[1,8] y) {{
        y = com.microsoft.MatMulNBits <K=24, N=8, bits=4, block_size=16> (x, w, s{", z" * len(zero)}) }}"""
    packed = np.random.default_rng(0).integers(0, 256, (8, 2, 8), np.uint8)
    path = write_graph(tmp_path / "m.onnx", text, w=packed, s=(16,), **dict(zip("z", zero, strict=False)))
    model = onnx.load(path)
    model.opset_import[1].domain = "com.microsoft"
    onnx.save(model, path)
    cleaned = clean(path)
    assert cleaned.ops == ["MatMul"]
    cleaned.assert_each_image_its_own()


def test_quantized_inputs_and_outputs_keep_their_type_and_levels(tmp_path):
    text = """(uint8[1,16] x) => (uint8[1,4] y) { y = QLinearMatMul(x, s, z, w, s, z, t, z) }"""
    weights = np.random.default_rng(0).integers(0, 256, (16, 4), np.uint8)
    given = {"w": weights, "s": np.float32(0.01), "t": np.float32(0.03), "z": np.uint8(120)}
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, **given))
    cleaned.assert_each_image_its_own()
    assert "MatMul" in cleaned.ops and build_engine(cleaned.path)


def test_symmetric_qdq_stays(original, tmp_path):
    path = static(original, tmp_path, activations=S8, extra_options={"ActivationSymmetric": True})
    model = onnx.load(path)
    for tensor in model.graph.initializer:  # the quantizer gives Softmax an offset whatever it is asked
        if tensor.name == "y_zero_point":
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.int8(0), tensor.name))
    onnx.save(model, path)
    cleaned = clean(path)
    assert "dequantize" not in cleaned.repairs and "QuantizeLinear" in cleaned.ops


@pytest.mark.parametrize("fault", ["lost activation", "scale off by a hundredth", "dynamic"])
def test_a_small_fault_fails_the_proof(fault, original, tmp_path, monkeypatch):
    path = dynamic(original.exported, tmp_path) if fault == "dynamic" else static(original, tmp_path)
    if fault == "lost activation":
        monkeypatch.setattr(dequantizer, "saturated", lambda build, x, *_: (build.op("Identity", x), 0.0))
    else:
        real, by = Grid.real, np.float32(1.002 if fault == "dynamic" else 1.01)

        def scaled(grid, levels):
            return real(
                replace(grid, scale=grid.scale * by) if levels.shape == (4, 1, 3, 3) else grid, levels
            )

        monkeypatch.setattr(Grid, "real", scaled)
    with pytest.raises(EngineryError, match=r"'dequantize' failed.*differs by"):
        clean(path)


def halved(original, folder, **options):
    onnx.save(convert_float_to_float16(onnx.load(original.exported), **options), folder / "half.onnx")
    return folder / "half.onnx"


def test_a_float16_model_computes_in_float32(original, tmp_path):
    assert_float_again(clean(halved(original, tmp_path, keep_io_types=True)), original, "float16", 0.005)


def test_float16_inputs_and_outputs_keep_their_type(original, tmp_path):
    cleaned = clean(halved(original, tmp_path))
    assert {spec.dtype for spec in (*cleaned.interface.inputs, *cleaned.interface.outputs)} == {"float16"}
    assert cleaned.ops.count("Cast") == 3
    feeds = probe(cleaned.interface, "min", seed=45)
    np.testing.assert_allclose(cleaned.run(feeds)["y"], Session(cleaned.exported).run(feeds)["y"], atol=5e-3)


def test_a_weight_that_changes_as_it_is_widened_fails_the_proof(original, tmp_path, monkeypatch):
    path, widen = halved(original, tmp_path), float16.widen_inside

    def spoiled(model, dtype):
        widen(model, dtype)
        weights = model.graph.initializers["dw"]
        weights.const_value = type(weights.const_value)(constant_of(weights) * np.float32(1.02), name="dw")

    monkeypatch.setattr(float16, "widen_inside", spoiled)
    with pytest.raises(EngineryError, match="'float16' failed"):
        clean(path)
