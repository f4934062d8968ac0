"""What a default plan spends on accuracy: rescaling, layers in float, and another form."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from converters.data.recorded import generated_samples
from converters.graph.files import load_graph
from converters.graph.interface import BATCH, Interface
from converters.graph.operators import op
from converters.graph.shapes import infer_shapes
from converters.heads.error_weights import detection_weights
from converters.precision.quantization.placement import place
from converters.precision.record import FOR_THE_AIM
from converters.precision.search import latency
from converters.precision.search.aim import Aim
from converters.precision.search.fallback import FallbackSearch, Noise
from converters.precision.search.fewest_layers import candidates_to_keep
from converters.precision.search.latency import Latency
from converters.precision.simulation import rescaled, simulated
from converters.precision.statistics.tables import PARTIAL, Statistics, with_doubts
from converters.predictor.metrics import sqnr_db
from converters.settings.precision import Scheme
from converters.settings.shapes import Span
from tests.converters.cleanup.graphs import build_engine
from tests.converters.precision.networks import Net, Planned, calibrated, inputs, residual, run, saved

SHAPE, TOKENS = (3, 48, 48), (10, 32)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("data"), inputs(40, SHAPE))


def with_outliers(net, name, x, width, spread):
    """A layer whose channels are of very different sizes, and a small one that evens them out."""
    sizes = np.geomspace(1, spread, width)
    wide = net.op(f"{name}_active", "HardSwish", net.conv(f"{name}_wide", x, width, width, 1, False, sizes))
    weights = net.rng.normal(size=(width, width, 1, 1)) / width**0.5 / sizes.reshape(1, -1, 1, 1)
    return net.conv(name, wide, width, width, 1, weights=weights)


def mobile(folder, spread):
    net = Net(SHAPE)
    x = with_outliers(net, "even", net.conv("stem", net.x, 3, 64), 64, spread)
    for name in ("first", "second", "third", "fourth"):
        x = net.conv(name, x, 64, 64)
    return net.save(folder, x)


def sqnr_of(planned):
    return planned.check.figures["logit_sqnr_db"]


def test_the_predicted_loss_is_the_simulated_one(tmp_path):
    planned = Planned(residual(tmp_path), saved(tmp_path, inputs(80)))
    predicted = 28 - 10 * np.log10(planned.findings.measurements["predicted_loss"])
    assert predicted == pytest.approx(sqnr_of(planned), abs=5) and not planned.facts[
        "kept_in_float"
    ].keys() - {"logits_layer"}


def test_an_activation_that_no_gain_passes_is_rescaled_and_shifted(tmp_path, data):
    clean, fresh = mobile(tmp_path, 100), inputs(4, SHAPE, seed=5)
    options = {"accuracy": {"sqnr_db": 0, "retain": 0}, "method": "mse"}
    plain, tuned = (Planned(clean, data, tune_weights=on, **options) for on in (False, True))
    assert list(tuned.plan.rescaled) == ["even_active"] and tuned.plan.rescaled["even_active"].shift > 0
    assert tuned.facts["int8_share"] == 1 and sqnr_of(tuned) > sqnr_of(plain) + 8
    assert sqnr_db([(run(clean, fresh), run(rescaled(load_graph(clean), tuned.plan), fresh))]) > 90
    path = tuned.applied(typed=False)[0]
    assert sqnr_db([(run(simulated(load_graph(clean), tuned.plan), fresh), run(path, fresh))]) > 45
    assert build_engine(tuned.applied()[0])


def with_padded_readers(folder, kernels):
    net = Net(SHAPE)
    active = net.op("active", "HardSwish", net.conv("stem", net.x, 3, 32, relu=False, scale=8))
    results = [
        net.conv(f"reader{index}", active, 32, 32, kernel, strides=[index + 1] * 2)
        for index, kernel in enumerate(kernels)
    ]
    return net.save(folder, *results, net.op("size", "Shape", active))


def test_on_rtx_a_pad_lets_a_padded_layer_take_a_shift_too(tmp_path, data):
    clean, fresh = with_padded_readers(tmp_path, (3, 3)), inputs(4, SHAPE, seed=5)
    planned = Planned(clean, data, scheme={"rtx": True}, method="mse", tune_weights=True)
    change = planned.plan.rescaled["active"]
    assert change.pads == (1, 1, 1, 1) and change.shift > 0.8 * planned.plan.ranges["active"]
    assert sqnr_db([(run(clean, fresh), run(rescaled(load_graph(clean), planned.plan), fresh))]) > 90
    path, model, _ = planned.applied()
    assert sqnr_db([(run(simulated(load_graph(clean), planned.plan), fresh), run(path, fresh))]) > 45
    (pad,) = (node for node in model.graph if op(node) == "Pad")
    assert op(pad.inputs[0].producer()) == "Add" and op(pad.successors()[0]) == "QuantizeLinear"
    assert build_engine(path)


@pytest.mark.parametrize(
    ("kernels", "scheme"), [((3, 3), {}), ((3, 1), {"rtx": True}), ((3, 5), {"rtx": True})]
)
def test_padding_stays_in_its_layer_off_rtx_and_where_the_readers_differ_in_it(
    tmp_path, data, kernels, scheme
):
    clean = with_padded_readers(tmp_path, kernels)
    plan = Planned(clean, data, scheme=scheme, method="mse", tune_weights=True).plan
    assert not any(change.shift or change.pads for change in plan.rescaled.values())
    assert plan.tuning["reader0"].rounded and not plan.tuning["reader0"].input_shift


def test_a_layer_normalization_takes_the_gains_for_a_matrix_product_into_its_own_factors(tmp_path):
    net, sizes = Net(TOKENS), np.geomspace(1, 100, 32)
    normed = net.op("normed", "LayerNormalization", net.x, sizes, net.rng.normal(size=32))
    product = net.op("product", "MatMul", normed, net.rng.normal(size=(32, 16)) / sizes[:, None])
    out = net.op("out", "Add", net.rng.normal(size=16), product)
    clean = net.save(tmp_path, out, net.op("size", "Shape", normed))
    data, fresh = saved(tmp_path, inputs(40, TOKENS)), inputs(4, TOKENS, seed=5)
    plain, tuned = (
        Planned(clean, data, accuracy={"sqnr_db": 0}, method="mse", tune_weights=on) for on in (False, True)
    )
    assert sqnr_of(tuned) > sqnr_of(plain) + 8 and tuned.plan.tuning["product"].bias
    same = rescaled(load_graph(clean), tuned.plan)
    assert list(map(op, same.graph)) == ["LayerNormalization", "MatMul", "Add", "Shape"]
    assert sqnr_db([(run(clean, fresh), run(same, fresh))]) > 90


def test_a_sensitive_layer_goes_to_float_by_default_and_a_lower_aim_keeps_it(tmp_path, data):
    clean = mobile(tmp_path, 25)
    aimed, lax = (Planned(clean, data, accuracy=budget, method="minmax") for budget in ({}, {"retain": 0}))
    assert aimed.facts["kept_in_float"] == {"even_layer": FOR_THE_AIM} and not lax.facts["kept_in_float"]
    assert 15 < sqnr_of(lax) < 25 < sqnr_of(aimed) and aimed.facts["int8_share"] > 0.9
    assert lax.facts["estimated_latency"] < aimed.facts["estimated_latency"] < 1
    assert not [warning for warning in aimed.findings.warnings if "stay out" in warning]


def test_of_two_equally_sensitive_layers_the_one_that_costs_less_time_goes_first():
    net = Net((64, 128, 128))
    depthwise = net.conv("depthwise", net.x, 1, 64, group=64)
    small = net.conv(
        "dense", net.op("pool", "MaxPool", depthwise, kernel_shape=[8, 8], strides=[8, 8]), 64, 128
    )
    net.graph.outputs.append(small)
    for value in (result for node in net.graph for result in node.outputs):
        value.dtype = ir.DataType.FLOAT
    shapes = dict.fromkeys(("x", "depthwise_relu"), (64, 128, 128)) | {
        "pool": (64, 16, 16),
        "dense_relu": (128, 16, 16),
    }
    macs = {"depthwise": 64 * 9 * 128**2, "dense": 128 * 64 * 9 * 16**2}
    noises = [Noise(1, frozenset([name])) for name in macs]
    estimate = Latency(net.graph, "cache", Scheme(precision="int8"), shapes, macs)
    search = FallbackSearch(noises, list(macs), {}, estimate, macs)
    assert macs["dense"] > macs["depthwise"] and search.ranking(search.predict()) == ["dense", "depthwise"]


def estimated(channels, kernel, **scheme):
    """The latency of one depthwise layer in INT8, as a share of FP16's."""
    net = Net((channels, 128, 128))
    net.graph.outputs.append(net.conv("deep", net.x, 1, channels, kernel, relu=False, group=channels))
    shapes = dict.fromkeys(("x", "deep"), (1, channels, 128, 128))
    macs = {"deep": channels * (128 * kernel) ** 2}
    estimate = Latency(net.graph, "cache", Scheme(precision="int8", **scheme), shapes, macs)
    return estimate.of(estimate.mask(macs))


