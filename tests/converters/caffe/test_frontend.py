import os
import sys

import numpy as np
import pytest

from converters.caffe.pycaffe import as_detections
from converters.data.generated import probe
from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.graph.files import load_graph
from converters.heads.table import head_of
from tests.converters.caffe import face_network
from tests.converters.caffe.cases import BVLC, FLAT, FORKS, X, conv, pool, reshape
from tests.converters.caffe.networks import SOURCE, data, layer, write_network
from tests.converters.cleanup.graphs import build_engine
from tests.converters.exports import export

TRAINED = ["face_mask", "landmark106", "lenet", "mtcnn_onet", "mtcnn_pnet"]
TRAINED += ["ultraface_rfb", "yoloface_50k", "yufacedetect_v1"]

BODY = conv("num_output: 4 kernel_size: 3", top="conv") + layer("ReLU", "", "conv", "conv", "relu")
BODY += layer("InnerProduct", "inner_product_param { num_output: 3 }", "conv", "fc")
TRAINING = (
    layer("Data", "include { phase: TRAIN } transform_param { crop_size: 9 }", "", "data label", "train")
    + layer(
        "Data",
        "include { phase: TEST } data_param { batch_size: 5 } "
        "transform_param { crop_size: 8 scale: 0.5 mean_value: [104, 117, 123] }",
        "",
        "data label",
        "test",
    )
    + BODY
    + layer("Flatten", "", "label", "flat_label")
    + layer("Accuracy", "include { phase: TEST }", "fc flat_label", "accuracy")
    + layer("SoftmaxWithLoss", "", "fc flat_label", "loss")
    + layer("Python", "loss_weight: 0.1 python_param { layer: 'Margin' }", "conv label", "margin")
)


def interpreter(variable, has):
    if not os.environ.get(variable):
        pytest.skip(f"needs {has}: set {variable} to its interpreter")
    return os.environ[variable]


@pytest.fixture
def pycaffe():
    return interpreter("ENGINERY_PYCAFFE", "BVLC Caffe")


@pytest.fixture
def caffe2onnx():
    return {"converter": "caffe2onnx", "python": interpreter("ENGINERY_CAFFE2ONNX", "caffe2onnx")}


def refusal(folder, text, source=SOURCE["path"], **keys):
    (folder / SOURCE["path"]).write_text(text)
    with pytest.raises(EngineryError) as raised:
        export(folder, source, **keys)
    return str(raised.value)


