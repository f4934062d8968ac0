"""These rules find valid nodes that a release's parser gets wrong, where no row of the catalogue can."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnx_ir.serde import deserialize_attribute

from converters.graph.editing import constant_of, input_of, required
from converters.graph.operators import REDUCTIONS
from converters.graph.shapes import fixed_sizes
from targets.check.blocker import Blocker
from targets.check.traced_graph import TracedGraph, fault
from targets.lowering.operators.attributes import has_no_axes, squeezes_all
from targets.lowering.operators.parser_bugs import NEGATIVE_INDEX, NEGATIVE_STEP
from targets.lowering.parser_bug import FIX_SIZES, LOWERED, WRONG, ParserBug
from targets.lowering.table import PARSER_BUGS

_NAME_AXES = "Name its axes in the model: in PyTorch, `squeeze(dim)`."
_NEWEST_OPSET = 24
"""Of any release in the catalogue."""


def _names_axes_by_input(node: ir.Node) -> bool:
    if has_no_axes(node):
        return bool(node.attributes.get_int("noop_with_empty_axes"))
    return input_of(node, 1) is not None


def _splits_unevenly(node: ir.Node) -> bool:
    sizes = fixed_sizes(required(node)) if "num_outputs" in node.attributes else []
    return bool(sizes) and (sizes[node.attributes.get_int("axis", 0)] or 0) % len(node.outputs) > 0


def _squeezes_all_of_dynamic(node: ir.Node) -> bool:
    shape = required(node).shape
    return squeezes_all(node) and shape is not None and not shape.is_static()


def _is_linear_and_asymmetric(node: ir.Node) -> bool:
    modes = [node.attributes.get_string(name) for name in ("mode", "coordinate_transformation_mode")]
    return modes == ["linear", "asymmetric"]


# A lowering that is wider, or the step down to an older opset, removes these.
_OTHERS = (
    ParserBug(
        REDUCTIONS - {"ReduceSum", "ReduceLogSum"},
        _names_axes_by_input,
        f"reduces every axis unless an attribute names some, {WRONG}",
        before="10.0",
    ),
    ParserBug(("Split",), _splits_unevenly, f"makes equal parts of an uneven size, {WRONG}", before="10.0"),
    ParserBug(("Squeeze",), squeezes_all, "needs its axes", before="7.2"),
    ParserBug(
        ("Squeeze",), _squeezes_all_of_dynamic, "needs its axes where a size is dynamic", fix=_NAME_AXES
    ),
    ParserBug(
        ("Resize",),
        _is_linear_and_asymmetric,
        f"aligns the corners in place of linear with asymmetric, {WRONG}",
        before="8.0",
        since="7.1",
        fix=FIX_SIZES,
    ),
)


def parser_bugs(traced: TracedGraph) -> Iterator[Blocker]:
    for node in traced.nodes:
        for each in (*PARSER_BUGS, *_OTHERS):
            if node.op_type in traced.operators and each.is_certain(traced.platform, node):
                cause = f"{traced.title}'s {node.op_type} {each.cause}."
                yield fault(node, "misread", cause, each.fix)


def traced_parser_bugs(traced: TracedGraph) -> Iterator[Blocker]:
    """Those that show only in traced values and shapes, or in the graph's opset."""
    platform, traces = traced.platform, (traced.smallest, traced.largest)

    def is_computed_negative(node: ir.Node, index: int) -> bool:
        values = (each.input(node, index).value for each in traces)
        is_negative = any(value is not None and (value < 0).any() for value in values)
        return is_negative and constant_of(input_of(node, index)) is None

    for node in traced.nodes:
        if NEGATIVE_INDEX.concerns(platform, node) and is_computed_negative(node, 1):
            yield fault(node, "misread", f"{platform.title}'s Gather {NEGATIVE_INDEX.cause}.", LOWERED)
        elif NEGATIVE_STEP.concerns(platform, node) and (
            is_computed_negative(node, 4) or traced.largest.input(node, 4).from_data
        ):
            cause = f"{platform.title}'s Slice {NEGATIVE_STEP.cause}, and this step is computed."
            yield fault(node, "misread", cause, "Give it a fixed step, or use TensorRT 7.2 or later.")
        elif node.op_type in ("Softmax", "LogSoftmax") and not platform.at_least("8.0"):
            rank, axis = len(traced.largest.input(node, 0).shape or ()), node.attributes.get_int("axis")
            is_last = axis in (-1, rank - 1) or (axis is None and rank == 2)
            if traced.model.opset_imports[""] >= 13 and not is_last:
                cause = f"{platform.title}'s {node.op_type} spans every axis from `axis` on, {WRONG}."
                yield fault(node, "misread", cause, LOWERED)


def unknown_attributes(traced: TracedGraph) -> Iterator[Blocker]:
    """No parser refuses an attribute that it has never heard of. Lowering removes all that it can."""
    if (traced.platform.opset or 0) > _NEWEST_OPSET:
        return
    for node in traced.nodes:
        is_native = not node.domain and node.op_type in traced.operators.native
        if not is_native or not onnx.defs.has(node.op_type, _NEWEST_OPSET):
            continue
        known = onnx.defs.get_schema(node.op_type, _NEWEST_OPSET).attributes
        for name, now in onnx.defs.get_schema(node.op_type).attributes.items():
            given = node.attributes.get(name)
            if given is None or name in known:
                continue
            if not now.default_value.type or given.value != deserialize_attribute(now.default_value).value:
                cause = f"{traced.title}'s {node.op_type} is older than its `{name}`, {WRONG}."
                yield fault(node, "misread", cause, "Export the model at an earlier opset.")