def test_int8_gains_less_with_few_channels_and_more_with_a_large_depthwise_kernel_on_tensorrt_8():
    assert estimated(16, 3) > estimated(32, 3) + 0.3
    assert estimated(32, 5, tensorrt_8=True) < estimated(32, 5) / 2
    assert estimated(32, 3, tensorrt_8=True) == estimated(32, 3)


@pytest.mark.parametrize(
    ("spread", "is_open", "form"), [(300, True, "qdq"), (300, False, "cache"), (1, True, "cache")]
)
def test_a_model_that_a_cache_cannot_serve_gets_qdq_if_the_target_leaves_the_form_open(
    tmp_path, data, spread, is_open, form
):
    net = Net(SHAPE)
    x = net.conv("stem", net.x, 3, 32)
    for name in ("first", "second", "third"):
        x = with_outliers(net, name, x, 32, spread)
    planned = Planned(net.save(tmp_path, x), data, "cache", {"sqnr_db": 0}, scheme={"may_take_qdq": is_open})
    assert planned.plan.form == form and ("form_reason" in planned.facts) == (form == "qdq")


def separable(folder, outputs):
    """Like a block of MobileNetV3."""
    net = Net(SHAPE)
    wide = net.op("active", "HardSwish", net.conv("stem", net.x, 3, 64, relu=False))
    deep = net.conv("depthwise", wide, 1, 64, relu=False, group=64)
    return net.save(folder, net.conv("dense", net.op("again", "HardSwish", deep), 64, outputs, 1))


