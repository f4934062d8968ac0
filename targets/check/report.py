"""Runs every rule on a graph, and gathers what they find."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from converters.onnx.reading import read_model
from converters.settings.shapes import Span
from targets.check.blocker import Blocker
from targets.check.rules.control_flow import control_flow
from targets.check.rules.dla import dla_layers
from targets.check.rules.element_types import element_types, types_without_their_precision
from targets.check.rules.hardware import hardware_blockers
from targets.check.rules.operators import broken_restrictions, missing_operators
from targets.check.rules.parser_bugs import attributes_from_the_future, misread_nodes, misread_values
from targets.check.rules.quantized import calibrated_topk, own_quantization
from targets.check.rules.shapes import (
    input_shapes,
    memory,
    misfits,
    oversized,
    shapes_from_data,
    shapes_from_floats,
)
from targets.check.rules.special_cases import special_cases, uneven_resizes
from targets.check.traced_graph import TracedGraph
from targets.platform import Platform
from targets.settings.graph import GraphOptions
from targets.tracing.sizes import Sizes

_RULES = (
    input_shapes,
    control_flow,
    oversized,
    missing_operators,
    broken_restrictions,
    special_cases,
    own_quantization,
    uneven_resizes,
    misread_nodes,
    misread_values,
    attributes_from_the_future,
    element_types,
    misfits,
    shapes_from_data,
    shapes_from_floats,
    memory,
    dla_layers,
)


def check_graph(
    graph: Path,
    platform: Platform,
    options: GraphOptions,
    precision: str,
    batch: Span | None = None,
    plugin_ops: Collection[str] = (),
) -> list[Blocker]:
    """What would stop the target's TensorRT from building this file as it is. Errors come first."""
    model = read_model(graph)
    blockers = list(_opset(model, platform))
    if model.functions and platform.at_least("9.0"):
        from onnx_ir.passes.common import InlinePass

        InlinePass(lambda function: function.name not in plugin_ops)(model)
    traced = TracedGraph(model, Sizes.of_bare_graph(model, batch), platform, options, plugin_ops)
    return _gathered([*check_traced(traced, precision), *blockers])


def check_traced(traced: TracedGraph, precision: str) -> list[Blocker]:
    blockers = hardware_blockers(traced.platform, traced.options, precision)
    if traced.platform.opset is not None:
        blockers += [blocker for rule in _RULES for blocker in rule(traced)]
        blockers += types_without_their_precision(traced, precision)
        blockers += calibrated_topk(traced, precision)
    return _gathered(blockers)


def _opset(model: ir.Model, platform: Platform) -> Iterator[Blocker]:
    """The parser refuses no opset by its number, but it may misread operators newer than itself."""
    opset = model.opset_imports.get("", 0)
    if platform.opset and opset > platform.opset:
        cause = f"The graph has opset {opset}; {platform.title} knows opsets up to {platform.opset}."
        yield Blocker("", cause, "`enginery build` converts it down.", "warning", "opset")


def _gathered(blockers: Iterable[Blocker]) -> list[Blocker]:
    """One blocker for each cause, naming all of its nodes."""
    nodes: dict[Blocker, list[str]] = {}
    for blocker in blockers:
        nodes.setdefault(replace(blocker, node="", others=()), []).extend((blocker.node, *blocker.others))
    merged = []
    for blocker, names in nodes.items():
        first, *others = dict.fromkeys(names)
        merged.append(replace(blocker, node=first, others=tuple(others)))
    return sorted(merged, key=lambda blocker: blocker.severity != "error")
