import numpy as np
import onnx
import onnx_ir as ir
import pytest

from converters.errors import EngineryError
from converters.graph.editing import constant_of
from converters.graph.files import load_graph, save_graph
from converters.graph.names import key
from converters.graph.operators import op
from converters.graph.shapes import infer_shapes
from converters.precision.apply import apply_plan, check_applied
from converters.precision.formats.int8 import INT8
from converters.precision.formats.scales import round_to_nearest
from converters.precision.quantization.cache import cache_text, read_cache, write_cache
from converters.precision.quantization.placement import place, place_plan
from converters.precision.quantization.qdq import insert_qdq
from converters.precision.sensitivity.noise import layers_behind
from converters.precision.simulation import rescaled, simulated
from converters.precision.statistics.missing_ranges import with_missing_ranges
from converters.precision.structure import activations
from converters.precision.tuning.rounding import round_with_feedback
from converters.predictor.metrics import sqnr_db
from tests.converters.cleanup.graphs import build_engine
from tests.converters.precision.networks import Net, Planned, inputs, residual, run, saved


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("data"), inputs())


def nodes(model):
    return {key(node): node for node in model.graph}


def uneven(folder, spread=100.0):
    """Channels of very different sizes, which the next layer evens out again."""
    net, sizes = Net(), np.geomspace(1, spread, 16)
    wide = net.conv("wide", net.conv("stem", net.x, 3, 16), 16, 16, scale=sizes)
    weights = net.rng.normal(size=(16, 16, 1, 1)) / 4 / sizes.reshape(1, -1, 1, 1)
    even = net.conv("even", wide, 16, 16, kernel=1, weights=weights)
    return net.save(folder, net.conv("out", even, 16, 16, relu=False))


def test_the_qdq_graph_has_the_form_that_tensorrt_fuses(tmp_path, data):
    path, model, _ = Planned(residual(tmp_path), data, method="mse").applied()
    graph = nodes(model)
    for name in ("stem", "first", "second", "last"):
        activation, weights, bias = graph[name].inputs
        assert op(activation.producer()) == op(weights.producer()) == "DequantizeLinear"
        assert constant_of(activation.producer().inputs[1]).shape == ()
        assert constant_of(weights.producer().inputs[1]).shape == constant_of(bias).shape
        assert len(graph[name].attributes.get_ints("kernel_shape")) == 2
        assert constant_of(bias).dtype == np.float32
    assert [op(value.producer()) for value in graph["joined"].inputs] == ["Conv", "DequantizeLinear"]
    zeros = [constant_of(node.inputs[2]) for node in model.graph if op(node) == "QuantizeLinear"]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert {value.dtype.name for value in (*model.graph.inputs, *model.graph.outputs)} == {"FLOAT"}
    onnx.checker.check_model(path, full_check=True)
    assert build_engine(path) == {"logits": (-1, 10)}


def test_matrix_products_and_deconvolutions_get_a_scale_an_output(tmp_path, data):
    net = Net()
    up = net.op("up", "ConvTranspose", net.x, net.rng.normal(size=(3, 5, 2, 2)), strides=[2, 2])
    mixed = net.op("mixed", "MatMul", up, net.rng.normal(size=(32, 7)))
    out = net.op("out", "Gemm", net.op("flat", "Flatten", mixed), net.rng.normal(size=(5 * 32 * 7, 9)))
    path, model, _ = Planned(net.save(tmp_path, out), data).applied()
    scales = [nodes(model)[name].inputs[1].producer().inputs[1] for name in ("up", "mixed", "out")]
    assert [len(constant_of(scale)) for scale in scales] == [5, 7, 9]
    assert build_engine(path) == {"out": (-1, 9)}


def test_auto_keeps_the_least_squared_error_unless_another_is_clearly_better(tmp_path, data):
    planned = Planned(residual(tmp_path), data)
    tried = planned.findings.measurements["methods"]
    assert {one["method"] for one in tried} == {"minmax", "mse"}
    assert planned.check.status == "passed"
    (chosen,) = (
        one for one in tried if (one["method"], one["tuned"]) == (planned.plan.method, planned.plan.tuned)
    )
    assert chosen["sqnr_db"] >= max(one["sqnr_db"] for one in tried) - 3
    assert planned.check.figures["sqnr_db"] > 30
    assert planned.facts["int8_share"] > 0.99
    assert [row["layer"] for row in planned.findings.measurements["layers"]][:2] == [
        "stem_layer",
        "first_layer",
    ]
    assert all(0 < row["clip"] <= row["max"] * 1.001 for row in planned.findings.measurements["ranges"])


