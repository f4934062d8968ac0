"""This module loads, freezes and converts a model, and runs the source on the checks' inputs."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf

from converters.errors import EngineryError, Unsupported
from converters.frontends.declared import Declared
from converters.isolation.channel import ask
from converters.tensorflow.messages import Conversion, FoundInputs, Pin, Request, SettledInputs
from converters.tensorflow.ssd.cut_points import BOXES, not_repaired
from converters.tensorflow.ssd.reference import run_original
from converters.tensorflow.ssd.structure import suppresses
from converters.tensorflow.wiring import every_node, node_name, short_name
from converters.tensorflow.worker.conversion import convert, layer_tensors
from converters.tensorflow.worker.endpoints import guessed_outputs
from converters.tensorflow.worker.graph_files import LOADERS
from converters.tensorflow.worker.graph_index import GraphIndex, make_placeholder
from converters.tensorflow.worker.inference import Inference, Port, prepare
from converters.tensorflow.worker.network import Network, first_line
from converters.tensorflow.worker.pins import refuse_randomness, uses_batch_statistics
from converters.tensorflow.worker.ssd.backbone import PICTURE
from converters.tensorflow.worker.ssd.graph import SsdGraph
from converters.tensorflow.worker.ssd.translation import translate_plain

_DETECTOR_OUTPUTS = {"detection_boxes", "num_detections"}
_NO_NMS = (
    "The graph has the Object Detection API's outputs but no NMS operation, so it was not repaired. "
    "If it is an SSD, export it again with `use_static_shapes: false`."
)


def export_into(folder: Path, request: Request) -> Conversion:
    """Leaves model.onnx in `folder`, with the weights that are too large for it."""
    inference, graph, declined = _read(_load(request), request)
    try:
        result = (
            _export_ssd(folder, inference, graph) if graph else _export_plain(folder, inference, declined)
        )
    except Unsupported as error:
        raise EngineryError(not_repaired(error), "Set source.repair_ssd to false.") from error
    except EngineryError as error:
        raise EngineryError(f"{error.cause} {declined}".strip(), error.fix) from error
    pins = [Pin(short_name(name), np.asarray(value).tolist(), why) for name, value, why in inference.pins]
    in_training = [short_name(node.name) for node in inference.graph_def.node if uses_batch_statistics(node)]
    widened = inference.network.widened
    return result._replace(pins=pins, declined=declined, batch_statistics=in_training, widened=widened)


def describe_ends(request: Request) -> tuple[list[Declared], list[Declared]]:
    network = _load(request)
    if request.kind == "checkpoint":
        request = request._replace(outputs=guessed_outputs(GraphIndex(network.graph_def)))
    inference, graph, _ = _read(network, request)
    if graph:
        return graph.ssd.repaired_ends()
    return [port.declared() for port in inference.inputs], [port.declared() for port in inference.outputs]


def _load(request: Request) -> Network:
    if request.kind != "keras":
        return LOADERS[request.kind](request)
    from converters.tensorflow.worker.keras_files import load_keras_model
    from converters.tensorflow.worker.keras_tracing import trace

    return trace(*load_keras_model(request), request.inputs, request.outputs)


def _read(network: Network, request: Request) -> tuple[Inference, SsdGraph | None, str]:
    """The graph of inference; and the SSD in it, or why one that looks like an SSD is not repaired."""
    declined = ""
    if request.repair_ssd and any(map(suppresses, every_node(network.graph_def))):
        inference = prepare(network, request, with_own=True)
        shapes = {short_name(name): asked.shape for name, asked in request.inputs.items()}
        by_name = {port.name: port for port in inference.outputs}
        asked = [by_name[short_name(name)] for name in request.outputs]
        _refuse_text(inference.inputs)
        try:
            return inference, SsdGraph(inference, shapes.get(inference.inputs[0].name), asked), ""
        except Unsupported as error:
            declined = not_repaired(error)
    inference = prepare(network, request, with_own=False)
    _refuse_text([*inference.inputs, *inference.outputs])
    if not any(map(suppresses, every_node(inference.graph_def))):
        detects = request.repair_ssd and {port.name for port in inference.outputs} >= _DETECTOR_OUTPUTS
        declined = _NO_NMS if detects else ""
    return inference, None, declined


def _refuse_text(ports: list[Port]) -> None:
    for port in ports:
        if port.dtype == "string":
            raise EngineryError(
                f"'{port.name}' is a string tensor, which TensorRT does not have.",
                "Name the numeric tensors next to it under `inputs` or `outputs`. With the Object Detection "
                "API, export with `--input_type image_tensor`.",
            )


def _export_plain(folder: Path, inference: Inference, declined: str) -> Conversion:
    graph_def = inference.graph_def
    refuse_randomness(graph_def)
    settled: SettledInputs = ask(FoundInputs([port.declared() for port in inference.inputs], False, declined))
    index = GraphIndex(graph_def)
    for port in inference.inputs:
        make_placeholder(index.node(port.tensor), port.dtype, settled.shapes[port.name])
    inputs = [port.tensor for port in inference.inputs]
    nchw = [port.tensor for port in inference.inputs if port.name in settled.nchw]
    outputs = {port.name: port.tensor for port in inference.outputs}
    outside = [tensor for tensor in inference.outside if node_name(tensor) in index.nodes]
    model = convert(graph_def, [*inputs, *outside], list(outputs.values()), nchw, static=False)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    for position, tensor in enumerate(outside):
        np.save(folder / f"weight{position}.npy", inference.outside[tensor])
    layers = layer_tensors(graph_def, inputs, model, inference.network.layers)
    expected, failures = {}, []
    for run, feeds in enumerate(settled.feeds):
        try:
            expected[run] = dict(zip(outputs, inference.expected(feeds, inference.outputs)))
        except (tf.errors.OpError, ValueError) as error:
            failures.append(first_line(error))
    return Conversion(list(outputs), layers, expected, failures)


def _export_ssd(folder: Path, inference: Inference, graph: SsdGraph) -> Conversion:
    ssd, names = graph.ssd, [port.name for port in inference.outputs]
    extra = {name: place for name, place in graph.places.items() if place not in (*ssd.rules.roles, BOXES)}
    outputs = {**ssd.backbone_outputs, **extra}
    # TensorFlow runs outside the interpreter's lock, which the conversion holds throughout.
    with ThreadPoolExecutor(1) as pool:
        original = pool.submit(run_original, ssd, ask, graph.observe, graph.places, names)
        results = list(outputs.values())
        backbone = graph.backbone(results)
        plain = translate_plain(backbone, results)
        model = plain or convert(backbone, [PICTURE], results, [PICTURE], static=True)
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        layers = layer_tensors(backbone, [PICTURE], model, inference.network.layers)
        facts, expected = original.result()
    return Conversion(list(outputs), layers, expected, ssd=facts)
