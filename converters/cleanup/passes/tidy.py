"""These passes bring any valid ONNX file into the one form that the others expect, with the same results."""

import onnx_ir as ir
from onnx_ir.passes import common

from converters.cleanup.state import Change, State
from converters.graph.cutting import prune
from converters.graph.editing import names_in, unique_name
from converters.graph.lineage import Lineage
from converters.graph.shapes import forget_shapes
from converters.heads.nms.node import DOMAIN

_INITIALIZERS_APART_SINCE_IR = 4


def tidy(state: State) -> None:
    model, lineage = state.model, Lineage(state.model)
    # Old exporters list every weight as an input too, which makes it a default that no tool may fold.
    common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, _INITIALIZERS_APART_SINCE_IR)
    common.TopologicalSortPass()(model)
    name_nodes(model)
    for node in model.graph.all_nodes():
        if node.op_type == "STFT":  # ONNX's shape inference has another default than its specification
            node.attributes.setdefault("onesided", ir.AttrInt64("onesided", 1))
    prune(model)
    forget_shapes(model)
    state.refresh(layers=lineage.carry(state.interface.layers, model))


def name_nodes(model: ir.Model) -> None:
    """Messages and per-layer settings need every node to have a name of its own."""
    taken, seen = names_in(model.graph), set()
    for index, node in enumerate(model.graph.all_nodes()):
        if not node.name or node.name in seen:
            node.name = unique_name(node.name or f"{node.op_type}_{index}", taken)
        seen.add(node.name)


def inline_functions(state: State) -> Change | None:
    """Exporters make functions of modules, which TensorRT reads only from 9."""

    def wanted(function: ir.Function) -> bool:
        return function.domain != DOMAIN and function.name not in state.settings.plugin_ops

    model = state.model
    inlined = {key for key, function in model.functions.items() if wanted(function)}
    calls = [node for node in model.graph.all_nodes() if node.op_identifier() in inlined]
    if not calls:
        return None
    common.InlinePass(criteria=wanted)(model)
    common.RemoveUnusedFunctionsPass()(model)
    name_nodes(model)
    return Change(f"inlined {len(calls)} calls of the model's own functions", calls)
