import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

from converters.cleanup.passes.stated_head import cut_at_stated_head
from converters.cleanup.state import State
from converters.families.ultralytics.metadata import read_metadata
from converters.frontends.sources import frontend_of
from converters.graph.files import load_graph
from converters.settings.cleanup import CleanSettings
from converters.settings.source import Source
from tests.converters.exports import export
from tests.converters.onnx.models import write_model

STATED = {
    "author": "Ultralytics",
    "stride": "32",
    "imgsz": "[64, 96]",
    "names": "{0: 'cat', 1: 'dog', 2: 'ox'}",
}
YOLOV5 = {"stride": "32", "names": "['cat', 'dog', 'ox']"}
PIXEL_ROWS = {"head": "end_to_end", "boxes": "xyxy", "units": "pixels", "max": 50}


def reading(metadata, outputs, operators=(), picture=(1, 3, 64, 96), dtype=TensorProto.FLOAT):
    nodes = [helper.make_node(op, ["images"], [f"t{at}"]) for at, op in enumerate(operators)]
    nodes += [helper.make_node("Relu", ["images"], [f"output{at}"]) for at in range(len(outputs))]
    ends = [helper.make_tensor_value_info(f"output{at}", 1, [1, *shape]) for at, shape in enumerate(outputs)]
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("images", dtype, picture)], ends)
    model = helper.make_model(graph)
    helper.set_model_props(model, metadata)
    return read_metadata(ir.from_proto(model))


@pytest.mark.parametrize(
    ("metadata", "outputs", "operators", "head"),
    [
        ({"task": "detect"}, [(7, 126)], [], {"head": "yolov8", "score": 0.25, "iou": 0.7, "max": 300}),
        ({"task": "detect"}, [("a", "b")], [], {"head": "yolov8"}),
        ({"task": "segment"}, [(23, 126), (16, 16, 24)], [], {"head": "yolov8"}),
        ({"task": "pose", "kpt_shape": "[5, 2]"}, [(17, 126)], [], {"head": "yolov8", "keypoints": (5, 2)}),
        ({"task": "obb"}, [(8, 126)], [], {"head": "yolov8"}),
        ({"task": "detect", "end2end": "True"}, [(50, 6)], ["TopK"], PIXEL_ROWS),
        ({"task": "detect"}, [(50, 6)], ["TopK"], {"head": "end_to_end"}),
        ({"task": "detect", "args": "{'nms': True}"}, [(50, 6)], ["NonMaxSuppression"], PIXEL_ROWS),
        ({"task": "detect", "args": "{'nms': True}"}, [(7, 126)], [], {"head": "yolov8"}),
        ({"task": "obb", "end2end": "True"}, [(50, 7)], ["TopK"], PIXEL_ROWS | {"boxes": "xywh"}),
        ({"task": "detect", "names": "['a', 'b']"}, [(50, 6)], ["TopK", "GridSample"], {"head": "detr"}),
        (
            {"task": "detect", "names": "['a', 'b']"},
            [(50, 6)],
            ["TopK", "GridSample", "TopK"],
            {"head": "end_to_end", "boxes": "xywh", "units": "normalized"},
        ),
    ],
)
def test_the_head_follows_from_the_metadata_and_the_outputs(metadata, outputs, operators, head):
    card, doubt = reading(STATED | metadata, outputs, operators)
    assert (card.task, card.shape, doubt) == (metadata["task"], (3, 64, 96), None)
    assert card.detection.model_dump(include=set(head)) == head
    resize = "stretch" if "GridSample" in operators else "letterbox"
    assert (card.preprocess.resize, card.preprocess.antialias, card.preprocess.std) == (resize, False, (255,))


def test_yolov5_states_no_task_and_has_its_own_defaults():
    detector, masks, classifier = (
        reading(YOLOV5, outputs, picture=(1, 3, 64, 64)).card
        for outputs in ([(252, 8)], [(252, 40), (32, 16, 16)], [(3,)])
    )
    assert (detector.task, masks.task, classifier.task) == ("detect", "segment", "classify")
    assert (masks.detection.head, masks.detection.iou) == ("yolov5", 0.45)
    assert classifier.preprocess.mean == (123.675, 116.28, 103.53)
    assert reading(YOLOV5, [("rows", 8)], picture=(1, 3, "h", "w")).card.shape is None


