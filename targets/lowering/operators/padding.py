"""These lowerings write a Pad as Gather where it repeats the tensor's own values, and else as Concat."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, input_of, required, settings_of
from converters.graph.shapes import fixed_sizes
from targets.lowering.indices import INT32_MAX, on_sizes, shape_of, sizes_of
from targets.lowering.parser_bug import WRONG, ParserBug
from targets.lowering.rewrite import Results, Target, like, lowers
from targets.platform import Platform


def _amounts(node: ir.Node) -> dict[int, tuple[int, int]] | None:
    """By axis, counted from the end: how much is added before and after. Only of the axes that change."""
    pads, axes = constant_of(node.inputs[1]), constant_of(input_of(node, 3))
    if pads is None or (input_of(node, 3) and (axes is None or required(node).shape is None)):
        return None
    rank = len(pads) // 2 if axes is None else len(fixed_sizes(required(node)))
    named = zip(range(rank) if axes is None else axes, *pads.reshape(2, -1).tolist(), strict=True)
    return {int(axis) % rank - rank: (before, after) for axis, before, after in named if before or after}


def has_negative_constant(node: ir.Node) -> bool:
    numbers = constant_of(input_of(node, 1))
    return numbers is not None and bool((numbers < 0).any())


@ParserBug(("Pad",), has_negative_constant, "takes no negative amount", "Pad's negative amounts as Slice")
def _cropped_apart(build: Builder, node: ir.Node, result: ir.Value, amounts: ir.Value) -> Results:
    """ONNX crops first, so a mode that repeats values sees only those that are left."""
    if (by_axis := _amounts(node)) is None:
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


@lowers("Pad", when=Target.refuses_attribute, detail="Pad's mode as Gather")
def _gathered(build: Builder, node: ir.Node, x: ir.Value, *, mode: Any) -> Results:
    """NumPy has the same names for the modes."""
    sizes, amounts = sizes_of(build, x), _amounts(node)
    if not sizes or not amounts:
        return None
    if any(min(ends) < 0 for ends in amounts.values()):
        return None
    for axis, ends in amounts.items():
        size = sizes[axis]
        places = (
            np.pad(np.arange(size), ends, mode) if isinstance(size, int) else _places(build, size, ends, mode)
        )
        x = build.op("Gather", x, places, axis=axis % len(sizes))
    return [x]


def _places(build: Builder, size: ir.Value, ends: tuple[int, int], mode: str) -> ir.Value:
    """Where each element of a padded dynamic axis comes from."""
    at, last = build.op("Range", -ends[0], build.op("Add", size, ends[1]), 1), build.op("Sub", size, 1)
    if mode == "edge":
        return build.op("Min", build.op("Max", at, 0), last)
    if mode == "wrap":
        return build.op("Mod", at, size)
    period = build.op("Max", build.op("Mul", last, 2), 1)
    within = build.op("Mod", at, period)
    return build.op("Min", within, build.op("Sub", period, within))


def padding_refused(platform: Platform, axes: Collection[int], has_fill: bool) -> bool:
    """Before 8.2, Pad adds only zeros, to two axes at most. Before 8.0 they must be -1 and -2."""
    too_many = len(axes) > 2 if platform.at_least("8.0") else min(axes, default=0) < -2
    return not platform.at_least("8.2") and (has_fill or too_many)


def _fill_refused(target: Target, node: ir.Node) -> bool:
    if target.refuses_attribute(node) or not (amounts := _amounts(node)):
        return False
    fill = constant_of(input_of(node, 2))
    return padding_refused(target.platform, amounts, bool(input_of(node, 2) and (fill is None or fill.any())))


def _fills_with_an_integer(node: ir.Node) -> bool:
    fill = constant_of(input_of(node, 2))
    is_used = node.attributes.get_string("mode", "constant") == "constant"
    return is_used and fill is not None and fill.dtype.kind in "iu" and bool(fill.any())


@ParserBug(
    ("Pad",),
    _fills_with_an_integer,
    f"reads an integer's bits as a float, {WRONG}",
    "Pad as Concat",
    before="8.4",
    since="8.2",
)
@lowers("Pad", when=_fill_refused, before="8.2", detail="Pad as Concat")
def _joined(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    amounts, sizes = _amounts(node), sizes_of(build, x)
    if not amounts or not sizes or x.dtype is None:
        return None
    result, fill = x, input_of(node, 2) or like(x, 0)
    for axis, (before, after) in ((axis % len(sizes), ends) for axis, ends in amounts.items()):
        shapes = ([*sizes[:axis], count, *sizes[axis + 1 :]] for count in (before, after) if count > 0)
        if parts := [build.op("Expand", fill, shape_of(build, shape)) for shape in shapes]:
            parts.insert(1 if before > 0 else 0, result)
            result = build.op("Concat", *parts, axis=axis)
        sizes[axis] = on_sizes(build, "Add", sizes[axis], before + after)
    return [result]
