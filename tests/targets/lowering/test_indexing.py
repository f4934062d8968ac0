"""The lowerings that compute indices: at sizes between those that the proof tries, and in FP16."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from converters.graph.files import load_graph
from converters.graph.shapes import infer_shapes
from converters.graph.structure import descendants
from converters.precision.fp16.casts import computing_nodes, simulate_fp16
from converters.settings.shapes import Span
from tests.converters.cleanup.graphs import build_engine
from tests.targets.graphs import platform, prepared, saved
from tests.targets.lowering.cases import assignment, case, grid_sample, indexing
from tests.targets.lowering.test_lowering import op_types
from tests.targets.test_prepare import in_low_precision

OPEN = "float[batch,4,h,w]"
SIDES = {"h": Span(min=4, max=12), "w": Span(min=4, max=12)}


def noise(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def agree(clean, out, feeds):
    before, after = Session(clean), Session(out / "model.onnx")
    for each in feeds:
        np.testing.assert_allclose(after.run(each)["y"], before.run(each)["y"], atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        case("y = CumSum(x, a)", OPEN, constants="int64 a = {2}"),
        case("y = CumSum <exclusive=1, reverse=1> (x, a)", OPEN, constants="int64 a = {3}"),
        case(
            "t, i = TopK <axis=2> (x, k)  y = GatherElements <axis=2> (x, i)",
            OPEN,
            "float[batch,4,2,w]",
            "int64[1] k = {2}",
        ),
        case(
            "i = ArgMax <axis=3> (x)  z = Mod(i, k)  y = GatherND <batch_dims=2> (x, z)",
            OPEN,
            constants="int64 k = {4}",
        ),
        case(
            "t, i = TopK(x, k)  n = Neg(t)  y = ScatterElements <axis=3> (x, i, n)",
            OPEN,
            constants="int64[1] k = {2}",
        ),
        case(
            "y = Pad(x, p, v)", OPEN, "float[batch,5,a,b]", "int64[8] p = {0,1,2,-1,0,0,0,3}, float v = {7}"
        ),
        assignment("float[batch,h,w,6]"),
    ],
    ids=["CumSum", "CumSum backwards", "GatherElements", "GatherND", "ScatterElements", "Pad", "ScatterND"],
)
def test_a_dynamic_height_and_width_stay_dynamic(model, tmp_path):
    declared = model.graph.inputs[0].shape
    clean, out, _ = prepared(tmp_path, model, "7.1", SIDES)
    sizes = [{"batch": 1 + h % 3, "h": h, "w": w} for h, w in itertools.product((4, 5, 9, 12), repeat=2)]
    agree(clean, out, [{"x": noise(*(each.get(str(dim), dim) for dim in declared))} for each in sizes])


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_every_mode_of_grid_sample(mode, padding, corners, tmp_path):
    model = grid_sample(f'mode="{mode}", padding_mode="{padding}", align_corners={corners}', OPEN)
    clean, out, _ = prepared(tmp_path, model, "8.2", SIDES)
    grid = noise(3, 5, 6, 2) * 3
    if padding != "reflection":
        # The centre of an even side is a tie for `nearest`.
        grid[0, 0, :3] = [[0, 0], [1e6, -1e6], [0, 1e6]]
    agree(clean, out, [{"x": noise(3, 4, h, w), "g": grid} for h, w in ((4, 12), (7, 6), (11, 5))])


@pytest.mark.parametrize("name", ["slice_assignment", "scatter_selected"])
def test_a_slice_assignment_keeps_none_of_its_indices(name, tmp_path):
    _, out, _ = prepared(tmp_path, indexing()[name], "8.0")
    left = set(op_types(out / "model.onnx"))
    assert "Concat" in left
    assert not left & {"Range", "Expand", "Equal", "Where"}


def test_a_paste_that_fills_its_canvas_only_at_round_sizes_is_not_taken_for_a_whole_one(tmp_path):
    nodes = """s = Shape(x)  n = Gather(s, one)  m = Add(n, three)  q = Div(m, four)  wide = Mul(q, four)
    t = Transpose(x)  b = Gather(s, first)  u = Unsqueeze(wide, first)  z = Concat <axis=0> (u, b)
    canvas = ConstantOfShape(z)  r = Range(zero, n, one)  i = Reshape(r, column)
    p = ScatterND(canvas, i, t)  y = Transpose(p)"""
    numbers = {"zero": 0, "one": 1, "three": 3, "four": 4, "first": [0], "column": [-1, 1]}
    arrays = {name: np.array(each) for name, each in numbers.items()}
    model = case(nodes, "float[batch,w]", "float[batch,wider]", **arrays)
    clean, out, _ = prepared(tmp_path, model, "8.0", {"w": SIDES["w"]})
    agree(clean, out, [{"x": noise(2, w)} for w in range(4, 13)])


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_a_scatter_with_too_many_comparisons_is_named(reduction, tmp_path):
    nodes = f't, i = TopK(x, k)  y = ScatterElements <axis=1, reduction="{reduction}"> (x, i, t)'
    with pytest.raises(EngineryError, match="has no Scatter"):
        prepared(tmp_path, case(nodes, "float[batch,6000]", constants="int64[1] k = {3000}"), "8.0")


def test_a_cumulative_sum_keeps_an_infinity_from_what_precedes_it(tmp_path):
    _, out, _ = prepared(
        tmp_path, case("y = CumSum(x, a)", "float[batch,4]", constants="int64 a = {1}"), "7.1"
    )
    x = np.array([[1, 2, np.inf, 3]], np.float32)
    assert Session(out / "model.onnx").run({"x": x})["y"].tolist() == [[1, 3, np.inf, np.inf]]


def test_an_fp16_build_samples_a_wide_image_at_the_right_place(tmp_path):
    nodes = "g = Transpose <perm=[0,2,3,1]> (x)  y = GridSample(x, g)"
    clean = saved(case(nodes, "float[batch,2,4,3001]"), tmp_path / "clean.onnx")
    out, record, _ = in_low_precision(tmp_path, clean, platform("8.2"), "fp16")
    feeds = {"x": noise(2, 2, 4, 3001).astype(np.float16).astype(np.float32)}
    expected = Session(clean).run(feeds)["y"]

    def error(constraints):
        model = load_graph(out / "model.onnx")
        simulate_fp16(
            model, [node for node in computing_nodes(infer_shapes(model)) if node.name not in constraints]
        )
        return np.abs(Session(model).run(feeds)["y"] - expected).max()

    assert error(record.layer_precisions) < 0.005 < 0.5 < error({})


@pytest.mark.parametrize("version", ["7.1", "8.5", "rtx"])
def test_a_layer_that_lowering_made_stays_out_of_int8(version, tmp_path):
    nodes = "c = Conv(x, v)  o = Conv(c, u)  d = DeformConv <pads=[1,1,1,1]> (c, w, o)  y = Conv(d, v)"
    clean = saved(case(nodes, u=(18, 4, 1, 1), v=(4, 4, 1, 1), w=(4, 4, 3, 3)), tmp_path / "clean.onnx")
    out, record, _ = in_low_precision(tmp_path, clean, platform(version), "int8")
    graph = load_graph(out / "model.onnx").graph
    *_, made, last = (node.inputs[0] for node in graph if node.op_type == "Conv")
    if record.int8 == "cache":
        scaled = {line.rpartition(":")[0] for line in (out / "calibration.cache").read_text().splitlines()}
    else:
        quantized = descendants(
            [node.outputs[0] for node in graph if node.op_type == "DequantizeLinear"],
            lambda node: node.op_type == "Cast",
        )
        scaled = {value.name for value in quantized}
    assert last.name in scaled and made.name not in scaled


def test_a_float16_source_is_sampled_with_float32_coordinates(tmp_path):
    inputs = "float16[batch,2,4,3001] x, float16[batch,5,6,2] g"
    _, out, _ = prepared(tmp_path, case("y = GridSample(x, g)", inputs, "float16[batch,2,5,6]"), "8.2")
    graph = infer_shapes(load_graph(out / "model.onnx")).graph
    assert {node.outputs[0].dtype for node in graph if node.op_type == "Floor"} == {ir.DataType.FLOAT}


@pytest.mark.parametrize(
    "name",
    [
        "cumsum_backwards",
        "gather_nd_batched",
        "slice_assignment",
        "scatter_found_rows",
        "scatter_found_elements",
        "grid_sample",
        "roi_align",
        "deform_conv",
        "pad_filled",
    ],
)
def test_the_real_builder_takes_the_form_for_old_releases(name, tmp_path):
    _, out, _ = prepared(tmp_path, indexing()[name], "7.1")
    assert list(build_engine(out / "model.onnx")) == ["y"]
