import numpy as np
import onnx
import pytest

from converters.data.generated import probe
from converters.errors import EngineryError
from converters.graph import files as graphs
from tests.converters.cleanup.graphs import build_engine
from tests.converters.exports import export
from tests.converters.onnx.models import write_cnn, write_model

SIZED = {"inputs": {"x": {"shape": [3, 8, 6]}}}


def test_open_axes_take_the_configs_sizes_and_the_outputs_follow(tmp_path):
    write_cnn(tmp_path / "m.onnx")
    exported = export(tmp_path, "m.onnx", **SIZED)
    assert exported.shapes == {"x": ("batch", 3, 8, 6), "y": ("batch", 8, 6, 4)}
    assert exported.interface.inputs[0].layout == "nchw"
    assert exported.interface.layers == {"first": "c", "last": "y"}
    assert exported.parity.status == "passed"
    dynamic = export(tmp_path, "m.onnx", axes={"H": {"min": 4, "max": 9}, "W": 5})
    assert (dynamic.shapes["x"], dynamic.parity.status) == (("batch", 3, "H", "W"), "passed")


def test_shapes_from_before_an_edit_of_the_input_are_dropped(tmp_path):
    text = "g (float[?, 4] x) => (float[1, 4] y) <float[1, 4] r> { r = Relu(x)  y = Neg(r) }"
    write_model(tmp_path / "m.onnx", text)
    model = onnx.load(tmp_path / "m.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    onnx.save(model, tmp_path / "m.onnx")
    assert export(tmp_path, "m.onnx", batch=3).shapes == {"x": ("batch", 4), "y": ("batch", 4)}


def test_the_engine_may_take_another_layout_and_type(tmp_path):
    write_cnn(tmp_path / "m.onnx")
    plain = export(tmp_path, "m.onnx", **SIZED)
    adapted = export(
        tmp_path, "m.onnx", inputs={"x": {"shape": [8, 6, 3], "layout": "nhwc", "dtype": "uint8"}}
    )
    pixels = probe(adapted.interface)["x"]
    assert (pixels.dtype, pixels.shape) == (np.uint8, (1, 8, 6, 3))
    expected = plain.run({"x": pixels.transpose(0, 3, 1, 2).astype(np.float32)})["y"]
    np.testing.assert_allclose(adapted.run({"x": pixels})["y"], expected, rtol=1e-5)


def test_outputs_may_be_tensors_or_nodes_and_what_they_do_not_need_goes(tmp_path):
    text = "g (float[N, 4] a, float[N, K] b) => (float[N, 4] y) {[rect] r=Relu(a) n=Neg(r) y=Add(n,b)}"
    write_model(tmp_path / "m.onnx", text)
    exported = export(tmp_path, "m.onnx", outputs=["n:0", "rect"])
    assert exported.shapes == dict.fromkeys(("a", "n", "rect"), ("batch", 4))
    assert exported.parity.status == "passed"
    with pytest.raises(EngineryError, match=r"(?s)no tensor 'rectt'. Its own outputs are y.*mean 'rect'"):
        export(tmp_path, "m.onnx", outputs=["rectt"])


def test_weights_that_are_listed_as_inputs_are_not_inputs(tmp_path):
    write_model(
        tmp_path / "m.onnx", "g (float[1, 4] x, float[4] w) => (float[1, 4] y) { y = Add(x, w) }", 9, w=(4,)
    )
    assert list(export(tmp_path, "m.onnx").shapes) == ["x", "y"]


@pytest.mark.parametrize("large", [False, True])
def test_external_data_passes_through_and_builds(tmp_path, monkeypatch, large):
    if large:
        monkeypatch.setattr(graphs, "EXTERNAL_DATA_FROM", 1)
    write_cnn(tmp_path / "m.onnx", external=True)
    exported = export(tmp_path, "m.onnx", **SIZED)
    (tmp_path / "weights.bin").unlink()
    assert exported.graph.with_name("exported.onnx.data").exists() == large
    assert exported.parity.status == "passed"
    assert build_engine(exported.graph) == {"y": (-1, 8, 6, 4)}


@pytest.mark.parametrize(
    ("node", "reason"), [("MyPlugin(x)", "MyPlugin"), ("RandomUniformLike(x)", "other numbers on every run")]
)
def test_parity_is_not_claimed_for_a_graph_that_cannot_be_compared(tmp_path, node, reason):
    write_model(tmp_path / "m.onnx", f"g (float[N, 4] x) => (float[N, 4] y) {{ y = {node} }}")
    exported = export(tmp_path, "m.onnx")
    assert exported.parity.status == "not_run" and reason in exported.parity.detail
    assert str(tmp_path) not in exported.parity.detail
    assert exported.shapes["y"] == ("batch", 4)


def test_a_batch_baked_in_behind_a_dynamic_input_is_left_for_cleanup(tmp_path):
    text = "g (float[N, 4] x) => (float[1, 2, 2] y) <int64[3] s = {1, 2, 2}> { y = Reshape(x, s) }"
    write_model(tmp_path / "m.onnx", text)
    exported = export(tmp_path, "m.onnx", batch={"min": 1, "max": 2})
    assert exported.parity.status == "passed" and "not at the largest" in exported.findings.warnings[0]


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("m.onnx", lambda data: data[: len(data) // 2], "'m.onnx' is truncated"),
        ("m.onnx", lambda data: data[:-6], "truncated .* before it names its opset"),
        ("m.onnx", lambda data: b"not a model at all", "is not an ONNX model"),
        ("m.onnx", lambda data: data.replace(b"\x12\x01c", b"\x12\x01d"), "node 'last' needs the tensor 'c'"),
        ("m.onnx", lambda data: data.replace(b"\x0a\x01x\x0a\x01w", b"\x0a\x01y\x0a\x01w"), "has a cycle"),
        (
            "m.onnx",
            lambda data: data.replace(b"weights.bin", b"another.bin"),
            "'another.bin', which is not beside",
        ),
        ("m.onnx", lambda data: data.replace(b"weights.bin", b"../ghts.bin"), "outside its own folder"),
        ("weights.bin", lambda data: data[:100], "'weights.bin' is truncated at 100 bytes"),
        ("weights.bin", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_model_is_named(tmp_path, file, damage, cause):
    write_cnn(tmp_path / "m.onnx", external=True)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(EngineryError, match=cause):
        export(tmp_path, "m.onnx", **SIZED)


def moved(file, to, link="symlink_to"):
    to.parent.mkdir(parents=True, exist_ok=True)
    getattr(file, link)(file.rename(to))


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("link", "graph", "weights"),
    [
        ("symlink_to", "blobs/" + "a" * 40, "blobs/" + "b" * 64),
        ("symlink_to", None, "cache/files/md5/0c/" + "d" * 30),
        ("symlink_to", "real/m.onnx", "real/weights.bin"),
        ("hardlink_to", None, "copy.bin"),
    ],
    ids=["hub", "dvc", "both-linked", "hard"],
)
def test_linked_external_data_exports_as_plain_files_do(tmp_path, monkeypatch, link, graph, weights, large):
    if large:
        monkeypatch.setattr(graphs, "EXTERNAL_DATA_FROM", 1)
    (tmp_path / "model").mkdir()
    path = write_model(
        tmp_path / "model" / "m.onnx",
        "g (float[N, 99] x) => (float[N, 99] y) { a = Mul(x, w)  y = Add(a, c) }",
        w=(99,),
    )
    model, shift = onnx.load(path), onnx.numpy_helper.from_array(np.arange(99, dtype="f"), "c")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=shift))
    keys = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **keys)
    plain = export(tmp_path, "model/m.onnx")
    moved(path.with_name("weights.bin"), tmp_path / weights, link)
    if graph:
        moved(path, tmp_path / graph)
    linked = export(tmp_path, "model/m.onnx")
    assert plain.parity.status == linked.parity.status == "passed"
    written = [{f.name: f.read_bytes() for f in each.graph.parent.iterdir()} for each in (plain, linked)]
    assert written[0] == written[1]


def test_a_link_to_an_unrelated_or_absent_file_is_refused(tmp_path):
    (tmp_path / "model").mkdir()
    weights = write_cnn(tmp_path / "model" / "m.onnx", external=True).with_name("weights.bin")
    moved(weights, tmp_path / "notes.txt")
    with pytest.raises(EngineryError, match=r"notes.txt', which is neither with the model nor in a cache"):
        export(tmp_path, "model/m.onnx", **SIZED)
    (tmp_path / "notes.txt").unlink()
    with pytest.raises(EngineryError, match="a link to a file that is not there"):
        export(tmp_path, "model/m.onnx", **SIZED)


def test_a_key_of_another_framework_is_refused(tmp_path):
    write_cnn(tmp_path / "m.onnx")
    with pytest.raises(EngineryError, match=r"source\.signature does not apply"):
        export(tmp_path, {"path": "m.onnx", "signature": "serve"}, **SIZED)
