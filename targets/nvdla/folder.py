"""nvdla/ holds a network, its weights and its table. The network is proved to be the clean graph's."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from converters.caffe.conversion import convert
from converters.data.generated import probe
from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.findings import Check
from converters.graph.cutting import add_outputs
from converters.graph.interface import Interface
from converters.precision.record import Plan
from converters.precision.structure import activations
from converters.predictor.runner import Arrays
from converters.settings.source import ExportSettings
from targets.nvdla.network import Layer, caffemodel, prototxt
from targets.nvdla.table import nvdla_table, table_entry
from targets.nvdla.translation import translate

NETWORK, WEIGHTS, TABLE = "network.prototxt", "network.caffemodel", "calibration.json"
_COMMAND = (
    f"nvdla_compiler --prototxt {NETWORK} --caffemodel {WEIGHTS} --cprecision int8 --calibtable {TABLE}"
)


def write_nvdla(
    model: ir.Model, interface: Interface, plan: Plan, exported: Path | None, data: Path | None, out: Path
) -> Check:
    """The table keeps an entry for every layer of the source too."""
    table = nvdla_table(plan, interface, exported, data)
    tensors = _first_sample(model, interface)
    # Of the layers that cleanup fused, only the last has the range of what they became.
    names = {
        tensor: layer
        for layer, tensor in reversed(interface.layers.items())
        if table[layer] == table_entry(plan.ranges.get(tensor, 0.0))
    }
    layers = translate(model.graph, {name: array.shape[1:] for name, array in tensors.items()}, names)
    table |= {layer.name: table_entry(_range(layer, plan.ranges)) for layer in layers}
    out.mkdir()
    (out / TABLE).write_bytes((json.dumps(table, indent=4) + "\n").encode())
    (out / NETWORK).write_bytes(f"# In this folder, run: {_COMMAND}\n{prototxt(layers)}".encode())
    (out / WEIGHTS).write_bytes(caffemodel(layers))
    return _proof(layers, tensors, interface, out)


def _first_sample(model: ir.Model, interface: Interface) -> Arrays:
    """Of a generated batch, in every tensor that starts with the batch."""
    copy, feeds = model.clone(), probe(interface)
    batch = len(next(iter(feeds.values())))
    add_outputs(copy.graph, (value for value in activations(copy.graph).values() if value.producer()))
    results = feeds | Session(copy, optimize=False).run(feeds)
    return {name: array[:1] for name, array in results.items() if array.shape[:1] == (batch,)}


def _range(layer: Layer, ranges: Mapping[str, float]) -> float:
    if layer.type != "Softmax" and layer.top.tensor not in ranges:
        raise EngineryError(
            f"NVDLA needs a scale for every layer, but calibration.cache gives none for '{layer.name}'.",
            "Set calibration.data too, to measure it. A few images will do.",
        )
    return ranges.get(layer.top.tensor, 1.0)


def _proof(layers: Sequence[Layer], tensors: Arrays, interface: Interface, folder: Path) -> Check:
    """Reads the files back, and compares each of their outputs with the tensor that it stands for."""
    weights = folder / WEIGHTS if any(layer.weights for layer in layers) else None
    source = {"path": folder / NETWORK, "weights": weights}
    written = convert(ExportSettings.model_validate({"source": source})).imported.model
    tops = {layer.top.name: layer.top for layer in layers}
    feeds = {spec.name: tensors[spec.name].reshape(1, *tops[spec.name].shape) for spec in interface.inputs}
    actual = Session(written).run(feeds)
    expected = {name: tensors[name].reshape(array.shape) for name, array in actual.items()}
    return compare("NVDLA's network", [(expected, actual)])
