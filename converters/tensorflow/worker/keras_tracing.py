"""This module traces a Keras model into a graph, keeping the names of its inputs, outputs and layers."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from converters.errors import EngineryError, suggest
from converters.frontends.declared import wrong_output
from converters.tensorflow.messages import AskedInput
from converters.tensorflow.wiring import short_name
from converters.tensorflow.worker.graph_index import make_constant, rewrite
from converters.tensorflow.worker.network import Network


class KerasRunner:
    """This runs the model itself, eagerly, so that the check covers tracing too."""

    def __init__(self, call: Any, traced: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.graph = traced.graph
        self._call, self._inputs, self._outputs = call, inputs, outputs
        self._handles = {inner.op.name: outer for outer, inner in traced.graph.captures}

    def run(self, feeds: Mapping[str, Any], fetches: Sequence[str]) -> list[np.ndarray]:
        results = tf.nest.flatten(self._call(*(tf.constant(feeds[tensor]) for tensor in self._inputs)))
        return [np.asarray(results[self._outputs.index(tensor)]) for tensor in fetches]

    def read_variables(self, names: Sequence[str]) -> list[np.ndarray]:
        by_handle = {id(variable.handle): variable for variable in self.graph.variables}
        return [np.asarray(by_handle[id(self._handles[name])].numpy()) for name in names]


def trace(keras: Any, model: Any, given: Mapping[str, AskedInput], outputs: Sequence[str]) -> Network:
    """`given` is the config's `inputs`. `outputs` may name layers."""
    specs = _input_specs(model, given)
    for name in given:
        if short_name(name) not in specs:
            raise EngineryError(f"inputs: the model has no input '{name}'.", suggest(name, specs))
    names = _output_names(model)
    wanted = [short_name(name) for name in outputs]
    if names and not set(wanted) <= set(names):
        model, names = _cut(keras, model, names, wanted), wanted
    structure = getattr(model, "_nested_inputs", getattr(model, "_inputs_struct", None))

    def call(*tensors: Any) -> Any:
        if structure is not None:
            return model(tf.nest.pack_sequence_as(structure, tensors), training=False)
        return model(tensors[0] if len(tensors) == 1 else list(tensors), training=False)

    widened = _without_mixed_precision(model)
    layers, loaded = _watch(model.layers), {id(weight) for weight in model.weights}
    try:
        traced = tf.function(call, autograph=not names).get_concrete_function(*specs.values())
    except Exception as error:  # whatever the model's own code raises
        raise _untraceable(specs, error) from error
    fresh = [getattr(each, "path", each.name) for each in model.weights if id(each) not in loaded]
    if fresh:
        raise EngineryError(
            f"The model's file has no values for {', '.join(fresh[:4])}, so they would be untrained.",
            "Save the model after it has been called or trained, and name that file.",
        )
    inputs = [tensor.name for tensor in traced.inputs[: len(specs)]]
    results = [tensor.name for tensor in traced.outputs]
    if len(names) != len(results):
        names = _keys(traced.structured_outputs) or [f"output_{index}" for index in range(len(results))]
    runner = KerasRunner(call, traced, inputs, results)
    ends = dict(zip(specs, inputs)), dict(zip(names, results))
    return Network(_with_variables(traced), runner, *ends, layers, widened)


def _without_mixed_precision(model: Any) -> tuple[str, ...]:
    """Such layers keep float32 weights, and no two runtimes agree on the rounding of their 16-bit casts."""
    every = model._flatten_layers() if hasattr(model, "_flatten_layers") else []
    mixed = [layer for layer in every if layer.dtype_policy.name.startswith("mixed_")]
    for layer in mixed:
        if hasattr(layer, "_set_dtype_policy"):  # Keras 2
            layer._set_dtype_policy("float32")
        else:
            layer.dtype_policy = "float32"
    return tuple(layer.name for layer in mixed)


def _untraceable(specs: Mapping[str, Any], error: Exception) -> EngineryError:
    inputs = " and ".join(f"{name}: {spec.dtype.name} {spec.shape}" for name, spec in specs.items())
    # Keras wraps the reason in the stack ahead of it, and the arguments of each layer behind it.
    told = re.split(r"Exception encountered when calling .*", str(error))[-1].split("Arguments received")[0]
    lines = re.sub(r"\x1b\[\d*m", "", told).strip().splitlines() or [type(error).__name__]
    reason = lines[-1 if "in user code" in lines[0] else 0].strip()[:400]
    return EngineryError(
        f"Keras cannot run the model on {inputs}: {reason}",
        "Under `inputs`, give the shapes and types that the model is called with.",
    )


