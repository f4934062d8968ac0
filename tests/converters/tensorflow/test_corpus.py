import numpy as np
import pytest
from PIL import Image

from converters.cleanup.stage import clean_model
from converters.evaluate.runtime import Session
from converters.graph.files import load_graph, save_graph
from converters.heads.detection import Detection
from converters.heads.nms.node import inline_nms
from converters.settings.cleanup import CleanSettings
from tests.converters.cleanup.graphs import build_engine
from tests.converters.tensorflow.worker import Worker


@pytest.fixture(scope="module")
def reference():
    """On some CPUs, oneDNN takes a hundred times as long over an SSD as TensorFlow's own kernels."""
    with Worker(onednn=False) as running:
        yield running


@pytest.mark.parametrize(
    ("model", "outputs"),
    [
        ("face_mask/frozen.pb", ["loc_branch_concat_1/concat", "cls_branch_concat_1/concat"]),
        ("lstm/frozen.pb", ["output"]),
        ("keypoint_classifier/model.hdf5", ["dense_2"]),
    ],
)
def test_exports_with_no_settings(export, corpus, model, outputs):
    result = export(corpus / "tensorflow" / model, batch={"max": 2})
    assert result.proved and result.outputs == outputs


def test_keras_2_0_file_as_nchw(export, corpus):
    result = export(corpus / "tensorflow/mini_xception/model.hdf5", inputs={"input_1": {"layout": "nchw"}})
    assert result.proved and result.outputs == ["predictions"] and "Transpose" not in result.ops


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        ("ssdlite_pedestrian/frozen_inference_graph.pb", 1),
        ("ssd_mobilenet_tf1/frozen_inference_graph.pb", 5),
        ("ssd_mobilenet_v2_tf2/saved_model", 3),
    ],
)
def test_ssd_detects_what_tensorflow_does_and_builds(export, reference, corpus, tmp_path, model, classes):
    source = corpus / "tensorflow" / model
    result = export(source, batch={"max": 4})
    assert result.proved and result.findings.facts["ssd"]["columns"] == classes + 1
    (tmp_path / "clean").mkdir()
    clean_model(result.path, CleanSettings(), tmp_path / "clean")

    scenes = sorted((corpus / "images/scenes").iterdir())
    pictures = np.stack([Image.open(file).convert("RGB").resize((300, 300)) for file in scenes])
    np.save(tmp_path / "scenes.npy", pictures)
    reference.make(
        "small_ssd:detections", model=source, pictures=tmp_path / "scenes.npy", results=tmp_path / "own.npz"
    )
    own, session = dict(np.load(tmp_path / "own.npz")), Session(tmp_path / "clean/clean.onnx")
    pixels = pictures.transpose(0, 3, 1, 2).astype(np.float32)
    for batch in (1, 4):
        runs = [
            session.run({next(iter(result.inputs)): pixels[at : at + batch]})
            for at in range(0, len(scenes), batch)
        ]
        joined = {name: np.concatenate([run[name] for run in runs]) for name in own}
        found = Detection().match_exactly([(own, joined)], 1e-3)
        assert (found.missed, found.spurious) == (0, 0)
        assert found.matched >= 0.998 * own["num_detections"].sum() > 0

    graph = load_graph(tmp_path / "clean/clean.onnx")
    inline_nms(graph)
    save_graph(graph, tmp_path / "plain.onnx")
    assert build_engine(tmp_path / "plain.onnx", largest=4)["detection_boxes"] == (-1, 100, 4)
