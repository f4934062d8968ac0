"""Each model gives a fixed head plus a trace of its input, so the right detections are known."""

import re
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from converters.errors import EngineryError
from converters.graph.files import save_graph
from converters.heads.nms.node import find_nms, inline_nms
from converters.predictor.outputs import DETECTION_OUTPUTS
from tests.converters.cleanup.graphs import build_engine, clean, write_graph

HEIGHT, WIDTH, ANCHORS = 32, 64, 42
XYWH = np.float32([[16, 8, 16, 8], [17, 8, 16, 8], [60, 24, 16, 8]] + [[30, 20, 10, 10]] * (ANCHORS - 3))
XYXY = np.hstack([XYWH[:, :2] - XYWH[:, 2:] / 2, XYWH[:, :2] + XYWH[:, 2:] / 2])
SCORES = np.float32([[0.5, 0.9], [0.1, 0.8], [0.7, 0.1]] + [[0.1, 0.05]] * (ANCHORS - 3))
BOXES = [[0.125, 0.125, 0.375, 0.375], [0.625, 0.8125, 0.875, 1]]


def model(tmp_path, faint=1e-3, **outputs):
    ends = ", ".join(f"float[] {name}" for name in outputs)
    adds = " ".join(f"{name} = Add(t, {name}_head)" for name in outputs)
    text = f"""(float[1,3,{HEIGHT},{WIDTH}] x) => ({ends}) {{
        m = ReduceMean<axes=[1,2,3], keepdims=0>(x) t = Mul(m, faint) {adds}
    }}"""
    heads = {f"{name}_head": np.float32(array)[None] for name, array in outputs.items()}
    return write_graph(tmp_path / "m.onnx", text, faint=np.float32(faint), **heads)


def detect(cleaned):
    found = cleaned.run({"x": np.zeros((2, 3, HEIGHT, WIDTH), np.float32)})
    assert tuple(found) == DETECTION_OUTPUTS
    assert (cleaned.checks["detection"], cleaned.checks["nms"]) == ("passed", "passed")
    count = int(found["num_detections"][1, 0])
    return [found[name][1, :count] for name in DETECTION_OUTPUTS[:3]]


@pytest.mark.parametrize(
    ("head", "table"),
    [
        ("yolov8", np.hstack([XYWH, SCORES]).T),
        ("yolov8", np.hstack([XYWH / [WIDTH, HEIGHT, WIDTH, HEIGHT], SCORES])),
        ("yolov5", np.hstack([XYWH, np.full((ANCHORS, 1), 0.9), SCORES / 0.9])),
    ],
)
def test_yolo_keeps_each_boxs_best_class(head, table, tmp_path):
    cleaned = clean(model(tmp_path, out=table), detection={"head": head})
    boxes, scores, classes = detect(cleaned)

    np.testing.assert_allclose(boxes, BOXES, atol=1e-5)
    np.testing.assert_allclose(scores, [0.9, 0.7], atol=1e-5)
    assert classes.tolist() == [1, 0]
    assert find_nms(cleaned.model).nms.score_threshold == 0.25
    inline_nms(cleaned.model)
    save_graph(cleaned.model, tmp_path / "plain.onnx")
    assert build_engine(tmp_path / "plain.onnx")["detection_boxes"] == (-1, 100, 4)


@pytest.mark.parametrize("as_conv", [False, True])
def test_yolov5_feature_maps(as_conv, tmp_path):
    fine, coarse = np.full((2, 4, 8, 6), -9.0), np.full((2, 2, 4, 6), -9.0)
    coarse[1, 1, 2] = [0, 0, 0, 0, 9, 9]
    maps = {"coarse": coarse, "fine": fine}
    if as_conv:
        maps = {
            name: np.moveaxis(array, -1, 1).reshape(12, *array.shape[1:3]) for name, array in maps.items()
        }
    source = model(tmp_path, **maps)

    boxes, _, _ = detect(
        clean(source, detection={"head": "yolov5", "anchors": [[1, 2, 3, 4], [5, 6, 16, 8]]})
    )

    np.testing.assert_allclose(boxes, [[20 / 32, 32 / 64, 28 / 32, 48 / 64]], atol=1e-5)
    with pytest.raises(EngineryError, match="2 feature maps"):
        clean(source, detection={"head": "yolov5"})
    with pytest.raises(EngineryError, match="as many anchors as"):
        clean(source, detection={"head": "yolov5", "anchors": [[1, 2] * 5] * 2})


def test_boxes_and_scores_with_a_softmax_have_a_background(tmp_path):
    scores = np.hstack([1 - SCORES[:, 1:], SCORES[:, 1:]])
    source = model(tmp_path, scores=np.log(scores), boxes=XYXY)
    boxes, _, classes = detect(clean(source, detection={"head": "boxes_scores", "activation": "softmax"}))
    np.testing.assert_allclose(boxes, BOXES[:1], atol=1e-5)
    assert classes.tolist() == [1]


