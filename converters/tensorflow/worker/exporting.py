"""One export from TensorFlow's side: load, freeze, convert, and run the source on the checks' inputs."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from converters.errors import EngineryError, Unsupported
from converters.tensorflow.arrays import load_arrays, save_arrays
from converters.tensorflow.dialogue import ask
from converters.tensorflow.ssd.cut_points import BOXES, ENCODINGS, not_repaired
from converters.tensorflow.ssd.from_graph_def.backbone import PIXELS
from converters.tensorflow.ssd.from_graph_def.cutting import SsdGraph
from converters.tensorflow.ssd.from_graph_def.translation import translate_plain
from converters.tensorflow.ssd.reference import on_crowds, on_pictures
from converters.tensorflow.ssd.structure import has_nms
from converters.tensorflow.wiring import GraphDef, short_name
from converters.tensorflow.worker.conversion import convert, layer_tensors
from converters.tensorflow.worker.endpoints import guessed_outputs
from converters.tensorflow.worker.graph_files import load_checkpoint, load_frozen_graph, load_saved_model
from converters.tensorflow.worker.graph_index import GraphIndex, make_placeholder
from converters.tensorflow.worker.inference import Inference, Port, prepare
from converters.tensorflow.worker.network import Network, first_line
from converters.tensorflow.worker.pins import refuse_randomness, uses_batch_statistics

_DETECTOR_OUTPUTS = {"detection_boxes", "num_detections"}
_NO_NMS = (
    "The graph has the Object Detection API's outputs but no NMS operation, so it was not repaired. "
    "If it is an SSD, export it again with `use_static_shapes: false`."
)


@dataclass(frozen=True)
class Request:
    """The files, and the keys of the config that this side reads."""

    kind: str
    graph: str
    weights: str | None
    tags: list[str] | None
    signature: str | None
    pin: dict[str, Any]
    layers: list[str]
    allow_pickle: bool
    repair_ssd: bool
    inputs: dict[str, dict[str, Any]]
    outputs: list[str]
    most_bytes: int


def export_into(folder: Path, request: Request) -> dict[str, Any]:
    """Leaves model.onnx and the arrays of the checks in `folder`, and returns the fields of `Conversion`."""
    inference, graph, declined = _read(_load(request), request)
    try:
        result = (
            _export_ssd(folder, inference, graph) if graph else _export_plain(folder, inference, declined)
        )
    except Unsupported as error:
        raise EngineryError(not_repaired(error), "Set source.repair_ssd to false.") from error
    except EngineryError as error:
        raise EngineryError(f"{error.cause} {declined}".strip(), error.fix) from error
    pins = [
        {"name": short_name(pin.tensor), "value": np.asarray(pin.value).tolist(), "reason": pin.reason}
        for pin in inference.pins
    ]
    in_training = [short_name(node.name) for node in inference.graph_def.node if uses_batch_statistics(node)]
    notes = {"declined": declined, "batch_statistics": in_training, "widened": inference.network.widened}
    return {**result, "pins": pins, **notes}


def describe_ends(request: Request) -> dict[str, Any]:
    network = _load(request)
    if request.kind == "checkpoint":
        request = replace(request, outputs=guessed_outputs(GraphIndex(network.graph_def)))
    inference, graph, _ = _read(network, request)
    inputs, outputs = inference.inputs, inference.outputs
    if graph:
        inputs = [replace(inputs[0], dtype="float32", shape=[None, *graph.ssd.input_shape])]
        shapes = zip(graph.ssd.rules.roles, graph.ssd.output_shapes)
        outputs = [Port(role, role, role, "float32", [None, *shape]) for role, shape in shapes]
    return {
        "inputs": [port.described() for port in inputs],
        "outputs": [port.described() for port in outputs],
    }


def _load(request: Request) -> Network:
    graph, weights = Path(request.graph), Path(request.weights) if request.weights else None
    if request.kind == "saved_model":
        return load_saved_model(graph, weights, request.tags, request.signature)
    if request.kind == "frozen_graph":
        return load_frozen_graph(graph, request.outputs)
    if request.kind == "checkpoint":
        assert weights
        return load_checkpoint(graph, weights)
    from converters.tensorflow.worker.keras_files import load_keras_model
    from converters.tensorflow.worker.keras_tracing import trace

    keras, model = load_keras_model(graph, weights, request.layers, request.allow_pickle)
    return trace(keras, model, request.inputs, request.outputs)


def _read(network: Network, request: Request) -> tuple[Inference, SsdGraph | None, str]:
    """The graph of inference; and the SSD in it, or why one that looks like an SSD is not repaired."""
    arguments = (network, list(request.inputs), request.outputs, request.pin, request.most_bytes)
    declined = ""
    if request.repair_ssd and has_nms(network.graph_def):
        inference = prepare(*arguments, with_own=True)
        shapes = {short_name(name): asked["shape"] for name, asked in request.inputs.items()}
        by_name = {port.name: port for port in inference.outputs}
        asked = [by_name[short_name(name)] for name in request.outputs]
        _refuse_text(inference.inputs)
        try:
            return inference, SsdGraph(inference, shapes.get(inference.inputs[0].name), asked), ""
        except Unsupported as error:
            declined = not_repaired(error)
    inference = prepare(*arguments, with_own=False)
    _refuse_text([*inference.inputs, *inference.outputs])
    if not has_nms(inference.graph_def):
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


def _export_plain(folder: Path, inference: Inference, declined: str) -> dict[str, Any]:
    refuse_randomness(inference.graph_def)
    plan = ask(
        folder,
        {"inputs": [port.described() for port in inference.inputs], "ssd": False, "declined": declined},
    )
    index = GraphIndex(inference.graph_def)
    for port in inference.inputs:
        make_placeholder(index.node(port.tensor), port.dtype, plan["shapes"][port.name])
    inputs = [port.tensor for port in inference.inputs]
    nchw = [port.tensor for port in inference.inputs if port.name in plan["nchw"]]
    outputs = {port.name: port.tensor for port in inference.outputs}
    result = _convert(folder, inference.graph_def, inputs, outputs, nchw, inference)
    failures = []
    for run in range(plan["runs"]):
        try:
            expected = inference.expected(load_arrays(folder / f"feeds{run}.npz"), inference.outputs)
            save_arrays(folder / f"expected{run}.npz", dict(zip(outputs, expected)))
        except (tf.errors.OpError, ValueError) as error:
            failures.append(first_line(error))
    return {**result, "failures": failures}


def _export_ssd(folder: Path, inference: Inference, graph: SsdGraph) -> dict[str, Any]:
    ssd = graph.ssd
    image = replace(
        inference.inputs[0], dtype="float32", shape=[None, *ssd.resizer.size, ssd.specimen.channels]
    )
    extra = {name: place for name, place in graph.places.items() if place not in ssd.rules.roles}
    outputs = {**ssd.backbone_outputs, **{name: place for name, place in extra.items() if place != BOXES}}

    def gather_evidence() -> None:
        save_arrays(folder / "anchors.npz", ssd.coder.anchors)
        save_arrays(folder / "crowds.npz", on_crowds(ssd))
        for run in range(plan.result()["runs"]):
            pictures = load_arrays(folder / f"feeds{run}.npz")[image.name]
            save_arrays(folder / f"expected{run}.npz", on_pictures(ssd, pictures, graph.observe, list(extra)))

    # TensorFlow runs outside the interpreter's lock, which the conversion holds throughout.
    with ThreadPoolExecutor(1) as pool:
        plan = pool.submit(ask, folder, {"inputs": [image.described()], "ssd": True, "declined": ""})
        evidence = pool.submit(gather_evidence)
        backbone = graph.backbone(list(outputs.values()))
        nchw = [PIXELS] if plan.result()["nchw"] else []
        result = _convert(folder, backbone, [PIXELS], outputs, nchw, inference)
        evidence.result()
    return {**result, "ssd": ssd.facts(graph.places, [port.name for port in inference.outputs])}


def _convert(
    folder: Path,
    graph_def: GraphDef,
    inputs: list[str],
    outputs: dict[str, str],
    nchw: list[str],
    inference: Inference,
) -> dict[str, Any]:
    present = {node.name + ":0" for node in graph_def.node}
    outside = [tensor for tensor in inference.outside if tensor in present]
    results, is_backbone = list(outputs.values()), ENCODINGS in outputs
    model = translate_plain(graph_def, results, bool(nchw)) if is_backbone else None
    if model is None:
        model = convert(graph_def, [*inputs, *outside], results, nchw, static=is_backbone)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    for position, tensor in enumerate(outside):
        np.save(folder / f"weight{position}.npy", inference.outside[tensor])
    layers = layer_tensors(graph_def, inputs, model, inference.network.layers)
    return {"outputs": list(outputs), "layers": layers}
