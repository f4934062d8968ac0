"""These rules pad the operators that move values around.

A rule edits its node and returns the shape of its outputs, or records them itself and returns None.
"""

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.padder import INT64, Padder, Shape
from converters.cleanup.padding.sizes import Dim, Size, added, bound, broadcast, combine, common, product
from converters.errors import Unsupported
from converters.graph.editing import constant_of, fixed_integers, input_of, required

_MIXES = "mixes real rows with the padding"


def transpose(pad: Padder, node: ir.Node) -> Shape:
    shape = pad.shape(required(node))
    return [shape[axis] for axis in node.attributes.get_ints("perm") or reversed(range(len(shape)))]


def squeeze(pad: Padder, node: ir.Node) -> Shape:
    shape = pad.shape(required(node))
    axes = [axis % len(shape) for axis in fixed_integers(node, "axes", 1)]
    if not axes or any(shape[axis] != 1 for axis in axes):
        raise Unsupported("drops the axis of the rows when there is just one")
    return [dim for axis, dim in enumerate(shape) if axis not in axes]


def unsqueeze(pad: Padder, node: ir.Node) -> Shape:
    shape, axes = pad.shape(required(node)), fixed_integers(node, "axes", 1)
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return shape


def flatten(pad: Padder, node: ir.Node) -> Shape:
    shape, axis = pad.shape(required(node)), node.attributes.get_int("axis", 1)
    return _same_order(shape, [product(shape[:axis]), product(shape[axis:])])


def reshape(pad: Padder, node: ir.Node) -> Shape:
    shape = pad.shape(required(node))
    target = [shape[axis] if dim == 0 else dim for axis, dim in enumerate(pad.sizes(node, 1))]
    if -1 in target:
        whole, rest = product(shape), product(dim for dim in target if dim != -1)
        if isinstance(rest, Size):  # with no rows any size would do, so the largest count decides
            whole, rest = bound(whole), bound(rest)
        target[target.index(-1)] = combine(np.floor_divide, whole, rest)
    pad.feed(node, 1, target)
    return _same_order(shape, target)


def _same_order(shape: Shape, target: Shape) -> Shape:
    """The padding stays behind the real rows if as many values come before their axis as did."""
    ends = [[axis for axis, dim in enumerate(dims) if isinstance(dim, Size)] for dims in (shape, target)]
    if list(map(len, ends)) != [1, 1] or product(shape) != product(target):
        raise Unsupported(_MIXES)
    if product(shape[: ends[0][0]]) != product(target[: ends[1][0]]):
        raise Unsupported(_MIXES)
    return target


def expand(pad: Padder, node: ir.Node) -> Shape:
    target = pad.sizes(node, 1)
    pad.feed(node, 1, target)
    return broadcast([pad.shape(required(node)), target])


def filled(pad: Padder, node: ir.Node) -> Shape:
    """ConstantOfShape."""
    shape = pad.sizes(node, 0)
    pad.feed(node, 0, shape)
    return shape


def range_(pad: Padder, node: ir.Node) -> Shape:
    (start,), (limit,), (step,) = (pad.sizes(node, index) for index in range(3))
    if isinstance(start, Size) or step != 1:
        raise Unsupported("counts from a start, or by a step, that is not fixed at the first row")
    length = combine(lambda end: np.ceil(np.maximum(end - start, 0)).astype(np.int64), limit)
    dtype = pad.example(required(node)).dtype
    node.replace_input_with(1, pad.build.constant(np.array(start + bound(length), dtype)))
    return [length]


def tile(pad: Padder, node: ir.Node) -> Shape:
    pairs = list(zip(pad.shape(required(node)), pad.sizes(node, 1), strict=True))
    if any(1 not in pair and any(isinstance(dim, Size) for dim in pair) for pair in pairs):
        raise Unsupported(_MIXES)
    pad.feed(node, 1, [times for _, times in pairs])
    return [product(pair) for pair in pairs]


def split(pad: Padder, node: ir.Node) -> None:
    shape, axis = pad.shape(required(node)), node.attributes.get_int("axis", 0)
    fixed_integers(node, "split", 1)
    if isinstance(shape[axis], Size):
        raise Unsupported("splits the rows")
    for value in node.outputs:
        part = list(shape)
        part[axis] = pad.example(value).shape[axis]
        pad.record(value, part)


