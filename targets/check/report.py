"""This module runs every rule on a graph, and gathers what they find."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from onnx_ir.passes.common import InlinePass

from converters.onnx.reading import read_model
from converters.settings.shapes import Span
from targets.check.blocker import Blocker
from targets.check.rules.hardware import hardware_blockers
from targets.check.traced_graph import TracedGraph
from targets.platform import Platform
from targets.settings.graph import GraphOptions
from targets.tracing.sizes import Sizes

# A rule is a function that takes a `TracedGraph` and yields blockers. A new one is a line here.
_RULES = (
    "targets.check.rules.shapes:input_shapes",
    "targets.check.rules.control_flow:control_flow",
    "targets.check.rules.shapes:oversized",
    "targets.check.rules.operators:missing_operators",
    "targets.check.rules.operators:broken_restrictions",
    "targets.check.rules.special_cases:special_cases",
    "targets.check.rules.quantized:own_quantization",
    "targets.check.rules.special_cases:uneven_resizes",
    "targets.check.rules.parser_bugs:parser_bugs",
    "targets.check.rules.parser_bugs:traced_parser_bugs",
    "targets.check.rules.parser_bugs:unknown_attributes",
    "targets.check.rules.element_types:element_types",
    "targets.check.rules.shapes:misfits",
    "targets.check.rules.shapes:shapes_from_data",
    "targets.check.rules.shapes:shapes_from_floats",
    "targets.check.rules.shapes:memory",
    "targets.check.rules.dla:dla_layers",
    "targets.check.rules.element_types:types_without_their_precision",
    "targets.check.rules.quantized:calibrated_topk",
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
    blockers = []
    # The parser refuses no opset by its number, but it may misread operators newer than itself.
    if platform.opset and (opset := model.opset_imports.get("", 0)) > platform.opset:
        cause = f"The graph has opset {opset}; {platform.title} knows opsets up to {platform.opset}."
        blockers.append(Blocker("", cause, "`enginery build` converts it down.", "warning", "opset"))
    if model.functions and platform.at_least("9.0"):
        InlinePass(lambda function: function.name not in plugin_ops)(model)
    traced = TracedGraph(model, Sizes.of_bare_graph(model, batch), platform, options, precision, plugin_ops)
    return _gathered([*check_traced(traced), *blockers])


def check_traced(traced: TracedGraph) -> list[Blocker]:
    blockers = hardware_blockers(traced.platform, traced.options, traced.precision)
    if traced.platform.opset is not None:
        blockers += [blocker for rule in _RULES for blocker in resolve_name(rule)(traced)]
    return _gathered(blockers)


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
