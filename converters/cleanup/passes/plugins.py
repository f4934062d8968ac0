"""This pass declares the operators that only a TensorRT plugin implements, which run here by their twins.

A twin becomes a function of the model, so ONNX Runtime runs clean.onnx as it is. TensorRT would build
that function in place of the plugin, so lowering calls `drop_twins` last.
"""

from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from converters.cleanup.passes.old_opset import convert_opset
from converters.cleanup.state import State
from converters.errors import EngineryError, suggest
from converters.graph.cutting import prune
from converters.graph.editing import Builder, splice
from converters.graph.files import load_graph
from converters.graph.interface import BATCH
from converters.graph.names import results_of
from converters.graph.operators import is_standard

# ONNX Runtime looks for no function in the default domain, and TensorRT finds a plugin by op type alone.
PLUGIN_DOMAIN = "trt.plugins"
_FUNCTIONS_SINCE_IR = 8


def declare_plugins(state: State) -> None:
    """Gives the declared operators their twins and shapes."""
    nodes = list(state.graph.all_nodes())
    for op_type, declared in state.settings.plugin_ops.items():
        uses = [node for node in nodes if node.op_type == op_type]
        if not uses:
            custom = dict.fromkeys(node.op_type for node in nodes if not is_standard(node))
            fix = suggest(op_type, custom)
            raise EngineryError(f"plugin_ops: the model has no operator '{op_type}'.", fix)
        if declared.shapes:
            _set_shapes(uses, declared.shapes, state.fixed_batch or BATCH)
        if declared.twin and not is_standard(uses[0]):
            _define(state.model, uses, declared.twin)


def drop_twins(model: ir.Model, plugin_ops: Collection[str]) -> None:
    for key, function in list(model.functions.items()):
        if function.name in plugin_ops:
            del model.functions[key]


def _set_shapes(uses: list[ir.Node], shapes: tuple[tuple[int, ...], ...], batch: int | str) -> None:
    for node in uses:
        if len(shapes) != len(node.outputs):
            raise EngineryError(
                f"plugin_ops.{node.op_type}.shapes has {len(shapes)} shapes, but node '{node.name}' has "
                f"{len(node.outputs)} outputs.",
                "Give one list of sizes an output, such as [[64, 56, 56]].",
            )
        for value, shape in zip(node.outputs, shapes, strict=True):
            value.dtype, value.shape = value.dtype or ir.DataType.FLOAT, ir.Shape([batch, *shape])


def _define(model: ir.Model, uses: list[ir.Node], path: Path) -> None:
    op_type, opset = uses[0].op_type, model.opset_imports[""]
    twin = _read_twin(path, op_type, opset)
    ends = (len(twin.graph.inputs), len(twin.graph.outputs))
    domain = uses[0].domain or PLUGIN_DOMAIN
    for node in uses:
        if (len(node.inputs), len(node.outputs)) != ends:
            raise EngineryError(
                f"plugin_ops.{op_type}.twin has {ends[0]} inputs and {ends[1]} outputs, but node "
                f"'{node.name}' has {len(node.inputs)} and {len(node.outputs)}.",
                "Give the twin the node's inputs and outputs, in the same order.",
            )
        if _attributes(node) != _attributes(uses[0]):
            raise EngineryError(
                f"The {op_type} nodes '{uses[0].name}' and '{node.name}' have different attributes, so one "
                "twin cannot stand for both.",
                f"Remove plugin_ops.{op_type}.twin, or define {op_type} as a function inside the model.",
            )
        node.domain = domain
    inputs = [ir.Value(name=f"input_{index}") for index in range(ends[0])]
    body = ir.Graph(inputs, [], nodes=[], opset_imports=dict(twin.opset_imports))
    build = Builder(body, op_type)
    body.outputs.extend(build.op("Identity", value) for value in splice(build, twin.graph, inputs))
    for value in results_of(body):
        value.type = value.shape = None
    attributes = [ir.Attr(name, attribute.type, None) for name, attribute in uses[0].attributes.items()]
    function = ir.Function(domain, op_type, graph=body, attributes=attributes)
    model.functions[function.identifier()] = function
    model.opset_imports.update({domain: 1} | dict(twin.opset_imports) | dict(model.opset_imports))
    model.ir_version = max(model.ir_version, _FUNCTIONS_SINCE_IR)


def _attributes(node: ir.Node) -> set[bytes]:
    return {ir.serde.serialize_attribute(each).SerializeToString() for each in node.attributes.values()}


def _read_twin(path: Path, op_type: str, opset: int) -> ir.Model:
    try:
        twin = load_graph(path)
        ir.external_data.load_to_model(twin)
    except Exception as error:  # protobuf's errors share no base with the file system's
        raise EngineryError(
            f"plugin_ops.{op_type}.twin: '{path.name}' cannot be read as ONNX ({type(error).__name__}).",
            "Name an ONNX file that computes what the plugin does.",
        ) from error
    common.RemoveInitializersFromInputsPass()(twin)
    common.InlinePass()(twin)
    if twin.opset_imports.setdefault("", opset) != opset:
        convert_opset(twin, opset)
    prune(twin)
    return twin
