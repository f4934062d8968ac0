"""This module freezes a loaded model for inference, between the ends that the config asks for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from converters.errors import EngineryError
from converters.frontends.declared import Declared
from converters.tensorflow.messages import Pin, Request
from converters.tensorflow.wiring import GraphDef, node_name, operands, short_name, tensor_name
from converters.tensorflow.worker.endpoints import FEEDERS, chosen_outputs, named_inputs
from converters.tensorflow.worker.freezing import frozen
from converters.tensorflow.worker.graph_index import PLACEHOLDERS, GraphIndex, make_placeholder
from converters.tensorflow.worker.inlining import inlined
from converters.tensorflow.worker.network import Network, Runner
from converters.tensorflow.worker.pins import pinned


@dataclass(frozen=True)
class Port:
    """This is an input or an output."""

    name: str
    tensor: str
    """In the graph of inference."""
    source: str
    """In the source's graph."""
    dtype: str
    shape: list[int | None] | None

    def declared(self) -> Declared:
        return Declared(self.name, self.dtype, self.shape)


@dataclass(frozen=True)
class Inference:
    """This is a frozen graph with nothing of training in it."""

    graph_def: GraphDef
    inputs: list[Port]
    outputs: list[Port]
    pins: list[Pin]
    outside: dict[str, np.ndarray]
    """Weights too large for the graph, by placeholder."""
    network: Network

    def expected(self, feeds: Mapping[str, np.ndarray], outputs: Sequence[Port]) -> list[np.ndarray]:
        """What the source gives for feeds by name."""
        pins = {pin.tensor: pin.value for pin in self.pins if pin.value is not None}
        fed = {**pins, **{port.source: feeds[port.name] for port in self.inputs}}
        fetched = [port.source for port in outputs]
        original = self.network.original
        if all(_find(original.graph, tensor) is not None for tensor in (*fed, *fetched)):
            return list(original.run(fed, fetched))
        # The source cannot be fed or read inside one of its functions.
        fed = {**self.outside, **{port.tensor: feeds[port.name] for port in self.inputs}}
        return Runner(self.graph_def).run(fed, [port.tensor for port in outputs])


def prepare(network: Network, request: Request, with_own: bool) -> Inference:
    """`with_own` keeps the model's own outputs, where they are evident, beside those that are named."""
    declared = [*network.inputs.values(), *network.outputs.values()]
    graph_def = inlined(network.graph_def, declared or [node.name for node in network.graph_def.node])
    index = GraphIndex(graph_def)
    port_of = _port_finder(network, graph_def)
    chosen = chosen_outputs(request.outputs, network.outputs, index)
    if with_own and request.outputs:
        with suppress(EngineryError):
            chosen = {**chosen_outputs((), network.outputs, index), **chosen}
    results = [port_of(*each) for each in chosen.items()]
    keep = [port.tensor for port in results]
    named = named_inputs(request.inputs, network.inputs, index, "inputs")
    cuts = [_opened(graph_def, index, port_of(*each)) for each in named.items()]
    targets = named_inputs(request.pin, network.inputs, index, "source.pin")
    asked = {targets[short_name(name)]: value for name, value in request.pin.items()}
    asked = {tensor: _pin_value(port_of(short_name(tensor), tensor), asked[tensor]) for tensor in asked}

    open_nodes = {node_name(port.tensor) for port in cuts}
    # A signature's picture may have a default; it is an input all the same.
    open_nodes |= {node_name(each) for each in network.inputs.values() if port_of(each, each).shape}
    graph_def, pins = pinned(graph_def, keep, asked, open_nodes)
    index = GraphIndex(graph_def)
    _refuse_pipelines(index)
    ports = {port.tensor: port for port in cuts}
    fed = [node.name + ":0" for node in index.of_type(*PLACEHOLDERS)]
    order = [*network.inputs.values(), *(node.name + ":0" for node in network.graph_def.node), *fed]
    names = {tensor: name for name, tensor in reversed(list(network.inputs.items()))}
    fed.sort(key=order.index)
    feeds = [ports.get(tensor) or port_of(names.get(tensor, short_name(tensor)), tensor) for tensor in fed]
    if not feeds:
        raise EngineryError(
            "The outputs depend on no placeholder.", "Name the tensor to feed under `inputs`."
        )
    graph_def, outside = frozen(graph_def, keep, network.original, request.most_bytes)
    return Inference(graph_def, feeds, results, pins, outside, network)


def _find(graph: Any, tensor: str) -> Any:
    try:
        return graph.get_tensor_by_name(tensor)
    except KeyError:
        return None


def _port_finder(network: Network, inlined_graph: GraphDef) -> Callable[[str, str], Port]:
    """Looks up types and shapes. The inlined graph is imported only for a tensor inside a function."""
    imported = functools.lru_cache(maxsize=None)(lambda: Runner(inlined_graph).graph)

    def port(name: str, tensor: str) -> Port:
        found = _find(network.original.graph, tensor)
        found = _find(imported(), tensor) if found is None else found
        if found is None:
            node, _, number = tensor.partition(":")
            raise EngineryError(f"The node '{node}' has no output number {number}.", "Correct the name.")
        shape = None if found.shape.rank is None else found.shape.as_list()
        return Port(name, tensor, tensor, found.dtype.base_dtype.name, shape)

    return port


def _opened(graph_def: GraphDef, index: GraphIndex, port: Port) -> Port:
    """Gives the readers of a tensor a placeholder in its stead."""
    if index.node(port.tensor).op in PLACEHOLDERS:
        make_placeholder(index.node(port.tensor), port.dtype, port.shape)
        return port
    placeholder = graph_def.node.add(name=port.tensor.replace(":", "/fed_"))
    make_placeholder(placeholder, port.dtype, port.shape)
    for reader in index.readers[node_name(port.tensor)]:
        reader.input[:] = [
            placeholder.name if tensor_name(each) == port.tensor else each for each in reader.input
        ]
    return Port(port.name, placeholder.name + ":0", port.source, port.dtype, port.shape)


def _pin_value(port: Port, value: Any) -> np.ndarray:
    try:
        array = np.array(value, tf.as_dtype(port.dtype).as_numpy_dtype)
        if not port.tensor.endswith(":0") or not np.allclose(array, np.array(value), rtol=1e-3):
            raise ValueError(value)
        if port.shape is not None and None not in port.shape:
            array = np.broadcast_to(array, port.shape).copy()  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError) as error:
        raise EngineryError(
            f"source.pin: {value!r} does not fit '{port.name}', which is {port.dtype} of shape {port.shape}.",
            "Give a value of that type and shape.",
        ) from error
    return array


def _refuse_pipelines(index: GraphIndex) -> None:
    for node in index.of_type(*FEEDERS):
        read = {t for each in index.readers[node.name] for t in operands(each) if node_name(t) == node.name}
        raise EngineryError(
            f"The network reads its data from an input pipeline, at '{node.name}'.",
            f"Name {' and '.join(sorted(read))} under `inputs`, to feed it there.",
        )
