"""This module builds the ONNX graph of a network, with one tensor for each layer."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from converters.caffe.definition import LayerText
from converters.caffe.layer import Blob, Layer, Shape, counts_samples, onnx_shape, require
from converters.caffe.layers.ssd import Detections
from converters.caffe.network import Network, Top
from converters.caffe.registry import Call
from converters.caffe.weights import Weights
from converters.errors import EngineryError, Unsupported, first_few
from converters.findings import Findings
from converters.graph.editing import Builder, unique_name

OPSET = 13
_IR_VERSION = 7


@dataclass(frozen=True)
class Imported:
    model: ir.Model
    layers: dict[str, str]
    findings: Findings


def import_network(
    network: Network, calls: Mapping[LayerText, Call], weights: Weights, shapes: Mapping[str, Shape]
) -> Imported:
    inputs = {name: ir.val(name, ir.DataType.FLOAT, onnx_shape(shape)) for name, shape in shapes.items()}
    blobs = {Top(name): Blob(value, shapes[name]) for name, value in inputs.items()}
    title = network.definition.body.text("name") or "caffe"
    graph = ir.Graph(list(inputs.values()), [], nodes=[], opset_imports={"": OPSET}, name=title)
    model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="enginery")
    names = _tensor_names(network)
    taken = set(names.values())
    top_names = set(taken)
    layers = {feed.layer.name: feed.name for feed in reversed(network.feeds) if feed.layer}
    layer_names, findings = set(layers), Findings()
    for text, bottoms in network.steps.items():
        layer = Layer(text, model, Builder(graph, text.name, taken=taken), weights, findings, network.batch)
        try:
            results = _convert(layer, calls[text], [blobs[top] for top in bottoms])
        except Unsupported as refusal:
            fix = "Check that layer, and the shapes under `inputs`."
            raise network.definition.error(text.line, f"{text} {refusal}", fix) from refusal
        for top, result in zip(text.tops, results, strict=True):
            blobs[Top(top, text)] = _named(layer, result, names[Top(top, text)], top_names)
        first, name = blobs[Top(text.tops[0], text)].value, unique_name(text.name, layer_names)
        layers[name] = first.name or ""
        if node := first.producer():
            node.name = name
    weights.require_fit()
    if filled := ", ".join(weights.filled):
        findings.warnings.append(f"Not in the weights, so made by their fillers: {filled}.")
    if weights.strangers:
        findings.warnings.append(
            f"'{weights.file}' also holds layers that the prototxt lacks: {first_few(weights.strangers, 8)}. "
            "Unless they served only in training, the weights belong to a deeper network."
        )
    for blob in (blobs[output] for output in network.outputs.values()):
        graph.outputs.extend(blob.origin.outputs if isinstance(blob.origin, Detections) else [blob.value])
    return Imported(model, layers, findings)


def _tensor_names(network: Network) -> dict[Top, str]:
    """A blob's name goes to its last state, as in Caffe. Earlier states are `blob/layer`."""
    names = {Top(feed.name): feed.name for feed in network.feeds}
    taken = set(names.values())
    names |= {top: unique_name(name, taken) for name, top in network.outputs.items()}
    tops = [Top(top, layer) for layer in reversed(network.steps) for top in layer.tops]
    for top in tops:
        if top not in names and top.blob not in taken:
            names[top] = unique_name(top.blob, taken)
    for top in tops:
        if top not in names and top.layer:
            names[top] = unique_name(f"{top.blob}/{top.layer.name}", taken)
    return names


def _convert(layer: Layer, call: Call, bottoms: Sequence[Blob]) -> list[Blob]:
    if any(isinstance(blob.origin, Detections) for blob in bottoms):
        raise Unsupported("reads the rows of a DetectionOutput")
    try:
        inspect.signature(call).bind(layer, *bottoms)
    except TypeError as error:
        raise Unsupported(f"cannot take {len(bottoms)} bottoms") from error
    try:
        result = call(layer, *bottoms)
    except (Unsupported, EngineryError):
        raise
    except Exception as error:  # a user's converter, or values that Caffe would abort on too
        raise Unsupported(f"failed to convert: {error!r}") from error
    results = list(result) if isinstance(result, list | tuple) else [result]
    require(all(isinstance(each, Blob) for each in results), "has a converter that returns no Blob")
    require(len(results) == layer.tops, f"has {layer.tops} tops, but gives {len(results)}")
    inner = (size for each in results for size in each.shape[1:])
    require(not any(map(counts_samples, inner)), "moves the batch inwards")
    layer.store.finish(layer.text, layer.taken)
    return results


def _named(layer: Layer, blob: Blob, name: str, tops: set[str]) -> Blob:
    if isinstance(blob.origin, Detections):
        return blob
    if blob.value.name in tops:  # the layer passes a bottom on, but needs a tensor of its own
        blob = replace(blob, value=layer.op("Identity", blob).value)
    blob.value.name, blob.value.dtype, blob.value.shape = name, ir.DataType.FLOAT, onnx_shape(blob.shape)
    return blob
