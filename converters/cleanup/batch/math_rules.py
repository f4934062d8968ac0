"""These rules give a batch to the operators that compute."""

import math
import string

import numpy as np
import onnx_ir as ir

from converters.cleanup.batch.lifter import STACKED, Lifter, data_inputs
from converters.errors import Unsupported
from converters.graph.cutting import make_identity
from converters.graph.editing import constant_of, input_of, required
from converters.graph.operators import REDUCTIONS, axes_of
from converters.graph.shapes import Dims

_RECURRENT_BATCH_AXES = {0: 1, 4: 0, 5: 1, 6: 1}


def broadcast(lift: Lifter, node: ir.Node) -> int:
    """Element by element. The batch stays where it is if nothing is broadcast along that axis."""
    result = lift.shape(node.outputs[0])
    values = {index: value for index, value in enumerate(node.inputs) if value is not None}

    merged = [value for value in values.values() if lift.axes.get(value, STACKED) != STACKED]
    for place in (lift.axes[value] + len(result) - len(lift.shape(value)) for value in merged):
        if all(_fits(lift, value, result, place) for value in values.values()):
            for index in lift.batched(node):
                lift.convert(node, place - len(result) + len(lift.shape(values[index])), index)
            return place
    for index in lift.batched(node):
        lift.feed(node, index, lift.ranked(values[index], len(result)))
    return STACKED


def unary(lift: Lifter, node: ir.Node) -> int:
    """Element by element, with settings that all images share."""
    return lift.axes[required(node)]


def quantize(lift: Lifter, node: ir.Node) -> int:
    return unary(lift, node) if math.prod(lift.shape(node.inputs[1])) == 1 else along_axes(lift, node)


def batch_first(lift: Lifter, node: ir.Node) -> int:
    """Convolutions, pools and the like, for which axis 0 is a batch by definition."""
    return lift.convert(node, 0, *(at for at in data_inputs(node) if input_of(node, at) is not None))


def unpool(lift: Lifter, node: ir.Node) -> int:
    """Its indices count through the whole batch, as MaxPool's do."""
    form = lift.convert(node, 0, 0, 1)
    if (shape := input_of(node, 2)) is not None:
        build = lift.build
        batch = build.slice(build.op("Shape", required(node)), 0, 0, 1)
        rest = build.slice(shape, 0, 1, len(lift.shape(node.outputs[0])))
        node.replace_input_with(2, build.op("Concat", batch, rest, axis=0))
    return form


def attention(lift: Lifter, node: ir.Node) -> int:
    if (mask := input_of(node, 3)) in lift.axes:
        if len(lift.shape(mask)) != 4 or lift.shape(mask)[0] != lift.shape(required(node))[0]:
            raise Unsupported("has a mask with no batch axis of its own")
        lift.convert(node, 0, 3)
    return lift.convert(node, 0, 0, 1, 2)


def last_two_axes(lift: Lifter, node: ir.Node) -> int:
    data = required(node)
    return lift.axes[data] if lift.axes[data] < len(lift.shape(data)) - 2 else lift.convert(node, STACKED, 0)


def along_axes(lift: Lifter, node: ir.Node) -> int:
    """Reductions, normalisations, TopK and the like. The batch is stacked if it is on one of their axes."""
    shape, form = lift.shape(required(node)), lift.axes[required(node)]
    axes, reduces = axes_of(node, len(shape), lift.build.opset), node.op_type in REDUCTIONS
    if not axes:
        if node.op_type not in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"):
            raise Unsupported("reduces over no axis")
        make_identity(node)
        return form
    # On a true batch axis such an operator does nothing for one image, so its author meant it for several.
    if form in axes and shape[form] == 1:
        if not reduces or len(axes) < len(shape):
            raise Unsupported("works along the batch axis, so it mixes the images of a batch")
        lift.notes.append((node, "reduces over every axis, and now does so for each image on its own"))
    if form != STACKED and form not in axes:
        return form if node.attributes.get_int("keepdims", 1) else form - sum(axis < form for axis in axes)
    lift.convert(node, STACKED, 0)
    shifted = [axis + 1 for axis in axes]
    if node.op_type == "CumSum":
        lift.feed(node, 1, lift.build.constant(shifted[0]))
    elif reduces and lift.build.takes_axes_as_input(node.op_type):
        lift.feed(node, 1, shifted)
    else:
        node.attributes.add(ir.AttrInt64s("axes", shifted) if reduces else ir.AttrInt64("axis", shifted[0]))
    return STACKED


