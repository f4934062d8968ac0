"""This module maps a network's module paths, such as `layer1.0.conv1`, to the tensors of its export."""

import ast
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

_WRAPPER = re.compile(r"^model(\.graph_module)?(\.|$)")


def module_layers(model: ir.Model, modules: Sequence[str], fed_by: Mapping[str, str]) -> dict[str, str]:
    """Each module that computes something, with its last tensor. A trace adds `name@1` for a second call.

    `fed_by` gives the module that each one reads: a batch norm that the exporter folded shares its tensor.
    """
    by_last_name: dict[str, list[str]] = {}
    for path in sorted(modules, key=len):
        by_last_name.setdefault(_scope_name(path), []).append(path)
    computed = set(model.graph.inputs)
    found: dict[str, str] = {}
    for node in model.graph:
        reads_input = computed.intersection(node.inputs) or node.op_type in ("If", "Loop")
        if node.op_type == "Shape" or not reads_input:
            continue
        computed.update(node.outputs)
        path = _recorded_path(node) or _traced_path(node.name or "", by_last_name)
        if path and node.outputs[0].name:
            found |= dict.fromkeys((_weight_owner(node) or path, path), node.outputs[0].name)
    return _with_folded(found, fed_by)


def _with_folded(found: Mapping[str, str], fed_by: Mapping[str, str]) -> dict[str, str]:
    """A module that left no node shares the tensor of the one that feeds it."""
    feeds = {before: name for name, before in fed_by.items() if name not in found}
    layers: dict[str, str] = {}
    for path, tensor in found.items():
        layers[path] = tensor
        while (path := feeds.get(path, "")) and path not in layers:
            layers[path] = tensor
    return layers


def _weight_owner(node: ir.Node) -> str:
    """torch.export gives a folded pair the batch norm's path, but its weight still has the convolution's."""
    weight = node.inputs[1] if node.op_type.startswith("Conv") and node.metadata_props else None
    owner, _, last = ((weight and weight.name) or "").rpartition(".")
    return _WRAPPER.sub("", owner) if last == "weight" else ""


def _scope_name(path: str) -> str:
    """The tracer calls a module by its last name, with any indices that follow that."""
    match = re.search(r"(?:^|\.)([^.]*[^.\d][^.]*(?:\.\d+)*)$", path)
    return match[1] if match else f"model.{path}"


def _recorded_path(node: ir.Node) -> str:
    """torch.export lists the modules around a node, and last the node's own name."""
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return _WRAPPER.sub("", scopes[-2]) if len(scopes) > 1 else ""


def _traced_path(name: str, by_last_name: Mapping[str, Sequence[str]]) -> str:
    """The tracer names a node as in /model/layer1/layer1.0/relu_1/Relu."""
    path = call = ""
    for scope in name.removeprefix("/model/").split("/")[:-1]:
        call = ""
        if scope not in by_last_name and (again := re.fullmatch(r"(.+)_(\d+)", scope)):
            scope, call = again[1], f"@{again[2]}"
        inside = [each for each in by_last_name.get(scope, ()) if not path or each.startswith(path + ".")]
        path = inside[0] if inside else path
    return path and path + call
