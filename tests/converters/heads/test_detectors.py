"""Each head is held against the model's own raw outputs, which the tests decode in their own way."""

import shutil

import numpy as np
import pytest

from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from converters.heads.nms.node import with_score_threshold
from converters.predictor.detections import detections_of
from converters.predictor.outputs import ANGLES, KEYPOINTS, MASKS
from tests.converters.cleanup.graphs import clean
from tests.converters.heads import networks
from tests.converters.heads.networks import ANY_SIZE, CLASSES, HEIGHT, POINTS, WIDTH, cells, pictures


def each_image(cleaned, feeds):
    """Its detections in a batch, and what the export gives for it alone."""
    source, outputs = Session(cleaned.exported), cleaned.run(feeds)
    for image, found in enumerate(detections_of(outputs)):
        assert len(found.scores) > 2 and (np.diff(found.scores) <= 0).all()
        padding = (array[image, len(found.scores) :] for array in outputs.values())
        assert not any(rest.any() for rest in padding)
        yield found, {name: array[0] for name, array in source.run({"x": feeds["x"][[image]]}).items()}


def corners(xywh, size=(HEIGHT, WIDTH)):
    x, y, w, h = xywh.T
    return np.stack([y - h / 2, x - w / 2, y + h / 2, x + w / 2], 1) / (size * 2)


def rows_of(found, scores):
    """The rows that have these detections' scores."""
    rows = np.abs(found.scores[:, None] - scores).argmin(1)
    np.testing.assert_allclose(found.scores, scores[rows], atol=1e-6)
    return rows


def refusal(source, task=None, **detection):
    with pytest.raises(EngineryError) as raised:
        clean(source, batch=1, task=task, detection=detection)
    return f"{raised.value.cause} {raised.value.fix}"


@pytest.mark.parametrize(
    ("head", "task", "values"),
    [
        ("yolov8", "segment", 3),
        ("yolov5", "segment", 3),
        ("yolov8", "pose", 3),
        ("yolov8", "pose", 2),
        ("yolov8", "obb", 3),
        ("end_to_end", "segment", 3),
        ("end_to_end", "pose", 3),
        ("end_to_end", "obb", 3),
    ],
)
def test_further_columns_go_with_their_boxes(head, task, values, tmp_path):
    detection = {"head": head, "keypoints": [POINTS, values] if task == "pose" else None}
    cleaned = clean(networks.yolo(tmp_path / "m.onnx", task, head, values), task=task, detection=detection)
    assert cleaned.interface.task == task and cleaned.checks["nms"] == "passed"
    for found, raw in each_image(cleaned, pictures(3)):
        table = raw["y"].T if head == "yolov8" else raw["y"]
        start = {"yolov8": 4 + CLASSES, "yolov5": 5 + CLASSES, "end_to_end": 6}[head]
        best = table[:, 4] if head == "end_to_end" else table[:, start - CLASSES : start].max(1)
        rows = table[rows_of(found, best * (table[:, 4] if head == "yolov5" else 1))]
        if task == "segment":
            masks = np.tensordot(rows[:, start:], raw["protos"], 1)
            np.testing.assert_allclose(found.further[MASKS], masks, atol=1e-4)
        elif task == "pose":
            points = rows[:, start:].reshape(-1, POINTS, values)
            np.testing.assert_allclose(
                found.further[KEYPOINTS][..., :2], points[..., :2] / [WIDTH, HEIGHT], 1e-4, 1e-6
            )
            np.testing.assert_allclose(
                found.further[KEYPOINTS][..., 2:], points[..., 2:] if values == 3 else 1, 1e-4
            )
        else:
            np.testing.assert_allclose(found.further[ANGLES], rows[:, -1], atol=1e-5)
            np.testing.assert_allclose(found.boxes, corners(rows[:, :4]), atol=1e-5)


