import numpy as np
import onnx
import pytest

from converters.data.generated import probe
from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.heads.nms.node import find_nms
from converters.settings.shapes import Span
from targets.lowering import lower
from targets.lowering.operators import nms, nms_plugins
from targets.lowering.proof import crowded_boxes
from targets.lowering.rewrite import Rewrite, Target
from targets.prepared import Prepared
from targets.tracing.sizes import Sizes
from tests.converters.cleanup.graphs import build_engine
from tests.targets.graphs import platform, prepared
from tests.targets.lowering.cases import case, detector, detectors, operators


def op_types(path):
    return [node.op_type for node in load_graph(path).graph.all_nodes()]


@pytest.mark.parametrize("version", ["7.0", "8.2", "8.5", "rtx"])
def test_every_case_is_lowered_to_valid_onnx_that_computes_the_same(version, tmp_path):
    for name, model in operators().items():
        clean, out, findings = prepared(tmp_path / name, model, version)
        onnx.checker.check_model(out / "model.onnx", full_check=True)
        assert findings.facts["opset"] <= {"7.0": 11, "8.2": 13, "8.5": 17, "rtx": 24}[version]
        assert findings.repairs or version in ("8.5", "rtx"), name
        feeds, types = (
            probe(Interface.beside(clean), "max", seed=7),
            Interface.beside(out / "model.onnx").inputs,
        )
        narrowed = {spec.name: feeds[spec.name].astype(spec.dtype) for spec in types}
        runs = [(Session(clean).run(feeds), Session(out / "model.onnx").run(narrowed))]
        assert compare(name, runs, tolerance=1e-3 if "float16" in name else 1e-4).status == "passed", name


@pytest.mark.parametrize(
    "name",
    [
        "attention_causal",
        "ms_attention",
        "pool_dilated",
        "resize_antialias",
        "integer_relu",
        "deconvolution",
        "resize_nearest_uneven",
    ],
)
def test_the_real_builder_takes_what_it_refused(name, tmp_path):
    _, out, findings = prepared(tmp_path, operators()[name], "rtx")
    assert findings.repairs
    assert list(build_engine(out / "model.onnx")) == ["y"]


@pytest.mark.parametrize(
    ("name", "op_type", "lacking", "having"),
    [
        ("layer_norm", "LayerNormalization", "8.5", "8.6"),
        ("gelu", "Gelu", "9.3", "10.0"),
        ("hard_swish", "HardSwish", "8.2", "8.4"),
        ("resize_cubic", "Resize", "8.4", "8.5"),
        ("gather_elements", "GatherElements", "8.0", "8.2"),
        ("cumsum", "CumSum", "7.2", "8.0"),
        ("gather_nd", "GatherND", "8.0", "8.2"),
        ("slice_assignment", "ScatterND", "8.0", "8.2"),
        ("grid_sample", "GridSample", "8.4", "8.5"),
        ("roi_align", "RoiAlign", "8.4", "8.5"),
        ("pad_filled", "Pad", "8.0", "8.2"),
    ],
)
def test_an_operator_is_kept_where_the_release_has_it(name, op_type, lacking, having, tmp_path):
    assert op_type not in op_types(prepared(tmp_path / "old", operators()[name], lacking)[1] / "model.onnx")
    assert op_type in op_types(prepared(tmp_path / "new", operators()[name], having)[1] / "model.onnx")


def test_plain_nms_on_tensorrt_7_builds_with_a_warning_that_it_runs_every_round(tmp_path):
    warnings = prepared(tmp_path, detector(), "7.1")[2].warnings
    assert warnings and all("right, but slow" in each and "plugin" in each for each in warnings)


def test_a_doubling_nearest_resize_stays_a_resize_on_tensorrt_7(tmp_path):
    _, out, _ = prepared(tmp_path, operators()["resize_nearest"], "7.1")
    (resize,) = (node for node in load_graph(out / "model.onnx").graph if node.op_type != "Constant")
    assert resize.attributes.get_string("coordinate_transformation_mode") == "asymmetric"


