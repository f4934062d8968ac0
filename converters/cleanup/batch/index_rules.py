"""These rules give gathers and scatters a batch: each image's indices must reach only its own values."""

import math

import numpy as np
import onnx_ir as ir

from converters.cleanup.batch.lifter import STACKED, Lifter
from converters.graph.editing import constant_of, required


def gather(lift: Lifter, node: ir.Node) -> int:
    data, indices = required(node), required(node, 1)
    shape, picks = lift.shape(data), lift.shape(indices)
    axis = node.attributes.get_int("axis", 0) % len(shape)
    if indices not in lift.axes:
        form = lift.axes[data]
        if form not in (STACKED, axis):
            return form if form < axis else form + len(picks) - 1
        return lift.stack(node, axis, 0)
    if data not in lift.axes and picks:
        return axis + lift.convert(node, max(lift.axes[indices], 0), 1)
    if data not in lift.axes and axis == 0:
        return STACKED
    view = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
    positions = _from_start(lift, lift.stacked_as(indices, (1, math.prod(picks))), [shape[axis]])
    return lift.replace(node, _take(lift, data, view, positions))


def gather_nd(lift: Lifter, node: ir.Node) -> int:
    """Becomes a gather by flat position, which old releases have and which needs no batch index."""
    data, indices = required(node), required(node, 1)
    if node.attributes.get_int("batch_dims", 0):
        return lift.convert(node, 0, 0, 1)
    shape, (*picks, depth) = lift.shape(data), lift.shape(indices)
    build, count = lift.build, math.prod(picks)
    sizes, strides = list(shape[:depth]), [math.prod(shape[axis + 1 : depth]) for axis in range(depth)]
    view = (1, math.prod(sizes), math.prod(shape[depth:]))
    if (fixed := constant_of(indices)) is not None:
        rows = lift.stacked_as(data, view[1:])
        return lift.replace(node, build.op("Gather", rows, (fixed % sizes) @ strides, axis=1))
    steps = build.op("Mul", _from_start(lift, lift.stacked_as(indices, (1, count, depth)), sizes), strides)
    return lift.replace(node, _take(lift, data, view, build.along("ReduceSum", steps, [3], keepdims=0)))


def scatter_nd(lift: Lifter, node: ir.Node) -> int:
    data, indices, updates = (required(node, index) for index in range(3))
    shape, (*picks, depth) = lift.shape(data), lift.shape(indices)
    build, count = lift.build, math.prod(picks)
    image = build.op("Reshape", _numbers(lift), [-1, 1, 1])
    rows = [build.op("Expand", image, [1, count, 1]), lift.stacked_as(indices, (count, depth))]
    lift.feed(node, 1, build.op("Concat", *rows, axis=2))
    lift.feed(node, 2, lift.stacked_as(updates, (count, *shape[depth:])))
    return lift.convert(node, STACKED, 0)


def one_hot(lift: Lifter, node: ir.Node) -> int:
    axis = node.attributes.get_int("axis", -1) % len(lift.shape(node.outputs[0]))
    return lift.stack(node, axis, 0)


def _take(lift: Lifter, data: ir.Value, view: tuple[int, int, int], positions: ir.Value) -> ir.Value:
    """From data seen as [N, before, length, after], the rows at positions [N, 1, count].

    It is one plain Gather on the rows of all images, which every release has.
    """
    before, length, after = view
    build = lift.build
    starts = build.op("Reshape", _numbers(lift, before), [-1, before, 1])
    rows = build.op("Add", build.op("Mul", starts, length), positions)
    return build.op("Gather", lift.reshape(lift.image_major(data), [-1, after]), rows, axis=0)


def _numbers(lift: Lifter, times: int = 1) -> ir.Value:
    """0, 1, 2... up to times × N."""
    limit = lift.build.along("Squeeze", lift.counted([], times), [0])
    return lift.build.op("Range", np.int64(0), limit, np.int64(1))


def _from_start(lift: Lifter, indices: ir.Value, sizes: list[int]) -> ir.Value:
    """A negative index counts from the end of its own image's values."""
    return lift.build.from_start(lift.build.cast(indices, ir.DataType.INT64), sizes)
