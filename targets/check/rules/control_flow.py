"""These rules find loops and branches that TensorRT cannot size."""

from collections.abc import Iterator

import onnx_ir as ir

from converters.graph.editing import constant_of, input_of, required
from converters.graph.names import label
from converters.graph.structure import is_used, subgraph_of
from converters.heads.nms.suppression import is_nms_loop
from targets.check.blocker import Blocker
from targets.check.traced_graph import TracedGraph, fault
from targets.tracing.trace import SCAN_LENGTH, Shape

LOOP_FIX = (
    "Give the loop a trip count, or compute on the whole batch at once. A smaller image does not help. "
    "`enginery build` removes the per-image loops of a TensorFlow Object Detection SSD."
)


def control_flow(traced: TracedGraph) -> Iterator[Blocker]:
    for node in traced.nodes:
        if node.op_type == "Loop":
            yield from _loop(traced, node)
            yield from _ignored_condition(traced, node)
        elif node.op_type == "If" and "If" in traced.operators and constant_of(node.inputs[0]) is None:
            yield from _branches(traced, node)


def _differ(one: Shape | None, other: Shape | None) -> bool:
    if one is None or other is None:
        return False
    sizes = zip(one, other, strict=False)
    return len(one) != len(other) or any(None not in pair and pair[0] != pair[1] for pair in sizes)


def _loop(traced: TracedGraph, node: ir.Node) -> Iterator[Blocker]:
    found, body = traced.largest, subgraph_of(node)
    carried = len(node.inputs) - 2
    stacks = any(map(is_used, node.outputs[carried:]))
    count = found.trip_count(node)
    if stacks and count is None:
        cause = (
            f"This Loop has no trip count, so TensorRT gives its stacked outputs a length of {SCAN_LENGTH}, "
            "whatever the batch."
        )
        yield fault(node, "loop", cause, LOOP_FIX)
    elif stacks and count and count.from_data:
        yield fault(node, "loop", "This Loop's outputs have a length that depends on the data.", LOOP_FIX)
    for start, result in zip(node.inputs[2:], body.outputs[1:], strict=False):
        if _differ(first := found[start].shape, later := found[result].shape):
            change = f"from {list(first or ())} to {list(later or ())}"
            cause = f"A tensor that this Loop carries changes shape, {change}."
            yield fault(node, "loop", cause, "Carry a tensor of the final size, and write into it.")


def _ignored_condition(traced: TracedGraph, node: ir.Node) -> Iterator[Blocker]:
    """Before 8.0 the parser reads the condition that a Loop starts with, and never the body's."""
    found, platform, body = traced.largest, traced.platform, subgraph_of(node)
    again = body.outputs[0]
    while (copy := again.producer()) and copy.op_type == "Identity":
        again = required(copy)
    if platform.at_least("8.0") or input_of(node, 1) is None or again is body.inputs[1]:
        return
    cause, count = f"{platform.title} ignores the condition that ends this Loop", found.trip_count(node)
    if is_nms_loop(node):
        rounds = int(count.value.flat[0]) if count and count.value is not None else "all its"
        cause += f", so the model's NMS runs {rounds} rounds where a few would do. It is right, but slow."
        fix = "Use TensorRT 8, or an NMS plugin, which for a model's own NMS takes `detection:`."
        yield fault(node, "loop", cause, fix, "warning")
    elif found[again].from_data or (count is None and constant_of(again) is None):
        fix = "Use TensorRT 8, or export the model with a loop of a fixed count."
        yield fault(node, "loop", f"{cause}, so it would run on.", fix)


def _branches(traced: TracedGraph, node: ir.Node) -> Iterator[Blocker]:
    platform, fix = traced.platform, "Export the model with the branch that it will take."
    if not platform.at_least("8.0"):
        yield fault(node, "branch", f"{platform.title}'s If needs a constant condition.", fix)
        return
    pairs = zip(*(subgraph_of(node, name).outputs for name in ("then_branch", "else_branch")), strict=False)
    for one, other in ((traced.largest[a].shape, traced.largest[b].shape) for a, b in pairs):
        if one is None or other is None:
            continue
        if len(one) != len(other) or (_differ(one, other) and not platform.at_least("9.0")):
            cause = f"The branches of '{label(node)}' give different shapes, {list(one)} and {list(other)}."
            yield fault(node, "branch", cause, f"{fix} A Squeeze of a dynamic axis often leaves such an If.")
