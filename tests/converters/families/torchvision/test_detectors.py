"""The export itself compares each detector with its own forward(), so a passed parity check is the proof."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from converters.cleanup.stage import clean_model
from converters.data.recorded import generated_samples
from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline
from converters.evaluate.runtime import Session
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.heads.nms.node import find_nms
from converters.predictor.outputs import DETECTION_OUTPUTS
from converters.settings.cleanup import CleanSettings
from targets.prepare import prepare_target
from targets.settings.graph import PrepareSettings
from tests.converters.cleanup.graphs import build_engine
from tests.converters.exports import export
from tests.targets.graphs import platform

pytestmark = pytest.mark.usefixtures("shared_process")


def exported(folder, factory, args=None, random_weights=True, exporter="auto", **keys):
    source = {
        "path": str(Path(__file__).with_name("tiny_detectors.py")),
        "factory": factory,
        "args": args or {},
    }
    return export(folder, source | {"random_weights": random_weights, "exporter": exporter}, **keys)


def assert_proved(result):
    figures = result.parity.figures
    assert (result.parity.status, result.parity.detail, figures["contested_detections"]) == ("passed", "", 0)
    assert figures["matched_detections"] >= 20


@pytest.mark.parametrize(
    ("factory", "shape"),
    [("ssd", (64, 80)), ("retinanet", (72, 100)), ("fcos", (72, 100)), ("faster_rcnn", (72, 100))],
)
def test_a_factorys_detector_ends_in_the_standard_outputs(tmp_path, factory, shape):
    result = exported(tmp_path, factory, batch={"min": 1, "opt": 2, "max": 3})
    assert_proved(result)
    assert result.shapes["images"] == ("batch", 3, *shape)
    assert result.interface.output_names == list(DETECTION_OUTPUTS)
    assert "backbone.stages.1" in result.interface.layers
    assert not result.findings.warnings
    if factory not in ("retinanet", "faster_rcnn"):  # which between them have every operator of the others
        return
    findings = clean_model(result.graph, CleanSettings(), tmp_path)
    assert {check.status for check in findings.checks} == {"passed"}
    assert findings.facts["dynamic_batch"]
    clean = Interface.beside(tmp_path / "clean.onnx")
    preprocess = clean.inputs[0].preprocess
    assert (clean.task, preprocess.resize, preprocess.rounded) == ("detect", "letterbox", False)
    for target in (platform(board="jetson-orin-nano", release="jetpack-6.2"), platform("rtx")):
        findings = prepare_target(tmp_path / "clean.onnx", None, PrepareSettings(platform=target), tmp_path)
        assert {check.status for check in findings.checks} == {"passed"}
    assert build_engine(tmp_path / "model.onnx", 3)["num_detections"] == (-1, 1)


def test_proposals_that_rounding_reorders_cost_no_accuracy(tmp_path):
    result = exported(tmp_path, "faster_rcnn", inputs={"images": {"shape": [3, 72, 100]}})
    clean_model(result.graph, CleanSettings(), tmp_path)
    model, interface = load_graph(tmp_path / "clean.onnx"), Interface.beside(tmp_path / "clean.onnx")
    baseline = Baseline(model, interface, generated_samples(interface, 2))
    rounded = baseline.model.clone()
    for value in rounded.graph.initializers.values():
        if value.dtype == ir.DataType.FLOAT and len(value.shape) == 4 and value.shape[0] > 1:
            value.const_value = ir.tensor(value.const_value.numpy().astype(np.float16).astype(np.float32))
    assert 20 < baseline.figures(Session(rounded), "testing").logit_sqnr_db < 80


def test_a_detector_that_sees_nothing_is_checked_without_its_thresholds(tmp_path):
    result = exported(tmp_path, "faster_rcnn", {"box_score_thresh": 0.99999, "rpn_score_thresh": 0.99999})
    assert_proved(result)
    assert find_nms(load_graph(result.graph)).nms.score_threshold == 0.99999
    assert not result.run({"images": np.full((1, 3, 72, 100), 0.5, np.float32)})["num_detections"].any()


def test_an_input_of_another_size_is_resized_as_the_model_would(tmp_path):
    result = exported(tmp_path, "retinanet", inputs={"x": {"shape": [3, 90, 60], "dtype": "uint8"}})
    assert_proved(result)
    assert "from 90×60 to 100×66" in result.findings.warnings[0]


def test_a_trace_that_is_asked_for_keeps_to_the_users_code(tmp_path):
    inputs = {"images": {"shape": [3, 64, 80]}}
    result = exported(tmp_path, "ssd", exporter="trace", inputs=inputs, outputs=["backbone.stages.2"])
    assert (result.parity.status, result.interface.output_names) == ("passed", ["backbone.stages.2"])
    assert result.interface.card is None


@pytest.mark.parametrize(
    ("factory", "keys", "message"),
    [
        ("shifted_ssd", {}, "does not find what the detector's own forward"),
        ("diverged", {}, "finds nothing even with no score threshold"),
        ("mask_rcnn", {}, r"Mask R-CNN, whose masks(.|\n)*roi_heads.mask_\*"),
        ("faster_rcnn", {"args": {"sampling_ratio": 0}}, "sampling_ratio, such as 2"),
        ("retinanet", {"args": {"topk_candidates": 5000}}, "smaller `topk_candidates`"),
        ("ssd", {"outputs": ["detection_boxes"]}, "only all of them"),
        (
            "ssd",
            {
                "inputs": {"x": {"shape": [3, "side", 64]}},
                "axes": {"side": {"min": 32, "opt": 64, "max": 64}},
            },
            "fixed size decides its anchors",
        ),
        ("ssd", {"random_weights": False}, "has random weights"),  # last, since it shifts the process's seeds
    ],
)
def test_refusals(tmp_path, factory, keys, message):
    with pytest.raises(EngineryError, match=message):
        exported(tmp_path, factory, **keys)
