import numpy as np
import onnx
import onnx_ir as ir
import pytest

from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from converters.graph.files import load_graph, save_graph
from converters.heads.nms.greedy import greedy_nms
from converters.heads.nms.node import Nms, append_nms, find_nms, inline_nms, with_score_threshold
from converters.predictor.detections import overlaps
from tests.converters.cleanup.graphs import build_engine, write_graph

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
        {"clip": "after", "drop_empty": True, "iou_threshold": 0.1},
        {"candidates_per_class": 45, "clip": "before", "drop_empty": True, "iou_threshold": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("candidates", [None, 1])
@pytest.mark.parametrize("shape", [(ANCHORS, 4), (ANCHORS, CLASSES, 4)], ids=["shared", "own boxes"])
def test_gives_the_greedy_result(rules, candidates, shape):
    nms = Nms(**PLAIN | rules, candidates=candidates)
    assert_greedy(model_with(nms, box_shape=shape), scene(shape), nms)


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"max_detections": 500},
        {"max_per_class": 5, "clip": "before"},
        {"background_class": 1, "clip": "after"},
    ],
    ids=str,
)
@pytest.mark.parametrize("opset", [11, 18])
def test_the_form_that_measures_gives_the_same_rows(rules, opset):
    nms = Nms(**PLAIN | rules)
    model = with_score_threshold(model_with(nms, opset), 0.05)
    assert "NonMaxSuppression" in [node.op_type for body in model.functions.values() for node in body]
    assert_greedy(model, scene(), nms.model_copy(update={"score_threshold": 0.05}))
    assert not any(each.any() for each in Session(with_score_threshold(model, 2)).run(scene()).values())


def clusters(rng, anchors, classes):
    """Three images: boxes piled on a few objects, the same with tied scores, and one with few that pass."""
    objects = rng.uniform(0, 1, (rng.integers(10, 60), 2))
    nearest = rng.integers(len(objects), size=(3, anchors))
    centres = objects[nearest] + rng.normal(0, 0.004, (3, anchors, 2))
    boxes = np.concatenate([centres - 0.04, centres + 0.04], -1)
    scores = (rng.random((len(objects), classes)) ** 3)[nearest] * rng.uniform(0.8, 1, (3, anchors, classes))
    boxes[1], scores[1] = boxes[1].round(2), scores[1].round(2)
    scores[2, 50:] = 0
    return {"boxes": np.float32(boxes), "scores": np.float32(scores)}


def onnx_runtimes(boxes, scores, nms, tmp_path):
    """One image's rows by ONNX Runtime's NonMaxSuppression, with equal scores in its own order."""
    text = (
        "(float[1,a,4] b, float[1,c,a] s) => (int64[n,3] y) { y = NonMaxSuppression(b, s, most, iou, cut) }"
    )
    limits = {"iou": np.float32([nms.iou_threshold]), "cut": np.float32([nms.score_threshold])}
    path = write_graph(tmp_path / "own.onnx", text, most=[nms.max_detections], **limits)
    classes = scores.shape[1]
    if nms.class_agnostic:
        feeds = {"b": np.tile(boxes, (classes, 1))[None], "s": scores.T.reshape(1, 1, -1)}
        columns, anchors = np.divmod(Session(path).run(feeds)["y"][:, 2], len(boxes))
    else:
        _, columns, anchors = Session(path).run({"b": boxes[None], "s": scores.T[None].copy()})["y"].T
    rows = np.column_stack([boxes[anchors], scores[anchors, columns], columns])
    return rows[np.argsort(-rows[:, 4], kind="stable")][: nms.max_detections]


@pytest.mark.parametrize("seed", range(8))
def test_equals_onnx_runtime_in_a_crowd_at_a_low_cut(seed, tmp_path):
    anchors, classes, most = ((6000, 1, 100), (3000, 4, 300), (5000, 2, 20), (1500, 12, 100))[seed % 4]
    nms = Nms(score_threshold=0.001, iou_threshold=0.5, max_detections=most, class_agnostic=seed > 5)
    feeds = clusters(np.random.default_rng(seed), anchors, classes)
    boxes, scores, ids, counts = Session(model_with(nms, 13, (anchors, 4), classes)).run(feeds).values()
    for image, count in enumerate(counts[:, 0].astype(int)):
        wanted = onnx_runtimes(feeds["boxes"][image], feeds["scores"][image], nms, tmp_path)
        rows = np.column_stack([boxes[image], scores[image], ids[image]])
        np.testing.assert_array_equal(rows[:count], wanted)
        assert not rows[count:].any()
    assert (feeds["scores"][0] > scores[0, int(counts[0, 0]) - 1]).sum() > nms.candidate_count(
        anchors, classes
    )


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
    nms = Nms(**PLAIN, max_per_class=5, candidates_per_class=30, clip="after", drop_empty=True, candidates=1)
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
