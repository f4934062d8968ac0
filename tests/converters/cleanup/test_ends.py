"""Dead outputs, and what the inputs record of preprocessing."""

import numpy as np
import pytest

from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from tests.converters.cleanup.graphs import build_engine, clean, write_graph

DEAD = """(float[1,4] x, float[1,2] unread) => (float[] y, float[] priors, float[] nothing) {
    y = Relu(x) priors = Neg(p) nothing = Slice(x, zero, zero, one)
}"""
IMAGENET = {"mean": [123.7, 116.3, 103.5], "std": [58.4, 57.1, 57.4]}


def picture(tmp_path, shape="1,3,6,6", dtype="float"):
    text = f"({dtype}[{shape}] x) => (float[] y) {{ f = Cast<to=1>(x) y = Conv<pads=[1,1,1,1]>(f, w) }}"
    return write_graph(tmp_path / "m.onnx", text, w=(2, int(shape.split(",")[1]), 3, 3))


def test_dead_ends_are_dropped_unless_asked_for(tmp_path):
    source = write_graph(tmp_path / "m.onnx", DEAD, p=(5, 4), zero=[0], one=[1])
    cleaned = clean(source)
    assert (list(cleaned.shapes), [spec.name for spec in cleaned.interface.inputs]) == (["y"], ["x"])
    assert "'priors' was dropped" in cleaned.warnings

    kept = clean(source, export={"outputs": ["y", "priors"]}, outputs=["y", "priors"])
    assert kept.shapes["priors"] == ("batch", 5, 4)
    kept.assert_each_image_its_own()


@pytest.mark.parametrize("shape", ["1,3,6,6", "1,6,6,3"])
def test_folding_takes_pixels(shape, tmp_path):
    cleaned = clean(picture(tmp_path, shape), preprocess=IMAGENET | {"fold": True, "color": "bgr"})

    recorded = cleaned.interface.inputs[0].preprocess
    assert (recorded.mean, recorded.std, recorded.color) == ((0,), (1,), "bgr")
    pixels = np.random.default_rng(0).integers(0, 256, (1, *cleaned.interface.inputs[0].shape[1:]))
    mean, std = (np.reshape(IMAGENET[key], (3, 1, 1) if shape == "1,3,6,6" else 3) for key in IMAGENET)
    wanted = Session(cleaned.exported).run({"x": np.float32((pixels - mean) / std)})["y"]
    np.testing.assert_allclose(cleaned.run({"x": np.float32(pixels)})["y"], wanted, atol=1e-4)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_float_model_takes_uint8_pixels_once_folded(layout, tmp_path):
    source, export = picture(tmp_path), {"inputs": {"x": {"dtype": "uint8", "layout": layout}}}
    cleaned = clean(source, export=export, preprocess=IMAGENET | {"fold": True})

    pixels = np.random.default_rng(0).integers(0, 256, (1, 6, 6, 3), np.uint8)
    normalised = np.float32((pixels - IMAGENET["mean"]) / IMAGENET["std"]).transpose(0, 3, 1, 2)
    got = cleaned.run({"x": pixels if layout == "nhwc" else pixels.transpose(0, 3, 1, 2)})["y"]
    np.testing.assert_allclose(got, Session(source).run({"x": normalised})["y"], atol=1e-4)
    assert (cleaned.interface.inputs[0].dtype, cleaned.checks["preprocess.fold"]) == ("uint8", "passed")
    assert build_engine(cleaned.path)
    with pytest.raises(EngineryError, match="add `fold: true`"):
        clean(source, export=export, preprocess=IMAGENET)


def test_a_model_that_was_made_for_uint8_is_not_normalised_again(tmp_path):
    with pytest.raises(EngineryError, match="takes plain pixels"):
        clean(picture(tmp_path, dtype="uint8"), preprocess=IMAGENET | {"fold": True})


def test_what_is_recorded_without_folding(tmp_path):
    def recorded(source, **settings):
        return clean(source, **settings).interface.inputs[0].preprocess

    assert recorded(picture(tmp_path)) is None
    assert recorded(picture(tmp_path), preprocess=IMAGENET).std == tuple(IMAGENET["std"])
    assert recorded(picture(tmp_path, "1,1,6,6"), preprocess={}).color == "gray"
    assert recorded(picture(tmp_path, dtype="uint8")).color == "rgb"


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ("1,1,6,6", "float", "describes 3 channels, but input 'x' has 1"),
        ("1,3,6,6", "uint8", "takes plain pixels"),
        ("1,5,6,6", "float", "the model takes none"),
    ],
)
def test_preprocessing_that_does_not_fit_is_refused(shape, dtype, message, tmp_path):
    with pytest.raises(EngineryError, match=message):
        clean(picture(tmp_path, shape, dtype), preprocess=IMAGENET)


@pytest.mark.parametrize("threshold", [-5, 5])
def test_a_size_that_is_counted_from_the_image_is_not_taken_from_probes(threshold, tmp_path):
    text = """(float[1,6] x) => (float[] y, float[] best) {
        best, i = TopK(x, k) g = Greater(best, threshold) c = Cast<to=7>(g)
        n = ReduceSum<keepdims=0>(c, one) head = Slice(best, zero, n, one) y = Softmax<axis=1>(head)
    }"""
    source = write_graph(tmp_path / "m.onnx", text, k=[4], threshold=np.float32(threshold), one=[1], zero=[0])
    assert clean(source, batch=1).shapes["y"][1] == "y_axis1"
