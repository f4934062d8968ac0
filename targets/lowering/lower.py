"""This module takes a graph to the operators, the opset and the input and output types of one platform."""

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from converters.findings import Repair
from converters.graph.names import results_of
from converters.heads.nms.node import DOMAIN, LOWEST_OPSET, define_nms
from targets.lowering.bindings import lower_bindings
from targets.lowering.opset import lower_opset
from targets.lowering.rewrite import Target, apply_rewrites, drop_unused
from targets.lowering.table import LOWERINGS
from targets.platform import Platform
from targets.tracing.annotation import annotate
from targets.tracing.sizes import Sizes


def lower(
    model: ir.Model,
    platform: Platform,
    sizes: Sizes,
    plugin_ops: Collection[str] = (),
    lowest_opset: int = LOWEST_OPSET,
) -> list[Repair]:
    """Changes the model in place. With no repairs, it is untouched. An NMS node stays as it is."""
    assert platform.opset is not None
    before = model.opset_imports[""]
    target = Target(platform, min(max(before, lowest_opset), platform.opset), sizes, plugin_ops)
    repairs = _inline_functions(model, plugin_ops)
    if before != target.opset:
        _convert_twins(model, target)
    repairs += _convert(model, target)
    if before != target.opset:
        define_nms(model)
        repairs.append(Repair(name="lower_opset", detail=f"opset {before} to {target.opset}"))
    repairs += lower_bindings(model, platform)
    if repairs:
        drop_unused(model)
    return repairs


def _inline_functions(model: ir.Model, plugin_ops: Collection[str]) -> list[Repair]:
    def is_ours_to_inline(function: ir.Function) -> bool:
        return function.domain != DOMAIN and function.name not in plugin_ops

    names = tuple(function.name for function in model.functions.values() if is_ours_to_inline(function))
    if not names:
        return []
    InlinePass(is_ours_to_inline)(model)
    return [Repair(name="inline_functions", detail="the model's own functions spelled out", nodes=names)]


def _convert(model: ir.Model, target: Target) -> list[Repair]:
    if model.opset_imports[""] < target.opset:
        from converters.cleanup.passes.old_opset import convert_opset

        convert_opset(model, target.opset)
    repairs = apply_rewrites(model, target, LOWERINGS)
    if model.opset_imports[""] > target.opset:
        lower_opset(model, target.opset, target.sizes)
    return repairs


def _convert_twins(model: ir.Model, target: Target) -> None:
    """The twin of a user's plugin is a function, which ONNX Runtime reads in the model's opset."""
    for key, function in list(model.functions.items()):
        if function.name not in target.plugin_ops:
            continue
        annotate(model, target.sizes)
        call = next(node for node in model.graph.all_nodes() if node.op_identifier() == key)
        twin, shapes = ir.Model(function.graph.clone(), ir_version=model.ir_version), {}
        for value, given in zip(twin.graph.inputs, call.inputs, strict=False):
            if given is not None and given.shape is not None:
                # Other calls may have other sizes.
                value.type, value.shape = given.type, ir.Shape([None] * len(given.shape))
                shapes[value.name or ""] = (None,) * len(given.shape)
        _convert(twin, replace(target, sizes=Sizes(shapes, shapes)))
        drop_unused(twin)
        for value in (*twin.graph.inputs, *results_of(twin.graph)):
            value.type = value.shape = None
        attributes = list(function.attributes.values())
        model.functions[key] = ir.Function(*key, graph=twin.graph, attributes=attributes)
