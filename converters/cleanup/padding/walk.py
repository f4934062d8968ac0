"""This module takes each node behind a data-dependent size through the rule for its operator."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from converters.cleanup.padding import index_rules, layout_rules, masks, math_rules, nms
from converters.cleanup.padding.arithmetic import fold, follow_count, follow_sizes, sums_a_mask
from converters.cleanup.padding.padder import Padder, Shape
from converters.cleanup.padding.sizes import Size, bound
from converters.errors import Unsupported
from converters.graph.cutting import replace_node
from converters.graph.editing import constant_of, required, splice
from converters.graph.operators import BATCH_FIRST, BROADCASTING, NORMALIZING, QDQ, REDUCTIONS, UNARY, op
from converters.graph.structure import is_used, reads, sized_by, subgraph_of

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
        if op(node) not in RULES:
            raise Unsupported("has no rule for padded rows")
        if (shape := RULES[node.op_type](pad, node)) is not None:
            pad.record(node.outputs[0], shape)
            if any(map(is_used, node.outputs[1:])):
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
    replace_node(node, [_either(pad, node, *results) for results in zip(*branches, strict=True)])


def _inlined(pad: Padder, node: ir.Node, branch: str) -> list[ir.Value]:
    build = pad.build.at(node)
    start = list(build.graph).index(node)
    results = splice(build, subgraph_of(node, branch), [])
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
        axes = [axis for axis, (one, other) in enumerate(zip(shape, empty, strict=False)) if one != other]
        if len(shape) != len(empty) or len(axes) != 1 or empty[axes[0]] != 0:
            raise Unsupported("has branches of different shapes")
        counts = [pad.value(pad.shape(value)[axes[0]], row_wise=True) for value in (then, otherwise)]
        count = build.op("Where", build.op("Reshape", required(node), [1]), *counts)
        rows = shape[axes[0]]
        shape[axes[0]] = size = pad.select(node, count, bound(rows))
        if isinstance(rows, Size):
            pad.copies[size.count] = rows
        result = build.op("Identity", full)
    pad.record(result, shape)
    return result


RULES: dict[str, Rule] = {
    **dict.fromkeys(BROADCASTING | UNARY, math_rules.elementwise),
    **dict.fromkeys(BATCH_FIRST | {"Gemm"}, math_rules.row_by_row),
    **dict.fromkeys(NORMALIZING, math_rules.normalize),
    **dict.fromkeys(REDUCTIONS | {"ArgMax", "ArgMin"}, math_rules.reduce),
    **dict.fromkeys(QDQ, math_rules.first_shape),
    "NonZero": masks.non_zero,
    "Compress": masks.compress,
    "NonMaxSuppression": nms.non_max_suppression,
    "If": _branch,
    "TopK": math_rules.top_k,
    "CumSum": math_rules.cumulative_sum,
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
