"""These rules give a batch to the operators that move values around.

A rule edits or replaces its node, and returns the form of its outputs: None if all images share them.
"""

import math

import numpy as np
import onnx_ir as ir

from converters.cleanup.batch.lifter import STACKED, Lifter, data_inputs, target_of
from converters.errors import Unsupported
from converters.graph.cutting import make_identity
from converters.graph.editing import constant_of, fixed_integers, input_of, replace_value, required


def reshape(lift: Lifter, node: ir.Node) -> int:
    """Flatten, Squeeze and Unsqueeze too. The batch goes where as many values come before it as did."""
    data, target = required(node), lift.shape(node.outputs[0])
    shape, axis = lift.shape(data), lift.axes[data]
    if node.op_type == "Flatten" and axis == 0 and shape[0] == 1 and node.attributes.get_int("axis", 1) == 1:
        return 0
    lead = math.prod(shape[: max(axis, 0)])
    place = next((index for index in range(len(target)) if math.prod(target[:index]) == lead), None)
    if place is None:
        lift.feed(node, 0, lift.image_major(data))
        place = 0 if target else STACKED
    node.op_type = "Reshape"
    node.attributes.clear()
    lift.feed(node, 1, target_of(target, place))
    return place


def measure(lift: Lifter, node: ir.Node) -> None:
    """Shape and Size go on describing one image."""
    shape = lift.shape(required(node))
    sizes = shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    result = lift.build.constant(np.array(sizes if node.op_type == "Shape" else math.prod(shape), np.int64))
    lift.shapes[result] = lift.shape(node.outputs[0])
    replace_value(node.outputs[0], result)


def transpose(lift: Lifter, node: ir.Node) -> int:
    data = required(node)
    order = list(node.attributes.get_ints("perm") or reversed(range(len(lift.shape(data)))))
    if lift.axes[data] != STACKED:
        return order.index(lift.axes[data])
    node.attributes.add(ir.AttrInt64s("perm", [0, *(axis + 1 for axis in order)]))
    return STACKED


def along_one_axis(lift: Lifter, node: ir.Node) -> int:
    """For operators whose inputs have one rank and agree on every axis but `axis`."""
    indices = data_inputs(node)
    values = [required(node, index) for index in indices]
    axis = node.attributes.get_int("axis", 0) % len(lift.shape(values[0]))
    form = next(lift.axes[value] for value in values if value in lift.axes)
    if form not in (STACKED, axis) and len({lift.shape(value)[form] for value in values}) == 1:
        return lift.convert(node, form, *indices)
    return lift.stack(node, axis, *indices)


def concat(lift: Lifter, node: ir.Node) -> int:
    filled = [value for value in node.inputs if math.prod(lift.shape(value))]
    node.resize_inputs(len(filled))
    for index, value in enumerate(filled):
        node.replace_input_with(index, value)
    return along_one_axis(lift, node)


def slice_(lift: Lifter, node: ir.Node) -> int:
    data = required(node)
    shape, result, form = lift.shape(data), lift.shape(node.outputs[0]), lift.axes[data]
    starts, ends = fixed_integers(node, "starts", 1), fixed_integers(node, "ends", 2)
    axes = [axis % len(shape) for axis in fixed_integers(node, "axes", 3) or range(len(starts))]
    steps = fixed_integers(node, "steps", 4) or [1] * len(starts)
    # TensorFlow spells out the axes that it takes whole, and "up to 1" would cut the batch short.
    spelt = zip(starts, ends, axes, steps, strict=True)
    cuts = [cut for cut in spelt if result[cut[2]] < shape[cut[2]] or cut[3] < 0]
    if form != STACKED and form not in axes:
        return form
    if not cuts:
        make_identity(node)
        return form
    if form == STACKED or form in (cut[2] for cut in cuts):
        form = lift.convert(node, STACKED, 0)
        cuts = [(start, end, axis + 1, step) for start, end, axis, step in cuts]
    for index, column in enumerate(zip(*cuts, strict=True), start=1):
        lift.feed(node, index, column)
    return form


def pad(lift: Lifter, node: ir.Node) -> int:
    data = required(node)
    rank, form = len(lift.shape(data)), lift.axes[data]
    pads = np.zeros((2, rank), int)
    axes = fixed_integers(node, "axes", 3) or range(rank)
    pads[:, axes] = np.reshape(fixed_integers(node, "pads", 1), (2, -1))
    if form != STACKED and not pads[:, form].any():
        return form
    node.resize_inputs(min(len(node.inputs), 3))
    lift.feed(node, 1, np.pad(pads, ((0, 0), (1, 0))).ravel().tolist())
    return lift.convert(node, STACKED, 0)


def tile(lift: Lifter, node: ir.Node) -> int:
    repeats, form = fixed_integers(node, "repeats", 1), lift.axes[required(node)]
    if form != STACKED and repeats[form] == 1:
        return form
    lift.feed(node, 1, [1, *repeats])
    return lift.convert(node, STACKED, 0)


def expand(lift: Lifter, node: ir.Node) -> int:
    data = required(node)
    shape, result, form = lift.shape(data), list(lift.shape(node.outputs[0])), lift.axes[data]
    place = form + len(result) - len(shape)
    if form != STACKED and result[place] == shape[form]:
        lift.feed(node, 1, [*result[:place], 1, *result[place + 1 :]])
        return place
    lift.feed(node, 0, lift.ranked(data, len(result)))
    lift.feed(node, 1, [1, *result])
    return STACKED


def resize(lift: Lifter, node: ir.Node) -> int:
    shape, result = lift.shape(required(node)), lift.shape(node.outputs[0])
    if shape[0] != result[0]:
        raise Unsupported("resizes axis 0")
    sizes = constant_of(input_of(node, 3))
    if sizes is not None and sizes.size and 0 in node.attributes.get_ints("axes", [0]):
        for name in ("axes", "keep_aspect_ratio_policy"):
            node.attributes.pop(name, None)
        whole = all(after % before == 0 for before, after in zip(shape, result, strict=True))
        # Scales need no shape arithmetic, but TensorRT 7 aligns corners only by sizes.
        if whole and node.attributes.get_string("coordinate_transformation_mode") != "align_corners":
            lift.feed(node, 2, lift.build.constant(np.divide(result, shape).astype(np.float32)))
            node.replace_input_with(3, None)
        else:
            lift.feed(node, 3, lift.counted(result[1:], times=shape[0]))
    return lift.convert(node, 0, 0)
