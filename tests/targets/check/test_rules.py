import onnx
import pytest

from converters.graph.files import save_graph
from converters.settings.shapes import Span
from targets.check.blocker import errors_among
from targets.check.report import check_graph
from targets.settings.graph import GraphOptions
from tests.targets.check.cases import cases, one
from tests.targets.graphs import platform

ORIN = {"board": "jetson-agx-orin", "release": "jetpack-6.2"}


@pytest.fixture(scope="module")
def graphs():
    return cases()


@pytest.fixture
def check(tmp_path, graphs):
    def run(model, tensorrt=None, precision="fp32", batch=None, options=None, **names):
        save_graph(graphs[model] if isinstance(model, str) else model, tmp_path / "model.onnx")
        target = platform(tensorrt, **names)
        return check_graph(tmp_path / "model.onnx", target, GraphOptions(**options or {}), precision, batch)

    return run


@pytest.mark.parametrize(
    ("name", "rule", "refusing", "taking"),
    [
        ("layer_normalization", "operator", "8.5", "8.6"),
        ("non_max_suppression", "operator", "7.2", "8.5"),
        ("function", "operator", "8.6", "9.0"),
        ("topk_from_shape", "constant", "8.5", "8.6"),
        ("topk_smallest", "attribute", "8.4", "8.5"),
        ("shape_start", "attribute", "9.3", "10.0"),
        ("mean_axes_input", "misread", "9.3", "10.0"),
        ("split_uneven", "misread", "9.3", "10.0"),
        ("sum_of_nothing", "misread", "8.6", "10.0"),
        ("convolution_computed_weights", "misread", "8.5", "rtx"),
        ("gather_last", "misread", "8.0", "8.2"),
        ("pad_crops", "misread", "8.5", "rtx"),
        ("trilu_by_default", "misread", "8.5", "rtx"),
        ("grid_sample_linear", "misread", "10.0", "rtx"),
        ("constant_integer", "attribute", "8.6", "10.0"),
        ("float16_inside", "type", "8.5", "rtx"),
        ("int8_input", "type", "8.5", "rtx"),
        ("uint8_input_cast", "type", "8.4", "8.5"),
        ("int32_ArgMax", "type", "8.5", "8.6"),
        ("pad_reflect", "attribute", "8.0", "8.2"),
        ("pad_wrap", "attribute", "8.6", "10.0"),
        ("resize_nearest", "attribute", "7.2", "8.0"),
        ("einsum_ellipsis", "attribute", "10.3", "10.12"),
        ("quantized_symmetric", "quantization", "7.2", "8.0"),
        ("if_same_shapes", "branch", "7.2", "8.0"),
    ],
)
def test_a_rule_follows_the_release(check, name, rule, refusing, taking):
    assert rule in [blocker.rule for blocker in errors_among(check(name, refusing))]
    assert errors_among(check(name, taking)) == []


@pytest.mark.parametrize(("mode", "rules"), [("CRD", ["misread"]), ("DCR", [])])
def test_an_attribute_that_is_newer_than_the_parser_may_only_have_its_default(check, mode, rules):
    model = one(f'y = SpaceToDepth <blocksize=2, mode="{mode}"> (x)', opset=onnx.defs.onnx_opset_version())
    assert [blocker.rule for blocker in errors_among(check(model, "10.3"))] == rules


def test_the_per_image_loop_is_named_as_the_cause_of_the_volume(check):
    loop, volume = check("loop_without_count_too_large", board="jetson-orin-nano", release="jetpack-6.2")
    assert (loop.node, loop.rule, volume.node) == ("last", "loop", "y")
    assert "[1024,96,150,150]" in volume.cause
    assert "comes from the Loop 'last'" in volume.cause
    assert "smaller image does not help" in volume.fix


def test_volume_is_judged_at_the_largest_batch_and_named_once(check):
    assert check("volume_over_limit", "8.5", batch=Span(max=1)) == []
    (blocker,) = check("volume_over_limit", "8.5", batch=Span(max=2))
    assert (blocker.node, blocker.others, blocker.severity) == ("e", (), "error")
    assert [each.severity for each in check("volume_over_limit", "rtx", batch=Span(max=2))] == ["warning"]


def test_a_baked_in_batch_names_the_input_and_the_reshape(check):
    model = one("y = Reshape(x, s)", "float[1,9920,2] x", constants="int64[2] s = {9920, 2}")
    assert check(model, "7.2.1") == check(model, "7.2.1", batch=Span(max=1))
    fixed, reshape = errors_among(check(model, "7.2.1", batch=Span(max=2)))
    assert (fixed.node, reshape.node) == ("x", "y")
    assert "[2, 9920, 2] to [9920, 2]" in reshape.cause


def test_the_hardware_and_the_graph_are_judged_together(check):
    assert [each.rule for each in check("determinant", precision="int8", board="jetson-nano")] == [
        "precision",
        "operator",
    ]
    assert [each.rule for each in check("determinant", release="jetpack-4.2")] == ["release"]


def test_nodes_with_one_cause_are_one_blocker(check):
    (blocker,) = check(one("a = Mish(x)  b = Mish(a)  c = Mish(b)  y = Mish(c)", opset=17), "9.0")
    assert str(blocker).startswith("'a', 'b', 'c' and 1 more: TensorRT 9.0 has no Mish.")
    assert "TensorRT 10.0 or later" in blocker.fix


def test_layers_that_would_leave_the_dla(check):
    nodes = "c = Conv(x, w)  p = MaxPool <kernel_shape=[9,9]> (c)  e = Erf(p)  y = Softmax <axis=1> (e)"
    model = one(nodes, "float[1,3,16,16] x", w=(4, 3, 3, 3))
    on_orin = check(model, precision="fp16", options={"dla": 0}, **ORIN)
    assert [(each.node, each.severity) for each in on_orin] == [("p", "warning"), ("e", "warning")]
    assert "kernel_shape of 1 to 8" in on_orin[0].cause
    on_xavier = check(
        model, precision="fp16", options={"dla": 0, "gpu_fallback": False}, board="jetson-xavier-nx"
    )
    assert [each.node for each in errors_among(on_xavier)] == ["p", "e", "y"]
    assert check(model, precision="fp16", **ORIN) == []


def test_weights_that_outgrow_the_board(tmp_path):
    save_graph(one("y = MatMul(x, w)", w=(8, 1000)), tmp_path / "model.onnx")
    for memory, severities in ((100_000, []), (40_000, ["warning"]), (20_000, ["error"])):
        board = platform(**ORIN).model_copy(update={"memory": memory})
        assert [
            each.severity for each in check_graph(tmp_path / "model.onnx", board, GraphOptions(), "fp32")
        ] == severities
