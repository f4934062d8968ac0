import numpy as np
import pytest

from converters.errors import EngineryError

LAYER = """
import {keras} as keras

class Shift(keras.layers.Layer):
    def call(self, x):
        return x + 4
"""

SUBCLASS = """
import keras

class Net(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.conv, self.flatten = keras.layers.Conv2D(4, 3), keras.layers.Flatten()
        self.dropout, self.dense = keras.layers.Dropout(0.5), keras.layers.Dense(3)

    def call(self, x, training=False):
        return self.dense(self.dropout(self.flatten(self.conv(x)), training=training))
"""


@pytest.fixture
def saved(worker, tmp_path):
    def make(name, kind, version, **choices):
        worker.make("keras_models:make", path=tmp_path / name, kind=kind, version=version, **choices)
        return tmp_path / name

    return make


def agrees_with_the_model_before_saving(result, file):
    reference, spec = np.load(file.with_name("reference.npz")), result.interface.inputs[0]
    x = reference["x"].transpose(0, 3, 1, 2) if spec.layout == "nchw" else reference["x"]
    return result.proved and np.allclose(
        result.run(**{spec.name: x})[result.outputs[0]], reference["y"], atol=1e-4
    )


@pytest.mark.parametrize(("name", "version"), [("m.keras", 3), ("m.h5", 3), ("m.hdf5", 2), ("m.keras", 2)])
def test_sequential_as_nchw(export, saved, name, version):
    file = saved(name, "sequential", version)
    result = export(file, inputs={"picture": {"layout": "nchw"}}, batch={"max": 2})
    assert agrees_with_the_model_before_saving(result, file)
    assert (result.inputs, result.outputs) == ({"picture": ("batch", 3, 12, 10)}, ["logits"])
    assert "Transpose" not in result.ops
    layers = result.interface.layers
    assert layers["logits"] == "logits" and layers["relu"].endswith("relu/Relu")


@pytest.mark.parametrize("version", [2, 3])
def test_saved_model_of_keras(export, saved, version):
    folder = saved("model", "sequential", version)
    assert agrees_with_the_model_before_saving(export(folder), folder)


def test_keras_2_file_that_keras_3_refuses(export, saved):
    file = saved("m.h5", "tf_ops", 2)
    assert b"TFOpLambda" in file.read_bytes() and b'"groups"' in file.read_bytes()
    result = export(file)
    assert agrees_with_the_model_before_saving(result, file) and result.outputs == ["zebra", "age"]
    assert export(file, outputs=["age"]).outputs == ["age"]


@pytest.mark.parametrize(("name", "version"), [("m.keras", 3), ("m.h5", 2)])
def test_dictionaries_keep_their_keys(export, saved, name, version):
    result = export(saved(name, "dictionaries", version))
    assert result.proved and result.inputs == {"left": ("batch", 2), "right": ("batch", 3)}
    assert {each.name: each.shape for each in result.interface.outputs} == {
        "a": ("batch", 1),
        "z": ("batch", 5),
    }


@pytest.mark.parametrize(("name", "version"), [("m.keras", 3), ("m.h5", 2)])
def test_recurrent_layers(export, saved, name, version):
    file = saved(name, "recurrent", version)
    assert agrees_with_the_model_before_saving(export(file, batch={"max": 2}), file)


@pytest.mark.parametrize(("name", "version"), [("m.keras", 3), ("m.h5", 2)])
def test_outputs_name_layers(export, saved, name, version):
    file = saved(name, "sequential", version)
    result = export(file, outputs=["logits", "relu"])
    assert result.proved and result.interface.outputs[1].shape == ("batch", 10, 8, 4)
    with pytest.raises(EngineryError, match=r"(?s)no layer 'logit'. Its own outputs are logits.*depthwise"):
        export(file, outputs=["logit"])
    with pytest.raises(EngineryError, match="Valid names: picture"):
        export(file, inputs={"input_1": {}})