def test_finished_rows_are_only_sorted_and_cut(tmp_path):
    source = networks.yolo(tmp_path / "m.onnx", "detect", "end_to_end")
    cleaned = clean(source, detection={"head": "end_to_end", "score": 0.6, "iou": 0.01, "max": 15})
    for found, raw in each_image(cleaned, pictures(2)):
        rows = raw["y"][raw["y"][:, 4] > 0.6][:15]
        np.testing.assert_allclose(
            found.boxes, (rows[:, [1, 0, 3, 2]] / ([HEIGHT, WIDTH] * 2)).clip(0, 1), atol=1e-5
        )
        assert found.classes.tolist() == rows[:, 5].tolist()
    for cut, count in ((0.001, 15), (0.9999, 0)):
        assert Session(with_score_threshold(cleaned.model, cut)).run(pictures(1))["num_detections"] == count


@pytest.mark.parametrize(("strides", "dynamic"), [((8, 16, 32), True), ((4, 8, 16, 32), False)])
def test_yolox_cells_are_decoded(strides, dynamic, tmp_path):
    source = networks.yolox(tmp_path / "m.onnx", strides, dynamic)
    cleaned = clean(
        source, export=ANY_SIZE if dynamic else None, detection={"head": "yolox", "score": 0.3, "iou": 1}
    )
    for size in [(HEIGHT, WIDTH), (64, 32), (32, 64)][: 3 if dynamic else 1]:
        for found, raw in each_image(cleaned, pictures(2, *size)):
            table, grid = raw["y"], cells(*size, strides)
            xywh = np.hstack([table[:, :2] + grid[:, :2], np.exp(table[:, 2:4])]) * grid[:, 2:]
            scores = table[:, 4] * table[:, 5:].max(1)
            assert len(found.scores) == min((scores > 0.3).sum(), 100)
            apart = np.abs(found.boxes[:, None] - corners(xywh, size).clip(0, 1)).max(2)
            assert (apart + np.abs(found.scores[:, None] - scores)).min(1).max() < 1e-5


@pytest.mark.parametrize("kind", ["softmax", "sigmoid", "one table"])
def test_detr_queries(kind, tmp_path):
    source = networks.detr(
        tmp_path / "m.onnx", [0, 0, 0, 0, 2] if kind == "softmax" else [-1] * 5, kind == "one table"
    )
    detection = {
        "head": "detr",
        "score": 0.1,
        "max": 30,
        "activation": "none" if kind == "one table" else kind,
    }
    for found, raw in each_image(clean(source, detection=detection), pictures(2)):
        boxes, scores = np.split(raw["y"], [4], 1) if "y" in raw else (raw["boxes"], np.exp(raw["logits"]))
        if kind == "softmax":
            scores = (scores / scores.sum(1, keepdims=True))[:, :-1]
            scores[scores < scores.max(1, keepdims=True)] = 0
        elif kind == "sigmoid":
            scores = scores / (1 + scores)
        best = [place for place in np.argsort(-scores, axis=None)[:30] if scores.flat[place] > 0.1]
        queries, classes = np.unravel_index(best, scores.shape)
        assert found.classes.tolist() == classes.tolist()
        np.testing.assert_allclose(found.boxes, corners(boxes[queries], (1, 1)).clip(0, 1), atol=1e-5)


def test_feature_maps_give_masks_at_any_size(tmp_path):
    columns = [0, 0, 0, 0, 0, 0] + [0] * networks.WEIGHTS
    source = networks.network(tmp_path / "m.onnx", columns, "", ["c8", "c16", "protos"], dynamic=True)
    detection = {"head": "yolov5", "anchors": [[12, 16], [20, 24]]}
    cleaned = clean(source, export=ANY_SIZE, task="segment", detection=detection)
    for size in ((HEIGHT, WIDTH), (64, 32)):
        for found, raw in each_image(cleaned, pictures(2, *size)):
            table = np.hstack([raw[name].reshape(len(columns), -1) for name in ("c8", "c16")]).T
            rows = rows_of(found, (1 / (1 + np.exp(-table[:, 4:6]))).prod(1))
            np.testing.assert_allclose(
                found.further[MASKS], np.tensordot(table[rows, 6:], raw["protos"], 1), atol=1e-4
            )