@pytest.mark.parametrize("form", ["qdq", "cache"])
def test_tuning_gains_accuracy_and_leaves_the_float_function_alone(tmp_path, data, form):
    clean, fresh = uneven(tmp_path), inputs(8, seed=5)
    plain, tuned = (
        Planned(clean, data, form, {"sqnr_db": 0}, method="mse", tune_weights=on) for on in (False, True)
    )
    assert not plain.plan.tuned
    assert tuned.check.figures["sqnr_db"] > plain.check.figures["sqnr_db"] + 6
    model = rescaled(load_graph(clean), tuned.plan)
    assert sqnr_db([(run(clean, fresh), run(model, fresh))]) > 90


def test_a_centred_tensor_is_rectified_by_saturation_and_no_clip_reaches_the_builder(tmp_path, data):
    clean, fresh = uneven(tmp_path, spread=1), inputs(8, seed=5)
    planned = Planned(clean, data, method="minmax", tune_weights=True)
    assert [name for name, change in planned.plan.tuning.items() if change.output_shift] == ["wide"]
    path, model, _ = planned.applied(typed=False)
    assert "Clip" not in map(op, model.graph) and "wide_relu" not in nodes(model)
    assert sqnr_db([(run(simulated(load_graph(clean), planned.plan), fresh), run(path, fresh))]) > 50
    assert sqnr_db([(run(clean, fresh), run(path, fresh))]) > 25
    by_cache = Planned(clean, data, "cache", method="minmax", tune_weights=True)
    assert not any(change.output_shift for change in by_cache.plan.tuning.values())


def test_error_feedback_cancels_within_kernels_and_survives_tensorrts_own():
    weights = np.random.default_rng(0).normal(size=(32, 32, 3, 3)).astype(np.float32)
    careful, nearest = round_with_feedback(weights, INT8), round_to_nearest(weights, 0, INT8)
    np.testing.assert_allclose(round_to_nearest(careful, 0, INT8), careful, rtol=1e-6)
    assert (careful - weights).sum((2, 3)).std() < (nearest - weights).sum((2, 3)).std() / 2


def test_bias_correction_cancels_the_mean_error(tmp_path):
    net, values = Net((32, 4, 4)), inputs(40, (32, 4, 4)) * 0.1 + 3
    clean = net.save(tmp_path, net.conv("only", net.x, 32, 32, kernel=1, relu=False))
    drifts = []
    for on in (False, True):
        path = Planned(clean, saved(tmp_path, values), method="minmax", tune_weights=on).applied()[0]
        drifts.append(np.abs((run(path, values) - run(clean, values)).mean((0, 2, 3))).mean())
    assert drifts[1] < drifts[0] / 5


def test_a_collapse_is_repaired_by_keeping_the_one_layer_to_blame(tmp_path, data):
    planned = Planned(uneven(tmp_path, spread=1e5), data, method="minmax")
    assert planned.facts["kept_in_float"] == {"even_layer": "needed for the accuracy budget"}
    assert planned.findings.measurements["sensitivity"][0]["layer"] == "even_layer"
    assert planned.check.status == "passed"
    assert planned.facts["int8_share"] == pytest.approx(1 - 16 / (27 + 144 + 16 + 144), abs=1e-3)
    path, model, _ = planned.applied()
    assert nodes(model)["even"].inputs[0].dtype.name in ("FLOAT16", "FLOAT")
    assert op(nodes(model)["even"].inputs[1].producer()) != "DequantizeLinear"
    assert build_engine(path)


def test_a_layer_kept_for_the_budget_becomes_a_constraint_beside_a_cache(tmp_path, data):
    planned = Planned(residual(tmp_path), data, "cache", method="minmax")
    planned.plan = planned.plan.model_copy(update={"in_float": planned.plan.in_float | {"first": "test"}})
    _, model, constraints = planned.applied(typed=False)
    assert constraints == {nodes(model)["first"].name: "fp16"}


