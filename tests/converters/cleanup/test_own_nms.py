"""A model's own NonMaxSuppression, against ONNX Runtime's."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from converters.cleanup.padding import nms
from converters.cleanup.passes import preprocess
from converters.data.generated import probe
from converters.data.recorded import generated_samples
from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline
from converters.evaluate.runtime import Session
from converters.graph.editing import Builder
from converters.graph.files import load_graph
from converters.heads.nms import selection
from converters.heads.nms.suppression import is_nms_loop
from converters.precision.apply import apply_plan
from converters.precision.fp16.overflow import unsafe_in_fp16
from converters.precision.record import Plan
from targets.lowering.operators import own_nms
from targets.lowering.proof import prove_lowering
from targets.prepare import prepare_target
from targets.settings.graph import PrepareSettings
from tests.converters.cleanup.graphs import build_engine, clean, write_graph
from tests.targets.graphs import platform

ROWS = {
    "plain": 64,
    "torchvision": 20,
    "yolov5": 50,
    "yolov7": 25,
    "ultralytics": 30,
    "mmdeploy": 20,
    "per_class": 24,
}
SPLIT = "b = Slice(x, zero, four, two) t = Slice(x, four, end, two) s = Transpose<perm=[0,2,1]>(t) "
NUMBERS = {
    "zero": [0],
    "two": [2],
    "four": [4],
    "end": [99],
    "iou": np.float32([0.4]),
    "score": np.float32([0.3]),
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    subprocess.run([sys.executable, Path(__file__).with_name("nms_exports.py"), folder], check=True)
    return folder


def bare(tmp_path, nodes, anchors=300, classes=1, **numbers):
    text = f"(float[1,{anchors},{4 + classes}] x) => (int64[] y) {{ {SPLIT} {nodes} }}"
    return write_graph(tmp_path / "m.onnx", text, **NUMBERS | numbers)


def crowds(anchors, classes):
    """Corners in any order; then tied scores, boxes with no area, and an image with no score above zero."""
    images = np.random.default_rng(0).uniform(-0.2, 1, (4, anchors, 4 + classes)).astype(np.float32)
    images[1] = images[1].round(1)
    images[2, ::2, 2] = images[2, ::2, 0]
    images[3, :, 4:] -= 1
    return {"x": images}


def lowered(cleaned, version, **options):
    """The operators that this release is given, and a session that computes what they do."""
    out = cleaned.path.with_name(f"{version}{len(options)}")
    out.mkdir()
    findings = prepare_target(
        cleaned.path, None, PrepareSettings(platform=platform(version), options=options), out
    )
    assert {check.status for check in findings.checks} == {"passed"}
    twin = next(path for path in (out / "reference.onnx", out / "model.onnx") if path.exists())
    return {node.op_type for node in load_graph(out / "model.onnx").graph}, Session(twin)


def test_the_endings_that_exporters_write(exports, tmp_path):
    strengths = np.reshape([0, 4, 10, 30], (4, 1, 1, 1))
    feeds = {"x": np.float32(np.random.default_rng(0).normal(0, 1, (4, 3, 32, 32)) * strengths)}
    for name, rows in ROWS.items():
        cleaned = clean(Path(shutil.copy(exports / f"{name}.onnx", tmp_path)), batch=4)
        assert cleaned.assert_same_rows(feeds)[-1].any(), name
        assert (cleaned.checks["padding"], cleaned.checks["padded batch"]) == ("passed", "passed"), name
        assert next(iter(build_engine(cleaned.path).values()))[:2] == (-1, rows), name
        assert cleaned.checks["before the selection"] == "passed", name
        (listed,) = cleaned.interface.padding.rows
        assert {*listed.outputs, listed.count} - {None} == set(cleaned.shapes), name
        assert {shape[1] for shape in listed.outputs.values()} == {rows}, name
        if name in ("yolov5", "ultralytics", "per_class"):
            operators, twin = lowered(cleaned, "8.5")
            assert "EfficientNMS_TRT" in operators and "Loop" not in operators, name
            np.testing.assert_equal(twin.run(feeds), cleaned.run(feeds), name)


@pytest.mark.parametrize(
    ("name", "columns"), [("yolov7", [1, 2, 3, 4, 6, 5]), ("torchvision", range(6)), ("mmdeploy", range(6))]
)
def test_end_to_end_gives_the_standard_outputs(name, columns, exports, tmp_path):
    source = Path(shutil.copy(exports / f"{name}.onnx", tmp_path))
    cleaned = clean(source, batch=1, detection={"head": "end_to_end", "score": 0.45})
    feeds = {"x": np.float32(np.random.default_rng(0).normal(0, 20, (1, 3, 32, 32)))}
    own = [each[0] if name == "mmdeploy" else each for each in Session(source).run(feeds).values()]
    rows = np.column_stack(own)[:, columns]
    rows = rows[rows[:, 4] > 0.45]
    operators, twin = lowered(cleaned, "8.5")
    boxes, scores, classes, count = (each[0, : len(rows)] for each in twin.run(feeds).values())
    assert count == len(rows) > 3 and "EfficientNMS_TRT" in operators and "Loop" not in operators
    np.testing.assert_allclose(boxes, rows[:, [1, 0, 3, 2]].clip(0, 32) / 32, atol=1e-5)
    np.testing.assert_allclose(np.c_[scores, classes], rows[:, 4:], atol=1e-5)


@pytest.mark.skipif(not importlib.util.find_spec("tf2onnx"), reason="needs TensorFlow and tf2onnx")
def test_the_endings_that_tf2onnx_writes(tmp_path):
    subprocess.run([sys.executable, Path(__file__).with_name("tf_nms_exports.py"), tmp_path], check=True)
    strengths = np.reshape([0, 3, 6, 20], (4, 1, 1, 1))
    feeds = {"x": np.float32(np.random.default_rng(0).normal(0, 1, (4, 32, 32, 3)) * strengths)}
    sources = sorted(tmp_path.glob("*.onnx"))
    assert len(sources) == 6
    for source in sources:
        cleaned = clean(source, batch=4)
        assert cleaned.assert_same_rows(feeds)[-1].any(), source.stem
        proofs = {cleaned.checks[name] for name in ("before the selection", "padding", "padded batch")}
        assert proofs == {"passed"}, source.stem
        (listed,) = cleaned.interface.padding.rows
        assert {*listed.outputs, listed.count} - {None} == set(cleaned.shapes), source.stem


def test_boxes_that_are_shifted_by_class_stay_out_of_fp16(exports, tmp_path):
    cleaned = clean(Path(shutil.copy(exports / "yolov7.onnx", tmp_path)))
    unsafe = unsafe_in_fp16(cleaned.model, cleaned.interface, {})
    kinds = {
        kept: {node.op_type for node in cleaned.model.graph if (node.outputs[0].name in unsafe) == kept}
        for kept in (True, False)
    }
    constraints = apply_plan(cleaned.model, Plan(precision="fp16", fp32=unsafe), typed=False)
    body = next(filter(is_nms_loop, cleaned.model.graph)).attributes["body"].as_graph()
    assert {constraints.get(node.name) for node in body if node.op_type == "MatMul"} == {"fp32"}
    assert {"Add", "Sub", "TopK", "Loop"} <= kinds[True] and "Conv" in kinds[False] - kinds[True]


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(
    ("settings", "classes", "most"),
    [("most, iou, score", 1, 2**62), ("most, iou, score", 3, 7), ("most, iou", 2, 300), ("most", 2, 1)],
)
def test_the_same_indices_in_the_same_order(settings, classes, most, centred, tmp_path):
    node = f"y = NonMaxSuppression<center_point_box={centred}>(b, s, {settings})"
    cleaned = clean(bare(tmp_path, node, classes=classes, most=[most]), batch=4)
    assert len(cleaned.assert_same_rows(crowds(300, classes))[0])


@pytest.mark.parametrize(
    ("version", "plugin"), [("10.3", "EfficientNMS_TRT"), ("7.2", "BatchedNMSDynamic_TRT"), ("7.1", "Loop")]
)
def test_a_plugin_gives_the_same_indices(version, plugin, tmp_path):
    node = "y = NonMaxSuppression(b, s, most, iou)"
    cleaned = clean(bare(tmp_path, node, anchors=60, classes=3, most=[7]), batch=4)
    operators, twin = lowered(cleaned, version)
    assert operators & {"EfficientNMS_TRT", "BatchedNMSDynamic_TRT", "Loop"} == {plugin}
    np.testing.assert_equal(twin.run(crowds(60, 3)), cleaned.run(crowds(60, 3)))


def test_an_nms_stays_plain_where_the_plugin_would_lose_boxes(tmp_path, monkeypatch):
    """Of boxes that all pass and mostly overlap, the weakest can be among the few that are kept."""
    node = "y = NonMaxSuppression(b, s, most, iou)"
    cleaned = clean(bare(tmp_path, node, most=[20], iou=np.float32([0.01])), batch=1)
    monkeypatch.setattr(own_nms, "TOPK_LIMIT", 30)
    for options in ({}, {"nms": "efficient"}):
        assert "EfficientNMS_TRT" not in lowered(cleaned, "8.5", **options)[0]


def test_a_count_that_is_capped_by_the_number_of_boxes_that_passed_a_mask(tmp_path):
    nodes = """v = Reshape(t, flat) m = Greater(v, score) c = Compress(v, m) n = Shape(c) most = Min(n, end)
        b2 = Compress<axis=1>(b, m) s2 = Compress<axis=2>(s, m) y = NonMaxSuppression(b2, s2, most, iou)"""
    cleaned = clean(bare(tmp_path, nodes, flat=[-1]), batch=4)
    assert len(cleaned.assert_same_rows(crowds(300, 1))[0]) == 99
    with pytest.raises(EngineryError, match="keeps a number of boxes that depends on the image"):
        clean(bare(tmp_path, nodes.replace("Min(n, end)", "Div(n, two)"), flat=[-1]))


@pytest.mark.parametrize("passing", [1024, 1025, 5000])
def test_a_box_beyond_the_first_candidates_is_found(passing, tmp_path):
    """The one box of the second object has the lowest score that passes."""
    nodes = "r = NonMaxSuppression(b, s, most, iou, score) y = Slice(r, zero, end)"
    cleaned = clean(bare(tmp_path, nodes, anchors=5000, most=[2**62], score=np.float32([0.9])), batch=1)
    assert cleaned.shapes["y"] == ("batch", 99, 3)
    image = np.float32([[0, 0, 1, 1, 0]] * 5000)
    image[:passing, 4] = np.linspace(1, 0.95, passing)
    image[passing - 1, :4] += 2
    results = cleaned.run({"x": image[None]})
    assert results["y"][0, : results["y_count"].item(), 2].tolist() == [0, passing - 1]


def test_a_sort_of_more_than_tensorrt_can_sort_is_cut_to_the_rows_that_are_read(tmp_path):
    nodes = """v = Reshape(t, flat) m = Greater(v, score) c = Compress(v, m) n = Shape(c)
        sorted, order = TopK(c, n) y = Slice(order, zero, end)"""
    cleaned = clean(bare(tmp_path, nodes, anchors=5000, flat=[-1]), batch=4)
    cleaned.assert_same_rows(crowds(5000, 1))
    assert build_engine(cleaned.path)["y"] == (-1, 99)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(
    ("settings", "classes", "most"),
    [("most, iou, score", 1, 2**62), ("most, iou, score", 3, 7), ("most, iou", 2, 40), ("most", 30, 1)],
)
def test_crowds_give_the_same_indices(settings, classes, most, centred, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "candidates_for", lambda detections: 20)
    node = f"y = NonMaxSuppression<center_point_box={centred}>(b, s, {settings})"
    cleaned = clean(bare(tmp_path, node, classes=classes, most=[most]), batch=4)
    assert len(cleaned.assert_same_rows(crowds(300, classes))[0]) > 20
    assert (cleaned.checks["padding"], cleaned.checks["padded batch"]) == ("passed", "passed")
    assert centred or build_engine(cleaned.path)["y"][0] == -1


def test_more_boxes_are_kept_than_tensorrt_can_sort(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "candidates_for", lambda detections: 20)
    source = bare(tmp_path, "y = NonMaxSuppression(b, s, most, iou, score)", anchors=4000, most=[2**62])
    starts = np.arange(4000)[:, None] * 2
    image = np.hstack(
        [starts + np.array([0, 0, 1, 1]), np.random.default_rng(0).uniform(0.5, 1, starts.shape)]
    )
    assert len(clean(source, batch=1).assert_same_rows({"x": np.float32(image[None])})[0]) == 4000


def test_a_wrong_rewrite_is_caught_though_generated_pictures_show_nothing(exports, tmp_path, monkeypatch):
    monkeypatch.setattr(nms, "Limits", lambda *sizes, iou, real=nms.Limits: real(*sizes, iou=iou + 0.2))
    with pytest.raises(EngineryError, match="it gave other results"):
        clean(Path(shutil.copy(exports / "torchvision.onnx", tmp_path)))


def test_padded_rows_do_not_pass_for_a_raw_head(exports, tmp_path):
    with pytest.raises(EngineryError):
        clean(Path(shutil.copy(exports / "yolov7.onnx", tmp_path)), batch=1, detection={"head": "yolov5"})


def test_a_clean_graph_can_be_cleaned_again(tmp_path):
    first = clean(bare(tmp_path, "y = NonMaxSuppression(b, s, most, iou, score)", most=[9]), batch=4)
    again = clean(first.path, batch=4)
    np.testing.assert_equal(again.run(crowds(300, 1)), Session(first.path).run(crowds(300, 1)))
    assert any(map(is_nms_loop, again.model.graph))


def test_a_wrong_repair_of_the_layers_is_caught_though_the_outputs_hold_only_padding(
    exports, tmp_path, monkeypatch
):
    source, settings = Path(shutil.copy(exports / "yolov7.onnx", tmp_path)), {"std": 255, "fold": True}
    assert clean(source, preprocess=settings).checks["before the selection"] == "passed"
    real = preprocess._normalise
    monkeypatch.setattr(preprocess, "_normalise", lambda build, *rest: halved(build, real(build, *rest)))
    with pytest.raises(EngineryError, match="before the selection"):
        clean(source, preprocess=settings)


def halved(build, value):
    readers, result = value.uses(), build.op("Mul", value, 0.5)
    for node, index in readers:
        node.replace_input_with(index, result)
    return result


def test_a_dynamic_size_is_named_as_the_obstacle(tmp_path):
    text = f"(float[1,boxes,5] x) => (int64[] y) {{ {SPLIT} y = NonMaxSuppression(b, s, end, iou) }}"
    source = write_graph(tmp_path / "m.onnx", text, **NUMBERS)
    export = {"inputs": {"x": {"shape": ["boxes", 5]}}, "axes": {"boxes": {"min": 10, "max": 20}}}
    with pytest.raises(EngineryError, match="no dynamic axis besides the batch") as raised:
        clean(source, export=export)
    assert "sizes as numbers" in raised.value.fix


@pytest.mark.parametrize("classes", [1, 3])
def test_the_loop_is_right_on_tensorrt_7_which_ignores_its_condition(classes, tmp_path):
    node = "y = NonMaxSuppression(b, s, most, iou, score)"
    cleaned = clean(bare(tmp_path, node, anchors=40, classes=classes, most=[5]), batch=4)
    findings = prepare_target(cleaned.path, None, PrepareSettings(platform=platform("7.1")), tmp_path)
    assert f"runs {40 * classes} rounds" in "".join(findings.warnings)
    lowered = load_graph(tmp_path / "model.onnx")
    body = next(filter(is_nms_loop, lowered.graph)).attributes["body"].as_graph()
    body.outputs[0] = Builder(body, "ignored", opset=11).op("Identity", body.inputs[1])
    np.testing.assert_equal(Session(lowered).run(crowds(40, classes)), cleaned.run(crowds(40, classes)))


@pytest.mark.parametrize(
    ("version", "precision", "warned"),
    [("8.5", "fp16", True), ("8.5", "fp32", False), ("10.3", "fp16", False)],
)
def test_fp16_on_an_old_release_is_warned_of(version, precision, warned, tmp_path):
    cleaned = clean(bare(tmp_path, "y = NonMaxSuppression(b, s, most, iou, score)", anchors=40, most=[5]))
    settings = PrepareSettings(platform=platform(version), precision=precision, options={"nms": "plain"})
    assert ("FP16" in "".join(prepare_target(cleaned.path, None, settings, tmp_path).warnings)) == warned


def test_a_wrong_lowering_is_caught_though_generated_pictures_show_nothing(exports, tmp_path):
    cleaned = clean(Path(shutil.copy(exports / "yolov7.onnx", tmp_path)))
    assert not cleaned.run(probe(cleaned.interface, "max", seed=1))[cleaned.interface.outputs[-1].name].any()

    def statuses(op_type=None):
        model = load_graph(cleaned.path)
        for node in [node for node in model.graph if node.op_type == op_type][:1]:
            after = Builder(model.graph, "wrong", before=list(model.graph)[list(model.graph).index(node) + 1])
            halved(after, node.outputs[0])
        return [check.status for check in prove_lowering(cleaned.path, model)]

    assert statuses() == ["passed", "passed"]
    assert statuses("Relu") == ["failed", "passed"]
    assert statuses("Sigmoid") == ["passed", "failed"]


def test_a_lowering_that_never_saw_a_row_is_not_called_proved(tmp_path):
    nodes = "p = Sigmoid(s) y = NonMaxSuppression(b, p, most, iou, score)"
    cleaned = clean(bare(tmp_path, nodes, most=[5], score=np.float32([2])))
    (check,) = prove_lowering(cleaned.path, cleaned.model)
    assert (check.name, check.status) == ("lowered selection", "not_run")


def test_the_accuracy_budget_judges_the_layers_and_not_the_padding(exports, tmp_path):
    cleaned = clean(Path(shutil.copy(exports / "torchvision.onnx", tmp_path)))
    judge = Baseline(cleaned.model, cleaned.interface, generated_samples(cleaned.interface, 2))
    variant = judge.model.clone()
    relu = next(node for node in variant.graph if node.op_type == "Relu")
    halved(Builder(variant.graph, "wrong", before=relu.outputs[0].consumers()[0]), relu.outputs[0])
    figures = judge.figures(Session(variant, optimize=False), "judging")
    assert figures.sqnr_db == figures.logit_sqnr_db < 40
    assert figures.agreement is None


def test_the_accuracy_budget_forgives_a_second_stage_the_order_of_its_rows(tmp_path):
    nodes = """r = NonMaxSuppression(b, s, most, iou) i = Gather<axis=1>(r, last) flat = Squeeze(x, zero)
        rows = Gather(flat, i) y = MatMul(rows, w)"""
    text = f"(float[1,50,5] x) => (float[] y) {{ {SPLIT} {nodes} }}"
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, **NUMBERS, most=[9], last=2, w=(5, 8)))
    judge = Baseline(cleaned.model, cleaned.interface, generated_samples(cleaned.interface, 2))

    def decibels(change):
        variant = judge.model.clone()
        layer = next(node for node in variant.graph if node.op_type == "MatMul")
        layer.replace_input_with(0, change(Builder(variant.graph, "changed", before=layer), layer.inputs[0]))
        return judge.figures(Session(variant, optimize=False), "judging").logit_sqnr_db

    assert decibels(lambda build, rows: build.op("Gather", rows, np.arange(9)[::-1], axis=-2)) > 100
    assert decibels(lambda build, rows: build.op("Mul", rows, 0.5)) < 10


def test_scores_that_tie_only_in_float16_fail_no_proof(tmp_path):
    text = """(float16[1,2000] x) => (int64[] y) { p = Sigmoid(x) v = Reshape(p, flat) m = Greater(v, half)
        c = Compress(v, m) n = Shape(c) sorted, y = TopK(c, n) }"""
    cleaned = clean(write_graph(tmp_path / "m.onnx", text, flat=[-1], half=np.float16(0.8)))
    assert cleaned.checks["padded batch"] == "passed"
    findings = prepare_target(cleaned.path, None, PrepareSettings(platform=platform("8.5")), tmp_path)
    assert (findings.checks[-1].name, findings.checks[-1].status) == ("lowered selection", "passed")
