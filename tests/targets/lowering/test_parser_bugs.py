"""ONNX Runtime reads these nodes rightly, so only their form can show that a parser will."""

import numpy as np
import onnx_ir as ir
import pytest

from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from converters.graph.editing import constant_of
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.precision.plan import plan_precision
from converters.settings.precision import PlanSettings, Scheme
from converters.settings.shapes import Span
from targets.check.report import check_graph
from targets.prepare import prepare_target
from targets.settings.graph import GraphOptions, PrepareSettings
from tests.converters.cleanup.graphs import build_engine
from tests.targets.graphs import platform, prepared, saved
from tests.targets.lowering.cases import case, deconvolution, operators, parser_bugs, resize

HALF = "float16[batch,4,7,8]"


def only(op_type, folder, model, version, **more):
    graph = load_graph(prepared(folder, model, version, **more)[1] / "model.onnx").graph
    return [node for node in graph if node.op_type == op_type][-1]


@pytest.mark.parametrize(
    ("name", "op_type", "attribute", "wrong", "right"),
    [
        ("shape_range", "Shape", "end", "8.6", "10.0"),
        ("smallest", "TopK", "largest", "8.2", "8.5"),
        ("constant_integer", "Constant", "value_int", "8.5", "10.0"),
    ],
)
def test_an_attribute_is_kept_only_where_it_is_read(name, op_type, attribute, wrong, right, tmp_path):
    assert attribute not in only(op_type, tmp_path / "old", operators()[name], wrong).attributes
    assert attribute in only(op_type, tmp_path / "new", operators()[name], right).attributes


def scatter(reduction, op_type="ScatterND"):
    where = np.array([[0]] if op_type == "ScatterND" else [[0, 0, 0, 0]])
    nodes = f'y = {op_type} <reduction="{reduction}"> (x, where, new)'
    return case(nodes, "float[2,4]", opset=18, where=where, new=(1, 4))


@pytest.mark.parametrize("version", ["10.0", "10.3", "10.7", "10.8"])
def test_a_reduction_of_none_is_dropped_where_it_is_refused(version, tmp_path):
    assert not only("ScatterND", tmp_path, scatter("none"), version).attributes
    assert "even as none" in faults(tmp_path / "clean.onnx", version)[0].cause
    assert not faults(tmp_path / "clean.onnx", "10.9")


@pytest.mark.parametrize(
    ("op_type", "version", "said"),
    [
        ("ScatterND", "8.5", "would be wrong"),
        ("ScatterND", "10.3", "not add"),
        ("ScatterND", "rtx", "not add"),
        ("ScatterElements", "8.5", "not add"),
    ],
)
def test_a_real_reduction_is_found_and_rewritten(op_type, version, said, tmp_path):
    clean, out, _ = prepared(tmp_path, scatter("add", op_type), version)
    assert said in faults(clean, version)[0].cause
    assert op_type not in [node.op_type for node in load_graph(out / "model.onnx").graph]


def test_pads_beside_auto_pad_are_dropped(tmp_path):
    model = case('y = MaxPool <kernel_shape=[3,3], auto_pad="SAME_UPPER", pads=[0,0,0,0]> (x)')
    assert "pads" not in only("MaxPool", tmp_path, model, "rtx").attributes
    assert faults(tmp_path / "clean.onnx", "rtx")
    assert build_engine(tmp_path / "out" / "model.onnx")


def faults(path, version):
    found = check_graph(path, platform(version), GraphOptions(), "fp32")
    return [each for each in found if each.rule != "opset"]


@pytest.mark.parametrize("name", parser_bugs())
def test_what_a_parser_gets_wrong_is_named_and_then_rewritten(name, tmp_path):
    version, model = parser_bugs()[name]
    clean, out, _ = prepared(tmp_path, model, version)
    if name != "flatten_after_last":  # its file has no shapes for the check to see the fault by
        assert [each for each in faults(clean, version) if each.severity == "error"]
    assert not faults(out / "model.onnx", version)
    assert not faults(clean, {"10.1": "rtx"}.get(version, "8.5"))


