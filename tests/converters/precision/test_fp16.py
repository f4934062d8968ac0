import numpy as np
import onnx
import onnx_ir as ir
import pytest

from converters.cleanup.stage import clean_model
from converters.data.dataset import open_samples
from converters.data.synthetic_pictures import photo_like_samples
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.graph.names import key
from converters.precision.apply import apply_plan, check_applied
from converters.precision.fp16.overflow import GENERATED_HEADROOM
from converters.precision.simulation import simulated
from converters.precision.statistics.gather import gather, generated_peaks
from converters.predictor.metrics import sqnr_db
from converters.settings.cleanup import CleanSettings
from tests.converters.cleanup.graphs import build_engine
from tests.converters.exports import export
from tests.converters.precision.networks import Net, Planned, inputs, residual, run, saved


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("data"), inputs())


def types(model):
    return {key(node): node.outputs[0].dtype.name for node in model.graph}


def overflowing(net, x):
    return net.op("back", "Div", net.op("huge", "Mul", x, 5e4), 5e4)


def large_constant(net, x):
    return net.op("shrunk", "Div", x, 1e5)


def layer_norm(net, x):
    return net.op("norm", "LayerNormalization", net.op("loud", "Mul", x, 50.0), np.ones((16, 16)), axis=2)


def instance_norm(net, x):
    return net.op("norm", "InstanceNormalization", net.op("loud", "Mul", x, 50.0), np.ones(8), np.zeros(8))


def spelled_norm(net, x):
    loud = net.op("loud", "Mul", x, 15.0)
    power = net.op("power", "ReduceMean", net.op("square", "Mul", loud, loud), axes=[2, 3])
    return net.op("norm", "Div", loud, net.op("root", "Sqrt", net.op("padded", "Add", power, 1e-3)))


def tiny_epsilon(net, x):
    return net.op("ratio", "Div", x, net.op("root", "Sqrt", net.op("guard", "Add", x, 1e-12)))


def large_indices(net, x):
    index = net.op("index", "ArgMax", net.op("rows", "Reshape", x, [0, -1, 1, 1]), axis=1)
    counted = net.op("counted", "Add", net.op("cast", "Cast", index, to=1), 3000.0)
    return net.op("mixed", "Div", x, counted)


def quiet_norm(net, x):
    return net.op("norm", "LayerNormalization", x, np.ones(16))


@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        (overflowing, {"huge", "back"}),
        (large_constant, {"shrunk"}),
        (layer_norm, {"norm"}),
        (instance_norm, {"norm"}),
        (spelled_norm, {"power"}),
        (tiny_epsilon, {"guard", "root", "ratio"}),
        (large_indices, {"mixed"}),
        (quiet_norm, set()),
    ],
)
def test_just_what_fp16_would_break_stays_in_fp32(tmp_path, data, middle, expected):
    net = Net()
    clean = net.save(tmp_path, net.conv("out", middle(net, net.conv("stem", net.x, 3, 8)), 8, 4, relu=False))
    planned = Planned(clean, data, "fp16")
    assert set(planned.plan.fp32) == expected
    assert set(planned.facts["kept_in_fp32"]) == {f"{name}_layer" for name in expected}
    assert planned.check.status == "passed"
    path, model, _ = planned.applied()
    assert all(types(model)[name] == "FLOAT" for name in expected) and types(model)["stem"] == "FLOAT16"
    onnx.checker.check_model(path, full_check=True)
    assert build_engine(path) == {"out": (-1, 4, 16, 16)}
    _, model, constraints = planned.applied(typed=False)
    assert constraints == {node.name: "fp32" for node in model.graph if key(node) in expected}


def test_the_simulation_shows_an_overflow_that_onnx_runtime_would_hide(tmp_path, data):
    net = Net()
    clean = net.save(tmp_path, overflowing(net, net.x))
    careless = Planned(clean, data, "fp16").plan.model_copy(update={"fp16": ("huge", "back"), "fp32": {}})
    assert np.isinf(run(simulated(load_graph(clean), careless), inputs())).any()


def test_the_typed_graph_keeps_its_interface_and_its_results(tmp_path, data):
    planned, fresh = Planned(residual(tmp_path), data, "fp16"), inputs(4, seed=3)
    path, model, _ = planned.applied()
    assert [(v.name, v.dtype.name) for v in (*model.graph.inputs, *model.graph.outputs)] == [
        ("x", "FLOAT"),
        ("logits", "FLOAT"),
    ]
    assert [node.op_type for node in model.graph].count("Cast") == 2
    assert path.stat().st_size < planned.clean.stat().st_size * 0.7
    assert 50 < sqnr_db([(run(planned.clean, fresh), run(path, fresh))]) < 100
    assert (
        check_applied(load_graph(planned.clean), planned.plan, planned.interface, typed=True).status
        == "passed"
    )