def test_a_classifier_is_cropped_as_pillow_does_and_may_be_gray():
    card = reading(STATED | {"task": "classify", "channels": "1"}, [(3,)], picture=(1, 1, 32, 32)).card
    assert (card.task, card.shape, card.labels) == ("classify", (1, 32, 32), ("cat", "dog", "ox"))
    settings = card.preprocess
    assert (settings.resize, settings.crop_ratio, settings.antialias, settings.color) == (
        "crop",
        1,
        True,
        "gray",
    )


@pytest.mark.parametrize(
    ("metadata", "outputs"),
    [
        ({"task": "detect"}, [(84, 126)]),
        ({"task": "segment"}, [(7, 126)]),
        ({"task": "pose"}, [(17, 126)]),
        ({"task": "pose", "kpt_shape": "[2, 5]"}, [(17, 126)]),
        ({"task": "classify"}, [(1000,)]),
        ({"task": "tracking"}, [(7, 126)]),
    ],
)
def test_metadata_that_the_graph_belies_gives_no_task_or_labels(metadata, outputs):
    card, doubt = reading(STATED | metadata, outputs)
    assert (card.task, card.detection, card.labels) == (None, None, ())
    assert "no head for that reads its outputs" in doubt


@pytest.mark.parametrize(
    "text", ["", "{0: 'a'", "{1: 'a'}", "[" * 500, "[[]]", "[0, -1, 3]x", "{[]: 1}", "\0"]
)
def test_damaged_values_are_left_out(text):
    damaged = dict.fromkeys(("names", "imgsz", "args", "channels", "end2end"), text)
    card = reading(STATED | damaged | {"task": "detect"}, [(7, "a")], picture=(1, 3, "h", "w")).card
    assert (card.task, card.labels, card.shape) == ("detect", (), None)


def test_an_input_that_was_edited_voids_the_card_and_other_metadata_makes_none():
    metadata = STATED | {"task": "detect"}
    for edited in ({"picture": (1, 64, 96, 3)}, {"dtype": TensorProto.UINT8}):
        card, doubt = reading(metadata, [(7, 126)], **edited)
        assert card is None and "is ignored" in doubt
    assert reading({"task": "detect"}, [(7, 126)]) == (None, None)


def test_a_dynamic_file_takes_the_stated_size_unless_the_config_gives_one(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[batch, 3, height, width] images) '
        "=> (float[batch, 7, anchors] output0) "
        "{ maps = Conv<strides = [8, 8]>(images, w)  s = Constant<value_ints = [0, 7, -1]>() "
        "output0 = Reshape(maps, s) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(np.ones((7, 3, 1, 1), np.float32), "w"))
    helper.set_model_props(model, STATED | {"task": "detect"})
    onnx.save(model, tmp_path / "m.onnx")
    plain = export(tmp_path, "m.onnx")
    assert (plain.shapes["images"], plain.interface.card.task) == (("batch", 3, 64, 96), "detect")
    assert export(tmp_path, "m.onnx", inputs={"images": {"shape": [3, 8, 8]}}).shapes["images"][2:] == (8, 8)
    assert export(tmp_path, "m.onnx", axes={"width": 32}).shapes["images"][2:] == (64, "width")
    cut = export(tmp_path, "m.onnx", outputs=["maps"]).interface.card
    assert (cut.task, cut.detection, cut.preprocess.resize) == (None, None, "letterbox")


@pytest.mark.parametrize(
    ("name", "task", "side", "labels"),
    [
        ("yolov5n_fp16", "detect", 640, 80),
        ("yolo11n_dynamic_int8", "detect", 320, 80),
        ("yolov8n_seg_dynamic_int8", "segment", 320, 80),
        ("yolov8_lite_face", None, 640, 1),
    ],
)
def test_published_files(corpus, name, task, side, labels):
    path = corpus / "vision" / f"{name}.onnx"
    card = frontend_of({"path": str(path)}).describe(Source(path=path)).card
    assert (card.task, card.shape, len(card.labels)) == (task, (3, side, side), labels)