@pytest.mark.parametrize(("window", "stride", "pad"), [(2, 2, 0), (3, 2, 1), (2, 2, 1), (1, 3, 0), (3, 3, 2)])
@pytest.mark.parametrize("op", ["MaxPool <", "AveragePool <count_include_pad=1, "])
def test_ceil_mode_is_exact_at_every_size_of_a_dynamic_axis(op, window, stride, pad, tmp_path):
    pool = f"y = {op} ceil_mode=1, kernel_shape={[window] * 2}, strides={[stride] * 2}, pads={[pad] * 4}> (x)"
    model = case(pool, "float[batch,2,side,side]", "float[batch,2,h,w]")
    clean, out, _ = prepared(tmp_path, model, "8.5", axes={"side": Span(min=4, max=11)})
    assert not any("ceil_mode" in node.attributes for node in load_graph(out / "model.onnx").graph)
    before, after = Session(clean), Session(out / "model.onnx")
    for side in range(4, 12):
        feeds = {"x": np.random.default_rng(side).normal(size=(1, 2, side, side)).astype(np.float32)}
        np.testing.assert_allclose(after.run(feeds)["y"], before.run(feeds)["y"], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "version", "dtype"),
    [
        ("int64_bindings", "8.6", "int32"),
        ("int64_bindings", "10.3", "int64"),
        ("uint8_bindings", "8.2", "float32"),
        ("uint8_bindings", "8.5", "uint8"),
    ],
)
def test_the_interface_has_the_types_that_the_engine_will(name, version, dtype, tmp_path):
    interface = Interface.beside(prepared(tmp_path, operators()[name], version)[1] / "model.onnx")
    assert [(each.name, each.dtype) for each in (*interface.inputs, *interface.outputs)] == [
        ("x", dtype),
        ("y", dtype),
    ]


@pytest.mark.parametrize(
    "equation",
    [
        "bhqd,bhkd->bhqk",
        "bqhd,bhdk->bkq",
        "bchw,bc->bhw",
        "bc,bd->bdc",
        "b...d,bd->b...",
        "b...,b...->b...",
        "bij,bjk,bkl->bli",
        "bchw->bwc",
        "bi->bi",
        "...j,...a",
    ],
)
def test_einsum_is_lowered_whatever_its_equation(equation, tmp_path):
    terms = equation.split("->")[0].split(",")
    sizes = {axis: 2 + place % 4 for place, axis in enumerate("bhqdkcwijlaxy")}
    spelled = [term.replace("...", "xy" if term[0] == "b" else "bx") for term in terms]
    rng = np.random.default_rng(0)
    feeds = {
        f"x{index}": rng.normal(size=[sizes[axis] for axis in term]).astype(np.float32)
        for index, term in enumerate(spelled)
    }
    expected = np.einsum(equation, *feeds.values())
    inputs = ", ".join(f"float{['batch', *x.shape[1:]]} {name}" for name, x in feeds.items())
    texts = (text.replace("'", "") for text in (inputs, f"float{['batch', *expected.shape[1:]]} y"))
    _, out, _ = prepared(
        tmp_path, case(f'y = Einsum <equation="{equation}"> ({", ".join(feeds)})', *texts), "7.2"
    )
    np.testing.assert_allclose(Session(out / "model.onnx").run(feeds)["y"], expected, atol=1e-5)


def test_padding_that_agrees_only_at_both_ends_of_a_range_is_not_made_a_constant(tmp_path):
    def padded(source):
        nodes = f"""s = Shape(x)  n = Gather(s, {source})  odd = Mod(n, two)
        p = Concat <axis=0> (zeros, odd)  y = Pad(x, p)"""
        constants = "int64[1] two = {2}, int64[1] three = {3}, int64[7] zeros = {0,0,0,0,0,0,0}"
        return case(nodes, "float[batch,2,5,side]", "float[batch,2,5,wider]", constants, opset=13)

    axes = {"side": Span(min=8, max=16)}
    with pytest.raises(EngineryError, match="Pad needs a constant"):
        prepared(tmp_path / "dynamic", padded("three"), "8.0", axes)
    assert "Shape" not in op_types(prepared(tmp_path / "fixed", padded("two"), "8.0", axes)[1] / "model.onnx")


