"""This module reads what became of the graph's layers: their precision, and whether the DLA runs them."""

import json
import re
from typing import Any, List, NamedTuple

from .machine import Machine

_PRECISIONS = (
    ("int8", "int8"),
    ("fp8", "fp8"),
    ("bf16", "bfloat|bf16"),
    ("fp16", "half|fp16"),
    ("fp32", "float|fp32"),
)
_LOGGED_LAYER = re.compile(r"Layer\((\w+)\): (.*?), Tactic: [^,]*, (.*) -> ")
_LOGGED_TYPE = re.compile(r"[\[(](Int8|Half|BFloat16|Float|FP8)[\[(]")


class Layer(NamedTuple):
    """A layer of the engine may be several of the graph's, fused."""

    name: str
    type: str
    precision: str


def engine_layers(machine: Machine, engine: Any, context: Any) -> List[Layer]:
    """Empty if the engine doesn't tell."""
    if machine.version < (8, 2):
        return []
    inspector = engine.create_engine_inspector()
    inspector.execution_context = context  # without it, dynamic shapes hide every tensor's type
    information = inspector.get_engine_information(machine.trt.LayerInformationFormat.JSON)
    try:
        entries = json.loads(information, strict=False).get("Layers", [])
    except ValueError:  # TensorRT doesn't escape every name
        return []
    layers = [_inspected(entry if isinstance(entry, dict) else {"Name": entry}) for entry in entries]
    return layers if any(found.precision != "other" for found in layers) else []


def _inspected(entry: Any) -> Layer:
    tensors = entry.get("Inputs") or entry.get("Outputs") or []
    types = " ".join(fields.get("Format/Datatype") or fields.get("Datatype", "") for fields in tensors)
    return Layer(entry.get("Name", ""), entry.get("LayerType", ""), _lowest(types))


def logged_layers(notes: List[str]) -> List[Layer]:
    """The verbose log of a build lists the layers too, which serves where an engine cannot be inspected."""
    matches = (match for match in map(_LOGGED_LAYER.match, notes) if match)
    return [
        Layer(match.group(2), match.group(1), _lowest(" ".join(_LOGGED_TYPE.findall(match.group(3)))))
        for match in matches
    ]


def _lowest(types: str) -> str:
    """A layer computes in the precision of its inputs."""
    return next((name for name, pattern in _PRECISIONS if re.search(pattern, types, re.I)), "other")


def off_dla(machine: Machine, network: Any, config: Any) -> List[str]:
    """The layers of a finished DLA build that fell back to the GPU."""
    placed = [line.partition("[GpuLayer]")[2].strip() for line in machine.log.notes if "[GpuLayer]" in line]
    if placed:
        return placed
    layers = (network.get_layer(index) for index in range(network.num_layers))
    constant = machine.trt.LayerType.CONSTANT
    return [layer.name for layer in layers if layer.type != constant and not config.can_run_on_DLA(layer)]
