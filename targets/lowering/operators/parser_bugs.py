"""These lowerings write valid nodes that a release's parser gets wrong with other operators.

Most of these would build without a word, and compute something else.
"""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, input_of, required, settings_of
from converters.graph.operators import axes_of
from converters.graph.shapes import fixed_sizes, rank_of
from targets.lowering.indices import INT32_MAX, INT32_MIN, product, reshaped, sizes_of
from targets.lowering.operators.padding import has_negative_constant
from targets.lowering.parser_bug import WRONG, ParserBug
from targets.lowering.rewrite import Results, Target, in_domain, keep_in_fp32, like, lowers


def _lacks_shape_range(target: Target, node: ir.Node) -> bool:
    return target.refuses_attribute(node) or (target.opset < 15 and bool(node.attributes))


@lowers("Shape", when=_lacks_shape_range, detail="Shape's start and end as a Slice")
def _shape_then_slice(build: Builder, node: ir.Node, *, start: int = 0, end: int = INT32_MAX) -> Results:
    return [build.slice(build.op("Shape", node.inputs[0]), 0, start, min(end, INT32_MAX))]


@lowers("TopK", when=Target.refuses_attribute, detail="TopK's smallest as the largest of -x")
def _largest_of_negatives(build: Builder, node: ir.Node, x: ir.Value, count: ir.Value) -> Results:
    values, indices = build.rebuilt(node, build.op("Neg", x), count, without="largest")
    return [build.op("Neg", values), indices]


NEGATIVE_INDEX = ParserBug(
    ("Gather",),
    has_negative_constant,
    f"does not count a negative index from the end, {WRONG}",
    "Gather counts from the start",
    before="8.2",
)


@NEGATIVE_INDEX
def _counted_from_the_start(
    build: Builder, node: ir.Node, x: ir.Value, indices: ir.Value, *, axis: int = 0
) -> Results:
    sizes, given = sizes_of(build, x), np.asarray(constant_of(indices), np.int64)
    if not sizes:
        return None
    size, wraps = sizes[axis], np.asarray(given < 0, np.int64)
    if isinstance(size, int):
        return build.rebuilt(node, x, given + wraps * size)
    return build.rebuilt(node, x, build.op("Add", given, build.op("Mul", wraps, size)))


def _flattens_at_an_edge(node: ir.Node) -> bool:
    rank, axis = rank_of(node.inputs[0]), node.attributes.get_int("axis", 1)
    return rank is not None and (axis == rank or (rank <= 2 and (rank, axis) not in ((2, 1), (2, -1))))


@ParserBug(
    ("Flatten",),
    _flattens_at_an_edge,
    "skips a vector or a matrix, and takes no axis after the last",
    "Flatten as Reshape",
    before="8.4",
    by_shape=True,
)
def _as_matrix(build: Builder, node: ir.Node, x: ir.Value, *, axis: int = 1) -> Results:
    sizes = sizes_of(build, x)
    return [reshaped(build, x, [product(build, sizes[:axis]), product(build, sizes[axis:])])]


def _slices_backwards(node: ir.Node) -> bool:
    """But for the reversal of a whole axis, which the parser knows by its bounds."""
    starts, ends, steps = (constant_of(input_of(node, index)) for index in (1, 2, 4))
    if steps is None:
        return False
    if starts is None or ends is None:
        return bool((steps < 0).any())
    is_reversal = (starts == -1) & (ends <= INT32_MIN) & (steps == -1)
    return bool(((steps < 0) & ~is_reversal).any())


NEGATIVE_STEP = ParserBug(
    ("Slice",),
    _slices_backwards,
    "can miscount a negative step",
    "Slice's negative step as a reversal",
    before="7.2",
)


@NEGATIVE_STEP
def _reversed_then_forwards(build: Builder, node: ir.Node) -> Results:
    """Place `i` of an axis is place `-1 - i` of its reversal, whichever end it is counted from."""
    steps = np.asarray(constant_of(node.inputs[4]))
    axes = np.arange(len(steps)) if node.inputs[3] is None else constant_of(node.inputs[3])
    if axes is None:
        return None
    back = steps < 0
    whole = [[each] * int(back.sum()) for each in (-1, INT32_MIN, -1)]
    turned = build.op("Slice", node.inputs[0], *whole[:2], axes[back].tolist(), whole[2])

    def mirrored(bound: ir.Value) -> ir.Value:
        if (fixed := constant_of(bound)) is not None:
            return build.constant(np.where(back, -1 - fixed, fixed).clip(INT32_MIN, INT32_MAX).tolist())
        wide = build.as_type(bound, ir.DataType.INT64)
        both = build.op("Concat", wide, build.op("Sub", [-1], wide), axis=0)
        return build.op("Gather", both, (np.arange(len(back)) + len(back) * back).tolist())

    bounds = (mirrored(required(node, index)) for index in (1, 2))
    return [build.op("Slice", turned, *bounds, axes.tolist(), np.abs(steps).tolist())]


