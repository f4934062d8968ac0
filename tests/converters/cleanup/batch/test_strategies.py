import shutil

import numpy as np
import pytest

from converters.cleanup.batch import lift
from converters.data.generated import probe
from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from tests.converters.cleanup.case_c import OUTPUTS, write_case_c
from tests.converters.cleanup.graphs import build_engine, clean, write_graph


def model(tmp_path, size, body, **constants):
    return write_graph(
        tmp_path / "m.onnx", f"(float[{size},2,3,4] x) => (float[] y) {{ {body} }}", **constants
    )


CENTRED = "[centre] m = ReduceMean<axes=[0]>(x) d = Sub(x, m) y = Add(d, x)"


def test_the_baked_in_batch_of_a_face_and_person_detector(tmp_path):
    cleaned = clean(write_case_c(tmp_path / "faces.onnx"), batch=2)

    cleaned.assert_each_image_its_own()
    widths = dict(zip(OUTPUTS, (2, 5, 15) * 2, strict=True))
    assert build_engine(cleaned.path) == {name: (-1, 9920, width) for name, width in widths.items()}


@pytest.mark.parametrize("name", ["ultraface_rfb_320.onnx", "ultraface_rfb_320_simplified.onnx"])
def test_real_batch_1_exports(name, corpus, tmp_path):
    cleaned = clean(tmp_path / shutil.copy(corpus / "onnx" / name, tmp_path), batch=2)
    cleaned.assert_each_image_its_own()
    assert build_engine(cleaned.path) == {"scores": (-1, 4420, 2), "boxes": (-1, 4420, 4)}


@pytest.mark.parametrize("size", [1, 3, "n"])
def test_names_the_node_that_mixes_images(size, tmp_path):
    with pytest.raises(EngineryError, match=r"batch of 1\.\.3: ReduceMean node 'centre'.* mixes the images"):
        clean(model(tmp_path, size, CENTRED))


def test_a_dynamic_graph_that_mixes_on_purpose_is_not_reinterpreted(tmp_path):
    body = "f = Flatten(x) t = Transpose(f) [similar] g = MatMul(f, t) y = MatMul(g, f)"
    with pytest.raises(EngineryError, match="MatMul node 'similar' mixes"):
        clean(model(tmp_path, "n", body))


@pytest.mark.parametrize("size", [1, "n"])
def test_at_batch_1_what_cannot_be_batched_stays_fixed(size, tmp_path):
    cleaned = clean(model(tmp_path, size, CENTRED), batch=1)
    assert cleaned.interface.inputs[0].shape == cleaned.shapes["y"] == (1, 2, 3, 4)
    assert "stays fixed at 1: ReduceMean node 'centre'" in cleaned.warnings
    assert cleaned.checks["batch independence"] == "not_run"


def test_at_batch_1_the_graph_still_comes_out_batchable(tmp_path):
    cleaned = clean(model(tmp_path, 1, "y = Reshape(x, s)", s=[-1, 2]), batch=1)
    assert cleaned.shapes["y"] == ("batch", 12, 2)
    assert cleaned.findings.checks[-1].figures["largest_batch"] == 2


def test_a_dynamic_input_on_a_graph_with_a_baked_batch(tmp_path):
    cleaned = clean(model(tmp_path, "n", "[flat] r = Reshape(x, s) y = Softmax(r)", s=[1, -1]))
    cleaned.assert_each_image_its_own()
    assert "declares a dynamic batch" in cleaned.warnings


@pytest.mark.parametrize(
    ("body", "shape"), [("y = Transpose<perm=[1,0,2,3]>(x)", (2, 3, 4)), ("y = Reshape(x, s)", (6, 4))]
)
def test_the_batch_moves_to_the_front_of_a_dynamic_graphs_outputs(body, shape, tmp_path):
    cleaned = clean(model(tmp_path, "n", body, s=[-1, 4]))
    cleaned.assert_each_image_its_own()
    assert build_engine(cleaned.path) == {"y": (-1, *shape)}


def test_a_sound_dynamic_graph_only_gets_static_sizes(tmp_path):
    cleaned = clean(model(tmp_path, "n", "y = Reshape(x, s)", s=[0, -1, 2]))
    assert cleaned.repairs == ["reshapes"]
    assert build_engine(cleaned.path) == {"y": (-1, 12, 2)}