def test_sizes_computed_in_floats_are_settled_or_named_before_8_4(tmp_path):
    def halved(axis):
        nodes = f"""s = Shape(x)  n = Gather(s, {axis})  f = Cast <to=1> (n)  h = Mul(f, half)  g = Floor(h)
        e = Cast <to=7> (g)  y = Slice(x, zero, e, {axis})"""
        constants = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, float half = {0.5}"
        return case(nodes, "float[batch,6,side]", "float[batch,h,w]", constants, opset=13)

    axes = {"side": Span(min=8, max=16)}
    assert "Floor" not in op_types(prepared(tmp_path / "fixed", halved("one"), "8.2", axes)[1] / "model.onnx")
    prepared(tmp_path / "later", halved("two"), "8.4", axes)
    with pytest.raises(EngineryError, match="Slice is computed in floats"):
        prepared(tmp_path / "dynamic", halved("two"), "8.2", axes)


def test_a_float_range_and_an_expanded_mask_suit_tensorrt_7(tmp_path):
    nodes = """s = Shape(x)  n = Gather(s, one)  f = Cast <to=1> (n)  r = Range(start, f, step)
    m = Less(r, limit)  e = Expand(m, s)  y = Where(e, x, r)"""
    constants = "int64 one = {1}, float start = {0}, float step = {1}, float limit = {3}"
    model = case(nodes, "float[batch,side]", constants=constants, opset=11)
    _, _, findings = prepared(tmp_path, model, "7.0", {"side": Span(min=2, max=9)})
    assert [repair.detail.split()[0] for repair in findings.repairs] == ["Range", "Expand"]
    assert [check.status for check in findings.checks] == ["passed", "passed"]


def test_operators_inside_a_loop_are_lowered(tmp_path):
    body = """body (int64 i, bool go, float[batch,8] s) => (bool more, float[batch,8] t) {
        more = Identity(go)  g = Gelu(s)  t = Softmax(g) }"""
    model = case(
        f"y = Loop(n, yes, x) <body = {body}>", "float[batch,8]", constants="int64 n = {2}, bool yes = {1}"
    )
    _, out, findings = prepared(tmp_path, model, "7.2")
    assert "Erf" in op_types(out / "model.onnx")
    assert [check.status for check in findings.checks] == ["passed", "passed"]


def test_a_wrong_lowering_fails_the_stage(tmp_path, monkeypatch):
    wrong = Rewrite(Target.lacks, lambda build, node: [build.op("Relu", *node.inputs)], "Gelu as Relu")
    monkeypatch.setattr(lower, "LOWERINGS", [wrong])
    with pytest.raises(EngineryError, match="'lowered graph' failed"):
        prepared(tmp_path, operators()["gelu"], "8.5")


@pytest.mark.parametrize(("version", "form"), [("8.2", "efficient"), ("7.2", "batched"), ("7.0", "plain")])
@pytest.mark.parametrize("name", [name for name in detectors() if name != "class_agnostic"])
def test_every_form_of_nms_gives_the_same_detections(name, version, form, tmp_path):
    model = detectors()[name]
    clean, out, findings = prepared(tmp_path, model, version, options={"nms": form})
    assert all(check.status == "passed" for check in findings.checks)
    boxes = crowded_boxes(find_nms(model), 2)
    expected = Session(clean).run(boxes)
    actual = Session(out / ("model.onnx" if form == "plain" else "reference.onnx")).run(boxes)
    assert expected["num_detections"].min() > 10
    for output, values in expected.items():
        np.testing.assert_allclose(actual[output], values, atol=1e-6, err_msg=output)


