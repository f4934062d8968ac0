import shutil

import numpy as np
import pytest
import yaml

from converters.errors import EngineryError
from converters.frontends.starter import starter_config
from converters.graph import files as graphs
from converters.settings.source import Source
from converters.tensorflow import finishing
from converters.tensorflow.export import describe_source

ONES = np.ones((1, 2), np.float32)
PICTURE = {"image": {"shape": [8, 6, 3]}}
TOKENS = {
    "inputs": {"tokens": {"shape": ["length"], "range": [0, 49]}},
    "axes": {"length": {"min": 2, "max": 5}},
}


@pytest.fixture
def frozen(worker, tmp_path):
    def make(kind, name="frozen.pb"):
        worker.make("graph_models:frozen", path=tmp_path / name, kind=kind)
        return tmp_path / name

    return make


@pytest.fixture(scope="module")
def saved_model(worker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tf2") / "saved_model"
    worker.make(
        "graph_models:tf2_saved_model", folder=folder, signatures=["serving_default", "double", "counting"]
    )
    return folder


@pytest.mark.parametrize("name", ["frozen.pb", "frozen.pbtxt"])
def test_finds_the_ends_of_a_frozen_graph(export, frozen, name):
    path = frozen("cnn", name)
    if path.suffix == ".pbtxt":  # as PowerShell saves it
        path.write_text(path.read_text(), "utf-16")
    result = export(path, inputs=PICTURE, batch={"max": 3})
    assert result.proved
    assert result.inputs == {"image": ("batch", 8, 6, 3)}
    assert [(each.name, each.shape) for each in result.interface.outputs] == [("scores", ("batch", 5))]
    assert result.interface.layers["features"] == "features"


def test_nchw_input_leaves_no_transpose_and_names_lose_their_suffix(export, frozen):
    result = export(
        frozen("cnn"), inputs={"image:0": {"shape": [3, 8, 6], "layout": "nchw"}}, outputs=["scores:0"]
    )
    assert result.proved
    assert (result.inputs, result.outputs) == ({"image": ("batch", 3, 8, 6)}, ["scores"])
    assert "Transpose" not in result.ops


def test_inner_tensors_can_be_the_ends(export, frozen):
    assert export(frozen("cnn"), inputs=PICTURE, outputs=["features", "scores"]).outputs == [
        "features",
        "scores",
    ]
    result = export(frozen("cnn"), inputs={"features": {"shape": [2, 2, 4]}})
    assert result.proved and list(result.inputs) == ["features"] and "Conv" not in result.ops


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("cnn", {"inputs": {"input": {}}}, r"(?s)no input 'input'.*Valid names: image"),
        (
            "cnn",
            {"outputs": ["score"]},
            r"(?s)no tensor 'score'. Its own outputs are scores.*Did you mean 'scores'",
        ),
        ("cnn", {"outputs": ["scores:3"]}, "no output number 3"),
        ("cnn", {"outputs": ["scores", "scores:0"]}, "twice"),
        ("cnn", {}, r"inputs\.image\.shape"),
        ("scaled", {}, r"(?s)shape of its input 'gain'.*source\.pin"),
        ("baked_dropout", {}, r"(?s)dropout.*is active.*\{keep: 1\}"),
        ("unsupported", {}, r"Digamma \(at 'psi'\), Lgamma \(at 'gamma'\)"),
        ("pipeline", {}, r"(?s)input pipeline.*IteratorGetNext:0"),
        ("no_nms", {}, "no NMS operation.*use_static_shapes"),
        ("text", {}, "'jpeg' is a string"),
    ],
)
def test_says_what_is_wrong(export, frozen, kind, settings, message):
    with pytest.raises(EngineryError, match=message):
        export(frozen(kind), **settings)