@pytest.mark.parametrize("name", TRAINED)
def test_trained_network_matches_its_reference_at_any_batch(corpus, tmp_path, name):
    folder = corpus / "caffe" / "trained" / name
    exported = export(tmp_path, {key: str(folder / file) for key, file in SOURCE.items()})
    with np.load(folder / "reference.npz") as arrays:
        feeds, expected = (
            {k[len(side) :]: arrays[k] for k in arrays if k.startswith(side)} for side in ("in/", "out/")
        )
    if head_of(exported.interface.output_names).selects:
        expected = as_detections(expected["detection_out"], 1, 50)
    doubled = exported.run({key: np.concatenate([-array, array]) for key, array in feeds.items()})
    check = compare(name, [(expected, {key: array[len(array) // 2 :] for key, array in doubled.items()})])
    assert check.status == "passed", check.detail


def test_face_network_converts_unedited_with_a_tensor_for_every_layer(tmp_path):
    face_network.write_face_network(tmp_path)
    exported = export(tmp_path, SOURCE, batch={"min": 1, "max": 2})
    assert exported.shapes == {face_network.INPUT: ("batch", 3, 64, 64), face_network.OUTPUT: ("batch", 32)}
    layers = exported.interface.layers
    assert list(layers) == [line.split('"')[1] for line in face_network.face_prototxt().splitlines()[6:]]
    assert len(set(layers.values())) == len(layers)
    assert layers["last_bn_scale"] == face_network.OUTPUT
    assert exported.parity.status == "not_run"
    assert build_engine(exported.graph) == {face_network.OUTPUT: (-1, 32)}


def test_a_wrong_name_lists_the_real_ones(tmp_path):
    text = face_network.face_prototxt()
    assert f"own outputs are {face_network.OUTPUT}" in refusal(tmp_path, text, outputs=["prob"])
    assert "Valid names: blob1" in refusal(tmp_path, text, inputs={"data": {"shape": [3, 64, 64]}})


def test_an_output_may_be_a_blob_or_a_layer_and_cuts_off_what_follows(tmp_path):
    text = (
        X
        + conv("num_output: 2 kernel_size: 1", top="blob", name="conv")
        + layer("ReLU", "", "blob", "blob", "relu")
    )
    inputs = write_network(tmp_path, text)
    (tmp_path / SOURCE["path"]).write_text(text + layer("Proposal", "", "blob", "boxes"))
    got = export(tmp_path, SOURCE, outputs=["blob", "conv"]).run(inputs)
    assert list(got) == ["blob", "conv"] and got["conv"].min() < 0
    np.testing.assert_array_equal(got["blob"], got["conv"].clip(0))


def test_a_training_file_gives_what_its_deploy_file_gives(tmp_path):
    inputs = write_network(tmp_path, data(5, 3, 8, 8) + BODY)
    deployed = export(tmp_path, SOURCE)
    (tmp_path / SOURCE["path"]).write_text(TRAINING)
    trained = export(tmp_path, SOURCE)
    assert trained.shapes == {"data": ("batch", 3, 8, 8), "fc": ("batch", 3)}
    np.testing.assert_array_equal(trained.run(inputs)["fc"], deployed.run(inputs)["fc"])
    assert trained.findings.facts["dropped_layers"] == ["accuracy", "loss", "margin"]
    assert "subtracted 104, 117, 123 and multiplied by 0.5" in trained.findings.warnings[0]


def test_a_data_layer_with_no_size_asks_for_one(tmp_path):
    text = layer("HDF5Data", "", "", "data second") + layer("Eltwise", "", "data second")
    assert "shape of the input 'data'" in refusal(tmp_path, text)
    exported = export(tmp_path, SOURCE["path"], inputs={"data": {"shape": [4]}, "second": {"shape": [4]}})
    assert exported.shapes == dict.fromkeys(("data", "second", "out"), ("batch", 4))


def test_the_config_may_resize_the_input_but_not_past_its_weights(tmp_path):
    write_network(tmp_path, data(1, 3, 8, 8) + BODY)
    larger = {"data": {"shape": [3, 12, 10]}}
    assert export(tmp_path, SOURCE, inputs=larger, outputs=["conv"]).shapes["conv"] == ("batch", 4, 10, 8)
    with pytest.raises(
        EngineryError, match=r"takes 'data' .3, 8, 8., but not .*'fc'.* needs a blob of shape \[3, 320\]"
    ):
        export(tmp_path, SOURCE, inputs=larger)


def test_a_reshape_that_spells_out_the_files_batch_follows_the_real_one(tmp_path):
    write_network(tmp_path, data(1, 4, 3) + reshape((1, -1, 2)))
    exported = export(tmp_path, SOURCE, batch=3)
    feeds = probe(exported.interface)
    np.testing.assert_array_equal(exported.run(feeds)["out"], feeds["data"].reshape(3, 6, 2))
    assert exported.findings.repairs[0].nodes == ("out",)


def test_a_network_that_cuts_its_batch_keeps_the_files(tmp_path):
    write_network(tmp_path, BVLC["slice_the_batch"])
    exported = export(tmp_path, SOURCE)
    assert exported.shapes["data"] == (2, 4, 7, 6)
    assert "line 2: layer 'out' ties the network to the file's batch of 2" in exported.findings.warnings[0]


def test_all_that_is_unknown_is_listed_at_once_with_lines(tmp_path):
    text = X + conv("num_output: 2 kernel_size: 1\nhole: 2", top="a") + layer("Warp", "", "a", "b")
    text += layer("LSTM", "", "b", "c") + layer("ReLU", "quantization_param { bits: 8 }", "c", "d")
    text += pool("pool: MEDIAN kernel_size: 2 engine: CUDNN", bottom="d")
    assert refusal(tmp_path, text).splitlines()[1:-1] == [
        "  line 3: unknown field 'hole' in layer 'a' (Convolution)",
        "  line 4: layer 'b' (Warp) is of an unknown type",
        "  line 5: layer 'c' (LSTM) is recurrent, which is not supported",
        "  line 6: unknown field 'quantization_param' in layer 'd' (ReLU)",
        "  line 7: 'pool' in layer 'out' (Pooling) is MEDIAN, not MAX or AVE or STOCHASTIC",
    ]


def test_a_field_may_be_declared_harmless(tmp_path):
    (tmp_path / "net.prototxt").write_text(
        X + layer("ReLU", "forward_type: FLOAT relu_param { tuned: true }")
    )
    assert (
        "out" in export(tmp_path, {"path": "net.prototxt", "ignore_fields": ["forward_type", "tuned"]}).shapes
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (X + layer("ReLU", bottom="dta"), "Did you mean 'data'"),
        (X + layer("ReLU", bottom="data data"), "cannot take 2 bottoms"),
        (X + layer("ReLU", top="a b"), "has 2 tops, but gives 1"),
        (X + layer("Softmax", "softmax_param { axis: 4 }"), "axis 4 of a blob of shape [2, 4, 7, 6]"),
        (X + conv("num_output: 3 kernel_size: 1 group: 2"), "3 output channels into 2 groups"),
        (X + conv("num_output: 3 kernel_size: 9"), "would give an empty blob"),
        (X + conv("num_output: 3 kernel_size: 1"), "source.weights is missing"),
        (X + reshape((0, 5, -1)), "cannot give [2, 4, 7, 6] the shape"),
        (X + pool("pool: AVE kernel_size: 1 stride: 2"), "lies outside its input"),
        (X + layer("ReLU", "include { phase: test }"), "line 2: Caffe does not know this 'phase'"),
        (X + pool("pool: MAX kernel_size: 2 pool: AVE"), "'pool' has two values"),
        (X + layer("Bias", "blobs { shape { dim: 4 } data: [1, x] }"), "has a faulty `blobs`"),
        (X + layer("InnerProduct"), "'num_output' is missing"),
        (FORKS["detection"].replace("top_k: 20", "eta: 0.9"), "adaptive NMS"),
        ('net: "train.prototxt" base_lr: 0.1', "It is a solver. Name its network, 'train.prototxt'"),
        ('layers { layer { name: "a" type: "relu" } }', "V0 format"),
    ],
)
def test_a_faulty_network_is_refused_with_its_cause(tmp_path, text, cause):
    assert cause in refusal(tmp_path, text)


PLUGIN = """
from converters.caffe.layer import caffe_layer

@caffe_layer("Gain", block="gain_param")
def gain(layer, x, *, floor: float = 0.0):
    return layer.op("Max", layer.op("Mul", x, layer.weights(x.shape[1])), floor)

@caffe_layer("Python:Repeat", block="python_param")
def repeat(layer, x, *, param_str: str):
    return layer.op("Tile", x, [1, int(param_str)], shape=(x.shape[0], x.shape[1] * 2))
"""


def test_a_user_registers_layers_for_one_model_only(tmp_path):
    inputs = write_network(tmp_path, FLAT + layer("Scale", top="gain"))
    scaled = export(tmp_path, SOURCE).run(inputs)["gain"]
    (tmp_path / "mine.py").write_text(PLUGIN)
    text = FLAT + layer("Gain", "gain_param { floor: -0.25 }", top="gain")
    text += layer("Python", "python_param { module: 'm' layer: 'Repeat' param_str: '2' }", "gain")
    (tmp_path / SOURCE["path"]).write_text(text)
    source = SOURCE | {"layers": "mine.py"}
    np.testing.assert_allclose(export(tmp_path, source).run(inputs)["out"], np.tile(scaled.clip(-0.25), 2))
    assert "(Python:Repeat) is of an unknown type" in refusal(tmp_path, text, SOURCE)
    assert "source.layers is not valid" in refusal(tmp_path, text.replace("'2'", "'3'"), source)


def test_a_detector_builds_with_the_four_detection_outputs(tmp_path):
    write_network(tmp_path, FORKS["detection"])
    exported = export(tmp_path, SOURCE)
    assert build_engine(exported.graph) == {
        "detection_boxes": (-1, 25, 4),
        "detection_scores": (-1, 25),
        "detection_classes": (-1, 25),
        "num_detections": (-1, 1),
    }


@pytest.mark.parametrize("case", ["v1", "reshape_names_the_batch", "embed"])
def test_parity_runs_in_the_pycaffe_of_source_python(tmp_path, pycaffe, case):
    write_network(tmp_path, BVLC[case])
    outputs = ["conv", "fc", "tanh", "out"] if case == "v1" else None
    exported = export(tmp_path, SOURCE | {"python": pycaffe}, batch={"min": 1, "max": 3}, outputs=outputs)
    assert exported.parity.status == "passed"


def test_parity_catches_a_wrong_layer_and_survives_a_forks_field(tmp_path, pycaffe):
    write_network(tmp_path, FLAT + layer("TanH"))
    (tmp_path / "wrong.py").write_text(
        "from converters.caffe.layer import caffe_layer\n"
        "wrong = caffe_layer('TanH')(lambda layer, x: layer.op('Sigmoid', x))"
    )
    with pytest.raises(EngineryError, match="'source parity' failed"):
        export(tmp_path, SOURCE | {"python": pycaffe, "layers": "wrong.py"})
    write_network(tmp_path, FORKS["ceil_mode"])
    assert "aborted" in export(tmp_path, SOURCE | {"python": pycaffe}).parity.detail


@pytest.mark.parametrize("converter", ["enginery", "caffe2onnx"])
def test_an_environment_without_the_tool_is_named(tmp_path, converter):
    write_network(tmp_path, BVLC["conv"])
    with pytest.raises(EngineryError, match="cannot import caffe"):
        export(tmp_path, SOURCE | {"python": sys.executable, "converter": converter})


def test_caffe2onnx_keeps_its_graph_and_is_held_against_ours(tmp_path, caffe2onnx):
    write_network(tmp_path, data(1, 3, 8, 8) + BODY)
    prototxt = tmp_path / SOURCE["path"]
    prototxt.write_text(prototxt.read_text(), "utf-16")
    exported = export(tmp_path, SOURCE | caffe2onnx)
    assert load_graph(exported.graph).producer_name == "caffe"
    assert [check.status for check in exported.findings.checks] == ["not_run", "passed"]
    write_network(tmp_path, BVLC["lrn_within"])
    with pytest.raises(EngineryError, match="caffe2onnx gets this network wrong"):
        export(tmp_path, SOURCE | caffe2onnx)