def test_yolov8_feature_maps_at_any_size(tmp_path):
    near = np.tile(-2.0 * np.arange(16), 4)
    source = networks.network(
        tmp_path / "m.onnx", [*near, -2, 0, 0, 0], "", ["c8", "c16", "c32"], dynamic=True
    )
    detection = {"head": "yolov8", "classes": 1, "keypoints": [1, 3], "score": 0.1}
    cleaned = clean(source, export=ANY_SIZE, task="pose", detection=detection)
    for found, raw in each_image(cleaned, pictures(2, 64, 32)):
        table = np.hstack([raw[name].reshape(68, -1) for name in ("c8", "c16", "c32")]).T
        rows = rows_of(found, 1 / (1 + np.exp(-table[:, 64])))
        table, grid = table[rows], cells(64, 32)[rows]
        odds = np.exp(table[:, :64].reshape(-1, 4, 16))
        sides = odds @ np.arange(16) / odds.sum(2) * [-1, -1, 1, 1]
        xyxy = (np.tile(grid[:, :2], 2) + 0.5 + sides) * grid[:, 2:] / [32, 64, 32, 64]
        np.testing.assert_allclose(found.boxes, xyxy[:, [1, 0, 3, 2]].clip(0, 1), atol=1e-5)
        places = (2 * table[:, 65:67] + grid[:, :2]) * grid[:, 2:] / [32, 64]
        np.testing.assert_allclose(found.further[KEYPOINTS][:, 0, :2], places, atol=1e-5)


def test_the_cards_head_is_used_only_with_a_task(tmp_path):
    stated = {
        "task": "pose",
        "names": "{0: 'a', 1: 'b', 2: 'c'}",
        "kpt_shape": f"[{POINTS}, 3]",
        "stride": "32",
    }
    stated |= {"imgsz": f"[{HEIGHT}, {WIDTH}]", "author": "Ultralytics", "batch": "1"}
    source = networks.yolo(tmp_path / "m.onnx", "pose", metadata=stated)
    assert clean(source, batch=1, task="pose").shapes[KEYPOINTS][2:] == (POINTS, 3)
    assert list(clean(source, batch=1).shapes) == ["y"]
    assert "states [4, 3]" in refusal(source, "pose", head="yolov8", keypoints=[6, 2])


@pytest.mark.parametrize(
    ("model", "task", "detection", "message"),
    [
        (("segment",), "obb", {}, "task: segment"),
        (("detect",), "segment", {}, "prototypes"),
        (("detect",), "obb", {}, "it is a probability"),
        (("pose",), "pose", {}, "Set detection.keypoints"),
        (("pose",), "pose", {"keypoints": [3, 3]}, "keypoints: [4, 3] or [6, 2]"),
        (("pose",), "pose", {"keypoints": [6, 2]}, "does not end in 6 keypoints"),
        (("pose", "yolov8", 2), "pose", {"keypoints": [3, 3]}, "does not end in 3 keypoints"),
        (("pose",), "obb", {}, "task: pose"),
        (("obb", "end_to_end"), None, {"head": "end_to_end"}, "task: obb"),
        (("obb", "end_to_end"), "obb", {"head": "end_to_end", "boxes": "xyxy"}, "boxes to xywh"),
        (("detect", "end_to_end"), None, {"head": "detr"}, "head to end_to_end"),
        (("detect",), None, {"head": "end_to_end"}, "detection.head: yolov8"),
        (("detect",), None, {"head": "detr"}, "detection.head: yolov8"),
        (("detect", "yolov5"), None, {"head": "detr"}, "needs the NMS"),
        (("detect", "yolov5"), None, {"head": "yolox"}, "already decoded"),
        (("pose",), "pose", {"head": "detr"}, "has no keypoints"),
    ],
)
def test_a_wrong_head_or_task_is_refused(model, task, detection, message, tmp_path):
    source = networks.yolo(tmp_path / "m.onnx", *model)
    assert message in refusal(source, task, **{"head": "yolov8"} | detection)


def test_undecoded_cells_name_their_head(corpus, tmp_path):
    source = tmp_path / shutil.copy(corpus.parent / "faults" / "undecoded_head.onnx", tmp_path)
    with pytest.raises(EngineryError) as raised:
        clean(source, preprocess={"std": 255}, detection={"head": "yolov5"})
    assert "head to yolox" in raised.value.fix
    assert clean(source, preprocess={"std": 255}, detection={"head": "yolox"}).checks["nms"] == "passed"
