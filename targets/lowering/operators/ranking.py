"""These lowerings write the kinds of TopK and ArgMax that a release lacks, and what is made of them."""

import math

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, input_of, integers, required, settings_of
from converters.graph.operators import axes_of, op
from converters.graph.shapes import fixed_sizes, is_float
from converters.heads.nms.rules import TOPK_LIMIT
from targets.lowering.indices import INT32_MAX, counting, sizes_of
from targets.lowering.operators.scatters import MOST_COMPARISONS
from targets.lowering.rewrite import Results, Target, keep_in_fp32, like, lowers
from targets.tracing.annotation import traced, traced_constant, traced_shapes

T = ir.DataType
_MOST_PARTS = 8


def _reach(reader: ir.Node, value: ir.Value, axis: int, rank: int) -> int | None:
    """How many places along the axis this node needs of a sorted tensor. None if it may need all."""
    if reader.inputs[0] is not value or value in reader.inputs[1:]:
        return None
    if op(reader) == "Gather" and reader.attributes.get_int("axis", 0) % rank == axis:
        places = traced_constant(reader.inputs[1])
        return None if places is None or (places < 0).any() else int(places.max(initial=0)) + 1
    if op(reader) != "Slice":
        return None
    starts, ends, axes, steps = (integers(reader, "", index) for index in range(1, 5))
    if not starts or not ends or (input_of(reader, 3) and not axes) or (input_of(reader, 4) and not steps):
        return None
    for place, named in enumerate(axes or range(len(starts))):
        if (
            named % rank == axis
            and min(starts[place], ends[place] - 1) >= 0
            and (not steps or steps[place] > 0)
        ):
            return ends[place]
    return None


def _may_keep_too_many(target: Target, node: ir.Node) -> bool:
    count = constant_of(input_of(node, 1))
    return count is None or count.item() > TOPK_LIMIT


@lowers("TopK", when=_may_keep_too_many, detail="TopK of only as many as the model reads")
def _shortened(build: Builder, node: ir.Node, x: ir.Value, count: ir.Value) -> Results:
    """PyTorch writes `x.sort()` as a TopK of everything, even where a slice of it follows."""
    rank, counts = len(fixed_sizes(x)), [known.value for known in traced(count)]
    if (
        not rank
        or any(value.is_graph_output() for value in node.outputs)
        or not node.attributes.get_int("sorted", 1)
    ):
        return None
    axis = node.attributes.get_int("axis", -1) % rank
    reaches = [_reach(reader, value, axis, rank) for value in node.outputs for reader in value.consumers()]
    most = max(reach or INT32_MAX for reach in reaches)
    if not counts or any(each is None or each.item() < most for each in counts):
        return None
    if traced_constant(count) is not None and counts[0] is not None and counts[0].item() == most:
        return None
    results = build.rebuilt(node, x, [most])
    for result in results:
        result.shape = ir.Shape([most if at == axis else size for at, size in enumerate(fixed_sizes(x))])
    return results


@lowers("TopK", when=_may_keep_too_many, detail="a long TopK as several, each of what the last one left")
def _in_parts(build: Builder, node: ir.Node, x: ir.Value, count: ir.Value, *, axis: int = -1) -> Results:
    total = 0 if (given := traced_constant(count)) is None else int(given.item())
    if not TOPK_LIMIT < total <= _MOST_PARTS * TOPK_LIMIT or not is_float(x):
        return None
    # What has been taken must rank below all else, so -inf is kept for it.
    keys = x if node.attributes.get_int("largest", 1) else build.op("Neg", x)
    keys, parts = keep_in_fp32(build.op("Max", keys, np.finfo(like(x, 0).dtype).min)), []
    for done in range(0, total, TOPK_LIMIT):
        values, taken = build.node(
            "TopK", keys, [min(TOPK_LIMIT, total - done)], outputs=2, axis=axis
        ).outputs
        keep_in_fp32(values)
        spent = build.op("Expand", like(x, -np.inf), build.op("Shape", taken))
        keys = keep_in_fp32(build.op("ScatterElements", keys, taken, spent, axis=axis))
        parts.append(taken)
    indices = build.op("Concat", *parts, axis=axis)
    return [build.op("GatherElements", x, indices, axis=axis), indices]


