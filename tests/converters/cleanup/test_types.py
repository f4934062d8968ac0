import numpy as np
import onnx_ir as ir
import pytest

from tests.converters.cleanup.graphs import build_engine, clean, write_graph


@pytest.mark.parametrize(
    "body",
    [
        "u = Transpose<perm=[0,3,1,2]>(x)",
        "a = Add(x, k) s = Sub(k, a) m = Mul(s, x) d = Div(m, k) u = Mod(a, k)  ",
        "a = Sub(k, x) m = Mul(a, x) u = Div(m, k)",
        "u = Resize(x, , twice)",
        'u = Resize<mode="linear">(x, , twice)',
        "f = Cast<to=1>(x) h = Mul(f, part) u = Cast<to=2>(h)",
    ],
)
def test_uint8_stays_only_at_the_input(body, tmp_path):
    text = f"(uint8[n,4,4,3] x) => (float[] y) {{ {body} y = Cast<to=1>(u) }}"
    constants = {"k": np.uint8(200), "twice": np.float32([1, 2, 2, 1]), "part": np.float32(0.7)}
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, opset=14, **constants))

    cleaned.assert_each_image_its_own()
    assert "uint8" in cleaned.repairs
    assert not [node for node in cleaned.model.graph if node.outputs[0].dtype == ir.DataType.UINT8]
    assert build_engine(cleaned.path)


def test_quantized_tensors_keep_their_type(tmp_path):
    text = """(float[n,2,4] x) => (float[] y) {
        q = QuantizeLinear(x, scale, zero) t = Transpose<perm=[0,2,1]>(q) y = DequantizeLinear(t, scale, zero)
    }"""
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, scale=np.float32(0.01), zero=np.int8(0)))
    assert cleaned.ops == ["QuantizeLinear", "Transpose", "DequantizeLinear"]


def test_float64_becomes_float32(tmp_path):
    text = """(double[n,4] x) => (double[] y) {
        f = Cast<to=1>(x) d = Cast<to=11>(f) m = Mul(d, w) y = Max(m, low)
    }"""
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, w=np.arange(4.0), low=np.float64(-1e300)))

    assert [tensor.dtype for tensor in (*cleaned.interface.inputs, *cleaned.interface.outputs)] == [
        "float32"
    ] * 2
    assert cleaned.checks["float64"] == "passed"
    np.testing.assert_array_equal(cleaned.run({"x": np.ones((1, 4), np.float32)})["y"], [[0, 1, 2, 3]])
    assert build_engine(cleaned.path)


def test_a_float64_graph_that_cannot_run_is_checked_from_then_on(tmp_path):
    text = "(double[1,1,4,4] x) => (double[] y) { y = Conv(x, w) }"
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, w=np.ones((1, 1, 2, 2))))
    assert (cleaned.checks["float64"], cleaned.checks["batch independence"]) == ("not_run", "passed")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_an_old_opset_keeps_its_upsampling(mode, tmp_path):
    text = f'(float[1,2,4,4] x, float[4] s) => (float[] y) {{ y = Upsample<mode="{mode}">(x, s) }}'
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, opset=9, ir_version=3, s=np.float32([1, 1, 3, 3])))
    cleaned.assert_each_image_its_own()
    assert cleaned.model.opset_imports[""] == 11
    assert [spec.name for spec in cleaned.interface.inputs] == ["x"]


def test_a_list_of_float64_tensors(tmp_path):
    text = """(float[1,3,4] x) => (float[] y) {
        d = Cast<to=11>(x) s = SplitToSequence<axis=1>(d) a = SequenceAt(s, i) y = Cast<to=1>(a)
    }"""
    clean(write_graph(tmp_path / "m.onnx", text, i=np.int64(1))).assert_each_image_its_own()