def _watch(layers: Sequence[Any]) -> dict[str, str]:
    """Layer → the node of its result, filled in by the trace. Scopes won't do: Keras renumbers them."""
    nodes: dict[str, str] = {}

    def watched(name: str, call: Any) -> Any:
        @functools.wraps(call)
        def noting(*arguments: Any, **options: Any) -> Any:
            result = call(*arguments, **options)
            first = tf.nest.flatten(result)[0]
            if tf.inside_function() and hasattr(first, "op"):
                nodes[name] = first.op.name
            return result

        return noting

    for layer in layers:
        object.__setattr__(layer, "call", watched(layer.name, layer.call))
    return nodes


def _input_specs(model: Any, given: Mapping[str, AskedInput]) -> dict[str, Any]:
    tensors = getattr(model, "inputs", None)
    if tensors:
        names = getattr(model, "input_names", None) or [tensor.name for tensor in tensors]
        names = _keys(getattr(model, "input", None)) or names
        return {name: tf.TensorSpec(tensor.shape, tensor.dtype) for name, tensor in zip(names, tensors)}
    return _subclass_specs(model, given)


def _subclass_specs(model: Any, given: Mapping[str, AskedInput]) -> dict[str, Any]:
    """A subclass states no inputs. If it takes one tensor, its file has the shape that it was built for."""
    config = model.get_build_config() if hasattr(model, "get_build_config") else None
    built = (config or {}).get("input_shape")
    is_one = isinstance(built, (list, tuple)) and not any(map(tf.nest.is_nested, built))
    own = list(built[1:]) if built and is_one and len(given) <= 1 else None
    asked_for = given or {"input": AskedInput()}
    if own is None and not all(asked.shape for asked in asked_for.values()):
        raise EngineryError(
            "The model is a subclass of keras.Model, so it does not state its inputs.",
            "Give each a name and a shape under `inputs`, in the order that the model takes them.",
        )
    specs = {}
    for name, asked in asked_for.items():
        shape = [size if isinstance(size, int) else None for size in asked.shape or own or ()]
        if asked.layout == "nchw" and own and len(shape) == 3 and shape[0] == own[-1] != shape[-1]:
            shape = [*shape[1:], shape[0]]
        specs[short_name(name)] = tf.TensorSpec([None, *shape], asked.dtype or "float32")
    return specs


def _keys(structure: Any) -> list[str]:
    """A flat dictionary's keys, in the order in which TensorFlow flattens it."""
    flat = isinstance(structure, Mapping) and len(tf.nest.flatten(structure)) == len(structure)
    return sorted(structure) if flat else []


def _output_names(model: Any) -> list[str]:
    """Empty for a subclassed model. A layer that gives several outputs numbers them."""
    tensors = getattr(model, "outputs", None) or []
    structure = getattr(model, "_nested_outputs", getattr(model, "_outputs_struct", None))
    names: list[str] = []
    for tensor in tensors:
        layer = tensor._keras_history[0].name
        repeats = sum(other._keras_history[0].name == layer for other in tensors[: len(names)])
        names.append(f"{layer}_{repeats}" if repeats else layer)
    return _keys(structure) or names


def _cut(keras: Any, model: Any, own: Sequence[str], wanted: Sequence[str]) -> Any:
    layers = {layer.name: layer for layer in model.layers}
    tensors = []
    for name in wanted:
        if name not in own and name not in layers:
            raise wrong_output(name, own, [*own, *layers], "layer")
        tensors.append(model.outputs[own.index(name)] if name in own else _result_in(model, layers[name]))
    return keras.Model(model.inputs, tensors)


def _result_in(model: Any, layer: Any) -> Any:
    """A layer's result in this model. `layer.output` may belong to a nested model, or to an earlier build."""
    pending, seen = list(model.outputs), set()
    while pending:
        tensor = pending.pop(0)
        producer, call, _ = tensor._keras_history
        if producer is layer:
            return tensor
        if id(tensor) not in seen and producer._inbound_nodes[call].input_tensors is not None:
            seen.add(id(tensor))
            pending += tf.nest.flatten(producer._inbound_nodes[call].input_tensors)
    raise EngineryError(f"outputs: no output depends on the layer '{layer.name}'.", "Name another.")


def _with_variables(traced: Any) -> Any:
    """The function's graph with what it captured as variables and constants, like any other graph's."""
    graph_def = traced.graph.as_graph_def()
    nodes = {node.name: node for node in graph_def.node}
    variables = {id(variable.handle): variable for variable in traced.graph.variables}
    for outer, inner in traced.graph.captures:
        node = nodes[inner.op.name]
        if id(outer) in variables:
            variable = variables[id(outer)]
            rewrite(node, "VarHandleOp", dtype=variable.dtype.as_datatype_enum)
            node.attr["shape"].shape.CopyFrom(variable.shape.as_proto())
        elif outer.dtype == tf.resource:
            raise EngineryError(
                f"'{node.name}' is a lookup table, which TensorRT does not have.",
                "Do the lookup before the model, and export the layers that follow it.",
            )
        else:
            make_constant(node, outer.numpy())
    return graph_def
