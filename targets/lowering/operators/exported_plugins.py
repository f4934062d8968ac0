"""An NMS plugin that the source file holds stays where the release has it, and is spelled out elsewhere."""

from collections.abc import Iterable

import onnx_ir as ir

from converters.findings import Repair
from converters.graph.cutting import replace_node
from converters.graph.editing import Builder, settings_of
from converters.graph.names import label
from converters.graph.shapes import fixed_sizes
from converters.heads.nms.exported_plugins import BATCHED, BATCHED_STATIC, append_twin, exported_plugins
from targets.catalogue.operators import operators_of
from targets.lowering.operators.own_nms import PREFIX
from targets.lowering.rewrite import drop_unused
from targets.platform import Platform
from targets.tracing.annotation import annotate
from targets.tracing.sizes import Sizes


def lower_exported_plugins(model: ir.Model, platform: Platform, sizes: Sizes, choice: str) -> list[Repair]:
    """Removes the functions by which cleanup ran them, since TensorRT would build those instead."""
    nodes, repairs = exported_plugins(model.graph), []
    if nodes:
        annotate(model, sizes)
    for node in nodes:
        model.functions.pop(node.op_identifier(), None)
        source, name = node.op_type, label(node)
        if source == BATCHED_STATIC and fixed_sizes(node.outputs[1])[0] is None:
            node = _for_any_batch(model.graph, node)
        lacks_rule = node.attributes.get_int("class_agnostic") and not platform.at_least("8.6")
        form = node.op_type
        if choice == "plain" or lacks_rule or node.op_type not in operators_of(platform):
            _spell_out(model, [node])
            form = "plain operators"
        repairs.append(Repair(name="lower_nms", detail=f"the model's {source} as {form}", nodes=(name,)))
    return repairs


def with_plugins_spelled_out(model: ir.Model, sizes: Sizes) -> ir.Model:
    """A copy that ONNX Runtime can run."""
    twin = model.clone()
    annotate(twin, sizes)
    _spell_out(twin, exported_plugins(twin.graph))
    return twin


def _spell_out(model: ir.Model, nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        inputs = [value for value in node.inputs if value]
        boxes, scores = (tuple(size or 0 for size in fixed_sizes(value)[1:]) for value in inputs[:2])
        build, dtype = Builder(model.graph, PREFIX, before=node), node.outputs[1].dtype or ir.DataType.FLOAT
        replace_node(node, append_twin(build, node, inputs, boxes, scores, dtype))
    drop_unused(model)


def _for_any_batch(graph: ir.Graph, node: ir.Node) -> ir.Node:
    """The dynamic plugin differs only in giving its count as a column."""
    build = Builder(graph, label(node), before=node)
    new = build.node(BATCHED, *node.inputs, outputs=4, domain=node.domain, **settings_of(node))
    count, *rows = new.outputs
    count.type, count.shape = node.outputs[0].type, ir.Shape([*(node.outputs[0].shape or ()), 1])
    replace_node(node, [build.along("Squeeze", count, [1]), *rows])
    return new