def matmul(lift: Lifter, node: ir.Node) -> int:
    left, right = required(node), required(node, 1)
    a, b, result = lift.shape(left), lift.shape(right), lift.shape(node.outputs[0])
    if right not in lift.axes and len(b) <= 2:
        return lift.axes[left] if lift.axes[left] != len(a) - 1 else lift.convert(node, STACKED, 0)
    if len(a) > 1 and len(b) > 1:
        sides = ((left, a), (right, b))
        places = {lift.axes[side] + len(result) - len(shape) for side, shape in sides if side in lift.axes}
        for place in range(len(result) - 2):
            if places == {place} and _fits(lift, left, result, place) and _fits(lift, right, result, place):
                return place
    a, b = (1,) * (len(a) == 1) + a, b + (1,) * (len(b) == 1)
    rank = max(len(a), len(b))
    operands = [
        (lift.stacked_as if value in lift.axes else lift.reshape)(value, (1,) * (rank - len(shape)) + shape)
        for value, shape in ((left, a), (right, b))
    ]
    return lift.replace(node, lift.build.op("MatMul", *operands))


def gemm(lift: Lifter, node: ir.Node) -> int:
    bias = input_of(node, 2)
    rows_differ = bias is not None and math.prod(lift.shape(bias)[:-1]) > 1
    if lift.batched(node) == [0] and not node.attributes.get_int("transA", 0) and not rows_differ:
        return lift.convert(node, 0, 0)
    build, dtype = lift.build, (required(node).dtype or ir.DataType.FLOAT).numpy()

    def side(index: int, flag: str) -> ir.Value:
        value = required(node, index)
        shape = lift.shape(value)
        value = lift.to(value, STACKED) if value in lift.axes else lift.reshape(value, [1, *shape])
        return build.op("Transpose", value, perm=[0, 2, 1]) if node.attributes.get_int(flag, 0) else value

    def scaled(value: ir.Value, factor: str) -> ir.Value:
        size = node.attributes.get_float(factor, 1.0)
        return value if size == 1 else build.op("Mul", value, np.array(size, dtype))

    result = scaled(build.op("MatMul", side(0, "transA"), side(1, "transB")), "alpha")
    if bias is not None:
        result = build.op("Add", result, scaled(lift.ranked(bias, 2) if bias in lift.axes else bias, "beta"))
    return lift.replace(node, result)


def einsum(lift: Lifter, node: ir.Node) -> int:
    equation = node.attributes["equation"].as_string().replace(" ", "")
    terms, arrow, result = equation.partition("->")
    if not arrow:
        once = sorted(c for c in terms if c.isalpha() and terms.count(c) == 1)
        result = "..." * ("..." in terms) + "".join(once)
    letter, batched = next(c for c in string.ascii_letters if c not in equation), lift.batched(node)
    terms = ",".join(letter * (index in batched) + term for index, term in enumerate(terms.split(",")))
    node.attributes.add(ir.AttrString("equation", f"{terms}->{letter}{result}"))
    return lift.convert(node, STACKED, *batched)


def recurrent(lift: Lifter, node: ir.Node) -> tuple[int, ...]:
    batch_first_layout = node.attributes.get_int("layout", 0)
    for index, axis in _RECURRENT_BATCH_AXES.items():
        if (value := input_of(node, index)) is None:
            continue
        if index > 4 and (state := constant_of(value)) is not None and not state.any():
            node.replace_input_with(index, None)
        else:
            lift.convert(node, 0 if batch_first_layout else axis, index)
    return (0, 0, 0) if batch_first_layout else (2, 1, 1)


def _fits(lift: Lifter, value: ir.Value, result: Dims, place: int) -> bool:
    """Whether an operand broadcasts as it did, once the batch is merged on this axis of the result."""
    axis = place - len(result) + len(lift.shape(value))
    if value in lift.axes:
        return axis >= 0 and lift.shape(value)[axis] == result[place]
    return axis < 0 or lift.shape(value)[axis] == 1