def test_other_data_leaves_the_plans_bytes_alone_and_none_is_needed(tmp_path, data):
    net = Net()
    clean = net.save(tmp_path, net.op("back", "Div", net.op("huge", "Mul", net.x, 6e4), 6e4))
    plans = [Planned(clean, source, "fp16") for source in (data, saved(tmp_path, inputs(seed=9)), None)]
    assert len({(planned.folder / "plan.json").read_bytes() for planned in plans}) == 1
    assert set(plans[2].plan.fp32) == {"huge", "back"}
    assert plans[2].check.status == "not_run"


def test_a_layer_that_loses_its_digits_is_kept_for_the_budget(tmp_path, data):
    net = Net()
    body = net.conv("body", net.conv("stem", net.x, 3, 16), 16, 16)
    faint = net.conv("faint", body, 16, 4, kernel=1, relu=False)
    clean = net.save(tmp_path, net.op("out", "Sub", net.op("lifted", "Add", faint, 8000.0), 8000.0))
    planned = Planned(clean, data, "fp16")
    assert set(planned.plan.fp32) == {"faint", "lifted", "out"}
    assert planned.check.status == "passed"


def test_nodes_that_lowering_made_follow_the_node_that_they_replace(tmp_path, data):
    net = Net()
    planned = Planned(net.save(tmp_path, layer_norm(net, net.conv("stem", net.x, 3, 8))), data, "fp16")
    lowered = Net()
    loud = lowered.op(
        "loud", "Mul", lowered.op("stem_relu", "Abs", lowered.op("new", "Neg", lowered.x)), 50.0
    )
    norm = lowered.op("norm", "Div", loud, lowered.op("part", "ReduceSumSquare", loud))
    model = load_graph(lowered.save(tmp_path, norm))
    apply_plan(model, planned.plan, typed=True)
    assert (types(model)["new"], types(model)["part"]) == ("FLOAT16", "FLOAT")


def test_a_tensor_that_a_subgraph_reads_is_cast_back_for_it(tmp_path, data):
    net = Net()
    stem = net.conv("stem", net.x, 3, 4)
    branches = {name: net.build.subgraph(name) for name in ("then_branch", "else_branch")}
    for branch, op_type in zip(branches.values(), ("Neg", "Abs"), strict=True):
        branch.graph.outputs.append(result := branch.op(op_type, stem))
        result.dtype = ir.DataType.FLOAT
    flag = net.op("flag", "Greater", net.op("top", "ReduceMax", stem, keepdims=0), 0.0)
    clean = net.save(tmp_path, net.op("out", "If", flag, **{name: b.graph for name, b in branches.items()}))
    path, fresh = Planned(clean, data, "fp16").applied()[0], inputs(2)
    assert sqnr_db([(run(clean, fresh), run(path, fresh))]) > 50


@pytest.mark.parametrize(
    ("fields", "overflows"),
    [
        ({}, True),
        ({"preprocess": {}}, True),
        ({"preprocess": {"std": 255}}, False),
        ({"range": (0, 1)}, False),
    ],
)
def test_without_data_overflow_is_judged_on_what_the_engine_will_be_fed(tmp_path, fields, overflows):
    net = Net()
    large = net.conv("large", net.x, 3, 4, scale=500.0)
    clean = net.save(tmp_path, net.conv("small", large, 4, 4, scale=1e-3), layout="nchw", **fields)
    planned = Planned(clean, None, "fp16")
    assert ("large" in planned.plan.fp32) == overflows
    fed = np.random.default_rng(0).integers(0, 256, (4, 3, 16, 16)).astype("f4") / (1 if overflows else 255)
    assert np.isfinite(run(simulated(load_graph(clean), planned.plan), fed)).all()


@pytest.mark.parametrize(
    ("model", "preprocess"),
    [("vision/yolox_nano.onnx", {}), ("onnx/ultraface_rfb_320.onnx", {"mean": 127, "std": 128})],
)
def test_photos_stay_within_the_headroom_over_generated_pictures(corpus, tmp_path, model, preprocess):
    (tmp_path / "clean").mkdir()
    clean_model(
        export(tmp_path, corpus / model).graph, CleanSettings(preprocess=preprocess), tmp_path / "clean"
    )
    graph = tmp_path / "clean/clean.onnx"
    network, interface = load_graph(graph), Interface.beside(graph)
    generated = next(gather(network, interface, photo_like_samples(interface), sparse=True)).peaks
    assert generated_peaks(network, interface, photo_like_samples(interface)) == pytest.approx(
        generated, 1e-3
    )
    with open_samples(corpus / "images/scenes", interface) as photos:
        seen = next(gather(network, interface, photos, sparse=True)).peaks
    worst = max(seen[name] / generated[name] for name in seen)
    print(f"{model}: photos reach {worst:.2f} times the generated peaks")
    assert worst < GENERATED_HEADROOM
