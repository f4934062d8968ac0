"""Padding that a release lacks: a Gather where it repeats the tensor's own values, else a Concat."""

from typing import Any

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, input_of, settings_of
from targets.check.rules.parser_bugs import CROPPING, INT32_MAX, INTEGER_FILL
from targets.lowering.indices import shape_of, sizes_of
from targets.lowering.rewrite import Results, Rewrite, Target, fixed_sizes, like, mending, operands


def _gathered(build: Builder, node: ir.Node) -> Results:
    result, amounts = operands(node, 2)
    sizes, pads, axes = fixed_sizes(result), constant_of(amounts), constant_of(input_of(node, 3))
    if (
        not sizes
        or pads is None
        or (pads < 0).any()
        or not pads.any()
        or (axes is None and input_of(node, 3))
    ):
        return None
    mode: Any = node.attributes.get_string("mode")  # NumPy has the same names
    for axis, ends in zip(range(len(sizes)) if axes is None else axes, pads.reshape(2, -1).T, strict=True):
        if not ends.any():
            continue
        if (size := sizes[axis]) is None:
            return None
        result = build.op("Gather", result, np.pad(np.arange(size), ends, mode), axis=int(axis))
    return [result]


def _amounts(node: ir.Node) -> dict[int, tuple[int, int]] | None:
    """By axis, counted from the end: how much is added before and after. Only of the axes that change."""
    pads, axes = constant_of(node.inputs[1]), constant_of(input_of(node, 3))
    if pads is None or (input_of(node, 3) and (axes is None or operands(node, 1)[0].shape is None)):
        return None
    rank = len(pads) // 2 if axes is None else len(fixed_sizes(operands(node, 1)[0]))
    named = zip(range(rank) if axes is None else axes, *pads.reshape(2, -1).tolist(), strict=True)
    return {int(axis) % rank - rank: (before, after) for axis, before, after in named if before or after}


def _joined(build: Builder, node: ir.Node) -> Results:
    (x,) = operands(node, 1)
    amounts, sizes = _amounts(node), sizes_of(build, x)
    if not amounts or not sizes or x.dtype is None:
        return None
    result, fill = x, input_of(node, 2) or like(x, 0)
    for axis, (before, after) in ((axis % len(sizes), ends) for axis, ends in amounts.items()):
        first, last = (
            [build.op("Expand", fill, shape_of(build, [*sizes[:axis], count, *sizes[axis + 1 :]]))]
            if count > 0
            else []
            for count in (before, after)
        )
        if first or last:
            result = build.op("Concat", *first, result, *last, axis=axis)
        size = sizes[axis]
        sizes[axis] = (
            size + before + after if isinstance(size, int) else build.op("Add", size, before + after)
        )
    return [result]


def _fill_refused(target: Target, node: ir.Node) -> bool:
    """Before 8.2, Pad adds only zeros, to two axes at most. Before 8.0 they must be the last two."""
    if target.platform.at_least("8.2") or target.refuses_attribute(node) or not (amounts := _amounts(node)):
        return False
    fill = constant_of(input_of(node, 2))
    if input_of(node, 2) and (fill is None or fill.any()):
        return True
    return len(amounts) > 2 if target.platform.at_least("8.0") else min(amounts) < -2


def _cropped_apart(build: Builder, node: ir.Node) -> Results:
    """ONNX crops first, so a mode that repeats values sees only those that are left."""
    result, amounts = operands(node, 2)
    by_axis = _amounts(node)
    if by_axis is None:
        return None
    for axis, (before, after) in by_axis.items():
        result = cropped(build, result, axis, before, after)
    pads = np.maximum(np.asarray(constant_of(amounts)), 0)
    return [build.op("Pad", result, pads, *node.inputs[2:], **settings_of(node)) if pads.any() else result]


def cropped(build: Builder, value: ir.Value, axis: int, before: int, after: int) -> ir.Value:
    """What the negative ones of these amounts leave."""
    if before >= 0 and after >= 0:
        return value
    return build.slice(value, axis, max(-before, 0), after if after < 0 else INT32_MAX)


REWRITES = (
    mending(CROPPING, _cropped_apart, "Pad's negative amounts as Slice"),
    Rewrite(("Pad",), _gathered, Target.refuses_attribute, "Pad's mode as Gather"),
    Rewrite(("Pad",), _joined, _fill_refused, "Pad as Concat"),
    mending(INTEGER_FILL, _joined, "Pad as Concat"),
)