@pytest.mark.parametrize(
    ("form", "scheme", "is_kept"),
    [("cache", {}, False), ("qdq", {"rtx": True}, True)],
)
def test_a_depthwise_layer_stays_in_float_where_qdq_would_make_it_slower(
    tmp_path, data, form, scheme, is_kept
):
    planned = Planned(separable(tmp_path, 128), data, form, {"retain": 0}, scheme=scheme, method="minmax")
    assert ("depthwise" in planned.plan.in_float) == is_kept and planned.facts["int8_share"] > 0.9


def test_a_cache_that_holds_is_not_given_up_for_qdq_that_is_slower_than_fp16(tmp_path, data, monkeypatch):
    monkeypatch.setattr(Aim, "is_out_of_reach", True)
    clean, scheme = separable(tmp_path, 32), {"may_take_qdq": True, "tensorrt_8": True}
    chosen, other = (Planned(clean, data, form, scheme=scheme) for form in ("cache", "qdq"))
    assert chosen.plan.form == "cache"
    assert Planned(clean, data, "cache", scheme={"may_take_qdq": True}).plan.form == "qdq"
    assert chosen.facts["estimated_latency"] < 0.95 < other.facts["estimated_latency"]


def test_a_model_that_is_no_faster_than_fp16_may_still_buy_accuracy_with_a_little_time():
    macs = {"sensitive": 1, "rest": 99}
    estimate = SimpleNamespace(
        mask=lambda names: np.array([name in names for name in macs]),
        of=lambda quantized: 1.05 if quantized.all() else 1.08,
    )
    search = FallbackSearch([Noise(50, frozenset(["sensitive"]))], list(macs), {}, estimate, macs)
    assert next(Aim(search, {}, None).choices()).kept == ("sensitive",)