def _may_rank_integers(target: Target, node: ir.Node) -> bool:
    is_refused = any("INT32" in each.refuses for each in target.restrictions(node))
    return is_refused and required(node).dtype in (None, T.INT32, T.INT64)


@lowers("TopK", when=_may_rank_integers, detail="TopK of integers as one of their ranks")
def _by_rank(build: Builder, node: ir.Node, x: ir.Value, count: ir.Value, *, axis: int = -1) -> Results:
    """Floats would not tell large integers apart. An element's rank is the number that come before it."""
    sizes, shapes = sizes_of(build, x), traced_shapes(x)
    if is_float(x) or not sizes or not shapes:
        return None
    axis %= len(sizes)
    if max(math.prod(shape) * shape[axis] for shape in shapes) > MOST_COMPARISONS:
        return None
    own, rival = build.along("Unsqueeze", x, [axis + 1]), build.along("Unsqueeze", x, [axis])
    later = len(sizes) - 1 - axis
    is_earlier = build.op(
        "Less", counting(build, sizes[axis], later), counting(build, sizes[axis], later + 1)
    )
    wins = build.op("Greater" if node.attributes.get_int("largest", 1) else "Less", rival, own)
    is_before = build.op("Or", wins, build.op("And", build.op("Equal", rival, own), is_earlier))
    keys = build.along("ReduceSum", build.op("Where", is_before, -1.0, 0.0), [axis + 1], keepdims=0)
    ranks, indices = build.node("TopK", keep_in_fp32(keys), count, outputs=2, axis=axis).outputs
    keep_in_fp32(ranks)
    return [build.op("GatherElements", x, indices, axis=axis), indices]


@lowers("ArgMax", "ArgMin", when=_may_rank_integers, detail="{op} of integers by comparison")
def _by_comparison(
    build: Builder, node: ir.Node, x: ir.Value, *, axis: int = 0, keepdims: int = 1
) -> Results:
    if is_float(x) or not (sizes := sizes_of(build, x)):
        return None
    axis %= len(sizes)
    is_best = build.op("Equal", x, build.along(node.op_type.replace("Arg", "Reduce"), x, [axis]))
    pick, loser = (
        ("ReduceMax", -1) if node.attributes.get_int("select_last_index") else ("ReduceMin", INT32_MAX)
    )
    places = build.op("Where", is_best, counting(build, sizes[axis], len(sizes) - 1 - axis), loser)
    return [build.along(pick, places, [axis], keepdims=keepdims)]


@lowers(
    "ArgMax", "ArgMin", when=Target.refuses_attribute, detail="{op}'s last index as the first from the end"
)
def _from_the_end(build: Builder, node: ir.Node, x: ir.Value, *, axis: int = 0) -> Results:
    if not (sizes := sizes_of(build, x)):
        return None
    last = build.op("Sub", sizes[axis], 1)
    backwards = build.op("Gather", x, build.op("Sub", last, counting(build, sizes[axis])), axis=axis)
    return [
        build.op("Sub", last, build.op(node.op_type, backwards, **settings_of(node, "select_last_index")))
    ]


@lowers("Hardmax")
def _hardmax(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    if not (sizes := sizes_of(build, x)) or x.dtype is None:
        return None
    axis, *merged = axes_of(node, len(sizes), build.opset)
    if merged:
        flat = build.op("Hardmax", build.op("Flatten", x, axis=axis), axis=1)
        return [build.op("Reshape", flat, build.op("Shape", x))]
    places = counting(build, sizes[axis], len(sizes) - 1 - axis)
    return [build.cast(build.op("Equal", build.op("ArgMax", x, axis=axis), places), x.dtype)]


@lowers("Multinomial")
def _drawn(
    build: Builder, node: ir.Node, logits: ir.Value, *, sample_size: int = 1, dtype: int = T.INT32
) -> Results:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    rows = build.op(
        "Tile", build.along("Unsqueeze", build.as_type(logits, T.FLOAT), [1]), [1, sample_size, 1]
    )
    uniform = build.op("RandomUniformLike", rows, **settings_of(node, "sample_size", "dtype"))
    noise = keep_in_fp32(build.op("Log", build.op("Neg", build.op("Log", uniform))))
    return [build.cast(build.op("ArgMax", build.op("Sub", rows, noise), axis=2, keepdims=0), T(dtype))]
