"""These rules find operators that the target lacks, and nodes that break the catalogue's restrictions."""

from collections.abc import Iterator

import onnx_ir as ir

from converters.graph.editing import constant_of, input_of
from targets.catalogue.operators import Restriction, advice_for, first_version_with
from targets.check.blocker import Blocker
from targets.check.traced_graph import TracedGraph, fault
from targets.lowering.parser_bug import WRONG

_OWN_PLUGIN = "replace it in the model, or implement it as a plugin and declare it under `plugin_ops`."


def missing_operators(traced: TracedGraph) -> Iterator[Blocker]:
    platform = traced.platform
    for node in traced.nodes:
        if node.op_type in traced.plugin_ops and not platform.at_least("7.1"):
            cause = f"{node.op_type} is a plugin's operator, and {traced.title}'s parser looks up no plugins."
            yield fault(node, "operator", cause, "Use TensorRT 7.1 or later.")
        elif node.op_type not in traced.operators and node.op_type not in traced.plugin_ops:
            name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
            yield fault(node, "operator", f"{platform.title} has no {name}.", _replacement(traced, node))


def _replacement(traced: TracedGraph, node: ir.Node) -> str:
    since = first_version_with(node.op_type)
    if advice := advice_for(node.op_type):
        return advice
    if since and traced.platform.builder == "rtx":
        return f"Build with TensorRT {since} or later in place of RTX, {_OWN_PLUGIN}"
    if since and not traced.platform.at_least(since):
        return f"Use TensorRT {since} or later, {_OWN_PLUGIN}"
    return _OWN_PLUGIN[0].upper() + _OWN_PLUGIN[1:]


def broken_restrictions(traced: TracedGraph) -> Iterator[Blocker]:
    for node in traced.nodes:
        if node.op_type not in traced.operators:
            continue
        for restriction in traced.operators.restrictions.get(node.op_type, ()):
            for rule, demand, fix in _unmet(traced, node, restriction):
                if restriction.before:
                    fix = f"{fix.removesuffix('.')}, or use TensorRT {restriction.before} or later."
                cause = f"{traced.title}'s {node.op_type} {demand}."
                yield fault(node, rule, cause, restriction.fix or fix)


def _unmet(traced: TracedGraph, node: ir.Node, restriction: Restriction) -> Iterator[tuple[str, str, str]]:
    """The rule, what the operator demands, and the fix."""
    for index in restriction.constant:
        value = input_of(node, index)
        is_folded = traced.platform.builder == "rtx" and traced.largest[value].value is not None
        if value is not None and constant_of(value) is None and not is_folded:
            yield "constant", f"needs a constant as input {index}", "Give it a fixed value in the model."
    for index in restriction.absent:
        if input_of(node, index) is not None:
            yield "input", f"takes no input {index}", "Export the model without it."
    if restriction.outputs and any(value.name for value in node.outputs[restriction.outputs :]):
        yield "output", "has only its first output", "Export the model without the others."
    if restriction.attribute and restriction.refuses_attribute(node):
        allowed = " or ".join(map(str, restriction.allowed))
        given = node.attributes[restriction.attribute].value
        if restriction.ignored:
            demand = f"ignores {restriction.attribute} = {given}, {WRONG}"
        else:
            demand = f"takes {restriction.attribute} = {allowed}, not {given}"
        yield "attribute", demand, "Change that in the model."
    known = traced.largest.input(node, restriction.input)
    if known.dtype and known.dtype.name in restriction.refuses:
        fix = "Cast it to float32 first, in the model."
        yield "type", f"takes no {known.dtype.name.lower()} as input {restriction.input}", fix
    if restriction.ranks and known.shape is not None and len(known.shape) not in restriction.ranks:
        ranks = " or ".join(map(str, restriction.ranks))
        fix = "Reshape the tensor around it in the model."
        yield "rank", f"takes {ranks} axes, not {len(known.shape)}", fix
    if restriction.static and traced.varies(input_of(node, restriction.input)):
        yield "dynamic", "needs an input of fixed shape", "Fix the batch and every other axis."
