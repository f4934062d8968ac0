import pytest

from converters.errors import EngineryError
from converters.frontends.inputs import infer_layout, plan_inputs
from converters.graph.interface import Tensor
from converters.settings.source import ExportSettings


def plan(shape, name="x", **keys):
    settings = ExportSettings.model_validate({"source": "m.onnx", **keys})
    return plan_inputs([Tensor(name=name, dtype="float32", shape=shape)], settings)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((1, 3, 8, 8), "float32", "nchw"),
        (("n", "h", "w", 1), "uint8", "nhwc"),
        ((1, 3, 3, 3), "float32", "nchw"),
        ((1, 16, 8, 8), "float32", None),
        ((1, 3, 8, 8), "int64", None),
        ((1, 3, 8), "float32", None),
    ],
)
def test_only_pictures_have_a_layout(shape, dtype, layout):
    assert infer_layout(shape, dtype) == layout


def test_a_probe_never_masks_a_whole_row():
    mask = plan(("?", 3), inputs={"x": {"dtype": "int64"}}, batch=64).probes()[0]["x"]
    assert mask.any(axis=1).all() and not mask.all(axis=1).any()


@pytest.mark.parametrize("given", [[3, 8, 6], [8, 6, 3]])
def test_with_a_new_layout_the_shape_may_be_in_either(given):
    settled = plan(("?", "?", "?", 3), "in:0", inputs={"in": {"shape": given, "layout": "nchw"}}, batch=2)
    assert (settled.native[0].shape, settled.engine[0].shape) == (("batch", 8, 6, 3), ("batch", 3, 8, 6))
    feeds = settled.probes()[0]
    assert settled.to_native(feeds)["in:0"][1, 7, 5, 2] == feeds["in:0"][1, 2, 7, 5]


@pytest.mark.parametrize(
    ("shape", "keys", "message"),
    [
        ((1, 4), {"inputs": {"X": {}}}, "Did you mean 'x'"),
        ((1, 3, 8, 8), {"inputs": {"x": {"shape": [1, 3, 8, 8]}}}, "Leave the batch out: write [3, 8, 8]"),
        ((1, 3, 8, 8), {"inputs": {"x": {"shape": [3, 9, 9]}}}, "the model fixes it at [3, 8, 8]"),
        ((1, 8, 8, 3), {"inputs": {"x": {"shape": [3, 8, 8]}}}, "The model is NHWC. Add `layout: nchw`"),
        ((1, "length"), {}, "axes: {length: "),
        ((1, 4), {"axes": {"length": 4}}, "axes.length is not an axis of any input"),
        ((1, 4), {"axes": {"batch": 4}}, "the model's `batch` key"),
        ((1, 4), {"inputs": {"x": {"layout": "nchw"}}}, "layout is for pictures"),
    ],
)
def test_a_config_that_does_not_fit_the_model_says_how(shape, keys, message):
    with pytest.raises(EngineryError) as raised:
        plan(shape, **keys)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ((1, 3, 10000, 10000), {}),
        ((4096, 3, 224, 224), {}),
        ((1, 3, 224, 224), {"batch": 4096}),
        (("n", 3, "side", "side"), {"axes": {"side": {"opt": 8, "max": 10000}}}),
    ],
)
def test_an_input_past_the_limit_is_refused_before_anything_is_allocated(shape, keys):
    with pytest.raises(EngineryError, match=r"inputs\.x\.shape .* the limit is 268,435,456"):
        plan(shape, **keys)


def test_an_8k_frame_is_within_the_limit_and_a_strip_is_cheap_to_generate():
    assert plan((2, 3, 4320, 7680)).engine[0].shape == (2, 3, 4320, 7680)
    assert plan((1, 3, 2, 200_000)).probe("max", 0)["x"].shape == (1, 3, 2, 200_000)
