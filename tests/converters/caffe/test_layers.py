import numpy as np
import pytest

from converters.caffe.pycaffe import as_detections
from converters.evaluate.compare import compare
from converters.heads.table import head_of
from tests.converters.caffe.cases import BVLC, FLAT, FORKS, X, conv, pool, ssd
from tests.converters.caffe.networks import SOURCE, data, layer, write_network
from tests.converters.caffe.record import TRUTHS
from tests.converters.exports import export


def truth(case):
    with np.load(TRUTHS) as arrays:
        return {key.split("/", 1)[1]: arrays[key] for key in arrays if key.startswith(f"{case}/")}


def converted(folder, text, **keys):
    inputs = write_network(folder, text)
    return export(folder, SOURCE, **keys), inputs


def result(folder, text):
    exported, inputs = converted(folder, text)
    return inputs["data"], exported.run(inputs)["out"]


@pytest.mark.parametrize("case", BVLC)
def test_layer_matches_bvlc_caffe(tmp_path, case):
    exported, inputs = converted(tmp_path, BVLC[case])
    expected, actual = truth(case), exported.run(inputs)
    assert set(actual) == set(expected)
    check = compare(case, [(expected, actual)], tolerance=1e-5)
    assert check.status == "passed", check.detail
    for output in exported.interface.outputs:
        sizes = zip(output.shape, actual[output.name].shape, strict=True)
        assert all(stated == real for stated, real in sizes if isinstance(stated, int))


@pytest.mark.parametrize("case", FORKS)
def test_fork_layer_matches_opencv(tmp_path, case):
    exported, inputs = converted(tmp_path, FORKS[case])
    (expected,) = truth(case).values()
    actual = exported.run(inputs)
    if head_of(exported.interface.output_names).selects:
        wanted = as_detections(expected, 1, 25)
        assert wanted["num_detections"][0] > 5
    else:
        wanted = dict.fromkeys(actual, expected)
    check = compare(case, [(wanted, actual)], tolerance=1e-5)
    assert check.status == "passed", check.detail


def test_round_mode_floor_is_ceil_mode_false(tmp_path):
    _, out = result(tmp_path, X + pool("kernel_size: 3 stride: 2 round_mode: FLOOR"))
    np.testing.assert_array_equal(out, truth("ceil_mode")["out"])


@pytest.mark.parametrize("kind", ["ConvolutionDepthwise", "DepthwiseConvolution"])
def test_depthwise_needs_no_group(tmp_path, kind):
    _, out = result(tmp_path, X + conv("num_output: 4 kernel_size: 3 pad: 1", kind))
    np.testing.assert_allclose(out, truth("depthwise")["out"], atol=1e-5)


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        (FLAT + layer("Swish", "swish_param { beta: 2 }"), lambda x: x / (1 + np.exp(-2 * x))),
        (FLAT + layer("Clip", "clip_param { min: -0.25 max: 0.5 }"), lambda x: x.clip(-0.25, 0.5)),
        (
            FLAT + layer("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }"),
            lambda x: x * 0.75,
        ),
        (X + layer("Permute", "permute_param { order: [0, 3] }"), lambda x: x.transpose(0, 3, 1, 2)),
        # OpenCV 4 has Axpy, but scales the third bottom where SENet's own code scales the second.
        (
            X
            + pool("global_pooling: true", top="gate")
            + layer("Exp", top="y")
            + layer("Axpy", bottom="gate data y"),
            lambda x: x.max((2, 3), keepdims=True) * x + np.exp(x),
        ),
        (X + layer("Upsample", "upsample_param { scale: 3 }"), lambda x: x.repeat(3, 2).repeat(3, 3)),
        (X + layer("Interp", "interp_param { shrink_factor: 2 pad_beg: 0 }"), lambda x: _corners(x, 4, 3)),
        (X + layer("Interp", "interp_param { zoom_factor: 3 }"), lambda x: _corners(x, 19, 16)),
        (
            X + layer("Interp", "interp_param { height: 9 width: 4 pad_beg: -1 pad_end: -2 }"),
            lambda x: _corners(x[..., 1:-2, 1:-2], 9, 4),
        ),
        (
            X + pool("kernel_size: 2 stride: 2", top="small") + layer("Interp", bottom="small data"),
            lambda x: _corners(_windows(x).max(-1), 7, 6),
        ),
        (
            X + layer("AbsVal", top="a") + pool("pool: STOCHASTIC global_pooling: true", bottom="a"),
            lambda x: (x * x).sum((2, 3), keepdims=True) / abs(x).sum((2, 3), keepdims=True),
        ),
    ],
)
def test_layers_that_neither_runtime_can_judge_follow_their_formula(tmp_path, text, formula):
    x, out = result(tmp_path, text)
    np.testing.assert_allclose(out, formula(x), atol=1e-5)


def _corners(x, height, width):
    for axis, size in ((2, height), (3, width)):
        old = np.arange(x.shape[axis])
        x = np.apply_along_axis(
            lambda line, size=size, old=old: np.interp(np.linspace(0, old[-1], size), old, line), axis, x
        )
    return x


def _windows(x):
    padded = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=-9)
    return padded.reshape(2, 4, 4, 2, 3, 2).transpose(0, 1, 2, 4, 3, 5).reshape(2, 4, 4, 3, 4)


def test_segnet_unpooling_puts_each_value_at_its_masks_index(tmp_path):
    text = X + layer("ReLU", top="tied") + pool("kernel_size: 2 stride: 2", bottom="tied", top="small mask")
    text += layer("Exp", bottom="small", top="values")
    text += layer("Upsample", "upsample_param { scale: 2 pad_out_h: true }", "values mask")
    exported, inputs = converted(tmp_path, text, outputs=["out", "values", "mask"])
    got = exported.run(inputs)
    expected = np.zeros((2, 4, 42), np.float32)
    np.put_along_axis(expected, got["mask"].reshape(2, 4, -1).astype(int), got["values"].reshape(2, 4, -1), 2)
    np.testing.assert_array_equal(got["out"], expected.reshape(2, 4, 7, 6))


def test_prior_box_drops_the_fraction_of_a_size_as_ssd_does(tmp_path):
    _, out = result(
        tmp_path, data(1, 1, 10, 10) + layer("PriorBox", "prior_box_param { min_size: 4.9 }", "data data")
    )
    np.testing.assert_allclose(out[0, 0, :4], [-0.15, -0.15, 0.25, 0.25], atol=1e-6)


@pytest.mark.parametrize("encoded", [False, True])
def test_each_class_may_have_its_own_box_coded_by_the_priors_size(tmp_path, encoded):
    text = ssd("", f"share_location: false code_type: CORNER_SIZE variance_encoded_in_target: {encoded}", 3)
    exported, inputs = converted(tmp_path, text, outputs=["out", "loc_f", "scores", "priors"])
    got = exported.run(inputs)
    scores = got["scores"].reshape(-1, 3)
    anchor, kind = np.argwhere(scores == scores[:, 1:].max())[0]
    prior, variance = got["priors"].reshape(2, -1, 4)[:, anchor]
    variance = 1 if encoded else variance
    box = prior + variance * got["loc_f"].reshape(-1, 3, 4)[anchor, kind] * np.tile(prior[2:] - prior[:2], 2)
    np.testing.assert_allclose(got["detection_boxes"][0, 0], box[[1, 0, 3, 2]], atol=1e-5)
    assert got["detection_classes"][0, 0] == kind
