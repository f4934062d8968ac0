import numpy as np
import onnx_ir as ir
import pytest

from converters.cleanup.stage import clean_model
from converters.errors import EngineryError
from converters.evaluate.budget import shortfalls
from converters.evaluate.figures import Figures
from converters.heads.nms.node import Nms, append_nms
from converters.precision.search.fewest_layers import candidates_to_keep
from converters.settings.cleanup import CleanSettings
from converters.settings.precision import Accuracy
from tests.converters.exports import export
from tests.converters.precision.networks import Net, Planned, inputs, residual, run, saved

GOOD = {"samples": 50, "sqnr_db": 12.0, "logit_sqnr_db": 24.0, "agreement": 0.8, "clear_agreement": 0.96}


@pytest.mark.parametrize(
    ("figures", "budget", "broken"),
    [
        ({}, {}, None),
        ({"clear_agreement": 0.1}, {}, "agreement"),
        ({"logit_sqnr_db": 9.0}, {}, "SQNR"),
        ({"logit_sqnr_db": -9.0, "sqnr_db": -9.0}, {"sqnr_db": 0}, None),
        ({}, {"sqnr_db": 20}, "SQNR"),
        ({}, {"agreement": 0.9}, "agreement"),
        ({"top1": 0.7, "top1_fp32": 0.8}, {"top1_drop": 0.1}, None),
        ({"top1": 0.7, "top1_fp32": 0.8}, {"top1_drop": 0}, "top-1"),
        ({"matched_detections": 0.5, "detections": 40}, {}, "detections"),
        ({"matched_detections": 0.5, "detections": 2}, {}, None),
    ],
)
def test_each_limit_is_held_against_its_figure(figures, budget, broken):
    found = shortfalls(Figures(**GOOD | figures), Accuracy(**budget))
    assert [broken in text for text in found] == ([True] if broken else [])


def test_the_search_gives_back_layers_that_turn_out_needless_and_skips_dear_ones():
    costs = dict.fromkeys("abcdefgh", 1) | {"b": 100}
    assert next(candidates_to_keep("abcdefgh", costs, 10, {"c", "f"}.issubset)) == ("c", "f")
    assert next(candidates_to_keep("abcdefgh", costs, 3, lambda kept: False)) == ("a", "c", "d")


def test_a_detector_is_judged_by_its_matched_detections(tmp_path):
    net = Net()
    head = net.conv("head", net.conv("stem", net.x, 3, 16, strides=[4, 4]), 16, 1, relu=False, scale=4.0)
    scores = net.op("scores", "Sigmoid", net.op("logits", "Reshape", head, [0, 16, 1]))
    corners = np.arange(16).reshape(1, 16, 1) / 16 + np.array([0, 0, 1, 1]) / 16
    boxes = net.op("boxes", "Add", net.op("nudge", "Mul", scores, 0.001), corners)
    boxes.shape, scores.shape = ir.Shape(["batch", 16, 4]), ir.Shape(["batch", 16, 1])
    model = ir.Model(net.graph, ir_version=8)
    outputs = append_nms(model, boxes, scores, Nms(score_threshold=0.3, iou_threshold=0.5, max_detections=16))
    clean, data = net.save(tmp_path, *outputs, functions=model.functions.values()), saved(tmp_path, inputs())
    figures = Planned(clean, data, accuracy={"matched_detections": 0.9}).check.figures
    assert figures["matched_detections"] > 0.9 and figures["detections"] > 10
    half = Planned(clean, data, "fp16").plan
    assert {"boxes", "detection_boxes"} <= half.fp32.keys() and {"stem", "head"} <= set(half.fp16)


def test_a_trained_face_detector_passes_the_default_budget_all_in_int8(corpus, tmp_path):
    exported = export(tmp_path, corpus / "onnx/ultraface_rfb_320.onnx").graph
    (tmp_path / "clean").mkdir()
    clean_model(exported, CleanSettings(preprocess={"mean": 127, "std": 128}), tmp_path / "clean")
    planned = Planned(tmp_path / "clean/clean.onnx", corpus / "images/scenes", "cache")
    assert planned.check.status == "passed" and planned.facts["int8_share"] > 0.99


def test_a_collapse_is_caught_behind_an_output_that_is_no_float(tmp_path):
    net = Net()
    mask = net.op("mask", "Greater", net.conv("only", net.x, 3, 4, relu=False), 0.0)
    clean, values = net.save(tmp_path, mask), inputs(20)
    validation = saved(tmp_path, inputs(16, seed=2))
    assert Planned(clean, saved(tmp_path, values), validation=validation).check.figures["logit_sqnr_db"] > 25
    with pytest.raises(EngineryError, match="SQNR is"):
        Planned(clean, saved(tmp_path, values / 100), validation=validation)


def test_sorted_scores_are_not_taken_for_classes_but_their_indices_are(tmp_path):
    net = Net()
    logits = net.classify(net.conv("stem", net.x, 3, 16), 16)
    best, indices = net.build.node("TopK", logits, [3], outputs=2).outputs
    clean = net.save(tmp_path, best, net.op("classes", "Cast", indices, to=ir.DataType.INT32))
    data, validation = saved(tmp_path, inputs(20) / 100), saved(tmp_path, inputs(16, seed=2))
    with pytest.raises(EngineryError, match="agreement with FP32 is"):
        Planned(
            clean, data, accuracy={"sqnr_db": 0, "agreement": 0.9}, validation=validation, method="minmax"
        )


def test_labels_that_are_wrong_or_missing_cannot_pass_unnoticed(tmp_path):
    clean, values = residual(tmp_path), inputs(16)
    labels, options = run(clean, values).argmax(1), {"accuracy": {"top1_drop": 0.01}}
    np.savez(path := tmp_path / "val.npz", x=values, labels=labels + 1)
    with pytest.raises(EngineryError, match="labels count from 1"):
        Planned(clean, None, "fp16", validation=path, **options)
    with pytest.raises(EngineryError, match="could never fail"):
        Planned(clean, None, "fp16", validation=path, accuracy={"top1_drop": 0.01, "top1": 0})
    np.savez(path, x=values, labels=np.where(np.arange(16) < 3, labels, -1))
    assert "only the 3 of 16" in Planned(clean, None, "fp16", validation=path, **options).findings.warnings[0]
