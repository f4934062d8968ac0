"""This module loads TorchScript and `.pt2` files, which hold their own graph, in eval mode.

Both record `training=True` as a constant if they were captured so, and `.eval()` does not reach it.
"""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any, Iterator

import torch

from converters.errors import EngineryError
from converters.frontends.declared import Declared
from converters.pytorch.unpickling import guarded

_SWITCHES = {"train": False, "training": False, "dropout_p": 0.0}
_WAS_TRAINING = "The model was saved in training mode. Its dropout and batch norm were switched to eval."


def load_script(path: Path) -> tuple[Any, list[str]]:
    """The module, and warnings."""
    module = torch.jit.load(str(path), map_location="cpu").eval()
    compiled = [each._c for each in module.modules()]
    graphs = [each._get_method(name).graph for each in compiled for name in each._method_names()]
    switched = [_switch_script_node(graph, node) for graph in graphs for node in _script_nodes(graph)]
    return module, [_WAS_TRAINING] if any(switched) else []


def _script_nodes(block: Any) -> Iterator[Any]:
    for node in list(block.nodes()):
        yield node
        for inner in node.blocks():
            yield from _script_nodes(inner)


def _switch_script_node(graph: Any, node: Any) -> bool:
    if not node.kind().startswith("aten::") or "(" not in node.schema()[1:]:
        return False
    names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
    given = dict(zip(names, node.inputs()))
    switches = _switches("running_mean" in given and given["running_mean"].node().mustBeNone(), node.kind())
    wrong = [name for name in switches if name in given and given[name].toIValue()]
    for name in wrong:
        constant = graph.insertConstant(switches[name])
        constant.node().moveBefore(node)
        node.replaceInput(names.index(name), constant)
    return bool(wrong)


def _switches(lacks_statistics: bool, operator: str) -> dict[str, Any]:
    """A norm with no running statistics uses the batch's own in eval mode too."""
    if lacks_statistics:
        return {}
    return {"use_input_stats": False} if "instance_norm" in operator else _SWITCHES


class Program(torch.nn.Module):
    """This `.pt2` program takes its tensors flat, in the order of `inputs`."""

    def __init__(self, path: Path, allow_pickle: bool) -> None:
        super().__init__()
        with zipfile.ZipFile(path) as archive:
            if any("/aotinductor/" in name for name in archive.namelist()):
                raise EngineryError(
                    f"'{path.name}' is an AOTInductor package of compiled code, not a graph.",
                    "Save the program with torch.export.save.",
                )
        with guarded(path, allow_pickle), path.open("rb") as file:
            program = torch.export.load(file)
        self.graph_module = program.module()
        self.structure = program.call_spec.in_spec
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        specs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
        self.constants = {at: spec.value for at, spec in enumerate(specs) if hasattr(spec, "value")}
        names = [spec.name for spec in specs if not hasattr(spec, "value")]
        self.inputs = [_described(name, examples[name]) for name in names]
        given = [examples[spec.arg.name] for spec in program.graph_signature.input_specs]
        _to_float32(self.graph_module, {each.dtype for each in given if _is_other_float(each)})
        self.warnings = [_WAS_TRAINING] if _switch_graph(self.graph_module) else []

    def train(self, mode: bool = True) -> Program:
        """PyTorch's graph module raises here, and `_switch_graph` has done the work."""
        self.training = mode
        return self

    def forward(self, *tensors: Any) -> Any:
        flat = list(tensors)
        for at, value in self.constants.items():
            flat.insert(at, value)
        args, kwargs = torch.utils._pytree.tree_unflatten(flat, self.structure)
        # Run node by node, each keeps the path of the module that it came from when it is exported again.
        with torch.fx.traceback.preserve_node_meta():
            interpreter = torch.fx.Interpreter(self.graph_module)
            interpreter.extra_traceback = False  # it would bury an error's message
            return interpreter.run(*args, *kwargs.values())


def _described(name: str, example: Any) -> Declared:
    shape = [size if isinstance(size, int) else None for size in example.shape]
    dtype = "float32" if example.dtype.is_floating_point else str(example.dtype).split(".")[-1]
    return Declared(name, dtype, shape)


def _is_other_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float32


def _to_float32(module: Any, dtypes: set[Any]) -> None:
    """A program that was saved in half precision names that type in its casts and new tensors too."""

    def widened(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in dtypes else value

    for each in module.float().modules():
        vars(each).update({name: held.float() for name, held in vars(each).items() if _is_other_float(held)})
        if dtypes and isinstance(each, torch.fx.GraphModule):
            for node in each.graph.nodes:
                if node.target is not torch.ops.aten.view.dtype:  # which reads the same bits anew
                    node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), widened)
            each.recompile()


def _switch_graph(module: Any) -> bool:
    graphs = [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    switched = {each for each in graphs for node in list(each.graph.nodes) if _switch_graph_node(node)}
    for each in switched:
        each.recompile()
    return bool(switched)


def _switch_graph_node(node: Any) -> bool:
    if not hasattr(node.target, "_schema"):
        return False
    operator = str(node.target)
    if "add_" in operator and str(getattr(node.args[0], "target", "")).endswith("num_batches_tracked"):
        node.replace_all_uses_with(node.args[0])
        node.graph.erase_node(node)
        return True
    names = [argument.name for argument in node.target._schema.arguments]
    given = {**dict(zip(names, node.args)), **node.kwargs}
    switches = _switches("norm" in operator and given.get("running_mean") is None, operator)
    wrong = [name for name in switches if given.get(name)]
    for name in wrong:
        if name in node.kwargs:
            node.update_kwarg(name, switches[name])
        else:
            node.update_arg(names.index(name), switches[name])
    return bool(wrong)
