"""The five cases of docs/guides/cases.md, each from the config printed there."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from tests.converters.caffe import face_network
from tests.converters.cleanup.case_c import write_case_c
from tests.converters.tensorflow.worker import Worker
from tests.pipelines.project import Project, write_pictures
from tests.targets.bundles.nvinfer_rules import assert_nvinfer_loads, read
from tests.targets.kit.graphs import SCATTER, prepare

PAGE = Path(__file__).parents[1] / "docs/guides/cases.md"
CONFIGS = dict(zip("ABCDE", re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL), strict=True))


def case(letter, folder, **rtx):
    """With one more target, TensorRT-RTX, since that can build here."""
    project = Project(folder)
    project.settings = yaml.safe_load(CONFIGS[letter])
    return project.target(tensorrt="rtx", **rtx)


def nvinfer(build, release):
    assert_nvinfer_loads(build.folder / "deepstream", release)
    return read(build.folder / "deepstream/config_infer.txt")["property"]


def operators(build):
    return {node.op_type for node in onnx.load(build.folder / "model.onnx").graph.node}


def assert_detects_like_tensorflow(worker, source, pictures, folder):
    np.save(folder / "pictures.npy", pictures)
    worker.make(
        "small_ssd:detections", model=source, pictures=folder / "pictures.npy", results=folder / "truth.npz"
    )
    truth, session = dict(np.load(folder / "truth.npz")), Session(folder / "out/ssd/clean.onnx")
    assert truth["num_detections"].min() > 0
    truth["num_detections"] = truth["num_detections"].reshape(-1, 1)
    found = session.run({"image_tensor": pictures.transpose(0, 3, 1, 2).astype(np.float32)})
    assert compare("tensorflow", [(truth, found)], 1e-3).status == "passed"


@pytest.fixture(scope="module")
def worker():
    with Worker() as running:
        yield running


def test_a_tf1_saved_model_ssd_on_an_orin_nano(tmp_path, corpus, worker):
    frozen = corpus / "tensorflow/ssdlite_pedestrian/frozen_inference_graph.pb"
    worker.make("small_ssd:as_tf1_saved_model", frozen=frozen, folder=tmp_path / "saved_model")
    orin, desktop = case("A", tmp_path).built().builds
    assert (orin.status, desktop.status) == ("kit", "built")
    assert "EfficientNMS_TRT" in operators(orin) and "Loop" not in operators(orin)
    config = nvinfer(orin, "7.1")
    assert (config["infer-dims"], config["network-input-order"], config["network-mode"]) == (
        "3;300;300",
        "0",
        "2",
    )
    assert (float(config["net-scale-factor"]), config["parse-bbox-func-name"]) == (
        1,
        "NvDsInferParseCustomTfSSD",
    )
    photos = sorted((corpus / "images/scenes").iterdir())[:2]
    pictures = np.stack([Image.open(photo).convert("RGB").resize((300, 300)) for photo in photos])
    assert_detects_like_tensorflow(worker, frozen, pictures, tmp_path)


def test_a_workspace_that_is_too_small(tmp_path):
    prepare(tmp_path / "made", text=SCATTER)
    (tmp_path / "model.onnx").write_bytes((tmp_path / "made/model.onnx").read_bytes())
    project = case("B", tmp_path, workspace="4MiB", workspace_max="8MiB")
    drive, desktop = project.build().builds
    assert drive.status == "kit" and desktop.status == "failed" and "workspace_max" in desktop.error

    desktop = project.target(tensorrt="rtx", workspace="4MiB", workspace_max="2GiB").built().builds[1]
    assert [stage.task for stage in desktop.stages if not stage.cached] == ["BuildEngine"]
    tried = project.read("scatter/desktop-fp32/measurements.json")["steps"]["engine"]["build"]["workspaces"]
    assert tried[0] == 4 << 20 and tried[-1] > 8 << 20


def test_a_baked_in_batch(tmp_path):
    source = write_case_c(tmp_path / "detector.onnx")
    project = case("C", tmp_path)
    server, desktop = project.built().builds
    config = nvinfer(server, "5.1")
    assert (config["model-engine-file"], config["output-tensor-meta"]) == (
        "model.onnx_b2_gpu0_fp32.engine",
        "1",
    )
    assert desktop.status == "built"
    outputs = project.read("faces/server-fp32/manifest.json")["interface"]["outputs"]
    assert sorted(output["shape"] for output in outputs) == [["batch", 9920, n] for n in (2, 2, 5, 5, 15, 15)]

    images = np.random.default_rng(0).uniform(-1, 1, (2, 3, 372, 640)).astype(np.float32)
    together, original = Session(server.folder / "model.onnx").run({"input": images}), Session(source)
    for index in range(2):
        for name, alone in original.run({"input": images[index : index + 1]}).items():
            np.testing.assert_allclose(together[name][index], alone, atol=1e-4 * np.abs(alone).max())


def test_a_retrained_ssd_on_a_nano(tmp_path, worker):
    source = tmp_path / "frozen_inference_graph.pb"
    worker.make("small_ssd:make", path=source, form="frozen", classes=7, nms="clip_before")
    nano, old, desktop = case("D", tmp_path).build().builds
    assert (nano.status, old.status, desktop.status) == ("kit", "failed", "built"), [
        nano.error,
        desktop.error,
    ]
    assert "too old" in old.error and "4.6" in old.error
    assert onnx.load(nano.folder / "model.onnx").opset_import[0].version <= 13
    pictures = np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), dtype=np.uint8)
    assert_detects_like_tensorflow(worker, source, pictures, tmp_path)


def test_a_caffe_face_network_for_nvdla(tmp_path):
    face_network.write_face_network(tmp_path)
    write_pictures(tmp_path / "images", 3)
    project = case("E", tmp_path)
    nvdla, trt7, desktop = project.built().builds
    assert (nvdla.status, trt7.status, desktop.status) == ("calibrated", "kit", "built")
    assert any("3" in warning and "sample" in warning for warning in nvdla.warnings)
    layers = re.findall(r'layer\s*{\s*name: "(.*?)"', (tmp_path / "deploy.prototxt").read_text())
    table = json.loads((nvdla.folder / "nvdla/calibration.json").read_text())
    assert len(layers) > 20 and set(table) >= {face_network.INPUT, *layers}

    header, *lines = (trt7.folder / "calibration.cache").read_text().splitlines()
    graph = onnx.load(trt7.folder / "model.onnx").graph
    tensors = {name for node in graph.node for name in (*node.input, *node.output)}
    assert header.startswith("TRT-7000-") and lines and {line.rpartition(":")[0] for line in lines} <= tensors

    project.settings["models"]["facenet"]["outputs"] = "prob"
    assert face_network.OUTPUT in project.save().build().builds[0].error