@pytest.mark.parametrize(
    ("node", "inputs", "version"),
    [
        ("LRN <size=17> (x)", "float[1,4,7,8]", "8.5"),
        ("InstanceNormalization(x, w, w)", "float[1,4,2,7,8]", "7.1"),
    ],
)
def test_a_size_or_rank_that_the_parser_refuses_is_rewritten(node, inputs, version, tmp_path):
    clean, out, _ = prepared(tmp_path, case(f"y = {node}", inputs, w=(4,)), version)
    assert faults(clean, version)[0].cause.endswith(("not 17.", "not 5."))
    assert not faults(out / "model.onnx", version)


def test_an_odd_pixel_is_cut_off_the_start_of_a_deconvolution(tmp_path):
    node = only("ConvTranspose", tmp_path, parser_bugs()["deconvolution_to_shape"][1], "rtx")
    assert list(node.attributes["pads"].value) == [1, 1, 0, 1] and "output_shape" not in node.attributes


@pytest.mark.parametrize(
    "attributes", ["output_shape=[13,15]", 'auto_pad="SAME_UPPER", output_shape=[14,16]']
)
def test_a_deconvolution_that_is_read_rightly_is_left(attributes, tmp_path):
    assert not prepared(tmp_path, deconvolution(f"strides=[2,2], {attributes}", "h,w"), "10.1")[2].repairs


def test_rounding_up_leaves_no_padding_that_the_parser_refuses(tmp_path):
    model = operators()["average_pool_far_overhang"]
    assert "pads" not in only("AveragePool", tmp_path, model, "8.2").attributes


def test_only_a_resize_to_no_whole_size_is_rewritten(tmp_path):
    assert only("MatMul", tmp_path / "uneven", operators()["resize_not_whole"], "10.3")
    assert not prepared(tmp_path / "whole", resize('mode="linear"', "7,12"), "10.3")[2].repairs


def test_a_resize_that_cannot_be_rewritten_is_named(tmp_path):
    def dynamic(folder, version, attributes, scale):
        nodes, scales = (
            f'y = Resize <mode="linear"{attributes}> (x, , s)',
            f"float[4] s = {{1, 1, 1, {scale}}}",
        )
        model = case(nodes, "float[batch,4,7,side]", "float[batch,4,7,w]", scales)
        return prepared(tmp_path / folder, model, version, axes={"side": Span(min=4, max=8)})[2]

    with pytest.raises(EngineryError, match="shifts the pixels"):
        dynamic("thinned", "10.3", "", 0.7)
    assert not dynamic("doubled", "10.3", "", 2).warnings
    with pytest.raises(EngineryError, match="aligns the corners"):
        dynamic("asymmetric", "7.1", ', coordinate_transformation_mode="asymmetric"', 2)


def test_a_squeeze_gets_its_axes_unless_a_dynamic_one_can_be_1(tmp_path):
    def squeezed(least):
        model = case("y = Squeeze(x)", "float[1,n,1]", "float[n]")
        return only("Squeeze", tmp_path / str(least), model, "8.5", axes={"n": Span(min=least, max=5)})

    assert constant_of(squeezed(2).inputs[1]).tolist() == [0, 2]
    with pytest.raises(EngineryError, match="needs its axes"):
        squeezed(1)


def test_a_deformable_convolution_is_kept_only_with_equal_padding(tmp_path):
    nodes = "o = Conv(x, u)  y = DeformConv <pads=[1,1,1,1]> (x, w, o)"
    even = case(nodes, u=(18, 4, 1, 1), w=(4, 4, 3, 3))
    assert only("DeformConv", tmp_path / "even", even, "10.1")
    assert only("Gather", tmp_path / "uneven", operators()["deform_conv"], "10.1")


