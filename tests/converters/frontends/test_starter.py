import re

import onnx
import pytest
import yaml

from converters.errors import EngineryError
from converters.frontends.starter import starter_config
from converters.settings.source import ExportSettings
from tests.converters.caffe.face_network import write_face_network
from tests.converters.caffe.networks import layer
from tests.converters.cleanup.graphs import build_engine
from tests.converters.exports import export
from tests.converters.onnx.models import write_cnn


def only_model(text):
    ((name, model),) = yaml.safe_load(text)["models"].items()
    return name, model


def exported_by(model, folder):
    return export(folder, **{key: model[key] for key in model if key in ExportSettings.model_fields})


def test_either_caffe_file_gives_a_config_that_builds(tmp_path):
    write_face_network(tmp_path / "face net")
    (tmp_path / "face net" / "solver.prototxt").write_text('net: "deploy.prototxt"')
    text = starter_config(tmp_path / "face net" / "weights.caffemodel", tmp_path).text
    assert text == starter_config(tmp_path / "face net" / "deploy.prototxt", tmp_path).text
    name, model = only_model(text)
    assert name == "face_net" and "GUESSES" not in text
    assert build_engine(exported_by(model, tmp_path).graph)


def test_open_sizes_are_guessed_and_odd_names_stay_text(tmp_path):
    path = write_cnn(tmp_path / "a: #b.onnx", "2, 3, H, W")
    model = onnx.load(path)
    model.graph.input[0].name = model.graph.node[0].input[0] = "in: {0}\nprecision"
    model.graph.output[0].name = model.graph.node[1].output[0] = "null"
    onnx.save(model, path)
    text = starter_config(path, tmp_path).text
    assert "GUESSES" in text
    _, keys = only_model(re.sub(r"# (outputs|preprocess):", r"\1:", text))
    assert keys["batch"] == 2 and keys["outputs"] == ["null"] and keys["preprocess"]["color"] == "rgb"
    assert exported_by(keys, tmp_path).shapes["in: {0}\nprecision"] == (2, 3, 224, 224)


def test_a_data_layers_transform_becomes_preprocess(tmp_path):
    transform = "transform_param { crop_size: 8 scale: 0.5 mean_value: [104, 117, 123] }"
    (tmp_path / "train_val.prototxt").write_text(layer("Data", transform, "", "data label") + layer("ReLU"))
    _, model = only_model(starter_config(tmp_path / "train_val.prototxt", tmp_path).text)
    assert model["preprocess"] == {"resize": "stretch", "color": "bgr", "mean": [104, 117, 123], "std": 2}


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("a.caffemodel", "no .prototxt beside"),
        ("a.py", "no function or class"),
    ],
)
def test_half_a_model_says_what_is_missing(tmp_path, file, cause):
    (tmp_path / file).write_text("import torch")
    with pytest.raises(EngineryError, match=cause):
        starter_config(tmp_path / file, tmp_path)
