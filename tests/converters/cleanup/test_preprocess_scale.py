import numpy as np
import pytest

from converters.errors import EngineryError
from tests.converters.cleanup.graphs import clean, write_graph

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
IN_PIXELS = "mean: [123.675, 116.28, 103.53], std: [58.395, 57.12, 57.375]"


@pytest.fixture
def source(tmp_path):
    return write_graph(tmp_path / "model.onnx", "(float[1,3,4,4] x) => (float[1,3,4,4] y) {y = Neg(x)}")


@pytest.mark.parametrize(
    ("preprocess", "right"),
    [
        (IMAGENET, IN_PIXELS),
        (IMAGENET | {"fold": True}, IN_PIXELS),
        (IMAGENET | {"mean": [123.675, 116.28, 103.53]}, IN_PIXELS),
        (IMAGENET | {"std": [58.395, 57.12, 57.375]}, IN_PIXELS),
        ({"mean": 0.5, "std": 0.5}, "mean: 127.5, std: 127.5"),
        ({"mean": 0.5}, "mean: 127.5, std: 255"),
        ({"mean": 0.5, "std": 255}, "mean: 127.5, std: 255"),
        ({"std": 1 / 255}, "mean: 0, std: 255"),
        ({"mean": 127.5, "std": 0.0078125}, "mean: 127.5, std: 128"),
    ],
)
def test_numbers_for_another_scale_are_refused_with_the_right_ones(source, preprocess, right):
    with pytest.raises(EngineryError, match=r"pixels of 0\.\.255") as caught:
        clean(source, preprocess=preprocess)
    assert f"Write `{right}`" in caught.value.fix


@pytest.mark.parametrize("preprocess", [{}, {"std": 255}, {"mean": [104, 117, 123]}])
def test_numbers_for_pixels_are_kept(source, preprocess):
    settled = clean(source, preprocess=preprocess).interface.inputs[0].preprocess
    assert settled.std == (preprocess.get("std", 1),)


def test_an_engine_that_takes_0_to_1_can_fold_a_pytorch_recipe(source):
    inputs = {"inputs": {"x": {"range": [0, 1]}}}
    cleaned = clean(source, export=inputs, preprocess={"mean": 0.5, "std": 0.25, "fold": True})
    assert (cleaned.run({"x": np.ones((1, 3, 4, 4), "f4")})["y"] == -2).all()
    left = cleaned.interface.inputs[0].preprocess
    assert (left.mean, left.std) == ((0,), (255,))