def test_beside_a_cache_a_silu_has_scales_on_both_sides_or_its_layer_is_held_in_fp16(tmp_path, data):
    """TensorRT 8.5 fails to build any other."""
    net = Net()
    x = net.x
    for name, width in (("first", 3), ("second", 16), ("third", 16)):
        x = with_silu(net, name, x, width, 16)
    clean = net.save(tmp_path, net.conv("last", x, 16, 8))
    planned = Planned(clean, data, "cache", method="minmax")
    planned.plan = planned.plan.replace(in_float=dict.fromkeys(("second", "third", "last"), "test"))
    _, model, constraints = planned.applied(typed=False)
    assert constraints == {nodes(model)[name].name: "fp16" for name in ("second", "third")}
    scaled = [line.partition(":")[0] for line in cache_text(model, planned.plan, (8, 5)).splitlines()[1:]]
    assert scaled == ["x", "first", "first_gate", "first_silu", "second", "third"]

    ranges = {name: limit for name, limit in planned.plan.ranges.items() if name != "third_silu"}
    (own := tmp_path / "own.cache").write_text(write_cache(ranges, (8, 5)))
    given = Planned(clean, None, "cache", cache=own)
    assert given.facts["kept_in_float"]["third_layer"] == "the cache has no scale for 'third_silu'"
    assert nodes(model)["third"].name in given.applied(typed=False)[2]


def with_silu(net, name, x, inputs, outputs, **attributes):
    x = net.conv(name, x, inputs, outputs, relu=False, **attributes)
    return net.op(f"{name}_silu", "Mul", x, net.op(f"{name}_gate", "Sigmoid", x))


def written_ranges(planned, folder):
    (path := folder / "written.cache").write_text(
        cache_text(planned.applied(typed=False)[1], planned.plan, (8, 5))
    )
    return read_cache(path)


def around_a_silu(folder, kind):
    net = Net()
    stem = with_silu(net, "stem", net.x, 3, 32)
    shapes = {"wide": {"inputs": 32, "kernel": 7}, "grouped": {"inputs": 8, "group": 4}}
    shape = shapes.get(kind, {"inputs": 1, "group": 32})
    x = net.conv("middle", stem, outputs=32, relu=False, **shape)
    x = net.op("sum", "Add", x, stem) if kind == "shortcut" else x
    x = net.op("silu", "Mul", x, net.op("gate", "Sigmoid", x))
    return net.save(folder, net.conv("last", x, 32, 32))


@pytest.mark.parametrize(
    ("kind", "between"), [("depthwise", "middle"), ("wide", "middle"), ("shortcut", "sum")]
)
def test_a_float_layer_has_a_constraint_and_a_scale_in_front_of_its_silu(tmp_path, data, kind, between):
    """TensorRT 8.5 needs both to find an FP16 kernel for these, and that kernel rounds nothing."""
    planned = Planned(around_a_silu(tmp_path, kind), data, "cache", method="minmax")
    planned.plan = planned.plan.replace(in_float={"stem": "test", "middle": "test"})
    _, model, constraints = planned.applied(typed=False)
    assert constraints == {nodes(model)[name].name: "fp16" for name in ("stem", "middle")}
    assert written_ranges(planned, tmp_path)[between] == pytest.approx(planned.plan.ranges[between])
    assert between not in {value.name for value in place_plan(model.graph, planned.plan).rounded}


@pytest.mark.parametrize(("after", "expected"), [(2, 8), (50, 50)])
def test_a_scale_in_front_of_a_silu_that_the_users_cache_lacks_would_clip_nothing(tmp_path, after, expected):
    (own := tmp_path / "own.cache").write_text(write_cache({"x": 4, "silu": after, "last_relu": 9}, (8, 5)))
    planned = Planned(around_a_silu(tmp_path, "depthwise"), None, "cache", cache=own)
    assert "middle_layer" in planned.facts["kept_in_float"]
    assert written_ranges(planned, tmp_path)["middle"] == pytest.approx(expected)


def test_a_grouped_layer_in_float_gets_no_scale_since_its_silu_could_round_by_it(tmp_path, data):
    planned = Planned(around_a_silu(tmp_path, "grouped"), data, "cache", method="minmax")
    planned.plan = planned.plan.replace(in_float={"middle": "test"})
    assert "middle" not in written_ranges(planned, tmp_path)


@pytest.mark.parametrize("kind", ["depthwise", "grouped", "wide"])
def test_a_quantized_layer_gets_no_scale_that_the_users_cache_lacks(tmp_path, kind):
    ranges = dict.fromkeys(("x", "stem", "stem_silu", "silu", "last", "last_relu"), 8)
    (own := tmp_path / "own.cache").write_text(write_cache(ranges, (8, 5)))
    planned = Planned(around_a_silu(tmp_path, kind), None, "cache", cache=own)
    assert not planned.facts["kept_in_float"]
    assert written_ranges(planned, tmp_path).keys() == ranges.keys()