def test_each_fix_works(export, frozen):
    assert export({"path": frozen("baked_dropout"), "pin": {"keep": 1}}).proved
    assert export(frozen("unsupported"), outputs=["before"]).proved
    assert export(frozen("pipeline"), inputs={"IteratorGetNext:0": {}}).proved
    assert export({"path": frozen("scaled"), "pin": {"gain:0": 2.5}}).run(x=ONES)["y"].tolist() == [
        [2.5, 2.5]
    ]


@pytest.mark.parametrize(
    ("pin", "message"), [({"gian": 1}, "Did you mean 'gain'"), ({"gain": "loud"}, "does not fit")]
)
def test_refuses_a_wrong_pin(export, frozen, pin, message):
    with pytest.raises(EngineryError, match=message):
        export({"path": frozen("scaled"), "pin": pin})


def test_tells_a_share_kept_from_a_rate_by_structure(export, frozen):
    result = export(frozen("dropouts"))
    assert sorted(repair.detail[:16] for repair in result.findings.repairs) == [
        "Fixed 'p' at 1.0",
        "Fixed 'q' at 0.0",
        "Fixed 'r' at 1.0",
    ]
    assert result.proved and not any("Random" in op for op in result.ops)
    assert (result.run(x=np.ones((1, 6), np.float32))["y"] == 2).all()


def test_pins_no_data_for_its_name_and_lists_each_default(export, frozen):
    result = export(frozen("near_switches"))
    assert result.proved and list(result.inputs) == ["x", "train_ids", "constrain"]
    assert sorted(repair.detail.split(",")[0] for repair in result.findings.repairs) == [
        "Fixed 'bias' at its default",
        "Fixed 'gain' at 3.0",
        "Fixed 'isTraining' at false",
    ]


@pytest.mark.parametrize(("outputs", "transposes"), [(["age", "gender"], 0), (["age", "flat"], 1)])
def test_flatten_keeps_its_transpose_only_where_its_order_shows(export, frozen, outputs, transposes):
    result = export(frozen("flattened"), inputs={"image": {"layout": "nchw"}}, outputs=outputs)
    assert result.proved and result.ops.count("Transpose") == transposes


def test_operations_that_tf2onnx_lacks_are_spelt_out(export, frozen):
    assert export(frozen("spelt_out")).proved


def test_an_operation_that_tensorflow_lacks_is_named_and_can_be_cut_off(export, worker, tmp_path):
    worker.make("graph_models:with_unknown_op", path=tmp_path / "lite.pb")
    with pytest.raises(
        EngineryError, match=r"(?s)'post' is a TFLite_Detection_PostProcess.*frozen_inference_graph"
    ):
        export(tmp_path / "lite.pb")
    assert export(tmp_path / "lite.pb", outputs=["raw"]).proved


@pytest.mark.parametrize(
    ("choices", "pinned"),
    [
        ({}, "'net/training' at false"),
        ({"resource": True, "switch": "deployed"}, "'net/deployed' at true"),
        ({"resource": True, "old_control_flow": False}, "'net/training' at false"),
    ],
)
def test_checkpoint_takes_the_side_of_inference(export, worker, tmp_path, choices, pinned):
    worker.make("graph_models:checkpoint", prefix=tmp_path / "model.ckpt-7", **choices)
    result = export(tmp_path / "model.ckpt-7.meta", outputs=["net/result"])
    assert result.proved and pinned in result.findings.repairs[0].detail
    assert result.run(**{"net/x": np.ones((1, 3), np.float32)})["net/result"].tolist() == [[1, 1, 1, 1]]
    with pytest.raises(EngineryError, match=r"(?s)training graph.*net/result"):
        export(tmp_path / "model.ckpt-7")


def test_starter_config_of_a_training_checkpoint_exports(export, worker, tmp_path):
    worker.make("graph_models:checkpoint", prefix=tmp_path / "model.ckpt-7")
    (model,) = yaml.safe_load(starter_config(tmp_path / "model.ckpt-7.meta", tmp_path).text)[
        "models"
    ].values()
    assert model["outputs"] == ["net/result"]
    assert export(tmp_path / model["source"]["path"], outputs=model["outputs"]).proved