@pytest.mark.parametrize(
    ("version", "rules", "plugins"),
    [
        ("10.3", {}, ("EfficientNMS_TRT",)),
        ("7.2", {}, ("BatchedNMSDynamic_TRT",)),
        ("7.1", {"batch": 2}, ("BatchedNMS_TRT",)),
        ("7.1", {}, ()),
        ("rtx", {}, ()),
        ("8.5", {"class_agnostic": True}, ()),
        ("8.6", {"class_agnostic": True}, ("EfficientNMS_TRT",)),
    ],
)
def test_nms_becomes_what_the_release_has(version, rules, plugins, tmp_path):
    _, out, _ = prepared(tmp_path, detector(class_offset=1, **rules), version)
    record = Prepared.read(out / "prepared.json")
    assert (record.plugin_ops, record.class_count, record.nms.max_detections) == (plugins, 6, 100)
    assert not load_graph(out / "model.onnx").functions
    assert (out / "reference.onnx").exists() == bool(plugins)


@pytest.mark.parametrize("name", ["plain_rules", "few_survive", "tensorflow_clips_after"])
def test_batched_nms_is_never_asked_for_more_boxes_than_a_class_has(name, tmp_path):
    _, out, _ = prepared(tmp_path, detectors()[name], "7.2")
    (plugin,) = nms_plugins.plugin_nodes(load_graph(out / "model.onnx"))
    kept, read = (plugin.attributes.get_int(key) for key in ("keepTopK", "topK"))
    assert kept <= read <= plugin.inputs[0].shape[1] == plugin.inputs[1].shape[1]


@pytest.mark.parametrize(("name", "asked"), [("cap_counts_empty_boxes", 20), ("one_capped_class", 100)])
def test_the_cap_of_a_lone_class_is_a_cap_on_the_count(name, asked, tmp_path):
    _, out, _ = prepared(tmp_path, detectors()[name], "8.2")
    (plugin,) = nms_plugins.plugin_nodes(load_graph(out / "model.onnx"))
    assert plugin.attributes.get_int("max_output_boxes") == asked
    assert "Equal" not in op_types(out / "model.onnx")


def test_a_plugin_that_the_release_lacks_is_refused(tmp_path):
    with pytest.raises(EngineryError, match="TensorRT-RTX has no EfficientNMS_TRT"):
        prepared(tmp_path, detector(), "rtx", options={"nms": "efficient"})


def test_the_twin_catches_a_wrong_plugin_attribute(tmp_path, monkeypatch):
    def miswired(build, op_type, boxes, scores, rules, real=nms_plugins.call_plugin):
        return real(build, op_type, boxes, scores, rules.model_copy(update={"iou_threshold": 0.7}))

    monkeypatch.setattr(nms_plugins, "call_plugin", miswired)
    with pytest.raises(EngineryError, match="'lowered NMS' failed"):
        prepared(tmp_path, detector(), "8.5")


@pytest.mark.parametrize(
    ("anchors", "most", "form"),
    [
        (6000, 300, "EfficientNMS_TRT, which looks at the best 5000 scores of an image"),
        (6000, 500, "plain operators"),
        (3000, 500, "BatchedNMSDynamic_TRT"),
        (2000, 500, "EfficientNMS_TRT"),
    ],
)
def test_a_plugin_is_taken_only_if_it_looks_at_enough_scores(anchors, most, form):
    model = detector(classes=2, anchors=anchors, max_detections=most)
    assert nms.lower_nms(model, find_nms(model), platform("8.5"), "auto").detail == f"NMS as {form}"


def test_a_jetson_nano_looks_at_fewer_scores():
    model = detector(classes=2, anchors=6000)
    assert "best 2000" in nms.lower_nms(model, find_nms(model), platform(board="jetson-nano"), "auto").detail


def test_an_operator_that_is_newer_than_its_graph_is_lowered_by_its_definition():
    model = case("m = Mish(x)  h = local.HardSwish(m)  y = CastLike(h, x)", opset=11)
    lower.lower(model, platform("8.2"), Sizes.of_bare_graph(model, None))
    assert [node.op_type for node in model.graph] == ["Softplus", "Tanh", "Mul", "HardSigmoid", "Mul", "Cast"]


def test_a_cast_to_an_unknown_type_is_left_for_the_check():
    model = case("u = local.Unknown(x)  y = CastLike(x, u)")
    lower.lower(model, platform("8.6"), Sizes.of_bare_graph(model, None))
    assert [node.op_type for node in model.graph] == ["Unknown", "CastLike"]
