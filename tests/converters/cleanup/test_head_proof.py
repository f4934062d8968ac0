"""A head is held against the model. Each model here ends as a real family's export does."""

import shutil

import numpy as np
import onnx
import pytest

from converters.errors import EngineryError
from tests.converters.cleanup.graphs import clean, write_graph
from tests.converters.cleanup.test_head import ANCHORS, SCORES, XYWH, XYXY, model

SIDE = 64
CELLS = np.concatenate(
    [[(x, y, stride) for y in range(SIDE // stride) for x in range(SIDE // stride)] for stride in (8, 16, 32)]
).astype(np.float32)
DECODED = "a = Add(offsets, cell) xy = Mul(a, stride) e = Exp(sizes) wh = Mul(e, stride) "
CORNERS = DECODED + "h = Mul(wh, half) low = Sub(xy, h) high = Add(xy, h) "
ANGLE = "g = Sigmoid(more) q = Sub(g, quarter) angle = Mul(q, pi) "


def detector(tmp_path, ending, *, transposed=False, metadata=None):
    """One row a cell. `ending` makes `t` of offsets, sizes, three logits or scores, and one more column."""
    levels = "".join(
        f"p{s} = AveragePool<kernel_shape=[{s},{s}], strides=[{s},{s}]>(x) c{s} = Conv(p{s}, w, bias) "
        f"r{s} = Reshape(c{s}, flat) "
        for s in (8, 16, 32)
    )
    text = f"""(float[1,3,{SIDE},{SIDE}] x) => (float[] y) {{ {levels}
        all = Concat<axis=2>(r8, r16, r32) rows = Transpose<perm=[0,2,1]>(all)
        offsets, sizes, logits, more = Split<axis=2>(rows, parts) scores = Sigmoid(logits) {ending}
        y = Transpose<perm={[0, 2, 1] if transposed else [0, 1, 2]}>(t)
    }}"""
    numbers = {"half": 0.5, "quarter": 0.25, "pi": np.pi, "cell": CELLS[:, :2], "stride": CELLS[:, 2:]}
    numbers |= {"bias": [0.5, 0.5, 0.8, 0.8, -2, -2, -2, 0], "side": SIDE}
    weights = np.random.default_rng(0).normal(0, 0.5, (8, 3, 1, 1)) * np.c_[[1] * 7 + [0.01]][..., None, None]
    constants = {name: np.float32(value) for name, value in (numbers | {"w": weights}).items()}
    path = write_graph(tmp_path / "m.onnx", text, flat=[1, 8, -1], parts=[2, 2, 3, 1], k=[20], **constants)
    saved = onnx.load(path)
    onnx.helper.set_model_props(saved, metadata or {})
    onnx.save(saved, path)
    return path


def refusal(source, **detection):
    with pytest.raises(EngineryError) as raised:
        clean(source, batch=1, detection=detection)
    return raised.value


@pytest.mark.parametrize("head", ["yolov5", "yolov8"])
@pytest.mark.parametrize("scale", ["Identity(b)", "Div(b, side)"])
def test_a_decoded_head_is_accepted(head, scale, tmp_path):
    ending = DECODED + f"b = Concat<axis=2>(xy, wh) s = {scale} t = Concat<axis=2>(s, scores)"
    cleaned = clean(detector(tmp_path, ending, transposed=head == "yolov8"), detection={"head": head})
    assert cleaned.shapes["num_detections"] == ("batch", 1)
    assert ("in pixels" in cleaned.findings.repairs[-1].detail) == (scale == "Identity(b)")


@pytest.mark.parametrize("boxes", [None, "xyxy", "yxyx"])
@pytest.mark.parametrize("units", [None, "pixels"])
@pytest.mark.parametrize("squash", ["Identity", "Sigmoid"])
def test_cell_offsets_are_refused_however_they_are_read(boxes, units, squash, tmp_path):
    ending = f"r = Concat<axis=2>(offsets, sizes) b = {squash}(r) t = Concat<axis=2>(b, scores)"
    assert "undecoded" in refusal(detector(tmp_path, ending), head="yolov5", boxes=boxes, units=units).fix


@pytest.mark.parametrize("more", [{}, {"activation": "sigmoid"}, {"classes": 3}, {"classes": 4}])
@pytest.mark.parametrize("column", ["angle", "xy", "more"])
def test_angles_keypoints_and_mask_weights_are_refused(column, more, tmp_path):
    ending = DECODED + ANGLE + f"t = Concat<axis=2>(xy, wh, scores, {column})"
    error = refusal(detector(tmp_path, ending, transposed=True), head="yolov8", **more)
    task = "task: pose" if column == "xy" else "task: obb"
    assert "keypoints" in error.cause and (task in error.fix or "Remove detection.classes" in error.fix)


@pytest.mark.parametrize("head", ["yolov5", "yolov8"])
@pytest.mark.parametrize("more", [{}, {"activation": "sigmoid"}, {"classes": 1}, {"boxes": "xyxy"}])
def test_end_to_end_rows_are_refused(head, more, tmp_path):
    ending = f"""{CORNERS} best = ReduceMax<axes=[2]>(scores) i = ArgMax<axis=2>(scores) id = Cast<to=1>(i)
        u = Concat<axis=2>(low, high, best, id) t, order = TopK<axis=1>(u, k)"""
    fix = refusal(detector(tmp_path, ending), head=head, **more).fix
    assert "head to end_to_end" in fix or "Remove detection.classes" in fix


def test_class_ids_are_told_by_their_values_too(tmp_path):
    rows = np.column_stack([XYXY, SCORES[:, 0], np.arange(ANCHORS) % 2])[:25]
    source = model(tmp_path, faint=0, out=rows)
    assert "finished detections" in refusal(source, head="yolov8", boxes="xyxy").cause


@pytest.mark.parametrize(
    ("ending", "wrong", "fix", "right"),
    [
        (CORNERS + "t = Concat<axis=2>(low, high, scores)", {}, "boxes to xyxy", {"boxes": "xyxy"}),
        (DECODED + "t = Concat<axis=2>(xy, wh, scores)", {"boxes": "xyxy"}, "boxes to xywh", {}),
        (DECODED + "t = Concat<axis=2>(xy, wh, scores)", {"units": "normalized"}, "remove detection.u", {}),
        (DECODED + "t = Concat<axis=2>(xy, wh, scores)", {"activation": "sigmoid"}, "Remove detection.a", {}),
        (DECODED + "t = Concat<axis=2>(xy, wh, scores)", {"classes": 2}, "Remove detection.classes", {}),
        (
            DECODED + "t = Concat<axis=2>(xy, wh, logits)",
            {},
            "detection.activation",
            {"activation": "sigmoid"},
        ),
    ],
)
def test_following_the_fix_gives_the_right_detections(ending, wrong, fix, right, tmp_path):
    source, settings = detector(tmp_path, ending, transposed=True), {"head": "yolov8", "score": 0.1}
    assert fix in refusal(source, **settings, **wrong).fix
    feeds = {"x": np.random.default_rng(0).normal(0, 3, (1, 3, SIDE, SIDE)).astype(np.float32)}
    found = clean(source, batch=1, detection=settings | right).run(feeds)
    plain = detector(tmp_path, DECODED + "t = Concat<axis=2>(xy, wh, scores)", transposed=True)
    for name, wanted in clean(plain, batch=1, detection=settings).run(feeds).items():
        np.testing.assert_allclose(found[name], wanted, atol=1e-5)
    assert found["num_detections"].item() > 5


@pytest.mark.parametrize(
    ("head", "metadata", "message"),
    [
        ("yolov8", {"names": "{0: 'a', 1: 'b'}"}, "columns of a yolov5 head"),
        ("yolov5", {"names": "['a', 'b', 'c']"}, "columns of a yolov8 head"),
        ("yolov8", {"task": "pose"}, "keypoints"),
        ("yolov8", {"task": "obb"}, "angles"),
    ],
)
def test_the_models_metadata_is_heard(head, metadata, message, tmp_path):
    source = detector(tmp_path, DECODED + "t = Concat<axis=2>(xy, wh, scores)", metadata=metadata)
    assert message in refusal(source, head=head).cause


@pytest.mark.parametrize(
    ("head", "first", "rest"), [("yolov8", 0.001, 0.6), ("yolov8", 1, 0.001), ("yolov5", 0.001, 0.001)]
)
def test_objectness_is_told_by_its_values(head, first, rest, tmp_path):
    scores = np.column_stack(
        [np.full(ANCHORS, first), np.random.default_rng(0).uniform(0, rest, (ANCHORS, 3))]
    )
    source = model(tmp_path, out=np.hstack([XYWH, scores]), faint=0 if first == 1 else 1e-3)
    assert "has the scores of a" in refusal(source, head=head).cause


def test_masks_are_left_out_only_on_request(tmp_path):
    table = np.hstack([XYWH, SCORES, np.full((ANCHORS, 32), -1)]).T
    source = model(tmp_path, out=table, masks=np.zeros((32, 8, 16)))
    assert "detection.classes to 2" in refusal(source, head="yolov8", classes=1).fix
    assert "without their masks" in clean(source, detection={"head": "yolov8", "classes": 2}).warnings


def test_another_output_is_not_dropped(tmp_path):
    source = model(tmp_path, boxes=XYXY, scores=SCORES, lanes=np.zeros((2, 8, 16)))
    assert "does not read 'lanes'" in refusal(source, head="boxes_scores").cause
    kept = {"outputs": ["boxes", "scores"]}
    assert clean(source, export=kept, detection={"head": "boxes_scores"}, **kept).checks["nms"] == "passed"


def test_detr_needs_its_centres_and_its_softmax(tmp_path):
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(0, 1, (30, 2)), rng.uniform(0.02, 0.3, (30, 2))])
    source = model(tmp_path, boxes=boxes, logits=rng.normal(-3, 1, (30, 6)) + 9 * np.eye(6)[5])
    settings = {"head": "boxes_scores"}
    assert "boxes to xywh" in refusal(source, **settings).fix
    assert "softmax" in refusal(source, **settings, boxes="xywh", activation="sigmoid").fix
    cleaned = clean(source, detection=settings | {"boxes": "xywh", "activation": "softmax"})
    assert "5 is the background" in cleaned.findings.repairs[-1].detail


def test_a_softmax_without_a_background_is_refused(tmp_path):
    source = model(tmp_path, boxes=XYXY, logits=np.random.default_rng(0).normal(-4, 1, (ANCHORS, 6)))
    assert "sigmoid" in refusal(source, head="boxes_scores", activation="softmax").fix


def test_boxes_with_y_first_are_told_by_their_order(tmp_path):
    y, x = np.divmod(np.arange(2500), 50)
    boxes = np.column_stack([y, x, y + 1, x + 1]) / 50
    source = model(tmp_path, boxes=boxes, scores=np.full((2500, 2), 0.1))
    assert "yxyx" in refusal(source, head="boxes_scores").fix


def test_feature_maps_behind_a_sigmoid_are_refused(tmp_path):
    source = model(tmp_path, fine=np.full((12, 4, 8), 0.5))
    assert "not the logits" in refusal(source, head="yolov5", anchors=[[1, 2, 3, 4]]).cause


@pytest.mark.parametrize(
    ("name", "head", "message"),
    [
        ("yolox_nano", "yolov5", "head to yolox"),
        ("yolov8_lite_face", "yolov5", "keypoints"),
        ("yolo11n_dynamic_int8", "yolov8", None),
    ],
)
def test_published_models(name, head, message, corpus, tmp_path):
    source = tmp_path / shutil.copy(corpus / "vision" / f"{name}.onnx", tmp_path)
    if message:
        error = refusal(source, head=head)
        assert message in error.cause + error.fix
    else:
        assert clean(source, batch=1, detection={"head": head}).findings.facts["detection_classes"] == 80
