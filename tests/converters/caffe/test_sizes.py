"""Height and width that vary."""

import itertools

import numpy as np
import pytest

from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from tests.converters.caffe.cases import BVLC, FORKS, X, conv, pool, reshape
from tests.converters.caffe.networks import SOURCE, data, layer, write_network
from tests.converters.caffe.test_layers import truth
from tests.converters.exports import export

VARYING = {
    "inputs": {"data": {"shape": [4, "height", "width"]}},
    "axes": {"height": {"min": 7, "opt": 10, "max": 20}, "width": {"min": 6, "opt": 9, "max": 16}},
}
HALF = pool("kernel_size: 2 stride: 2", top="half")
FCN = (
    X
    + HALF
    + conv("num_output: 4 kernel_size: 4 stride: 2", "Deconvolution", bottom="half", top="up")
    + layer("Crop", "crop_param { offset: 1 }", "up data", "cut")
    + layer("Eltwise", "", "cut data")
)
FREE = {
    "fcn": FCN,
    "interp_like": X + HALF + layer("Interp", "", "half data"),
    "interp_factors": X + layer("Interp", "interp_param { zoom_factor: 3 shrink_factor: 2 }"),
    "upsample": X + layer("Upsample", "upsample_param { scale: 2 }"),
    "shuffle": X + layer("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
    "proposal_scores": X + reshape((0, 2, -1, 0), top="pairs") + layer("Softmax", "", "pairs"),
    "flatten": X + layer("Flatten"),
    "global_pooling": X
    + pool("pool: AVE global_pooling: true", top="mean")
    + layer("InnerProduct", "inner_product_param { num_output: 3 }", "mean"),
}
WINDOWS = [
    name for name in BVLC if name.startswith(("max_", "ave_", "deconv", "lrn_")) and name != "max_mask"
]


@pytest.mark.parametrize("case", [*WINDOWS, "conv", "conv_dilated"])
def test_a_dynamic_graph_matches_bvlc_caffe(tmp_path, case):
    inputs = write_network(tmp_path, BVLC[case])
    exported = export(tmp_path, SOURCE, **VARYING)
    assert exported.shapes["data"] == ("batch", 4, "height", "width")
    check = compare(case, [(truth(case), exported.run(inputs))], tolerance=1e-5)
    assert check.status == "passed", check.detail


def test_pooling_rounds_as_the_fixed_graph_does_at_every_remainder(tmp_path):
    windows = itertools.product(("MAX", "AVE"), (2, 3, 4), (2, 3), (0, 1), ("CEIL", "FLOOR"))
    text = data(1, 4, 7, 6) + "".join(
        pool(f"pool: {how} kernel_size: {size} stride: {step} pad: {pad} round_mode: {mode}", top=f"p{at}")
        for at, (how, size, step, pad, mode) in enumerate(windows)
        if pad or step <= size
    )
    write_network(tmp_path, text)
    session = Session(export(tmp_path, SOURCE, **VARYING).graph)
    for shape in ([4, 7, 10], [4, 8, 11], [4, 9, 12]):
        feeds = {"data": np.random.default_rng(0).normal(size=(1, *shape)).astype("f")}
        expected = export(tmp_path, SOURCE, inputs={"data": {"shape": shape}}).run(feeds)
        assert compare("sizes", [(expected, session.run(feeds))]).status == "passed"


@pytest.mark.parametrize("case", FREE)
def test_a_layer_follows_the_size(tmp_path, case):
    write_network(tmp_path, FREE[case])
    checks = export(tmp_path, SOURCE, **VARYING).findings.checks
    assert (checks[0].name, checks[0].status) == ("dynamic sizes", "passed")


@pytest.mark.parametrize(
    "text",
    [
        BVLC["spp_max"],
        BVLC["max_mask"],
        X + pool("kernel_size: 1 stride: 2"),
        X + layer("Slice", "slice_param { axis: 2 slice_point: 1 }", top="out b"),
        X + layer("PriorBox", "prior_box_param { min_size: 3 }", "data data"),
    ],
    ids=["spp", "mask", "window-outside", "slice", "priors"],
)
def test_a_layer_that_needs_one_size_is_named(tmp_path, text):
    write_network(tmp_path, text)
    with pytest.raises(EngineryError, match="line 2: layer 'out' needs one fixed size, so height, width"):
        export(tmp_path, SOURCE, **VARYING)


def test_an_end_of_the_range_that_the_network_cannot_take_is_named(tmp_path):
    up = layer("Upsample", "upsample_param { scale: 2 }", "half", "up")
    write_network(tmp_path, data(1, 4, 8, 8) + HALF + up + layer("Eltwise", "", "up data"))
    keys = {"inputs": {"data": {"shape": [4, "side", "side"]}}}
    assert export(tmp_path, SOURCE, axes={"side": {"min": 4, "opt": 8, "max": 12}}, **keys).shapes["out"]
    with pytest.raises(EngineryError, match=r"cannot take side = 13.*bottoms of different shapes"):
        export(tmp_path, SOURCE, axes={"side": {"min": 4, "opt": 8, "max": 13}}, **keys)


def test_an_axis_of_one_size_is_fixed(tmp_path):
    write_network(tmp_path, FORKS["detection"])
    exported = export(tmp_path, SOURCE, inputs={"data": {"shape": [3, "side", "side"]}}, axes={"side": 40})
    assert exported.shapes["data"] == ("batch", 3, 40, 40)


def test_a_users_layer_that_stores_a_size_is_caught(tmp_path):
    (tmp_path / "net.prototxt").write_text(X + layer("PerRow"))
    (tmp_path / "mine.py").write_text(
        "from converters.caffe.layer import caffe_layer\n"
        "per_row = caffe_layer('PerRow')(lambda layer, x: layer.affine(x, 1 / x.shape[2]))"
    )
    with pytest.raises(EngineryError, match="'dynamic sizes' failed"):
        export(tmp_path, {"path": "net.prototxt", "layers": "mine.py"}, **VARYING)