def slice_(pad: Padder, node: ir.Node) -> Shape:
    shape, starts = pad.shape(required(node)), fixed_integers(node, "starts", 1)
    axes = fixed_integers(node, "axes", 3) or range(len(starts))
    steps = fixed_integers(node, "steps", 4) or [1] * len(starts)
    ends = _ends(pad, node, [shape[axis] for axis in axes])
    for index, (axis, start, end, step) in enumerate(zip(axes, starts, ends, steps, strict=True)):
        if isinstance(shape[axis], int) and isinstance(end, int):
            shape[axis] = len(range(bound(shape[axis]))[start:end:step])
            continue
        if start < 0 or step != 1:
            raise Unsupported("counts rows from the end, or skips some")
        shape[axis] = _length(pad, node, shape[axis], start, end)
        ends[index] = start + bound(shape[axis])
    pad.feed(node, 2, ends)
    return shape


def _ends(pad: Padder, node: ir.Node, dims: Shape) -> list[Dim]:
    """An end that is computed in some other way than by counting is bounded by the axis itself."""
    if pad.known(required(node, 2)) is not None or len(dims) > 1:
        return pad.sizes(node, 2)
    build, whole = pad.build, pad.value(dims[0])
    end = build.cast(required(node, 2), INT64)
    end = build.op("Where", build.op("Less", end, [0]), build.op("Add", end, whole), end)
    end = build.op("Where", build.op("Less", end, [0]), [0], end)
    return [pad.select(node, pad.smaller(end, whole), bound(dims[0]))]


def _length(pad: Padder, node: ir.Node, whole: Dim, start: int, end: Dim) -> Dim:
    if isinstance(end, Size) and end.table.min() >= 0:
        stop = pad.least(node, whole, end)
    else:
        stop = combine(lambda size, last: np.minimum(last + size * (np.asarray(last) < 0), size), whole, end)
    return combine(lambda last: np.maximum(last - start, 0), stop)


def concat(pad: Padder, node: ir.Node) -> Shape | None:
    build, parts = pad.build, [value for value in node.inputs if value is not None]
    columns = list(zip(*map(pad.shape, parts), strict=True))
    axis = node.attributes["axis"].as_int() % len(columns)
    lengths = columns[axis]
    shape = [pad.total(node, dims) if at == axis else common(dims) for at, dims in enumerate(columns)]
    if all(isinstance(length, int) for length in lengths[:-1]):
        return shape
    # Each row skips the padding of the parts that end before it.
    rows = np.arange(bound(shape[axis]))
    places, end = build.constant(rows), build.constant([0])
    for length in lengths[:-1]:
        end = build.op("Add", end, pad.value(length))
        gap = build.op("Sub", [bound(length)], pad.value(length))
        places = build.op("Add", places, build.op("Where", build.op("Less", rows, end), [0], gap))
    places = build.op("Where", build.op("Less", rows, pad.value(shape[axis])), places, [0])
    pad.replace(node, build.op("Gather", build.op("Concat", *parts, axis=axis), places, axis=axis), shape)
    return None


def pad_(pad: Padder, node: ir.Node) -> Shape:
    """Often to a fixed number of rows, whose place the blanked padding then takes."""
    data, widths = required(node), pad.sizes(node, 1)
    shape, filler = pad.shape(data), input_of(node, 2)
    constant = np.zeros(1) if filler is None else constant_of(filler)
    if node.attributes.get_string("mode", "constant") != "constant" or constant is None:
        raise Unsupported("pads with something other than a constant")
    axes = [axis % len(shape) for axis in fixed_integers(node, "axes", 3) or range(len(shape))]
    result, half = list(shape), len(axes)
    for index, axis in enumerate(axes):
        before, after = widths[index], widths[half + index]
        if isinstance(before, Size):
            raise Unsupported("pads in front by a size that depends on the image")
        result[axis] = added([before, shape[axis], after])
        widths[half + index] = bound(result[axis]) - before - bound(shape[axis])
    grown = [axis for axis in axes if result[axis] != shape[axis]]
    node.replace_input_with(0, pad.blanked(data, constant.item() if constant.size else 0, grown))
    pad.feed(node, 1, widths)
    return result
