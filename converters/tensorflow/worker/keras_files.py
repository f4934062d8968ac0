"""This module loads a Keras file with the Keras that wrote it, since Keras 3 refuses many of Keras 2's."""

from __future__ import annotations

import importlib
import importlib.util
import json
import re
import runpy
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from converters.errors import EngineryError
from converters.frontends.files import truncated
from converters.tensorflow.messages import Request
from converters.tensorflow.worker.network import first_line, foreign_weights

_UNKNOWN_OBJECT = re.compile(r"(?:Unknown [a-z ]+: '?|Could not locate (?:class|function) ')([\w.>]*\w)")


def load_keras_model(request: Request) -> tuple[Any, Any]:
    """The `keras` module that fits the file, and the model."""
    path, weights, allow_pickle = request.graph, request.weights, request.allow_pickle
    config, version = _description(path)
    if not allow_pickle:
        _refuse_code(path, config)
    keras = _keras_for(version)
    sys.dont_write_bytecode = True  # the user's folders are not ours to write in
    sys.path += [str(Path(file).parent) for file in request.layers]
    defined = (each for file in request.layers for each in runpy.run_path(file).items())
    custom = {name: item for name, item in defined if callable(item)}
    if allow_pickle and hasattr(getattr(keras, "config", None), "enable_unsafe_deserialization"):
        keras.config.enable_unsafe_deserialization()
    try:
        model = _load(keras, path, custom, allow_pickle)
    except Exception as error:  # Keras raises whatever a layer's constructor does
        raise _refused(path, keras, version, error) from error
    if weights:
        try:
            model.load_weights(str(weights))
        except OSError as error:
            raise _unreadable_hdf5(weights, error) from error
        except (ValueError, KeyError) as error:
            raise foreign_weights(weights.name, first_line(error)) from error
    elif path.suffix == ".json":
        raise EngineryError(
            f"'{path.name}' holds a network but no weights.", "Name their file in source.weights."
        )
    return keras, model


def _load(keras: Any, path: Path, custom: dict[str, Any], allow_pickle: bool) -> Any:
    if path.suffix == ".json":
        return keras.models.model_from_json(json.dumps(json.loads(path.read_bytes())), custom)
    options = {"safe_mode": False} if allow_pickle and zipfile.is_zipfile(str(path)) else {}
    return keras.models.load_model(str(path), custom, compile=False, **options)


def _description(path: Path) -> tuple[Any, str]:
    """The network's config, and the version of Keras that wrote it."""
    try:
        if path.suffix == ".json":
            config = json.loads(path.read_bytes())
            return config, config.get("keras_version", "3")
        if not h5py.is_hdf5(str(path)):
            with zipfile.ZipFile(str(path)) as archive:
                config, metadata = (json.loads(archive.read(f"{n}.json")) for n in ("config", "metadata"))
            return config, metadata["keras_version"]
    except (ValueError, KeyError, AttributeError, zipfile.BadZipFile) as error:
        raise EngineryError(
            f"'{path.name}' is not a Keras model: {first_line(error)}", "Give a file that `model.save` wrote."
        ) from error
    try:
        with h5py.File(str(path), "r") as file:
            text, version = file.attrs.get("model_config"), file.attrs.get("keras_version", "2")
    except OSError as error:
        raise _unreadable_hdf5(path, error) from error
    if text is None:
        raise EngineryError(
            f"'{path.name}' holds weights but no network.",
            "Give a file that `model.save` wrote, or the result of `model.to_json()` as source.path with "
            "this file as source.weights.",
        )
    return json.loads(text), version.decode() if isinstance(version, bytes) else str(version)


def _unreadable_hdf5(path: Path, error: OSError) -> EngineryError:
    whole = re.search(r"stored_eof = (\d+)", str(error))
    if whole:
        return truncated(path, f"its header gives {int(whole.group(1)):,}")
    return EngineryError(f"'{path.name}' is damaged: {first_line(error)}", "Download or copy it again.")


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        yield config
    if isinstance(config, (dict, list)):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _objects(item)


def _refuse_code(path: Path, config: Any) -> None:
    """Keras 2 would run a Lambda's bytecode without asking, and import whichever module it names."""
    for item in _objects(config):
        if item.get("class_name") in ("Lambda", "__lambda__"):
            raise EngineryError(
                f"'{path.name}' holds Python code, in the Lambda '{item.get('config', {}).get('name', '')}', "
                "and loading it would run that code.",
                "If you trust the file, set source.allow_pickle to true.",
            )


def _keras_for(version: str) -> Any:
    legacy = not version.startswith("3")
    if legacy and importlib.util.find_spec("tf_keras"):
        return importlib.import_module("tf_keras")
    return tf.keras if legacy else importlib.import_module("keras")


def _refused(path: Path, keras: Any, version: str, error: Exception) -> EngineryError:
    unknown = _UNKNOWN_OBJECT.findall(str(error))
    if str(getattr(keras, "__version__", "2")).startswith("3") != version.startswith("3"):
        fix = "Run `pip install keras tf-keras`, which brings both Keras 3 and Keras 2."
    elif unknown:
        return EngineryError(
            f"'{path.name}' uses '{unknown[-1]}', which is not part of Keras.",
            "Name the Python file that defines it in source.layers.",
        )
    else:
        fix = "Name the environment that saved it, with tf2onnx installed, in source.python."
    reason = str(error).rsplit("Exception encountered: ", 1)[-1]
    return EngineryError(
        f"Keras cannot load '{path.name}', from Keras {version}: {first_line(Exception(reason))}", fix
    )