def test_log_sum_exp_is_spelled_out_and_survives_large_and_masked_rows(tmp_path):
    model = case("y = ReduceLogSumExp <axes=[1], keepdims=0> (x)", "float[batch,2]", "float[batch]", opset=13)
    _, out, _ = prepared(tmp_path, model, "10.3")
    assert "ReduceLogSumExp" not in {node.op_type for node in load_graph(out / "model.onnx").graph}
    rows = np.array([[500, 500], [-np.inf, -np.inf], [-np.inf, 3]], np.float32)
    result = Session(out / "model.onnx").run({"x": rows})["y"]
    np.testing.assert_allclose(result, [500 + np.log(2), -np.inf, 3])


def test_tensorrt_9_gets_a_reductions_axes_as_an_attribute(tmp_path):
    assert list(only("ReduceMean", tmp_path, operators()["reductions"], "9.3").attributes["axes"].value) == [
        1,
        -1,
    ]


@pytest.mark.parametrize("version", ["8.6", "10.3", "rtx"])
def test_a_mistaken_default_is_written_out_for_every_later_release(version, tmp_path):
    assert only("Trilu", tmp_path, operators()["trilu_by_default"], version).attributes["upper"].value == 1


def test_linear_sampling_is_left_to_the_default(tmp_path):
    model = case('y = GridSample <mode="linear"> (x, g)', "float[1,4,7,8]", g=(1, 7, 8, 2))
    assert "mode" not in only("GridSample", tmp_path, model, "10.3").attributes


def test_an_index_from_the_end_is_counted_from_the_start(tmp_path):
    assert constant_of(only("Gather", tmp_path / "old", operators()["gather_last"], "8.0").inputs[1]) == 3
    assert constant_of(only("Gather", tmp_path / "new", operators()["gather_last"], "8.2").inputs[1]) == -1
    model = case("y = Gather <axis=1> (x, i)", "float[batch,n]", "float[batch,2]", "int64[2] i = {-1, 0}")
    dynamic = only("Gather", tmp_path / "dynamic", model, "7.1", axes={"n": Span(min=2, max=5)})
    assert dynamic.inputs[1].producer().op_type == "Add"


def test_cropping_leaves_the_pad(tmp_path):
    assert constant_of(only("Pad", tmp_path, operators()["pad_crops"], "10.3").inputs[1]).min() == 0


@pytest.mark.parametrize(
    ("version", "precision", "bindings", "inside"),
    [
        ("8.2", "fp32", "float32", np.float32),
        ("8.2", "fp16", "float16", np.float32),
        ("rtx", "fp32", "float16", np.float16),
    ],
)
def test_a_float16_model_gets_the_types_that_its_builder_takes(
    version, precision, bindings, inside, tmp_path
):
    bounds = {"low": np.array(0, np.float16), "high": np.array(0.5, np.float16)}
    clean, plan = saved(case("y = Clip(x, low, high)", HALF, **bounds), tmp_path / "clean.onnx"), None
    if precision == "fp16":
        (plan := tmp_path / "plan").mkdir()
        plan_precision(clean, None, PlanSettings(), Scheme(precision="fp16"), plan)
    (out := tmp_path / "out").mkdir()
    prepare_target(clean, plan, PrepareSettings(platform=platform(version), precision=precision), out)
    interface = Interface.beside(out / "model.onnx")
    assert [each.dtype for each in (*interface.inputs, *interface.outputs)] == [bindings] * 2
    clip = next(node for node in load_graph(out / "model.onnx").graph if node.op_type == "Clip")
    assert constant_of(clip.inputs[2]).dtype == inside


