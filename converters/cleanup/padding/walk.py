"""Takes each node behind a data-dependent size through the rule for its operator."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from converters.cleanup.batch import math_rules as batch_rules
from converters.cleanup.batch.lift import RULES as BATCH_RULES
from converters.cleanup.padding import index_rules, layout_rules, masks, math_rules, nms
from converters.cleanup.padding.arithmetic import fold, follow_count, follow_sizes, sums_a_mask
from converters.cleanup.padding.padder import Padder, Shape
from converters.cleanup.padding.sizes import Size, room
from converters.errors import Unsupported
from converters.graph.cutting import remove_node
from converters.graph.editing import constant_of, required, splice
from converters.graph.structure import reads, sized_by

Rule = Callable[[Padder, ir.Node], Shape | None]


def walk(pad: Padder, nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        pad.build = pad.build.at(node)
        try:
            _take(pad, node)
        except Unsupported as reason:
            if reason.node is None:  # else a node inside this one's branch
                reason.node = node
            raise


def _take(pad: Padder, node: ir.Node) -> None:
    if follow_sizes(pad, node):
        return
    computed = {value for value in reads(node) if constant_of(value) is None}
    counts = sums_a_mask(node)
    decided = node.op_type == "If" and pad.known(required(node)) is not None
    if decided or sized_by(node, computed) or not computed.isdisjoint(pad.shapes):
        if node.domain or node.op_type not in RULES:
            raise Unsupported("has no rule for padded rows")
        if (shape := RULES[node.op_type](pad, node)) is not None:
            pad.record(node.outputs[0], shape)
            if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
                raise Unsupported("has a further output with no rule for padded rows")
    if counts:
        follow_count(pad, node)
    elif node.graph is not None:
        fold(pad, node)


def _branch(pad: Padder, node: ir.Node) -> None:
    """Such as torchvision's `if boxes.numel() == 0: return empty`. Both branches are computed."""
    test = constant_of(required(node))
    sides = ("then", "else") if test is None else ("then" if test.item() else "else",)
    branches = [_inlined(pad, node, f"{side}_branch") for side in sides]
    pad.build = pad.build.at(node)
    merged = [_either(pad, node, *results) for results in zip(*branches, strict=True)]
    pad.replace(node, *merged)
    remove_node(node)


def _inlined(pad: Padder, node: ir.Node, branch: str) -> list[ir.Value]:
    build = pad.build.at(node)
    start = list(build.graph).index(node)
    results = splice(build, node.attributes[branch].as_graph(), [])
    # It follows each result through the replacements that the rules make.
    holders = [build.node("Identity", value) for value in results]
    nodes = list(build.graph)
    walk(pad, nodes[start : nodes.index(node) - len(holders)])
    return [required(holder) for holder in holders]


def _either(pad: Padder, node: ir.Node, then: ir.Value, otherwise: ir.Value | None = None) -> ir.Value:
    build, shape = pad.build, pad.shape(then)
    if otherwise is None:
        result = build.op("Identity", then)
    elif shape == pad.shape(otherwise):
        result = build.op("Where", build.op("Squeeze", required(node)), then, otherwise)
    else:
        full = then if pad.example(then).size else otherwise
        shape, empty = pad.shape(full), pad.shape(otherwise if full is then else then)
        pairs = list(zip(shape, empty, strict=False))
        axes = [axis for axis, (one, other) in enumerate(pairs) if one != other]
        if len(shape) != len(empty) or len(axes) != 1 or empty[axes[0]] != 0:
            raise Unsupported("has branches of different shapes")
        counts = [pad.value(pad.shape(value)[axes[0]], row_wise=True) for value in (then, otherwise)]
        count = build.op("Where", build.op("Reshape", required(node), [1]), *counts)
        rows = shape[axes[0]]
        shape[axes[0]] = size = pad.select(node, count, room(rows))
        if isinstance(rows, Size):
            pad.copies[size.count] = rows
        result = build.op("Identity", full)
    pad.record(result, shape)
    return result


_ALIKE: dict[object, Rule] = {
    batch_rules.broadcast: math_rules.elementwise,
    batch_rules.pointwise: math_rules.elementwise,
    batch_rules.batch_first: math_rules.row_by_row,
    batch_rules.on_axis: math_rules.on_axis,
    batch_rules.reduce: math_rules.reduce,
    batch_rules.quantize: math_rules.quantize,
}
RULES: dict[str, Rule] = {
    op_type: _ALIKE[rule] for op_type, rule in BATCH_RULES.items() if rule in _ALIKE
} | {
    "NonZero": masks.non_zero,
    "Compress": masks.compress,
    "NonMaxSuppression": nms.non_max_suppression,
    "If": _branch,
    "TopK": math_rules.top_k,
    "ArgMax": math_rules.reduce,
    "ArgMin": math_rules.reduce,
    "CumSum": math_rules.cumulative_sum,
    "Gemm": math_rules.row_by_row,
    "MatMul": math_rules.matmul,
    "Transpose": layout_rules.transpose,
    "Squeeze": layout_rules.squeeze,
    "Unsqueeze": layout_rules.unsqueeze,
    "Flatten": layout_rules.flatten,
    "Reshape": layout_rules.reshape,
    "Expand": layout_rules.expand,
    "ConstantOfShape": layout_rules.filled,
    "Range": layout_rules.range_,
    "Tile": layout_rules.tile,
    "Split": layout_rules.split,
    "Slice": layout_rules.slice_,
    "Concat": layout_rules.concat,
    "Pad": layout_rules.pad_,
    "Gather": index_rules.gather,
    "GatherElements": index_rules.gather,
    "GatherND": index_rules.gather_nd,
    "ScatterND": index_rules.scatter_nd,
}
