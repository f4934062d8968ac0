import subprocess
import sys

import numpy as np

from converters.cleanup.passes import simplify
from converters.data.generated import probe
from converters.evaluate.runtime import Session
from converters.graph.files import load_graph
from tests.converters.cleanup.graphs import clean, write_graph

BLOCK = """(float[n,3,8,8] x) => (float[] y) {
    [pad] p = Pad(x, pads) [conv] c = Conv(p, w) [bn] b = BatchNormalization(c, g, g, g, v)
    [drop] d = Dropout(b) [relu] r = Relu(d) [again] r2 = Relu(d) [sum] y = Add(r, r2)
}"""
WEIGHTS = {"pads": [0, 0, 1, 1] * 2, "w": (4, 3, 3, 3), "g": (4,), "v": np.ones(4, np.float32)}


def every_tensor(path, feeds):
    model = load_graph(path)
    model.graph.outputs[:] = [node.outputs[0] for node in model.graph]
    return Session(model, optimize=False).run(feeds)


def test_names_keep_their_values_and_fused_layers_point_at_the_fused_tensor(tmp_path):
    cleaned = clean(write_graph(tmp_path / "m.onnx", BLOCK, **WEIGHTS))

    assert cleaned.ops == ["Conv", "Relu", "Add"]
    layers = cleaned.interface.layers
    assert [layers[name] for name in ("pad", "conv", "bn", "drop")] == ["b"] * 4
    assert layers["relu"] == layers["again"] != layers["sum"]
    feeds = probe(cleaned.interface)
    before = every_tensor(cleaned.exported, feeds)
    for name, values in every_tensor(cleaned.path, feeds).items():
        np.testing.assert_allclose(values, before[name], atol=1e-5)


def test_brings_in_no_operator_that_an_old_release_lacks(tmp_path):
    text = """(float[n,5,8] x) => (float[] y) {
        m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) q = Pow(d, two) v = ReduceMean<axes=[-1]>(q)
        e = Add(v, eps)
        s = Sqrt(e) u = Div(d, s) k = Mul(u, g) l = Add(k, g) p = MatMul(l, w) h = Add(p, g)
        a = Div(h, root) f = Erf(a) o = Add(f, one) t = Mul(h, o) y = Mul(t, half)
    }"""
    numbers = {"two": 2, "eps": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5}
    constants = {name: np.float32(number) for name, number in numbers.items()}
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, opset=17, g=(8,), w=(8, 8), **constants))
    assert not {"LayerNormalization", "Gelu", "Gemm"} & set(cleaned.ops)


def test_a_small_graph_stays_small(tmp_path):
    text = """(float[1,1024,1] x) => (float[] y) {
        c = Unsqueeze(r, one) m = Sub(r, c) a = Abs(m) y = MatMul(a, x)
    }"""
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, r=(1024,), one=[1]))
    cleaned.assert_each_image_its_own()
    assert cleaned.path.stat().st_size < 50_000


def test_a_fusion_that_changes_the_result_is_dropped(tmp_path, monkeypatch):
    real = simplify._run_onnxsim

    def faulty(state, fuse, shielded):
        model = real(state, fuse, shielded)
        model.graph[-1].op_type = "Sub" if fuse else "Add"
        return model

    monkeypatch.setattr(simplify, "_run_onnxsim", faulty)
    cleaned = clean(write_graph(tmp_path / "m.onnx", BLOCK, **WEIGHTS))
    cleaned.assert_each_image_its_own()
    assert "only folded constants" in cleaned.warnings


def test_the_weights_of_a_large_model_never_go_through_onnxsim(tmp_path, monkeypatch):
    monkeypatch.setattr("converters.graph.files.EXTERNAL_DATA_FROM", 1000)
    monkeypatch.setattr(simplify, "EXTERNAL_DATA_FROM", 1000)
    text = "(float[1,300] x) => (float[] y) { i = Identity(x) t = Transpose(w) y = MatMul(i, t) }"
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, w=(300, 300)))

    assert cleaned.ops == ["Transpose", "MatMul"]
    assert cleaned.path.with_name("clean.onnx.data").exists()
    cleaned.assert_each_image_its_own()


def test_another_process_writes_the_same_bytes_and_imports_no_framework(tmp_path):
    text = BLOCK.replace("[n,", "[1,").replace(
        "[sum] y = Add(r, r2)", "a = Add(r, r2) y = Flatten<axis=3>(a)"
    )
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, **WEIGHTS))
    script = (
        "import sys, pathlib; from converters.cleanup.stage import *;"
        "found = clean_model(pathlib.Path(sys.argv[1]), CleanSettings(), pathlib.Path(sys.argv[2]));"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, cleaned.exported, tmp_path], check=True)
    for name in ("clean.onnx", "clean.json"):
        assert (tmp_path / name).read_bytes() == cleaned.path.with_name(name).read_bytes()


def test_an_idle_reshape_of_the_input_does_not_rename_the_batch(tmp_path):
    text = """(float[n,1,8,8] x) => (float[] y) <int64[4] same = {-1,1,8,8}> {
        r = Reshape(x, same) c = Conv(r, w) y = Relu(c)
    }"""
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, w=(2, 1, 3, 3)))

    assert cleaned.ops == ["Conv", "Relu"]
    cleaned.assert_each_image_its_own()