@pytest.mark.parametrize("other", [{"width": 5}, {"width": 5, "resource": True}, {"scope": "other"}])
def test_names_the_weights_of_another_network(export, worker, tmp_path, other):
    worker.make("graph_models:checkpoint", prefix=tmp_path / "own", resource=other.get("resource", False))
    worker.make("graph_models:checkpoint", prefix=tmp_path / "other", **other)
    with pytest.raises(EngineryError, match="belong to another network"):
        export({"path": tmp_path / "own.meta", "weights": tmp_path / "other.index"}, outputs=["net/result"])


def test_tf1_saved_model_by_tags_and_by_either_name(export, worker, tmp_path):
    worker.make("graph_models:tf1_saved_model", folder=tmp_path / "model")
    assert export(tmp_path / "model").run(features=ONES)["result"].tolist() == [[2, 2]]
    result = export({"path": tmp_path / "model", "tags": ["gpu", "serve"]}, inputs={"Placeholder:0": {}})
    assert result.run(Placeholder=ONES)["result"].tolist() == [[3, 3]]
    with pytest.raises(EngineryError, match=r"\[serve\], \[gpu, serve\]"):
        export({"path": tmp_path / "model", "tags": ["train"]})


def test_tf2_saved_model_keeps_its_signatures_names(export, saved_model):
    result = export(saved_model, batch={"max": 2}, **TOKENS)
    assert result.proved
    assert result.inputs == {"state": ("batch", 8), "tokens": ("batch", "length")}
    assert result.outputs == ["again", "logits", "state_out"]
    assert export(saved_model / "saved_model.pb", outputs=["hidden"], **TOKENS).proved
    assert export({"path": saved_model, "signature": "double"}).run(x=ONES)["y"].tolist() == [[2, 2]]


@pytest.mark.parametrize(
    ("signature", "message"),
    [("doubel", "Did you mean 'double'"), ("counting", "changes a variable on every run")],
)
def test_refuses_a_signature(export, saved_model, signature, message):
    with pytest.raises(EngineryError, match=message):
        export({"path": saved_model, "signature": signature})


def test_weights_too_large_for_a_graph_go_round_it(export, saved_model, monkeypatch):
    monkeypatch.setattr(graphs, "EXTERNAL_DATA_FROM", 1000)
    monkeypatch.setattr("converters.tensorflow.export.GRAPH_WEIGHTS_LIMIT", 1000)
    result = export(saved_model, **TOKENS)
    assert result.proved and list(result.inputs) == ["state", "tokens"]
    assert result.path.with_name("exported.onnx.data").stat().st_size >= 50 * 8 * 4


def test_names_damaged_variables(export, saved_model, tmp_path):
    folder = shutil.copytree(saved_model, tmp_path / "copy")
    data = folder / "variables" / "variables.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(EngineryError, match="truncated at 100 bytes"):
        export(folder, **TOKENS)
    shutil.rmtree(folder / "variables")
    with pytest.raises(EngineryError, match="`variables` folder is missing"):
        export(folder, **TOKENS)


def test_a_wrong_conversion_fails_the_export(export, frozen, monkeypatch):
    def spoil(model):
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"

    monkeypatch.setattr(finishing, "absorb_flatten_transposes", spoil)
    with pytest.raises(EngineryError, match="'source parity' failed"):
        export(frozen("cnn"), inputs=PICTURE)


@pytest.mark.usefixtures("export")
def test_inspect(frozen):
    inputs, outputs, *_ = describe_source(Source(path=frozen("cnn")))
    assert [(each.name, each.shape, each.layout) for each in inputs] == [
        ("image", ("?", "?", "?", 3), "nhwc")
    ]
    assert [(each.name, each.shape) for each in outputs] == [("scores", ("?", 5))]


def test_a_loop(export, frozen):
    result = export(frozen("loop"), batch={"max": 2})
    assert result.proved and "Loop" in result.ops
