"""This module matches every layer of a network with its converter, and lists all that has none."""

import runpy
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from converters.caffe.definition import LayerText
from converters.caffe.layer import LayerType
from converters.caffe.layers import (
    activations,
    arithmetic,
    constants,
    convolution,
    normalization,
    pooling,
    resizing,
    shaping,
    ssd,
)
from converters.caffe.network import Network
from converters.caffe.parameters import ParameterReader, Problem
from converters.errors import EngineryError
from converters.frontends.files import check_file

_MODULES = (activations, arithmetic, constants, convolution, normalization, pooling, resizing, shaping, ssd)
_RECURRENT = ("LSTM", "RNN", "LSTMUnit")
_INPUTS = ("input", "input_dim", "input_shape")
_NET_FIELDS = ("name", *_INPUTS, "layer", "layers", "state", "force_backward", "debug_info")
_WIRING = ("name", "type", "bottom", "top", "include", "exclude", "phase")
_WEIGHTS = ("param", "blobs", "blob_share_mode")
_TRAINING = ("loss_weight", "propagate_down", "blobs_lr", "weight_decay", "transform_param", "loss_param")
_EMPTY_BLOCKS = ("sigmoid_param", "tanh_param")

Call = Callable[..., Any]
"""A converter that has been given its layer's fields."""


def layer_types(user_files: Sequence[Path] = ()) -> dict[str, LayerType]:
    """Ours, then the user's, which may replace them."""
    return _marked(*map(vars, _MODULES), *map(_run, user_files))


def _marked(*namespaces: Mapping[str, Any]) -> dict[str, LayerType]:
    functions = (value for namespace in namespaces for value in namespace.values() if callable(value))
    return {name: kind for each in functions for name, kind in getattr(each, "caffe_types", {}).items()}


def _run(path: Path) -> dict[str, Any]:
    check_file(path, "source.layers")
    writing, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.append(str(path.parent))
    try:
        namespace = runpy.run_path(str(path))
    except Exception as error:
        raise EngineryError(
            f"source.layers: '{path.name}' failed: {error!r}", "The log holds the traceback."
        ) from error
    finally:
        sys.path.remove(str(path.parent))
        sys.dont_write_bytecode = writing
    if not _marked(namespace):
        raise EngineryError(
            f"source.layers: '{path.name}' registers no layer.", "Mark its functions with @caffe_layer."
        )
    return namespace


def bind_layers(
    network: Network, types: Mapping[str, LayerType], ignored: Collection[str]
) -> dict[LayerText, Call]:
    """Each layer's converter with its arguments, or one error for everything that is unknown."""
    # Caffe passes over the block of another type of layer.
    blocks = {block for kind in types.values() for block in kind.blocks}
    harmless = {*_WIRING, *_WEIGHTS, *_TRAINING, *_EMPTY_BLOCKS, *ignored, *blocks}
    unknown = [
        field for field in network.definition.body.fields if field.name not in (*_NET_FIELDS, *ignored)
    ]
    problems = [Problem(field.line, f"unknown field '{field.name}'") for field in unknown]
    calls: dict[LayerText, Call] = {}
    for layer in network.steps:
        name, naming_fields = layer.type, []
        if name == "Python":  # which is known by its class
            name = f"Python:{layer.body.block('python_param').text('layer')}"
            naming_fields = ["module", "layer"]
        if name not in types:
            what = "is recurrent, which is not supported" if name in _RECURRENT else "is of an unknown type"
            problems.append(Problem(layer.line, f"layer '{layer.name}' ({name}) {what}"))
            continue
        kind = types[name]
        reader = ParameterReader({*ignored, *kind.no_effect, *naming_fields}, problems)
        arguments = reader.arguments(kind.convert, layer.body.block(*kind.blocks), layer.line, str(layer))
        calls[layer] = partial(kind.convert, **arguments)
        unknown = [field for field in layer.body.fields if field.name not in harmless]
        problems += [Problem(field.line, f"unknown field '{field.name}' in {layer}") for field in unknown]
    if problems:
        lines = "".join(f"\n  line {problem.line}: {problem.text}" for problem in sorted(problems))
        raise EngineryError(
            f"'{network.definition.file}' has layers or fields that cannot be converted:{lines}",
            "Register a converter for each such layer in source.layers, or end the network before it with "
            "`outputs`. List a field that has no effect in source.ignore_fields. Don't delete fields: "
            "that changes the network.",
        )
    return calls
