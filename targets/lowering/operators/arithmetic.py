"""These lowerings spell out the comparisons, masks and integer arithmetic that older releases lack."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, input_of
from converters.graph.shapes import fixed_sizes, is_float
from targets.lowering.indices import INT32_MAX
from targets.lowering.rewrite import Condition, Results, Target, keep_in_fp32, like, lowers
from targets.tracing.annotation import traced_constant

T = ir.DataType
_INTEGERS = (T.INT32, T.INT64)
_SHUFFLES = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MOVERS = ("Concat", "Expand", "Gather", "GatherElements", "GatherND", "Slice", "Split", "Tile")


def _is_integer(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_integer()


def _may_be(node: ir.Node, index: int, *dtypes: ir.DataType) -> bool:
    """Spares tracing a graph whose types are already there to be read."""
    value = input_of(node, index)
    if value is None or ((source := value.producer()) and source.op_type in ("Conv", "Gemm")):
        return False
    return value.dtype in (None, *dtypes)


def _may_take(*dtypes: ir.DataType, index: int = 0) -> Condition:
    return lambda target, node: _may_be(node, index, *dtypes)


@lowers("Xor")
def _xor(build: Builder, node: ir.Node) -> Results:
    return [build.op("And", build.op("Or", *node.inputs), build.op("Not", build.op("And", *node.inputs)))]


@lowers("Sign")
@lowers("Sign", when=lambda target, node: _is_integer(node.inputs[0]), before="9.0")
def _sign(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    dtype = x.dtype or T.FLOAT
    above, below = (build.cast(build.op(test, x, like(x, 0)), dtype) for test in ("Greater", "Less"))
    return [build.op("Sub", above, below)]


@lowers("Round")
def _round(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    """Halves go to the even neighbour. Adding 0.5 first would itself round, just below a half."""
    half, below = like(x, 0.5), build.op("Floor", x)
    fraction, halved = build.op("Sub", x, below), build.op("Mul", below, half)
    is_odd = build.op("Greater", halved, build.op("Floor", halved))
    tie = build.op("And", build.op("Equal", fraction, half), is_odd)
    up = build.op("Or", build.op("Greater", fraction, half), tie)
    return [build.op("Where", up, build.op("Add", below, like(x, 1)), below)]


@lowers("IsNaN")
def _is_nan(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    return [build.op("Not", build.op("Equal", x, x))]


@lowers("IsInf")
def _is_inf(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    largest = np.finfo(like(x, 0).dtype).max
    sides = (("detect_positive", "Greater", largest), ("detect_negative", "Less", -largest))
    tests = [build.op(test, x, like(x, end)) for flag, test, end in sides if node.attributes.get_int(flag, 1)]
    return [build.op("Or", *tests)] if len(tests) == 2 else tests or None


def _mod_refused(target: Target, node: ir.Node) -> bool:
    return target.lacks(node) or (
        not node.attributes.get_int("fmod") and _may_be(node, 0, T.FLOAT, T.FLOAT16)
    )


@lowers("Mod", when=_mod_refused)
def _float_mod(build: Builder, node: ir.Node, x: ir.Value, divisor: ir.Value) -> Results:
    """By way of the quotient, as the parser's own `fmod` is."""
    if not is_float(x):
        return None
    quotient = build.op("Div", x, divisor)
    whole = build.op("Floor", quotient)
    if node.attributes.get_int("fmod"):
        whole = build.op("Where", build.op("Less", quotient, like(x, 0)), build.op("Ceil", quotient), whole)
    return [keep_in_fp32(build.op("Sub", x, build.op("Mul", whole, divisor)))]


@lowers("Mod")
def _mod(build: Builder, node: ir.Node, x: ir.Value, divisor: ir.Value) -> Results:
    """Div of integers rounds toward zero."""
    if not _is_integer(x):
        return None
    truncated = build.remainder(x, divisor)
    if node.attributes.get_int("fmod"):
        return [truncated]
    return [build.remainder(build.op("Add", truncated, divisor), divisor)]


@lowers("Trilu", before="8.6")
def _trilu(
    build: Builder, node: ir.Node, x: ir.Value, k: ir.Value | None = None, *, upper: int = 1
) -> Results:
    shape = build.op("Shape", x)
    rows, columns = (
        build.op("Range", 0, build.op("Gather", build.slice(shape, 0, -2, INT32_MAX), axis), 1)
        for axis in (0, 1)
    )
    diagonal = build.op("Sub", columns, build.along("Unsqueeze", rows, [1]))
    dropped = build.op("Less" if upper else "Greater", diagonal, k or 0)
    if x.dtype == T.BOOL:
        return [build.op("And", build.op("Not", dropped), x)]
    return [build.op("Where", dropped, like(x, 0), x)]


