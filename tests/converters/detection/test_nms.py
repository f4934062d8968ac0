import numpy as np
import onnx
import onnx_ir as ir
import pytest

from converters.detection.greedy import greedy_nms
from converters.detection.matching import overlaps
from converters.detection.nms import Nms, append_nms, find_nms, inline_nms
from converters.errors import EngineryError
from converters.graphs import load_graph, save_graph
from converters.runtime import Session
from tests.converters.cleanup.graphs import build_engine

ANCHORS, CLASSES = 60, 3
PLAIN = {"score_threshold": 0.3, "iou_threshold": 0.4, "max_detections": 40}


def model_with(nms, opset=13, box_shape=(ANCHORS, 4), classes=CLASSES):
    boxes = ir.val("boxes", ir.DataType.FLOAT, ["batch", *box_shape])
    scores = ir.val("scores", ir.DataType.FLOAT, ["batch", box_shape[0], classes])
    graph = ir.Graph([boxes, scores], [], nodes=[], opset_imports={"": opset}, name="nms")
    model = ir.Model(graph, ir_version=7)
    graph.outputs.extend(append_nms(model, boxes, scores, nms))
    return model


def scene(box_shape=(ANCHORS, 4)):
    rng = np.random.default_rng(0)
    centres = rng.uniform(-0.3, 1.3, (3, *box_shape[:-1], 2))
    halves = rng.uniform(0.1, 0.5, centres.shape)
    boxes = np.concatenate([centres - halves, centres + halves], -1).astype(np.float32)
    scores = rng.random((3, ANCHORS, CLASSES), np.float32).round(2)  # with ties
    scores[2] = 0
    return {"boxes": boxes, "scores": scores}


def greedy(boxes, scores, nms):
    """One image, class by class, as TensorFlow and Caffe do it."""
    kept = []
    for column in sorted(set(range(CLASSES)) - {nms.background_class}):
        own = boxes[:, column] if boxes.ndim == 3 else boxes
        judged = own.clip(0, 1) if nms.clip == "before" else own
        shown = own.clip(0, 1) if nms.clip else own
        empty = ((shown[:, 2:] - shown[:, :2]).prod(1) <= 0) & nms.drop_empty
        chosen = []
        for anchor in np.argsort(-scores[:, column], kind="stable")[: nms.candidates_per_class]:
            if scores[anchor, column] <= np.float32(nms.score_threshold):
                break
            if empty[anchor] and nms.clip == "before":
                continue
            if not (overlaps(judged[[anchor]], judged[chosen]) > nms.iou_threshold).any():
                chosen.append(anchor)
        chosen = [anchor for anchor in chosen[: nms.max_per_class] if not empty[anchor]]
        kept += [[*shown[anchor], scores[anchor, column], column + nms.class_offset] for anchor in chosen]
    return np.array(sorted(kept, key=lambda row: -row[4])[: nms.max_detections]).reshape(-1, 6)


def assert_greedy(model, feeds, nms):
    boxes, scores, classes, counts = Session(model).run(feeds).values()
    assert scores.shape == (3, nms.max_detections)
    assert counts[0] > 0
    for wanted, got in zip(
        greedy_nms(*feeds.values(), nms).values(), (boxes, scores, classes, counts), strict=True
    ):
        np.testing.assert_array_equal(got, wanted)
    for image, count in enumerate(counts[:, 0].astype(int)):
        rows = np.column_stack([boxes[image], scores[image], classes[image]])
        np.testing.assert_array_equal(
            rows[:count], greedy(feeds["boxes"][image], feeds["scores"][image], nms)
        )
        assert not rows[count:].any()


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"max_detections": 500},
        {"max_per_class": 5, "class_offset": 1, "clip": "after", "drop_empty": True},
        {"max_per_class": 5, "clip": "before", "drop_empty": True},
        {"background_class": 0, "candidates_per_class": 12},
        {"background_class": 1, "clip": "after"},
    ],
    ids=str,
)
def test_gives_the_greedy_result(rules):
    nms = Nms(**PLAIN | rules)
    assert_greedy(model_with(nms), scene(), nms)


def test_each_class_may_have_its_own_boxes():
    nms, shape = Nms(**PLAIN, background_class=0), (ANCHORS, CLASSES, 4)
    assert_greedy(model_with(nms, box_shape=shape), scene(shape), nms)


def test_a_long_chain_of_overlaps_settles():
    starts = np.arange(ANCHORS, dtype=np.float32) * 0.3
    boxes = np.stack([starts * 0, starts, starts * 0 + 1, starts + 1], -1)[None]
    scores = np.linspace(0.9, 0.5, ANCHORS, dtype=np.float32).reshape(1, -1, 1)
    found = Session(model_with(Nms(**PLAIN), classes=1)).run({"boxes": boxes, "scores": scores})
    np.testing.assert_array_equal(found["detection_boxes"][0, :30], boxes[0, ::2])


def test_classes_suppress_each_other_when_agnostic():
    feeds = {"boxes": np.float32([[[0, 0, 1, 1]]]), "scores": np.float32([[[0.5, 0.9, 0.6]]])}
    found = Session(model_with(Nms(**PLAIN, class_agnostic=True), box_shape=(1, 4))).run(feeds)
    assert (found["num_detections"][0], found["detection_classes"][0, 0]) == (1, 1)


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_survives_a_file_and_builds_once_inlined(opset, tmp_path):
    nms = Nms(**PLAIN, max_per_class=5, candidates_per_class=30, clip="after", drop_empty=True)
    save_graph(model_with(nms, opset), tmp_path / "whole.onnx")
    onnx.checker.check_model(tmp_path / "whole.onnx", full_check=True)
    model = load_graph(tmp_path / "whole.onnx")
    assert find_nms(model).nms == nms

    inline_nms(model)

    assert find_nms(model) is None
    assert_greedy(model, scene(), nms)
    save_graph(model, tmp_path / "plain.onnx")
    assert build_engine(tmp_path / "plain.onnx")["detection_boxes"] == (-1, 40, 4)


def test_refuses_what_tensorrt_could_not_build():
    with pytest.raises(EngineryError, match="TopK stops at 3840"):
        model_with(Nms(**PLAIN | {"max_detections": 5000}))
    with pytest.raises(EngineryError, match="fixed A and C"):
        model_with(Nms(**PLAIN), box_shape=("anchors", 4))