def test_a_needless_layer_is_given_back_only_if_that_is_no_slower():
    costs, latencies = dict.fromkeys("abc", 1), {"abc": 0.9, "ac": 0.95, "bc": 0.85}
    found = candidates_to_keep(
        "abc", costs, 3, lambda kept: "c" in kept, lambda kept: latencies["".join(kept)]
    )
    assert next(found) == ("b", "c")


def test_a_cache_rounds_what_a_depthwise_layer_gives_to_an_activation_that_it_cannot_fuse(tmp_path):
    graph = infer_shapes(load_graph(separable(tmp_path, 8))).graph
    rounded = {value.name for value in place(graph, "cache", ()).rounded}
    assert rounded == {"x", "active", "depthwise", "again"}


def test_a_depthwise_layers_rectified_result_is_centred(tmp_path, data):
    net, fresh = Net(SHAPE), inputs(4, SHAPE, seed=5)
    deep = net.conv("depthwise", net.conv("stem", net.x, 3, 16), 1, 16, group=16)
    clean = net.save(tmp_path, net.conv("dense", deep, 16, 16, 1))
    planned = Planned(clean, data, accuracy={"retain": 0}, method="mse", tune_weights=True)
    path, model, _ = planned.applied(typed=False)
    assert planned.plan.tuning["depthwise"].output_shift and "Clip" not in map(op, model.graph)
    assert sqnr_db([(run(simulated(load_graph(clean), planned.plan), fresh), run(path, fresh))]) > 45


def test_a_tensor_is_rescaled_for_its_layers_and_its_other_readers_get_it_as_it_was(tmp_path, data):
    net, sizes, fresh = Net(SHAPE), np.geomspace(1, 100, 32), inputs(4, SHAPE, seed=5)
    wide = net.op("wide", "HardSwish", net.conv("stem", net.x, 3, 32, relu=False, scale=sizes))
    weights = net.rng.normal(size=(32, 32, 1, 1)) / sizes.reshape(1, -1, 1, 1)
    even = net.conv("even", wide, 32, 32, 1, weights=weights)
    clean = net.save(tmp_path, net.op("both", "Concat", even, net.op("side", "Tanh", wide), axis=1))
    options = {"accuracy": {"sqnr_db": 0, "retain": 0}, "method": "mse", "scheme": {"rtx": True}}
    plain, tuned = (Planned(clean, data, tune_weights=on, **options) for on in (False, True))
    assert list(tuned.plan.rescaled) == ["wide"] and sqnr_of(tuned) > sqnr_of(plain) + 6
    assert sqnr_db([(run(clean, fresh), run(rescaled(load_graph(clean), tuned.plan), fresh))]) > 90
    assert build_engine(tuned.applied()[0])


def test_channels_that_fire_for_few_samples_get_less_gain_than_steadily_quiet_ones(tmp_path):
    net, rng = Net((64, 4, 4)), np.random.default_rng(0)
    first = net.conv("first", net.x, 64, 64, 1, weights=np.eye(64)[..., None, None])
    clean, spreads, doubts = net.save(tmp_path, net.conv("second", first, 64, 8, 1)), [], []
    for sizes in (np.geomspace(1, 30, 64)[None], rng.pareto(1, (80, 64))):
        values = saved(tmp_path, (rng.uniform(1, 2, (80, 64, 4, 4)) * sizes[..., None, None]).astype("f"))
        folder = calibrated(clean, values)[0]
        _, whole = with_doubts(Statistics.read(folder, PARTIAL), Statistics.read(folder))
        planned = Planned(clean, values, "cache", {"sqnr_db": 0}, method="mse", tune_weights=True)
        gains, peaks = planned.plan.tuning["second"].input_gains, whole.tensors["first_relu"].likely_peaks
        spreads.append(-np.polyfit(np.log(peaks), np.log(gains), 1)[0])
        doubts.append(whole.tensors["first_relu"].doubt)
    assert doubts[0] < 0.05 and doubts[1] > 0.5
    assert spreads[0] > spreads[1] + 0.3