@lowers("OneHot")
def _one_hot(build: Builder, node: ir.Node, index: ir.Value, depth: ir.Value, values: ir.Value) -> Results:
    count, axis = constant_of(depth), node.attributes.get_int("axis", -1)
    if count is None or (axis >= 0 and index.shape is None):
        return None
    later = -axis - 1 if axis < 0 else len(fixed_sizes(index)) - axis
    classes = np.arange(int(count.flat[0])).reshape(-1, *[1] * later)
    spread = build.along("Unsqueeze", build.cast(index, T.INT64), [axis])
    hot = build.op("Or", *(build.op("Equal", spread, each) for each in (classes, classes - len(classes))))
    return [build.op("Where", hot, build.op("Gather", values, 1), build.op("Gather", values, 0))]


@lowers("Pow", when=_may_take(*_INTEGERS, index=1), before="10.8", detail="Pow's integer exponent as a float")
def _float_power(build: Builder, node: ir.Node, x: ir.Value, exponent: ir.Value) -> Results:
    if _is_integer(x) or not _is_integer(exponent):
        return None
    fixed = constant_of(exponent)
    return [build.op("Pow", x, build.cast(exponent, x.dtype or T.FLOAT) if fixed is None else like(x, fixed))]


@lowers("Pow", when=_may_take(*_INTEGERS), before="10.12", detail="Pow of integers by multiplication")
def _integer_power(build: Builder, node: ir.Node, x: ir.Value, exponent: ir.Value) -> Results:
    """By repeated squaring. Above the 63rd power only 0, 1 and -1 fit, whose sign the lowest bit decides."""
    fixed = constant_of(exponent)
    if not _is_integer(x) or x.dtype is None:
        return None
    if (fixed is None and not _is_integer(exponent)) or (
        fixed is not None and (fixed % 1 + (fixed < 0)).any()
    ):
        return None
    left, two = build.as_type(exponent, x.dtype), build.constant(like(x, 2))
    result, square, one = build.constant(like(x, 1)), x, like(x, 1)
    for _ in range(6 if fixed is None else max(int(fixed.max()).bit_length(), 1)):
        is_even = build.op("Equal", build.remainder(left, two), like(x, 0))
        result = build.op("Mul", result, build.op("Where", is_even, one, square))
        left, square = build.op("Div", left, two), build.op("Mul", square, square)
    if fixed is not None:
        return [result]
    vanishes = build.op(
        "And", build.op("Less", exponent, like(exponent, 0)), build.op("Greater", build.op("Abs", x), one)
    )
    is_zero = build.op(
        "And", build.op("Equal", x, like(x, 0)), build.op("Greater", exponent, like(exponent, 0))
    )
    return [build.op("Where", build.op("Or", vanishes, is_zero), like(x, 0), result)]