@pytest.mark.parametrize(("name", "version"), [("m.keras", 3), ("m.h5", 2)])
def test_lambda_needs_consent(export, saved, name, version):
    file = saved(name, "lambda", version)
    with pytest.raises(EngineryError, match=r"(?s)Lambda 'triple'.*allow_pickle"):
        export(file)
    assert agrees_with_the_model_before_saving(export({"path": file, "allow_pickle": True}), file)


@pytest.mark.parametrize(("name", "version", "keras"), [("m.keras", 3, "keras"), ("m.h5", 2, "tf_keras")])
def test_own_layers(export, saved, tmp_path, name, version, keras):
    code = tmp_path / "shift.py"
    code.write_text(LAYER.format(keras=keras))
    file = saved(name, "sequential", version, layer_file=code)
    with pytest.raises(EngineryError, match=r"(?s)uses 'Shift'.*source\.layers"):
        export(file)
    assert agrees_with_the_model_before_saving(export({"path": file, "layers": [code]}), file)


@pytest.mark.parametrize(("name", "version"), [("m.keras", 3), ("m.h5", 2)])
def test_gelu_trained_in_mixed_precision(export, saved, name, version):
    file = saved(name, "mixed", version)
    result, reference = export(file, batch=2), np.load(file.with_name("reference.npz"))
    assert result.proved and "Cast" not in result.ops
    assert [(each.name, each.nodes) for each in result.findings.repairs] == [
        ("mixed_precision", ("hidden", "logits"))
    ]
    assert np.allclose(result.run(x=reference["x"])["logits"], reference["y"], atol=5e-3)


def test_saved_model_in_mixed_precision_says_what_to_give(export, saved):
    with pytest.raises(EngineryError, match=r"(?s)computes in 16 bits.*\.keras"):
        export(saved("model", "mixed", 3), batch=4)


def test_subclass(export, worker, tmp_path):
    file, code = tmp_path / "m.keras", tmp_path / "net.py"
    code.write_text(SUBCLASS)
    worker.make("keras_models:make_subclass", path=file, code=code)
    source = {"path": file, "layers": [code]}
    assert export(source).inputs == {"input": ("batch", 6, 5, 3)}
    result = export(source, inputs={"x": {"shape": [3, 6, 5], "layout": "nchw"}}, batch={"max": 2})
    assert agrees_with_the_model_before_saving(result, file) and "Transpose" not in result.ops
    with pytest.raises(
        EngineryError, match=r"cannot run the model on x: float32 \(None, 6, 5, 2\): .*axis -1"
    ):
        export(source, inputs={"x": {"shape": [6, 5, 2]}})


def test_a_model_that_was_saved_before_it_had_weights_is_refused(export, worker, tmp_path):
    file, code = tmp_path / "m.keras", tmp_path / "net.py"
    code.write_text(SUBCLASS)
    worker.make("keras_models:make_unbuilt", path=file, code=code)
    with pytest.raises(EngineryError, match=r"no values for .*kernel.*untrained"):
        export({"path": file, "layers": [code]}, inputs={"x": {"shape": [6, 5, 3]}})


def test_json_with_weights(export, saved, tmp_path):
    saved("other.json", "sequential", 2, width=7)
    file = saved("m.json", "sequential", 2)
    assert agrees_with_the_model_before_saving(export({"path": file, "weights": tmp_path / "m.h5"}), file)
    for source, message in [
        ({"path": file, "weights": tmp_path / "other.h5"}, "belong to another network"),
        (file, "a network but no weights"),
        (tmp_path / "m.h5", "weights but no network"),
    ]:
        with pytest.raises(EngineryError, match=message):
            export(source)


@pytest.mark.parametrize(("name", "version"), [("m.keras", 3), ("m.h5", 2)])
def test_truncated(export, saved, name, version):
    file = saved(name, "lambda", version)
    file.write_bytes(file.read_bytes()[:3000])
    with pytest.raises(EngineryError, match="truncated at 3,000 bytes"):
        export(file)