def agree(folder, feeds, *more):
    """Holds the lowered graph to the clean one's result. Returns its tensors that `more` names."""
    lowered = load_graph(folder / "out" / "model.onnx")
    values = ir.convenience.create_value_mapping(lowered.graph)
    lowered.graph.outputs.extend(values[name] for name in more)
    expected, actual = (Session(each).run(feeds) for each in (folder / "clean.onnx", lowered))
    np.testing.assert_allclose(actual["y"], expected["y"], atol=1e-5)
    return [actual[name] for name in more]


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("scale", [0.5, 0.75, 1.5])
@pytest.mark.parametrize(
    ("attributes", "version"),
    [
        ('mode="linear"', "rtx"),
        ('mode="cubic", coordinate_transformation_mode="pytorch_half_pixel"', "10.3"),
        ('nearest_mode="floor", coordinate_transformation_mode="asymmetric"', "7.1"),
    ],
)
def test_a_dynamic_axis_is_resized_to_a_whole_size_and_cut_back(attributes, version, scale, tmp_path):
    nodes, scales = f"y = Resize <{attributes}> (x, , s)", f"float[4] s = {{1, 1, 1.5, {scale}}}"
    model = case(nodes, "float[batch,4,7,side]", "float[batch,4,10,w]", scales)
    node = only("Resize", tmp_path, model, version, axes={"side": Span(min=4, max=11)})
    assert node.inputs[3] is not None
    for side in range(4, 12):
        agree(tmp_path, {"x": noise(1, 4, 7, side)})
    assert version != "rtx" or build_engine(tmp_path / "out" / "model.onnx")


@pytest.mark.parametrize(
    "index",
    [
        "m = ReduceMax <keepdims=0> (x)  n = Tanh(m)  u = Ceil(n)  v = Neg(u)  i = Cast <to=7> (v)",
        "h = Shape(x)  n = Gather(h, zero)  i = Sub(zero, n)",
    ],
    ids=["from the data", "from a size"],
)
def test_a_computed_index_is_counted_from_the_start(index, tmp_path):
    def model():
        nodes = f"{index}  y = Gather <axis=-1> (x, i)"
        return case(nodes, output="float[batch,4,7]", constants="int64 zero = {0}", opset=13)

    counted = only("Gather", tmp_path, model(), "8.0").inputs[1].name
    assert agree(tmp_path, {"x": noise(1, 4, 7, 8)}, counted) == [7]
    assert bool(faults(tmp_path / "clean.onnx", "8.0")) == ("Shape" in index)
    assert not prepared(tmp_path / "new", model(), "8.2")[2].repairs


def test_an_index_that_cannot_be_negative_is_left(tmp_path):
    nodes = "m = ArgMax <axis=1> (x)  n = Add(m, one)  i = Squeeze(n, one)  y = Gather(w, i)"
    model = case(nodes, "float[batch,3]", "float[batch]", "int64[1] one = {1}", 13, w=(4,))
    assert not prepared(tmp_path, model, "8.0")[2].repairs


def test_a_backward_slice_with_computed_bounds_goes_forwards(tmp_path):
    nodes = (
        "h = Shape(x)  n = Gather(h, axes)  starts = Sub(n, less)  y = Slice(x, starts, ends, axes, steps)"
    )
    given = {"axes": [3, 2], "less": [2, 6], "ends": [0, 5], "steps": [-2, 1]}
    arrays = {name: np.array(items) for name, items in given.items()}
    model = case(nodes, "float[batch,4,7,side]", "float[batch,4,4,w]", opset=11, **arrays)
    node = only("Slice", tmp_path, model, "7.1", axes={"side": Span(min=4, max=9)})
    assert constant_of(node.inputs[4]).tolist() == [2, 1]
    assert faults(tmp_path / "clean.onnx", "7.1")
    for side in range(4, 10):
        agree(tmp_path, {"x": noise(1, 4, 7, side)})


@pytest.mark.parametrize(("opset", "version"), [(11, "7.2"), (13, "7.2"), (13, "10.3"), (20, "rtx")])
def test_log_softmax_takes_no_logarithm_of_a_probability(opset, version, tmp_path):
    logarithm = only("Log", tmp_path, case("y = LogSoftmax <axis=1> (x)", opset=opset), version)
    (sums,) = agree(tmp_path, {"x": 200 * noise(1, 4, 7, 8)}, logarithm.inputs[0].name)
    assert sums.min() >= 1


def test_a_bare_softmax_of_opset_13_is_wrong_on_7(tmp_path):
    path = saved(case("y = Softmax <axis=1> (x)", opset=13), tmp_path / "model.onnx")
    assert "spans every axis" in faults(path, "7.2")[0].cause
    assert not faults(path, "8.0")