@lowers("Expm1")
def _exp_less_one(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    """tanh(x / 2) × (eˣ + 1) has no difference of close numbers."""
    ratio = build.op("Tanh", build.op("Mul", x, like(x, 0.5)))
    return [build.op("Mul", ratio, build.op("Add", build.op("Exp", x), like(x, 1)))]


@lowers("Log1p")
def _log_of_one_plus(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    """Near zero, where 1 + x would round, it is the series of 2 atanh(x / (2 + x))."""
    ratio = build.op("Div", x, build.op("Add", x, like(x, 2)))
    square, series = build.op("Mul", ratio, ratio), build.constant(like(x, 2 / 9))
    for power in (7, 5, 3, 1):
        series = build.op("Add", build.op("Mul", series, square), like(x, 2 / power))
    is_small = build.op("Less", build.op("Abs", x), like(x, 0.25))
    plain = build.op("Log", build.op("Add", x, like(x, 1)))
    return [build.op("Where", is_small, build.op("Mul", series, ratio), plain)]


def _bounds_integers(target: Target, node: ir.Node) -> bool:
    return (node.op_type == "Relu" or target.opset < 12) and _may_be(node, 0, T.INT32, T.INT64)


@lowers("Clip", "Max", "Min", "Relu", when=_bounds_integers, detail="{op} of integers as Where")
def _integer_bounds(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    """Opset 11 defines Max, Min and Clip on floats alone, and TensorRT's Relu takes no int32."""
    if not _is_integer(x):
        return None
    if node.op_type == "Relu":
        return [build.op("Where", build.op("Less", x, like(x, 0)), like(x, 0), x)]
    test = "Less" if node.op_type == "Max" else "Greater"
    tests = ["Less", "Greater"] if node.op_type == "Clip" else [test] * len(node.inputs)
    result = build.op("Identity", x)
    for test, bound in zip(tests, node.inputs[1:], strict=False):
        if bound is not None:
            result = build.op("Where", build.op(test, result, bound), bound, result)
    return [result]


@lowers("Abs", "Neg", when=_may_take(*_INTEGERS), before="8.0", detail="{op} of integers by subtraction")
def _integer_sign_change(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    if not _is_integer(x):
        return None
    negated = build.op("Sub", like(x, 0), x)
    return [negated if node.op_type == "Neg" else build.op("Max", x, negated)]


def _moves_booleans(target: Target, node: ir.Node) -> bool:
    is_refused = any("BOOL" in each.refuses for each in target.restrictions(node))
    return is_refused and _may_be(node, int(node.op_type == "Where"), T.BOOL)


@lowers(
    *_MOVERS,
    "DepthToSpace",
    "SpaceToDepth",
    "ReduceMax",
    "ReduceMin",
    "Equal",
    "Where",
    when=_moves_booleans,
    detail="{op} of booleans through int32",
)
def _through_integers(build: Builder, node: ir.Node) -> Results:
    """Older parsers move no booleans about, so they travel as int32."""
    if (data := node.inputs[-1 if node.op_type == "Where" else 0]) is None or data.dtype != T.BOOL:
        return None
    inputs = list(node.inputs)
    for index, value in enumerate(node.inputs):
        if value and value.dtype == T.BOOL and (index or node.op_type != "Where"):
            inputs[index] = build.cast(value, T.INT32)
    results = build.rebuilt(node, *inputs)
    return results if node.op_type == "Equal" else [build.cast(result, T.BOOL) for result in results]


@lowers(*_SHUFFLES, when=_may_take(T.BOOL), before="10.0", detail="{op} of booleans through int32")
def _shuffled_as_integers(build: Builder, node: ir.Node, mask: ir.Value) -> Results:
    """TensorRT 8.5 has no kernel for a shuffle of booleans that it cannot fuse with its neighbours."""
    if mask.dtype != T.BOOL or constant_of(mask) is not None:
        return None
    (moved,) = build.rebuilt(node, build.cast(mask, T.INT32), *node.inputs[1:])
    return [build.op("Greater", moved, np.int32(0))]


def _whole_number(value: ir.Value) -> ir.Value | int | None:
    if (fixed := constant_of(value)) is not None:
        return int(fixed.item()) if fixed.item() % 1 == 0 else None
    source = value.producer()
    return source.inputs[0] if source and source.op_type == "Cast" and _is_integer(source.inputs[0]) else None


def _may_size_by_floats(target: Target, node: ir.Node) -> bool:
    is_size = node.op_type == "Range" or node.attributes.get_int("to") in (T.INT32, T.INT64)
    return is_size and _may_be(node, 0, T.FLOAT, T.FLOAT16)


@lowers("Range", when=_may_size_by_floats, before="8.4", detail="Range of floats as one of integers")
def _integer_range(build: Builder, node: ir.Node) -> Results:
    """A grid of floats up to a size, as detectors and rotary embeddings make."""
    bounds, dtype = [_whole_number(value) for value in filter(None, node.inputs)], node.outputs[0].dtype
    if dtype is None or dtype.is_integer() or any(bound is None for bound in bounds):
        return None
    wide = [build.cast(each, T.INT64) if isinstance(each, ir.Value) else each for each in bounds]
    return [build.cast(build.op("Range", *wide), dtype)]


@lowers("Cast", when=_may_size_by_floats, before="8.4", detail="a size computed in floats as a constant")
def _settled_size(build: Builder, node: ir.Node) -> Results:
    """Such as a fixed height, scaled in floats, that only a dynamic batch kept from being folded."""
    fixed = traced_constant(node.outputs[0])
    if fixed is None or _is_integer(node.inputs[0]) or node.outputs[0].is_graph_output():
        return None
    return [build.constant(fixed)]