def test_labels_that_show_a_loss_beyond_chance_take_more_layers_out(tmp_path, monkeypatch):
    """The classes differ by so little that the usual SQNR is not enough for them."""
    monkeypatch.setattr(latency, "_LAUNCH", 0)  # or so small a network would gain nothing from INT8
    monkeypatch.setattr(latency, "_MULTIPLY_ADDS_A_BYTE", 16)
    net, values = Net((16, 8, 8)), inputs(200, (16, 8, 8), seed=3)
    x = net.conv("second", with_outliers(net, "even", net.conv("first", net.x, 16, 32), 32, 60), 32, 64)
    corner = net.op("flat", "Flatten", net.op("corner", "Slice", x, [4, 4], [5, 5], [2, 3]))
    logits = net.op("logits", "Gemm", corner, net.rng.normal(size=(10, 64)), np.full(10, 1000), transB=1)
    clean, data = net.save(tmp_path, logits), saved(tmp_path, inputs(40, (16, 8, 8)))
    np.savez(labelled := tmp_path / "val.npz", x=values, labels=run(clean, values).argmax(1))
    blind, told = (
        Planned(clean, data, validation=each, method="minmax") for each in (saved(tmp_path, values), labelled)
    )
    assert set(told.facts["kept_in_float"]) > set(blind.facts["kept_in_float"])
    assert told.check.status == "passed" and told.check.figures["retained"] > blind.check.figures["retained"]


def test_a_detectors_scores_and_boxes_count_whatever_the_size_of_the_other():
    scores = np.float32([[[0.9, 0], [0, 0], [0.9, 0]]])
    boxes = np.float32([[[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.5], [0, 0, 0.05, 0.05]]])
    weights, larger = (detection_weights({"boxes": boxes * size, "scores": scores}) for size in (1, 640))
    np.testing.assert_array_equal(weights["scores"], larger["scores"])
    np.testing.assert_allclose(weights["boxes"], larger["boxes"] * 640, rtol=1e-5)
    assert weights["boxes"][0, :, 0] / weights["boxes"][0, 0, 0] == pytest.approx([1, 0, 10])


def no_layer(net):
    return net.op("out", "Tanh", net.x)


def read_twice(net):
    normed = net.op("normed", "LayerNormalization", net.op("flat", "Flatten", net.x), np.geomspace(1, 30, 48))
    return net.op("out", "Gemm", normed, net.rng.normal(size=(48, 48)) / 30, normed)


def right_after_a_layer(net):
    weights = net.rng.normal(size=(3, 4, 2, 2)) * np.geomspace(1, 50, 4).reshape(1, 4, 1, 1)
    up = net.op("up", "ConvTranspose", net.x, weights, group=3, strides=[2, 2])
    return net.conv("out", up, 12, 8, kernel=1, relu=False)


def rare_attribute(net):
    same = net.op("same", "ReduceSum", net.conv("stem", net.x, 3, 8), noop_with_empty_axes=1)
    return net.conv("out", same, 8, 8, relu=False)


@pytest.mark.parametrize("form", ["qdq", "cache", "fp8"])
@pytest.mark.parametrize("graph", [no_layer, read_twice, right_after_a_layer, rare_attribute])
def test_an_unusual_graph_is_planned_and_keeps_its_function(tmp_path, graph, form):
    net, values = Net((3, 4, 4)), inputs(40, (3, 4, 4))
    clean, scheme = net.save(tmp_path, graph(net)), {"form": "qdq"} if form == "fp8" else {}
    planned = Planned(clean, saved(tmp_path, values), form, scheme=scheme, tune_weights=True)
    assert planned.check.status == "passed"
    assert sqnr_db([(run(clean, values), run(rescaled(load_graph(clean), planned.plan), values))]) > 90


def test_generated_samples_do_not_depend_on_the_engines_batch(tmp_path):
    net = Net()
    small = Interface.beside(net.save(tmp_path, no_layer(net), layout="nchw"))
    large = small.model_copy(update={"axes": {BATCH: Span(min=2, opt=3, max=8)}})
    first, second = (generated_samples(each, 1)[0].read()["x"] for each in (small, large))
    np.testing.assert_array_equal(first, second)