WITH_NMS = """
g (float[1, 3, 16, 16] images) => (float[1, 10, 6] output0) <
    int64[3] flat = {0, 0, -1}, int64[3] column = {1, -1, 1}, int64[3] row = {1, 1, -1},
    int64[2] parts = {4, 3},
    int64[1] all = {99}, int64[1] last = {2}, int64[2] shape = {1, -1}, int64[1] zero = {0},
    int64[1] ten = {10},
    float cut = {0.4}, float[1] iou = {0.6}, float stride = {4}, float apart = {100},
    float[1, 2, 4] anchors = {1, 3, 1, 3, 1, 1, 3, 3}
> {
    b = Conv<strides = [8, 8]>(images, box)  flat_b = Reshape(b, flat)  reach = Sigmoid(flat_b)
    c = Conv<strides = [8, 8]>(images, cls)  flat_c = Reshape(c, flat)  scores = Sigmoid(flat_c)
    near = Sub(anchors, reach)  far = Add(anchors, reach)  cells = Concat<axis = 1>(near, far)
    boxes = Mul(cells, stride)  table = Concat<axis = 1>(boxes, scores)
    turned = Transpose<perm = [0, 2, 1]>(table)  corners, classes = Split<axis = 2>(turned, parts)
    best = ReduceMax<axes = [2]>(classes)  id = ArgMax<axis = 2>(classes)  number = Cast<to = 1>(id)
    passes = Greater(best, cut)  share = Cast<to = 1>(passes)  kept = Mul(best, share)
    ranks = Reshape(kept, row)
    offset = Mul(number, apart)  moved = Add(corners, offset)
    chosen = NonMaxSuppression(BOXES, ranks, all, iou)  places = Gather<axis = 1>(chosen, last)
    order = Reshape(places, shape)  picks = Squeeze(order, zero)
    rows = Concat<axis = 2>(corners, kept, number)
    found = Gather<axis = 1>(rows, picks)  long = Concat<axis = 1>(found, blank)
    one = Constant<value_ints = [1]>()
    output0 = Slice(long, zero, ten, one)
}"""


def write_with_nms(path, boxes="moved"):
    write_model(path, WITH_NMS.replace("BOXES", boxes), box=(2, 3, 1, 1), blank=(1, 10, 6), cls=(3, 3, 1, 1))
    model = onnx.load(path)
    helper.set_model_props(model, STATED | {"task": "detect", "args": "{'nms': True}"})
    onnx.save(model, path)
    return read_metadata(ir.from_proto(model)).card


def test_the_settings_of_an_exports_own_nms_are_read_from_the_graph(tmp_path):
    card = write_with_nms(tmp_path / "m.onnx")
    stated = {"head": "yolov8", "score": 0.4, "iou": 0.6, "max": 10, "boxes": "xyxy"}
    assert (card.outputs, card.detection.model_dump(exclude_unset=True)) == (("table",), stated)
    assert write_with_nms(tmp_path / "m.onnx", boxes="corners").detection.class_agnostic


@pytest.mark.parametrize(
    ("keys", "outputs"),
    [
        ({"task": "detect"}, ["table"]),
        ({}, ["output0"]),
        ({"detection": {"head": "end_to_end"}}, ["output0"]),
    ],
)
def test_that_nms_is_dropped_only_for_the_head_that_replaces_it(tmp_path, keys, outputs):
    write_with_nms(tmp_path / "m.onnx")
    exported = export(tmp_path, "m.onnx")
    state = State(load_graph(exported.graph), exported.interface, CleanSettings(**keys), {})
    cut_at_stated_head(state)
    assert [value.name for value in state.graph.outputs] == outputs
    assert any(node.op_type == "NonMaxSuppression" for node in state.graph) == (outputs == ["output0"])
