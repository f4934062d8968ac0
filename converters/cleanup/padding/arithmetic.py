"""This module follows sizes from Shape, or from a mask's sum, to the nodes that take them as a size again."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.padder import Padder
from converters.cleanup.padding.sizes import Size, Unrelated, combine, product
from converters.graph.editing import constant_of, replace_value, required
from converters.graph.operators import REDUCTIONS, SHAPE_ONLY

_MOST_NUMBERS = 64
_EACH: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Min": lambda *values: reduce(np.minimum, values),
    "Max": lambda *values: reduce(np.maximum, values),
    "Relu": partial(np.maximum, 0),
    "Clip": np.clip,
    "Cast": np.asarray,
    "Identity": np.asarray,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Where": np.where,
}
_REDUCERS = {"Sum": np.add, "Prod": np.multiply, "Min": np.minimum, "Max": np.maximum}
_MOVES = {"Gather", "Slice", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Flatten", "Concat"}


def sums_a_mask(node: ir.Node) -> bool:
    cast = required(node).producer() if node.op_type == "ReduceSum" else None
    while cast is not None and cast.op_type == "Cast":
        if required(cast).dtype == ir.DataType.BOOL:
            return True
        cast = required(cast).producer()
    return False


def follow_count(pad: Padder, node: ir.Node) -> None:
    """The sum of a mask is at most the mask's size."""
    result = pad.example(node.outputs[0])
    if result.size == 1:
        total = pad.build.op("Reshape", pad.build.rebuilt(node)[0], [1])
        size = pad.select(node, total, pad.example(required(node)).size)
        _settle(pad, node, np.full(result.shape, size, object), result.dtype)


def follow_sizes(pad: Padder, node: ir.Node) -> bool:
    """Replaces a node whose result is known for every count, and says whether it did."""
    if node.op_type in SHAPE_ONLY:
        shape = pad.shape(required(node))
        part = shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
        _settle(pad, node, np.array(part if node.op_type == "Shape" else product(shape), object), np.int64)
        return True
    operands = [pad.known(value) for value in node.inputs if value is not None]
    arrays = [array for array in operands if array is not None and array.size <= _MOST_NUMBERS]
    if node.domain or len(arrays) < len(operands) or not any(value in pad.numbers for value in node.inputs):
        return False
    try:
        numbers = _computed(pad, node, arrays)
    except Unrelated:
        return False
    if numbers is not None:
        _settle(pad, node, numbers, pad.example(node.outputs[0]).dtype)
    return numbers is not None


def _computed(pad: Padder, node: ir.Node, arrays: list[np.ndarray]) -> np.ndarray | None:
    if node.op_type in _EACH and (node.op_type != "Clip" or len(arrays) == 3):
        dtype = pad.example(node.outputs[0]).dtype

        def typed(*tables: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                return np.asarray(_EACH[node.op_type](*tables)).astype(dtype)

        return np.asarray(np.frompyfunc(partial(combine, typed), len(arrays), 1)(*arrays), object)
    reducer = _REDUCERS.get(node.op_type.removeprefix("Reduce"))
    if node.op_type in REDUCTIONS and reducer and (result := pad.example(node.outputs[0])).size == 1:
        total = reduce(partial(combine, reducer), arrays[0].flat)
        return np.full(result.shape, total, object)
    if node.op_type == "Concat":
        return np.concatenate(arrays, node.attributes["axis"].as_int(), dtype=object)
    if node.op_type in _MOVES and not any(value in pad.numbers for value in node.inputs[1:]):
        places = np.arange(arrays[0].size).reshape(arrays[0].shape)
        moved = pad.example(pad.build.rebuilt(node, places, *node.inputs[1:])[0])
        return np.asarray(arrays[0].ravel()[moved], object)
    return None


def _settle(pad: Padder, node: ir.Node, numbers: np.ndarray, dtype: np.typing.DTypeLike) -> None:
    """The tensor is built from the counts anew, so that the batch pass meets no reduction over a shape."""
    build = pad.build
    if not any(isinstance(number, Size) for number in numbers.flat):
        replace_value(node.outputs[0], build.constant(numbers.astype(dtype)))
        return
    kind = ir.DataType.from_numpy(np.dtype(dtype))
    parts = [build.cast(pad.value(number, row_wise=True), kind) for number in numbers.flat]
    joined = build.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
    result = build.op("Reshape", joined, np.array(numbers.shape, np.int64))
    replace_value(node.outputs[0], result)
    pad.numbers[result] = numbers


def fold(pad: Padder, node: ir.Node) -> None:
    """What follows from sizes that turned out to be fixed is a constant."""
    if node.inputs and all(value is None or constant_of(value) is not None for value in node.inputs):
        for value in node.outputs:
            if value not in pad.shapes and pad.example(value).size <= _MOST_NUMBERS:
                replace_value(value, pad.build.constant(pad.example(value)))
