"""Masks, keypoints and angles keep their rows through every form of NMS, and every check looks at them."""

import numpy as np
import onnx_ir as ir
import pytest

from converters.data.recorded import generated_samples
from converters.evaluate.accuracy import Baseline
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.graph.cutting import with_outputs
from converters.graph.editing import Builder
from converters.graph.files import load_graph
from converters.graph.shapes import infer_shapes
from converters.graph.structure import ancestors
from converters.heads.nms.further import find_rows
from converters.heads.table import head_of
from converters.predictor.agreement import compare_engine
from converters.predictor.detections import without_empty_masks
from converters.predictor.outputs import ANGLES, KEYPOINTS, MASKS
from converters.settings.precision import Accuracy
from targets.kit.recording import limits_for
from targets.prepare import prepare_target
from targets.settings.graph import PrepareSettings
from tests.converters.cleanup.graphs import build_engine, clean
from tests.converters.heads import networks
from tests.converters.heads.networks import ANY_SIZE, POINTS, pictures
from tests.targets.graphs import graph, platform
from tests.targets.test_prepare import in_low_precision

FURTHER = {"segment": MASKS, "pose": KEYPOINTS, "obb": ANGLES}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Cleans each kind of model once."""
    folder, made = tmp_path_factory.mktemp("detectors"), {}

    def cleaned(kind):
        path = folder / f"{kind}.onnx"
        if kind == "any size":
            source = networks.network(path, [0] * (6 + networks.WEIGHTS), "", ["c8", "protos"], dynamic=True)
            detection = {"head": "yolov5", "anchors": [[12, 16]], "max": 20}
            return clean(source, 2, ANY_SIZE, task="segment", detection=detection)
        if kind == "detr":
            return clean(networks.detr(path, [0, 0, 2]), 2, detection={"head": kind, "activation": "softmax"})
        task, head = ("pose", kind) if kind == "end_to_end" else (kind, "yolov8")
        detection = {"head": head, "max": 20, "keypoints": [POINTS, 3] if task == "pose" else None}
        return clean(networks.yolo(path, task, head), 2, task=task, detection=detection)

    return lambda kind: made.get(kind) or made.setdefault(kind, cleaned(kind))


@pytest.mark.parametrize(
    ("kind", "tensorrt", "form"),
    [
        ("segment", "10.3", "EfficientNMS"),
        ("any size", "8.2", "EfficientNMS"),
        ("pose", "7.2", "BatchedNMS"),
        ("pose", "rtx", "plain"),
        ("obb", "8.5", "rotated"),
        ("obb", "rtx", "rotated"),
        ("end_to_end", "rtx", "the cut"),
        ("detr", "7.1", "the cut"),
    ],
)
def test_each_form_of_nms_gives_the_same_rows(kind, tensorrt, form, models, tmp_path):
    cleaned = models(kind)
    findings = prepare_target(cleaned.path, None, PrepareSettings(platform=platform(tensorrt)), tmp_path)
    assert form in next(repair.detail for repair in findings.repairs if repair.name == "lower_nms")
    assert {check.status for check in findings.checks} == {"passed"}
    runnable = tmp_path / ("reference.onnx" if "NMS" in form else "model.onnx")
    feeds = pictures(2, 32, 64) if kind == "any size" else pictures(2)
    wanted, got = cleaned.run(feeds), Session(runnable).run(feeds)
    assert wanted["num_detections"].min() > 2
    for name, array in wanted.items():
        np.testing.assert_allclose(got[name], array, atol=1e-5)
    if tensorrt == "rtx":
        assert build_engine(runnable) == {name: (-1, *array.shape[1:]) for name, array in wanted.items()}


def test_rows_that_share_a_box_are_told_apart():
    model = graph(
        "(float[1,4,4] b, float[1,4,2] s, float[1,3,4] kb, float[1,3] ks, float[1,3] kc) => (float[1,3] y) "
        "{ y = Identity(ks) }"
    )
    boxes, scores, *found = model.graph.inputs
    model.graph.outputs[:] = [rows := find_rows(Builder(model.graph, "nms"), boxes, scores, found)]
    rows.dtype = ir.DataType.INT64
    same, other = [0.1, 0.1, 0.5, 0.5], [0.1, 0.1, 0.5, 0.5001]
    feeds = {"b": [other, same, same, same], "s": [[0.9, 0], [0.8, 0], [0, 0.9], [0.9, 0]]}
    feeds |= {"kb": [same] * 3, "ks": [0.9, 0.9, 0.8], "kc": [0, 1, 0]}
    (got,) = Session(model).run({name: np.float32([each]) for name, each in feeds.items()}).values()
    assert got.tolist() == [[3, 2, 1]]


@pytest.mark.parametrize("task", FURTHER)
def test_every_comparison_fails_on_another_rows_values(task, models):
    wanted, name = models(task).run(pictures(2)), FURTHER[task]
    stored = wanted | ({MASKS: without_empty_masks(wanted[MASKS])} if task == "segment" else {})

    def verdicts(values, precision="int8"):
        got = wanted | {name: values}
        kit = compare_engine([(stored, got)], limits_for(precision, Accuracy()), 0.01)
        matched = head_of(wanted).match_loosely([(wanted, got)]).share
        return compare("stage", [(wanted, got)]).status, kit.status, matched > 0.8

    assert verdicts(wanted[name]) == ("passed", "passed", True)
    assert verdicts(wanted[name] * 1.002, "fp16") == ("failed", "passed", True)
    assert verdicts(np.roll(wanted[name], 1, axis=1)) == ("failed", "failed", False)
    one_row = wanted[name].copy()
    one_row[0, 0] += 0.1
    assert verdicts(one_row)[0] == "failed"


@pytest.mark.parametrize(("kind", "precision"), [("pose", "fp16"), ("pose", "int8"), ("obb", "fp16")])
def test_coordinates_stay_in_fp32(kind, precision, models, tmp_path):
    out, _, _ = in_low_precision(tmp_path, models(kind).path, platform("rtx"), precision)
    lowered = load_graph(out / "model.onnx").graph
    ends = [value for value in lowered.outputs if value.name in ("detection_boxes", FURTHER[kind])]
    nodes = {value.producer() for value in ancestors(ends, lambda node: node.op_type != "Conv")} - {None}
    arithmetic = [node for node in nodes if node.op_type in ("Add", "Sub", "Mul", "Div", "GatherElements")]
    assert len(arithmetic) > 10
    assert all(value.dtype != ir.DataType.FLOAT16 for node in arithmetic for value in node.inputs)
    assert not any(node.op_type == "QuantizeLinear" for node in nodes)


def test_queries_that_swap_places_lose_no_accuracy(tmp_path):
    """As in RT-DETR, a TopK orders the queries, and rounding may order them otherwise."""

    def cleaned(name, sign):
        ending = """key = ReduceMax<axes=[2]>(rows) signed = Mul(key, sign)
            top, order = TopK<axis=1>(signed, k)
            index = Expand(order, wide) queries = GatherElements<axis=1>(rows, index)
            raw = MatMul(queries, to_boxes) boxes = Sigmoid(raw) logits = MatMul(queries, to_logits)"""
        constants = {
            "sign": np.float32(sign),
            "k": [24],
            "wide": [1, 1, 8],
            "to_boxes": (8, 4),
            "to_logits": (8, 3),
        }
        source = networks.network(
            tmp_path / name, [0] * 8, ending, ["logits", "boxes"], strides=(16,), **constants
        )
        return clean(source, 1, detection={"head": "detr", "activation": "sigmoid"})

    first, second = cleaned("a.onnx", 2), cleaned("b.onnx", -2)
    baseline = Baseline(infer_shapes(first.model), first.interface, generated_samples(first.interface, 2))
    swapped = with_outputs(second.model, [value.name for value in baseline.model.graph.outputs])
    assert baseline.figures(Session(swapped), "comparing").logit_sqnr_db > 60
