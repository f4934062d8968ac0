"""A file that holds one of TensorRT's NMS plugins runs here, and builds where the plugin is lacking."""

import numpy as np
import pytest

from converters.evaluate.runtime import Session
from converters.graph.files import load_graph
from targets.prepare import prepare_target
from targets.settings.graph import PrepareSettings
from tests.converters.cleanup.graphs import build_engine, clean, write_graph
from tests.targets.graphs import platform

EFFICIENT = "EfficientNMS_TRT<max_output_boxes=4, iou_threshold=0.5, score_threshold=0.5, background_class=-1"
BATCHED = "<keepTopK=4, topK=5, iouThreshold=0.5, scoreThreshold=0.45, numClasses=2, shareLocation=1"
CORNERS = np.float32([[0, 0, 4, 4], [0, 0, 4, 3], [0, 0, 4, 2], [6, 6, 8, 8], [0, 6, 1, 8]])
SCORES = np.float32([[0.9, 0], [0.8, 0.7], [0.6, 0], [0, 0.5], [0.1, 0.2]])
CENTRED = np.hstack([CORNERS[:, :2] + CORNERS[:, 2:], 2 * (CORNERS[:, 2:] - CORNERS[:, :2])]) / 2
OFFSETS = np.hstack([(CENTRED[:, :2] - 1) / 2, np.log(CENTRED[:, 2:] / 2)])
LOGITS = np.log((SCORES + 1e-9) / (1 - SCORES))


def exported(tmp_path, call):
    text = f"""(float[1,5,6] x) => (int32[] count, float[] boxes, float[] scores, float[] classes) {{
        b = Slice(x, zero, four, two) s = Slice(x, four, six, two) shared = Unsqueeze(b, two)
        count, boxes, scores, ids = my.{call} classes = Cast<to=1>(ids) }}"""
    priors = np.float32([[[1, 1, 2, 2]] * 5])
    return write_graph(tmp_path / "m.onnx", text, zero=[0], two=[2], four=[4], six=[6], priors=priors)


@pytest.mark.parametrize(
    ("call", "boxes", "scores", "kept", "classes", "limit"),
    [
        # EfficientNMS drops box 2 at an overlap of just 0.5, and keeps box 3 at a score of just 0.5.
        (f"{EFFICIENT}>(b, s)", CORNERS, SCORES, [0, 1, 3], [0, 1, 1, 0], 9),
        (f"{EFFICIENT}, class_agnostic=1, box_coding=1>(b, s)", CENTRED, SCORES, [0, 3], [0, 1, 0, 0], 9),
        (
            f"{EFFICIENT}, score_activation=1, box_coding=1>(b, s, priors)",
            OFFSETS,
            LOGITS,
            [0, 1, 3],
            [0, 1, 1, 0],
            9,
        ),
        (
            f"BatchedNMSDynamic_TRT{BATCHED}, clipBoxes=0>(shared, s)",
            CORNERS,
            SCORES,
            [0, 1, 2, 3],
            [0, 1, 0, 1],
            9,
        ),
        (
            f"BatchedNMS_TRT{BATCHED}, isNormalized=0>(shared, s)",
            CORNERS,
            SCORES,
            [0, 1, 3],
            [0, 1, 1, -1],
            1,
        ),
    ],
)
def test_a_plugin_is_simulated_and_built(call, boxes, scores, kept, classes, limit, tmp_path):
    cleaned = clean(exported(tmp_path, call), batch=2)
    picture = np.hstack([boxes, scores], dtype=np.float32)
    feeds = {"x": np.stack([picture, picture[::-1]])}
    found = cleaned.run(feeds)
    assert found["count"].ravel().tolist() == [len(kept)] * 2
    assert found["classes"].tolist() == [classes] * 2
    np.testing.assert_allclose(found["boxes"][1, : len(kept)], CORNERS[kept].clip(0, limit), atol=1e-5)
    assert cleaned.interface.padding.rows[0].count == "count"
    for target, plugins in (("rtx", 0), ("8.6", 1)):
        out = tmp_path / target
        out.mkdir()
        findings = prepare_target(cleaned.path, None, PrepareSettings(platform=platform(target)), out)
        assert {check.status for check in findings.checks} == {"passed"}
        model = load_graph(out / "model.onnx")
        assert sum(node.op_type.endswith("_TRT") for node in model.graph) == plugins and not model.functions
        again = Session(out / ("reference.onnx" if plugins else "model.onnx")).run(feeds)
        np.testing.assert_allclose(again["boxes"], found["boxes"], atol=1e-5)
    assert build_engine(tmp_path / "rtx" / "model.onnx")["boxes"] == (-1, 4, 4)


def test_a_plugins_results_become_the_standard_outputs(tmp_path):
    text = f"""(float[1,3,8,8] x) => (int32[] n, float[] found, float[] best, int32[] ids) {{
        c = Conv<strides=[8,8]>(x, w) z = Reshape(c, shape) p = Add(z, logits) s = Sigmoid(p)
        m = ReduceMean<axes=[2]>(z) nil = Sub(m, m) b = Add(nil, corners)
        n, found, best, ids = my.{EFFICIENT}>(b, s) }}"""
    constants = {
        "w": (10, 3, 1, 1),
        "shape": [-1, 5, 2],
        "logits": LOGITS[None] + 0.01,
        "corners": CORNERS[None] / 8,
    }
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, **constants), detection={"head": "end_to_end"})
    found = cleaned.run({"x": np.zeros((1, 3, 8, 8), np.float32)})
    assert found["num_detections"] == 3 and found["detection_classes"][0, :3].tolist() == [0, 1, 1]
    np.testing.assert_allclose(found["detection_boxes"][0, :3], CORNERS[[0, 1, 3]][:, [1, 0, 3, 2]] / 8)
    assert cleaned.checks["before the selection"] == "passed"


def test_a_plugin_that_cannot_be_simulated_is_left_to_the_target(tmp_path):
    cleaned = clean(exported(tmp_path, "EfficientNMS_TRT<max_output_boxes=4>(b, s)"), batch=1)
    assert "has no attribute score_threshold" in cleaned.warnings and "EfficientNMS_TRT" in cleaned.ops