def test_an_export_fixed_at_several_images(tmp_path):
    token = np.ones((3, 1, 4), np.float32)
    cleaned = clean(
        model(tmp_path, 3, "r = Reshape(x, s) y = Concat<axis=1>(t, r)", s=[3, -1, 4], t=token), 5
    )

    feeds = probe(cleaned.interface, "max")
    wanted = Session(cleaned.exported).run({"x": feeds["x"][2:]})["y"]
    np.testing.assert_array_equal(cleaned.run(feeds)["y"][2:], wanted)


def test_a_batch_1_export_with_another_dynamic_axis(tmp_path):
    text = "(float[1,length,4] x) => (float[] y) { r = Reshape(x, s) y = Softmax<axis=1>(r) }"
    source = write_graph(tmp_path / "m.onnx", text, s=[1, -1, 2, 2])
    cleaned = clean(source, export={"axes": {"length": {"min": 2, "max": 7}}})
    cleaned.assert_each_image_its_own()
    assert cleaned.shapes["y"] == ("batch", "length", 2, 2)


def test_the_proof_catches_a_wrong_rule(tmp_path, monkeypatch):
    monkeypatch.setitem(lift.RULES, "Softmax", lambda lifter, node: 0)
    with pytest.raises(EngineryError, match="Softmax node 'over_rows' mixes"):
        clean(model(tmp_path, 1, "r = Reshape(x, s) [over_rows] y = Softmax<axis=0>(r)", s=[-1, 4]))


def test_outputs_that_never_vary_prove_nothing(tmp_path):
    cleaned = clean(model(tmp_path, "n", "y = Max(x, limit)", limit=np.float32(9)))
    assert cleaned.checks["batch independence"] == "not_run"


@pytest.mark.parametrize("size", [1, "n"])
def test_a_branch_on_the_image_is_refused_even_if_probes_never_take_it(size, tmp_path):
    body = """top = ReduceMax<keepdims=0>(x) bright = Greater(top, limit)
        [dim] y = If(bright) <then_branch = a () => (float[] p) { p = Neg(x) },
                              else_branch = b () => (float[] q) { q = Identity(x) }>"""
    with pytest.raises(EngineryError, match="If node 'dim' decides by the image's values"):
        clean(model(tmp_path, size, body, limit=np.float32(50)))


@pytest.mark.parametrize(
    ("body", "node"),
    [
        ("[peak] top = ReduceMax(x) d = Max(top, limit) y = Div(x, d)", "ReduceMax node 'peak'"),
        ("[one] p = Gather(x, zero) d = Max(p, limit) y = Div(x, d)", "Gather node 'one'"),
        ("[one] p = Slice(x, start, end, start) d = Max(p, limit) y = Div(x, d)", "Slice node 'one'"),
    ],
)
def test_mixing_that_no_probe_sets_off_is_found(body, node, tmp_path):
    cleaned = clean(model(tmp_path, "n", body, limit=np.float32(20), zero=np.int64(0), start=[0], end=[1]))

    images = np.float32([90, 1, 40]).reshape(3, 1, 1, 1) * np.ones((2, 3, 4), np.float32)
    np.testing.assert_allclose(cleaned.run({"x": images})["y"][:, 0, 0, 0], [1, 0.05, 1], rtol=1e-6)
    assert f"{node} mixes the images" in cleaned.warnings


def test_picks_that_keep_images_apart_are_no_mixing(tmp_path):
    body = "p = Gather(x, zero) s = Shape(p) c = ConstantOfShape(s) w = Slice(x, start, end) y = Add(w, c)"
    cleaned = clean(model(tmp_path, "n", body, zero=np.int64(0), start=[0], end=[2**31]))
    assert not cleaned.warnings and "batch" not in cleaned.repairs


def test_a_loop_that_one_image_can_prolong_for_all_is_refused(tmp_path):
    body = """[shrink] y = Loop(most, yes, x) <body = b (int64 i, bool go, float[] v) => (bool on, float[] w)
        { w = Mul(v, half) top = ReduceMax<keepdims=0>(w) on = Greater(top, limit) }>"""
    constants = {"most": np.int64(9), "yes": True, "half": np.float32(0.5), "limit": np.float32(50)}
    with pytest.raises(EngineryError, match="Loop node 'shrink' decides by the image's values"):
        clean(model(tmp_path, "n", body, **constants))
