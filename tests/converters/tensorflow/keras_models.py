"""Small Keras 2 and Keras 3 models. These run in TensorFlow's process."""

import importlib
import runpy
from pathlib import Path

import numpy as np
import tensorflow as tf


def make(path, kind, version, layer_file=None, width=5):
    """Saves the model and, beside it in reference.npz, an input `x` with the first output `y`."""
    keras = importlib.import_module({2: "tf_keras", 3: "keras"}[version])
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    extra = [runpy.run_path(layer_file)["Shift"](name="shift")] if layer_file else []
    model = _MODELS[kind](keras, keras.layers, width, *extra)
    random = np.random.default_rng(0)
    model.set_weights([each + random.uniform(0, 0.1, each.shape) for each in model.get_weights()])
    if path.endswith(".json"):
        Path(path).write_text(model.to_json())
        model.save_weights(path.replace(".json", ".weights.h5" if version == 3 else ".h5"))
    elif Path(path).suffix or version == 2:
        model.save(path)
    else:
        model.export(path, verbose=False)
    if len(model.inputs) == 1:
        x = random.random((2, *model.inputs[0].shape[1:])).astype(np.float32)
        np.savez(Path(path).with_name("reference.npz"), x=x, y=tf.nest.flatten(model(x, training=False))[0])


def make_subclass(path, code):
    model = runpy.run_path(code)["Net"]()
    x = np.random.default_rng(0).random((2, 6, 5, 3), np.float32)
    np.savez(Path(path).with_name("reference.npz"), x=x, y=model(x))
    model.save(path)


def make_unbuilt(path, code):
    runpy.run_path(code)["Net"]().save(path)


def _sequential(keras, layers, width, *extra):
    return keras.Sequential(
        [
            keras.Input((12, 10, 3), name="picture"),
            layers.Rescaling(0.5, -1),
            layers.Conv2D(4, 3, name="conv"),
            layers.BatchNormalization(name="norm"),
            layers.ReLU(name="relu"),
            layers.DepthwiseConv2D(3, name="depthwise"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            *extra,
            layers.Dense(width, name="logits"),
        ]
    )


def _tf_ops(keras, layers, width):
    """Keras 3 refuses both TFOpLambda and the `groups` that Keras 2 writes for DepthwiseConv2D."""
    picture = keras.Input((8, 8, 3), name="picture")
    pooled = tf.reduce_mean(layers.DepthwiseConv2D(3)(picture / 127.5 - 1)[:, 1:], axis=[1, 2])
    return keras.Model(
        picture, [layers.Dense(width, name="zebra")(pooled), layers.Dense(1, name="age")(pooled)]
    )


def _dictionaries(keras, layers, width):
    right, left = keras.Input((3,), name="right"), keras.Input((2,), name="left")
    joined = layers.Concatenate()([right, left])
    return keras.Model(
        {"right": right, "left": left}, {"z": layers.Dense(width)(joined), "a": layers.Dense(1)(joined)}
    )


def _recurrent(keras, layers, width):
    steps = keras.Input((6, 3), name="steps")
    return keras.Model(steps, layers.GRU(width, name="gru")(layers.LSTM(4, return_sequences=True)(steps)))


def _mixed(keras, layers, width):
    half = {"dtype": "mixed_float16"}
    hidden = layers.Dense(64, activation="gelu", name="hidden", **half)
    return keras.Sequential([keras.Input((6,), name="x"), hidden, layers.Dense(width, name="logits", **half)])


def _with_lambda(keras, layers, width):
    return keras.Sequential([keras.Input((width,), name="x"), layers.Lambda(lambda x: x * 3, name="triple")])


_MODELS = {
    "sequential": _sequential,
    "tf_ops": _tf_ops,
    "dictionaries": _dictionaries,
    "recurrent": _recurrent,
    "mixed": _mixed,
    "lambda": _with_lambda,
}