def _has_no_bias(node: ir.Node) -> bool:
    return input_of(node, 2) is None and constant_of(node.inputs[1]) is not None


def _is_not_fully_connected(node: ir.Node) -> bool:
    """The parser makes that layer of any Gemm with constant weights, a flat bias or none, and no factors."""
    given, weights, bias = node.attributes, constant_of(node.inputs[1]), constant_of(input_of(node, 2))
    if weights is None or any(given.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        return False
    if bias is None or bias.ndim != 1:
        return _has_no_bias(node)
    return bool(given.get_int("transA")) or len(bias) != weights.shape[0 if given.get_int("transB") else 1]


@ParserBug(
    ("Gemm",),
    _is_not_fully_connected,
    "needs a bias for each output, and ignores `transA`",
    "Gemm with a bias for each output, and no transA",
    before="8.2",
    since="7.2",
)
@ParserBug(("Gemm",), _has_no_bias, "needs a bias", "Gemm with a bias of zeros", before="8.0")
def _fully_connected(build: Builder, node: ir.Node, x: ir.Value, weights: ir.Value) -> Results:
    matrix, bias = np.asarray(constant_of(weights)), input_of(node, 2)
    row = np.zeros(matrix.shape[0 if node.attributes.get_int("transB") else 1], matrix.dtype)
    given = row if bias is None else constant_of(bias)
    whole = row + given if given is not None and given.ndim == 1 else bias
    if node.attributes.get_int("transA"):
        x = build.op("Transpose", x, perm=[1, 0])
    return [build.op("Gemm", x, weights, whole, **settings_of(node, "transA"))]


def _multiplies_one_vector(node: ir.Node) -> bool:
    ranks = [rank_of(value) for value in node.inputs]
    return None not in ranks and ranks.count(1) == 1


@ParserBug(
    ("MatMul",),
    _multiplies_one_vector,
    "takes a vector for a matrix of one row",
    "MatMul's vector as a matrix",
    before="8.0",
    by_shape=True,
)
def _product_of_matrices(build: Builder, node: ir.Node, left: ir.Value, right: ir.Value) -> Results:
    rank = max(len(fixed_sizes(each)) for each in (left, right))
    if len(fixed_sizes(left)) == 1:
        left, added = build.along("Unsqueeze", left, [0]), rank - 2
    else:
        right, added = build.along("Unsqueeze", right, [1]), rank - 1
    return [build.along("Squeeze", build.op("MatMul", left, right), [added])]


def _keeps_signs(node: ir.Node) -> bool:
    source = required(node).producer()
    return node.attributes.get_int("p", 2) % 2 == 1 and not (source and source.op_type == "Abs")


@ParserBug(
    ("GlobalLpPool",), _keeps_signs, f"takes no absolute value, {WRONG}", "{op}'s absolute value written out"
)
def _of_magnitudes(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    return build.rebuilt(node, build.op("Abs", x))


@lowers("ReduceLogSumExp", when=in_domain(""), detail="ReduceLogSumExp less its largest value")
def _shifted_log_sum_exp(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    """The parser takes Exp of the values as they are, which overflows above 88."""
    axes, settings = node.inputs[1:], settings_of(node)
    if x.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return None
    largest = np.finfo(x.dtype.numpy()).max

    def peak(**changed: int) -> ir.Value:
        # Finite, since a row that is masked throughout would otherwise give NaN.
        found = build.op("ReduceMax", x, *axes, **settings | changed)
        return build.op("Clip", found, like(x, -largest), like(x, largest))

    powers = build.op("Exp", build.op("Sub", x, peak(keepdims=1)))
    return [build.op("Add", build.op("ReduceLogSum", powers, *axes, **settings), peak())]


@lowers("LogSoftmax", when=in_domain(""), detail="LogSoftmax less its largest value")
def _shifted_log_softmax(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    """The parser takes Log of Softmax, which is infinite wherever a probability rounds to zero."""
    axis, rank = node.attributes.get_int("axis", -1 if build.opset >= 13 else 1), len(fixed_sizes(x))
    if not rank and build.opset < 13 and axis != -1:
        return None
    axes = axes_of(node, rank, build.opset) if rank else [axis]
    shifted = build.op("Sub", x, build.along("ReduceMax", x, axes))
    total = build.along("ReduceSum", build.op("Exp", shifted), axes)
    return [keep_in_fp32(build.op("Sub", shifted, build.op("Log", total)))]
