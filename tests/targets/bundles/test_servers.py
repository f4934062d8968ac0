"""Whole runs, whose bundles the server of each release can load, or which are refused at once."""

import numpy as np
import pytest

from converters.evaluate.runtime import Session
from converters.graph.files import save_graph
from tests.pipelines.project import Project
from tests.targets.bundles.nvinfer_rules import assert_nvinfer_loads, class_map, read
from tests.targets.graphs import graph
from tests.targets.kit.boards import FakeBoard

ODD_OUTPUTS = """(uint8[batch,3,8,8] x)
    => (float[batch] mean, int64[batch] best, bool[batch,3] bright, uint8[batch,3] level)
    <float half = {127}> {
    f = Cast <to = 1> (x)  m = ReduceMean <axes = [2,3], keepdims = 0> (f)
    mean = ReduceMean <axes = [1], keepdims = 0> (m)  best = ArgMax <axis = 1, keepdims = 0> (m)
    bright = Greater (m, half)  level = Cast <to = 2> (m) }"""
MASKS = """(float[batch,3,h,w] x) => (float[batch,h,w,5] y) {
    c = Conv (x, k)  p = Softmax <axis = 1> (c)  y = Transpose <perm = [0,2,3,1]> (p) }"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    project.settings["targets"] = {}
    return project


def add(project, model, **settings):
    save_graph(model, project.folder / "m.onnx")
    project.settings["models"]["m"] = {"source": "m.onnx"} | settings


def test_every_output_gets_a_shape_and_a_type_that_nvinfer_binds_and_keeps_its_values(project, tmp_path):
    add(project, graph(ODD_OUTPUTS), batch={"min": 1, "max": 2})
    releases = ("5.1", "6.3", "7.1", "9.1")
    for release in releases:
        project.target(f"d{release[0]}", release=f"deepstream-{release}", bundles="deepstream")
    project.settings["targets"]["d6"]["python"] = str(FakeBoard(tmp_path, "8.5").python)
    *builds, plain = project.target("plain", release="deepstream-7.1").built().builds
    assert builds[1].verified
    pictures = np.random.default_rng(0).integers(0, 256, (2, 3, 8, 8), dtype=np.uint8)
    wanted = Session(project.folder / "m.onnx").run({"x": pictures})
    for build, release in zip(builds, releases, strict=True):
        assert_nvinfer_loads(build.folder / "deepstream", release)
        got = Session(build.folder / "deepstream/model.onnx").run({"x": pictures.astype(np.float32)})
        for name, values in wanted.items():
            np.testing.assert_allclose(got[name].reshape(values.shape), values, rtol=1e-5)
    best = Session(plain.folder / "model.onnx").run({"x": pictures})["best"]
    assert (best.dtype, best.shape) == (np.int64, (2,))


def test_nvinfer_finds_the_model_s_classes_in_channels_last_masks_of_a_dynamic_size(project):
    sides = {"min": 8, "opt": 16, "max": 32}
    add(
        project,
        graph(MASKS, k=(5, 3, 1, 1)),
        inputs={"x": {"shape": [3, "h", "w"]}},
        axes={"h": sides, "w": sides},
        deepstream={"network": "segmentation"},
    )
    project.target("old", release="deepstream-7.1", bundles="deepstream")
    builds = project.target("new", release="deepstream-9.1", bundles="deepstream").built().builds
    feeds = {"x": np.random.default_rng(0).uniform(-1, 1, (1, 3, 16, 16)).astype(np.float32)}
    wanted = Session(project.folder / "m.onnx").run(feeds)["y"][0].argmax(-1)
    for folder, release in zip((b.folder / "deepstream" for b in builds), ("7.1", "9.1"), strict=True):
        assert_nvinfer_loads(folder, release)
        assert (class_map(folder, Session(folder / "model.onnx").run(feeds)["y"][0]) == wanted).all()


def test_a_letterbox_that_deepstream_feeds_is_measured_with_its_black_bars(project):
    project.add(preprocess={"resize": "letterbox", "std": 255})
    (build,) = project.target(release="deepstream-7.1", bundles="deepstream").built().builds
    assert read(build.folder / "deepstream/config_infer.txt")["property"]["symmetric-padding"] == "1"
    assert project.read("tiny/desktop-fp32/manifest.json")["interface"]["inputs"][0]["preprocess"]["pad"] == 0


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ({"tensorrt": "rtx", "bundles": "deepstream"}, "DeepStream cannot load a TensorRT-RTX engine"),
        ({"tensorrt": "rtx", "bundles": "triton"}, "Triton cannot load a TensorRT-RTX engine"),
        ({"release": "jetpack-7.2.2", "bundles": "deepstream"}, "cannot load a TensorRT 11.4 engine"),
        ({"release": "deepstream-9.1", "version_compatible": True, "bundles": "deepstream"}, "compatible"),
        ({"board": "nvdla", "bundles": "triton"}, "no engine for Triton"),
    ],
)
def test_an_engine_that_the_server_cannot_load_is_refused_before_calibration(project, target, said):
    (build,) = project.add(precision="int8").target(**target).build().builds
    assert build.status == "failed" and said in build.error
    assert "Calibrate" not in [stage.task for stage in build.stages]
