"""This pass raises an opset below 11, which lacks the operators that the repairs are written in."""

import onnx_ir as ir

from converters.cleanup.passes.tidy import name_nodes
from converters.cleanup.state import Change, State
from converters.errors import EngineryError
from converters.graph.editing import Builder, constant_of
from converters.graph.shapes import forget_shapes, infer_shapes
from converters.heads.nms.node import LOWEST_OPSET


def raise_opset(state: State) -> Change | None:
    opset = state.model.opset_imports.setdefault("", LOWEST_OPSET)
    if opset >= LOWEST_OPSET:
        return None
    convert_opset(state.model, LOWEST_OPSET)
    build = Builder(state.graph, "opset")
    for node in state.graph.all_nodes():
        if node.op_type == "Resize":
            _keep_old_resize(build.at(node), node)
    name_nodes(state.model)
    forget_shapes(state.model)
    return Change(f"raised the opset from {opset} to {LOWEST_OPSET}")


def convert_opset(model: ir.Model, opset: int) -> None:
    from onnxscript.version_converter import convert_version

    before, functions = model.opset_imports[""], dict(model.functions)
    imports = dict(model.opset_imports)
    model.functions.clear()  # or plugins' twins would be inlined
    infer_shapes(model)
    convert_version(model, opset, fallback=True)
    if model.opset_imports.get("") != opset:
        raise EngineryError(
            f"ONNX's converter cannot take '{model.graph.name}' from opset {before} to {opset}.",
            f"Export it again at opset {opset}.",
        )
    model.functions.update(functions)
    model.opset_imports.update(imports | {"": opset})


def _keep_old_resize(build: Builder, node: ir.Node) -> None:
    """The converter leaves opset 11's defaults, which sample half a pixel away from where Upsample did."""
    scales = constant_of(node.inputs[2])
    shrinks = scales is not None and bool((scales < 1).any())
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))
    node.replace_input_with(1, build.constant([]))