def test_independent_scores_have_none(tmp_path):
    source = model(tmp_path, scores=SCORES, boxes=XYXY[:, [1, 0, 3, 2]])
    boxes, _, classes = detect(clean(source, detection={"head": "boxes_scores", "boxes": "yxyx"}))
    np.testing.assert_allclose(boxes, [*BOXES, BOXES[0]], atol=1e-5)
    assert classes.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("head", "outputs", "message"),
    [
        ("yolov8", {"out": np.hstack([XYWH, SCORES * 9]).T}, "not from 0 to 1"),
        ("yolov8", {"out": np.hstack([XYWH, SCORES]).T, "masks": np.zeros((32, 8, 16))}, "segmentation"),
        ("yolov8", {"boxes": XYXY, "scores": SCORES}, r"needs one output .* 'boxes' \[N, 42, 4\]"),
        ("boxes_scores", {"boxes": XYWH, "scores": SCORES}, "negative width"),
        ("yolov5", {"out": np.hstack([XYWH, SCORES]).T}, "layout of a yolov8 head"),
        ("yolov8", {"out": np.tile(np.hstack([XYWH, SCORES]), (3, 1))}, "layout of a yolov5 head"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(head, outputs, message, tmp_path):
    with pytest.raises(EngineryError, match=message):
        clean(model(tmp_path, **outputs), detection={"head": head})


def test_a_model_that_has_its_nms_keeps_it(tmp_path):
    first = clean(model(tmp_path, out=np.hstack([XYWH, SCORES]).T), detection={"head": "yolov8"})
    again = clean(first.path)
    assert find_nms(again.model).nms == find_nms(first.model).nms
    assert (again.shapes, again.checks["nms"]) == (first.shapes, "passed")
    with pytest.raises(EngineryError, match="already ends in NMS"):
        clean(first.path, detection={"head": "yolov8"})


@pytest.mark.parametrize("classes", [1, 2, 4])
def test_the_advice_for_onnxs_own_nms_gives_the_same_detections(classes, tmp_path):
    text = f"""(float[1,3,{HEIGHT},{WIDTH}] x) => (int64[] picks, float[] mean) {{
        m = ReduceMean<axes=[1,2,3], keepdims=0>(x) t = Mul(m, faint) b = Add(t, rows) s = Add(t, columns)
        picks = NonMaxSuppression<center_point_box=1>(b, s, most, iou, score)
        f = Cast<to=1>(picks) mean = ReduceMean<axes=[0]>(f)
    }}"""
    columns = np.hstack([SCORES, SCORES * 0.7]).T[None, :classes]
    numbers = {"faint": np.float32(1e-3), "iou": np.float32([0.5]), "score": np.float32([0.3]), "most": [20]}
    source = write_graph(tmp_path / "m.onnx", text, rows=XYWH[None], columns=columns, **numbers)
    with pytest.raises(EngineryError, match="NonMaxSuppression node") as refusal:
        clean(source)
    kept = clean(source, batch=1)
    assert refusal.value.fix in kept.warnings

    config = yaml.safe_load("\n".join(re.findall(r"`((?:outputs|detection): .*?)`", refusal.value.fix)))
    _, scores, ids = detect(clean(source, export={"outputs": config["outputs"]}, **config))

    picks = kept.run({"x": np.zeros((1, 3, HEIGHT, WIDTH), np.float32)})["picks"]
    wanted = sorted(((columns[0, column, row], column) for _, column, row in picks), reverse=True)
    np.testing.assert_allclose(np.c_[scores, ids], wanted, atol=1e-6)


def test_boxes_that_are_shifted_by_class_are_not_offered_as_outputs(tmp_path):
    text = """(float[1,9,4] x) => (float[] mean) {
        c = ArgMax<axis=2>(x) f = Cast<to=1>(c) shifted = Add(x, f) t = Transpose<perm=[0,2,1]>(x)
        s = ReduceMax<axes=[1]>(t) picks = NonMaxSuppression(shifted, s, most)
        p = Cast<to=1>(picks) mean = ReduceMean<axes=[0]>(p)
    }"""
    with pytest.raises(EngineryError) as refusal:
        clean(write_graph(tmp_path / "m.onnx", text, most=[5]))
    assert "from before any threshold" in refusal.value.fix and '"shifted"' not in refusal.value.fix


def test_a_trained_face_detector_finds_faces(corpus, tmp_path):
    source = tmp_path / shutil.copy(corpus / "onnx" / "ultraface_rfb_320.onnx", tmp_path)
    detection, preprocess = {"head": "boxes_scores", "score": 0.7}, {"mean": 127, "std": 128, "fold": True}
    cleaned = clean(source, batch=50, detection=detection, preprocess=preprocess)

    photos = [
        Image.open(path).convert("RGB").resize((320, 240)) for path in (corpus / "images/scenes").iterdir()
    ]
    found = cleaned.run({"input": np.float32(photos).transpose(0, 3, 1, 2)})
    assert 5 < found["num_detections"].sum() < 100
    assert set(found["detection_classes"][found["detection_scores"] > 0]) == {1}


@pytest.mark.parametrize("batch", [1, 4])
def test_a_models_own_count_becomes_a_column(batch, tmp_path):
    text = """(float[1,5] x) => (float[1,5] y, float[1] num_detections) {
        y = Relu(x) num_detections = ReduceMax<axes=[1], keepdims=0>(x)
    }"""
    cleaned = clean(write_graph(tmp_path / "m.onnx", text), batch=batch)
    x = np.arange(5 * batch, dtype=np.float32).reshape(batch, 5)
    np.testing.assert_array_equal(cleaned.run({"x": x})["num_detections"], x[:, 4:])
    assert cleaned.shapes["num_detections"][1:] == (1,)
