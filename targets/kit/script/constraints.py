"""Constraints keep chosen nodes in a higher precision, where builder flags set that of the rest."""

import re
from typing import Any, Dict, List

from .failure import Failure
from .machine import Machine
from .spec import BuildSpec, Constraint

_PARSERS_OWN = ("(Unnamed", "ONNXTRT_")
_UNMET = re.compile(
    r"No supported formats|Could not find any implementation|obe[yd]|constraint|QDQFormats", re.I
)


def constrain(machine: Machine, network: Any, config: Any, spec: BuildSpec) -> None:
    trt, version, constraints = machine.trt, machine.version, spec.constraints
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    producers = {output.name: layer for layer in layers for output in _outputs(layer)}
    by_name = {layer.name: layer for layer in layers}
    # No constraint names a TopK, since trtexec and nvinfer would make floats of its indices too.
    in_fp32 = {name for each in constraints if each.precision == "fp32" for name in each.outputs}
    for layer in layers:
        if "TOPK" in str(layer.type) and layer.get_input(0).name in in_fp32:
            _set_precision(trt, layer, trt.float32)
    for constraint in constraints:
        kind = trt.float32 if constraint.precision == "fp32" else trt.float16
        for layer in _layers_of(constraint, by_name, producers):
            _set_precision(trt, layer, kind)
    if version < (8, 2):
        config.set_flag(trt.BuilderFlag.STRICT_TYPES)
    elif spec.int8 == "qdq" and version < (10,):
        # Obeying makes Q/DQ binding too, and 8.5 then fails on an INT8 convolution with a float result.
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    else:
        # With mere preferences, 8.5 quantizes whatever has scales, and fails on a float layer with a SiLU.
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)


def relax(machine: Machine, config: Any) -> bool:
    """After a build that failed on a constraint: lets TensorRT pass over those that it cannot meet."""
    trt, version = machine.trt, machine.version
    if (8, 2) <= version < (11,):
        obey = trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS
        if config.get_flag(obey) and _UNMET.search("\n".join(machine.log.errors)):
            config.clear_flag(obey)
            config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
            return True
    return False


def _layers_of(constraint: Constraint, by_name: Dict[str, Any], producers: Dict[str, Any]) -> List[Any]:
    """The parser turns one node into several layers, and names at most one of them after it."""
    pending = [producers[name] for name in constraint.outputs if name in producers]
    pending += [by_name[constraint.node]] if constraint.node in by_name else []
    if not pending:
        raise Failure(
            f"The node '{constraint.node}' must stay in {constraint.precision}, "
            "but TensorRT's parser made no layer of that name.",
            "Use a target whose graph carries its own types (int8: qdq), or build in a higher precision.",
        )
    found: Dict[str, Any] = {}
    while pending:
        layer = pending.pop()
        if layer.name not in found:
            found[layer.name] = layer
            inputs = (layer.get_input(index) for index in range(layer.num_inputs))
            names = (tensor.name for tensor in inputs if tensor is not None)
            inner = (name for name in names if name.startswith(_PARSERS_OWN))
            pending += [producers[name] for name in inner if name in producers]
    return list(found.values())


def _set_precision(trt: Any, layer: Any, kind: Any) -> None:
    """Layers that compute shapes, indices or masks refuse a float precision, and constants need none."""
    floats = [output.dtype in (trt.float32, trt.float16) for output in _outputs(layer)]
    if layer.type == trt.LayerType.CONSTANT or not any(floats):
        return
    # A plugin's precision would apply to its integer outputs too, leaving it no format that it supports.
    if "PLUGIN" not in str(layer.type):
        layer.precision = kind
    for index, output in enumerate(_outputs(layer)):
        if floats[index] and not output.is_network_output:
            layer.set_output_type(index, kind)


def _outputs(layer: Any) -> List[Any]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]
