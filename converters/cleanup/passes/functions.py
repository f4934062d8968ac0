"""This pass inlines the functions that an exporter made of modules, which TensorRT reads only from 9."""

import onnx_ir as ir
from onnx_ir.passes import common

from converters.cleanup.passes.tidy import name_nodes
from converters.cleanup.state import Change, State
from converters.heads.nms.node import DOMAIN


def inline_functions(state: State) -> Change | None:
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