def test_a_quantized_depthwise_layer_has_a_scale_behind_its_silu(tmp_path, data):
    """Without one, TensorRT 8.5 builds it only for some channel counts."""
    planned = Planned(around_a_silu(tmp_path, "depthwise"), data, "cache", method="minmax")
    planned.plan = planned.plan.replace(in_float={"last": "test"})
    assert "silu" in written_ranges(planned, tmp_path)
    placement = place_plan(planned.applied(typed=False)[1].graph, planned.plan)
    behind = {tensor: names for (_, _, tensor), names in layers_behind(placement, "cache").items()}
    assert behind["middle"] == behind["silu"] == {"middle"}


@pytest.mark.parametrize(
    ("groups", "has_shortcut", "is_rounded"), [(1, False, False), (4, False, True), (1, True, True)]
)
def test_only_a_plain_convolution_is_taken_to_fuse_its_silu(tmp_path, groups, has_shortcut, is_rounded):
    net = Net((32, 8, 8))
    before = net.conv("first", net.x, 32 // groups, 32, relu=False, group=groups)
    before = net.op("sum", "Add", before, net.x) if has_shortcut else before
    x = net.op("silu", "Mul", before, net.op("gate", "Sigmoid", before))
    graph = infer_shapes(load_graph(net.save(tmp_path, net.conv("last", x, 32, 32)))).graph
    assert (before.name in {value.name for value in place(graph, "cache", ()).rounded}) == is_rounded


@pytest.mark.parametrize("is_old", [True, False])
def test_before_tensorrt_10_a_silu_that_is_an_output_stays_out_of_a_cache(tmp_path, data, is_old):
    net = Net()
    clean = net.save(tmp_path, with_silu(net, "last", with_silu(net, "stem", net.x, 3, 32), 32, 32))
    planned = Planned(clean, data, "cache", {"retain": 0}, scheme={"tensorrt_8": is_old}, method="minmax")
    _, model, constraints = planned.applied(typed=False)
    assert (
        ("last_layer" in planned.facts["kept_in_float"])
        == is_old
        == (nodes(model)["last"].name in constraints)
    )


def test_the_parts_of_a_split_have_the_scale_of_the_whole_and_are_rounded_once(tmp_path, data):
    """TensorRT 8.5 reads them in place, and has no kernel for a layer whose whole has no scale."""
    net = Net()
    whole = net.conv("stem", net.x, 3, 32, scale=np.repeat([1, 4], 16))
    small, large = net.build.node("Split", whole, outputs=2, axis=1).outputs
    small.name, large.name = "small", "large"
    both = net.op("both", "Concat", net.conv("left", small, 16, 8), net.conv("right", large, 16, 8), axis=1)
    clean = net.save(tmp_path, net.conv("last", both, 16, 8))
    planned = Planned(clean, data, "cache", method="minmax")
    planned.plan = plan = planned.plan.replace(in_float=dict.fromkeys(("stem", "right"), "test"))
    _, model, constraints = planned.applied(typed=False)
    scales = dict(line.split(": ") for line in cache_text(model, plan, (8, 5)).splitlines()[1:])
    assert scales["small"] == scales["stem_relu"] and nodes(model)["right"].name in constraints
    rounded = {value.name for value in place_plan(model.graph, plan).rounded}
    assert "stem_relu" in rounded and "small" not in rounded

    ranges = {name: limit for name, limit in plan.ranges.items() if name != "stem_relu"}
    (own := tmp_path / "own.cache").write_text(write_cache(ranges, (8, 5)))
    kept = Planned(clean, None, "cache", cache=own).facts["kept_in_float"]
    assert kept["left_layer"] == "the cache has no scale for 'stem_relu'"


def parted(folder, factor):
    """A layer reads half of a tensor, whose other half is `factor` times as large."""
    net = Net()
    whole = net.op(
        "whole", "Div", net.conv("stem", net.x, 3, 64), np.repeat([1, 1 / factor], 32)[:, None, None]
    )
    part, rest = net.build.node("Split", whole, outputs=2, axis=1).outputs
    part.name = "part"
    return net.save(folder, net.conv("last", net.conv("reader", part, 32, 32), 32, 32), rest)


def own_cache(folder, **ranges):
    usual = dict.fromkeys(("x", "stem", "stem_relu", "reader", "reader_relu", "last", "last_relu"), 8)
    (path := folder / "own.cache").write_text(write_cache(usual | ranges, (8, 5)))
    return path


@pytest.mark.parametrize(("form", "is_own", "is_kept"), [("cache", 0, 1), ("cache", 1, 1), ("qdq", 0, 0)])
def test_a_part_that_the_wholes_scale_would_drown_stays_out_of_a_cache(tmp_path, data, form, is_own, is_kept):
    given = {"cache": own_cache(tmp_path, whole=2400, part=8)} if is_own else {"method": "minmax"}
    planned = Planned(parted(tmp_path, 300), None if is_own else data, form, **given)
    assert ("reader_layer" in planned.facts["kept_in_float"]) == is_kept
    scaled = {value.name for value in place_plan(load_graph(planned.clean).graph, planned.plan).scaled}
    assert "whole" not in scaled and ("part" in scaled) != is_kept


def test_a_part_in_the_users_cache_is_written_with_the_scale_that_was_simulated(tmp_path):
    planned = Planned(parted(tmp_path, 1), None, "cache", cache=own_cache(tmp_path, whole=8, part=1))
    text = cache_text(planned.applied(typed=False)[1], planned.plan, (8, 5))
    scales = dict(line.split(": ") for line in text.splitlines()[1:])
    assert scales["part"] == scales["whole"] == scales["x"]


def test_a_whole_that_lowering_made_is_measured_so_that_the_parts_reader_stays_in_int8(tmp_path, data):
    planned = Planned(parted(tmp_path, 1), data, "cache", method="minmax")
    lowered = infer_shapes(load_graph(planned.clean))
    ir.convenience.create_value_mapping(lowered.graph)["whole"].name = "made"
    plan = with_missing_ranges(planned.plan, lowered, planned.interface, data)
    assert (
        "reader" in place_plan(lowered.graph, plan).quantized and plan.ranges["part"] == plan.ranges["made"]
    )


def test_a_budget_that_needs_over_half_the_work_fails_with_the_figures(tmp_path, data):
    with pytest.raises(
        EngineryError, match=r"SQNR is [\d.]+ dB, under 90 dB.*\d+% of the multiply-adds"
    ) as error:
        Planned(residual(tmp_path), data, accuracy={"sqnr_db": 90})
    assert error.value.findings.checks[-1].status == "failed"


def test_few_samples_give_a_plan_and_no_verdict(tmp_path):
    planned = Planned(residual(tmp_path), saved(tmp_path, inputs(3)))
    assert planned.check.status == "not_run" and "0 held-out samples" in planned.check.detail
    assert planned.plan.ranges and not planned.plan.tuned


def test_labels_give_top1_and_a_limit_without_them_is_refused(tmp_path, data):
    clean, values = residual(tmp_path), inputs(20, seed=7)
    labels = run(clean, values).argmax(1)
    labels[:5] = (labels[:5] + 1) % 10
    np.savez(tmp_path / "val.npz", x=values, labels=labels)
    figures = Planned(clean, data, accuracy={"top1_drop": 0.1}, validation=tmp_path / "val.npz").check.figures
    assert (figures["top1_fp32"], figures["samples"]) == (0.75, 20)
    with pytest.raises(EngineryError, match=r"top-1 is 0\.\d+, under 0\.95"):
        Planned(clean, data, accuracy={"top1": 0.95}, validation=tmp_path / "val.npz")
    with pytest.raises(EngineryError, match=r"accuracy\.top1 cannot be measured"):
        Planned(clean, data, accuracy={"top1": 0.5})


def test_box_decoding_and_unlike_joins_stay_in_float(tmp_path, data):
    net = Net()
    stem = net.conv("stem", net.x, 3, 16)
    large, small = net.conv("large", stem, 16, 4, scale=500.0), net.conv("small", stem, 16, 4)
    mixed = net.conv("mixed", net.op("join", "Concat", large, small, axis=1), 8, 4, kernel=1)
    odds = net.op("odds", "Softmax", net.conv("bins", stem, 16, 16, relu=False), axis=1)
    sides = net.conv("sides", odds, 16, 1, kernel=1, relu=False, weights=np.arange(16.0).reshape(1, 16, 1, 1))
    planned = Planned(net.save(tmp_path, mixed, net.op("boxes", "Mul", sides, 32.0)), data, "cache")
    assert set(planned.facts["kept_in_float"]) == {"join_layer", "mixed_layer", "sides_layer"}
    cached = {
        line.rpartition(":")[0]
        for line in cache_text(planned.applied(False)[1], planned.plan, (8,)).splitlines()
    }
    assert {"large_relu", "small_relu", "bins"} <= cached
    assert not {"join", "odds", "sides", "boxes"} & cached


def test_a_model_trained_with_qdq_keeps_its_nodes_and_needs_no_data(tmp_path, data):
    first = Planned(residual(tmp_path), data, method="mse")
    path, trained, _ = first.applied(typed=False)
    first.interface.write_beside(path)
    planned = Planned(path, None, "cache")
    assert (planned.plan.form, planned.facts["method"], planned.check.status) == ("qdq", "trained", "not_run")
    assert planned.facts["int8_share"] == first.facts["int8_share"]
    assert list(nodes(planned.applied(typed=False)[1])) == list(nodes(trained))
    assert build_engine(planned.applied()[0])


def test_int8_without_data_or_cache_says_what_to_give(tmp_path):
    with pytest.raises(EngineryError, match=r"calibration\.data.*calibration\.cache"):
        Planned(residual(tmp_path), None)


def test_a_tensor_that_lowering_made_gets_a_range(tmp_path, data):
    planned = Planned(residual(tmp_path), data, "cache", method="minmax")
    lowered = load_graph(planned.clean)
    nodes(lowered)["first_relu"].outputs[0].name = "made_by_lowering"
    assert "made_by_lowering" not in cache_text(lowered, planned.plan, (8,))
    plan = with_missing_ranges(planned.plan, lowered, planned.interface, data)
    truth = run(lowered, np.load(data), "made_by_lowering")["made_by_lowering"].max()
    assert plan.ranges["made_by_lowering"] == pytest.approx(truth, rel=1e-4)
    assert "made_by_lowering" in cache_text(lowered, plan, (8,))


def test_a_rounding_that_the_budget_never_saw_gets_no_scale(tmp_path, data):
    planned = Planned(residual(tmp_path), data, "cache", method="minmax")
    lowered = load_graph(planned.clean)
    pool = nodes(lowered)["stem_pool"]
    stored = ir.node("Identity", [pool.inputs[0]])
    stored.outputs[0].name = "made_by_lowering"
    lowered.graph.insert_before(pool, stored)
    pool.replace_input_with(0, stored.outputs[0])
    cache = cache_text(lowered, with_missing_ranges(planned.plan, lowered, planned.interface, data), (8,))
    assert "stem_pool" in cache and "made_by_lowering" not in cache


def test_the_applied_graph_is_checked_and_a_plan_that_does_not_fit_fails(tmp_path, data):
    planned = Planned(uneven(tmp_path), data, tune_weights=True)
    model = load_graph(planned.clean)
    assert check_applied(model, planned.plan, planned.interface, typed=True).status == "passed"
    nodes(model)["stem_relu"].op_type = "Tanh"  # gains do not pass through it
    assert check_applied(model, planned.plan, planned.interface, typed=True).status == "failed"
    nodes(model)["even"].outputs[0].name = "renamed"
    with pytest.raises(EngineryError, match="no such layer"):
        apply_plan(model, planned.plan, typed=True)


@pytest.mark.parametrize(
    ("form", "width", "scheme", "fused"),
    [
        ("qdq", 16, {}, True),
        ("qdq", 24, {}, False),
        ("qdq", 16, {"tensorrt_8": True}, False),
        ("cache", 16, {}, False),
    ],
)
def test_attention_is_quantized_only_where_tensorrt_fuses_it(tmp_path, form, width, scheme, fused):
    net, square = Net((6, width)), (width, width)
    query, keys, values = (net.op(name, "MatMul", net.x, net.rng.normal(size=square) / 8) for name in "qkv")
    scores = net.op("scores", "MatMul", query, net.op("turned", "Transpose", keys, perm=[0, 2, 1]))
    attended = net.op("attended", "MatMul", net.op("odds", "Softmax", scores), values)
    normed = net.op("normed", "LayerNormalization", net.op("joined", "Add", attended, net.x), np.ones(width))
    clean = net.save(tmp_path, net.op("out", "MatMul", normed, net.rng.normal(size=square)))
    planned = Planned(clean, saved(tmp_path, inputs(40, (6, width))), form, scheme=scheme)
    assert planned.check.status == "passed"
    assert planned.facts["int8_share"] == pytest.approx(1 if fused else width / (width + 3), abs=1e-3)
    path, model, _ = planned.applied(typed=form == "qdq")
    factors = (value for name in ("scores", "attended") for value in nodes(model)[name].inputs)
    assert {op(value.producer()) == "DequantizeLinear" for value in factors} == {fused}
    assert build_engine(path) == {"out": (-1, 6, width)}


def clipped(folder, lowest):
    """A Clip that a layer, a shortcut and a pooling read."""
    net = Net()
    clip = net.op("clip", "Clip", net.conv("stem", net.x, 3, 8, relu=False), lowest, 1.0)
    peaks = net.op("peaks", "MaxPool", clip, kernel_shape=[1, 1])
    branch = net.conv("second", net.conv("first", peaks, 8, 8), 8, 8, relu=False)
    last = net.conv("last", net.op("joined", "Add", branch, clip), 8, 8, relu=False)
    return net.save(folder, last, net.op("pool", "GlobalAveragePool", clip))


@pytest.mark.parametrize(
    ("lowest", "form", "is_old", "kept"),
    [
        (-1.0, "qdq", True, {"first_layer", "joined_layer"}),
        (-1.0, "qdq", False, set()),
        (0.0, "qdq", True, set()),
        (-1.0, "cache", True, set()),
    ],
)
def test_no_quantize_follows_a_clip_with_a_negative_minimum(tmp_path, data, lowest, form, is_old, kept):
    options = {"scheme": {"tensorrt_8": is_old}, "method": "minmax", "tune_weights": True}
    planned = Planned(clipped(tmp_path, lowest), data, form, **options)
    assert set(planned.facts["kept_in_float"]) == kept
    if kept:
        assert "negative minimum, and stay out of INT8: first_layer" in planned.findings.warnings[0]
        graph = planned.applied(typed=False)[1].graph
        quantized = {node.inputs[0].name for node in graph if op(node) == "QuantizeLinear"}
        assert "x" in quantized and not quantized & {"clip", "peaks"}


@pytest.mark.parametrize(
    ("offset", "factors", "form", "kept"),
    [
        (False, 8, "qdq", {"head_layer"}),
        (False, 1, "qdq", set()),
        (True, 8, "qdq", set()),
        (False, 8, "cache", set()),
    ],
)
def test_no_quantize_follows_a_lone_mul_by_channel(tmp_path, data, offset, factors, form, kept):
    net = Net()
    features = net.conv("wide", net.conv("stem", net.x, 3, 16), 16, 8)
    if offset:
        features = net.op("moved", "Sub", features, np.linspace(0, 1, 8).reshape(8, 1, 1))
    scaled = net.op("scaled", "Mul", features, np.linspace(1, 2, factors).reshape(-1, 1, 1))
    clean = net.save(tmp_path, net.conv("head", scaled, 8, 32))
    old, new = (
        Planned(clean, data, form, {"retain": 0}, scheme={"tensorrt_8": on}, method="minmax")
        for on in (True, False)
    )
    assert set(old.facts["kept_in_float"]) == kept and not new.facts["kept_in_float"]


def test_a_trained_model_is_warned_only_of_its_small_share_of_int8(tmp_path):
    model = load_graph(clean := clipped(tmp_path, -1.0))
    ranges = dict.fromkeys(activations(model.graph), 4.0)
    insert_qdq(model, place(model.graph, "qdq", {"second", "last"}), ranges, INT8)
    save_graph(model, clean)
    (share,) = Planned(clean, None).findings.warnings
    assert "only 41% of the multiply-adds" in share


def test_a_model_in_float16_is_refused_and_not_built_with_nothing_in_int8(tmp_path, data):
    net = Net()
    weights = net.op("weights", "Cast", np.ones((4, 3, 1, 1)), to=ir.DataType.FLOAT16)
    out = net.op("out", "Conv", net.op("narrow", "Cast", net.x, to=ir.DataType.FLOAT16), weights)
    clean = net.save(tmp_path, out)
    with pytest.raises(EngineryError, match="'out_layer' compute in float16"):
        Planned(clean, data)
    assert Planned(clean, data, "fp16").check.status == "not_run"
