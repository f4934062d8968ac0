"""Pooling that is dilated, which TensorRT lacks, or that rounds its output size up.

Rounding up, runtimes differ on a last window that starts in the padding, and on the average of one that
overhangs it. With explicit padding there is nothing left to differ on.
"""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, settings_of
from targets.check.rules.parser_bugs import LOPSIDED_AVERAGE
from targets.lowering.indices import shape_of, sizes_of
from targets.lowering.rewrite import Results, Rewrite, Target, fixed_sizes, like, mending, operands


def _end_padding(size: int | None, window: int, stride: int, begin: int, end: int) -> int:
    """The least that makes rounding down give the same windows."""
    enough = min(end + stride - 1, window - 1)
    if size is None:
        return max(end, enough)
    last_start = (size + begin + enough - window) // stride * stride
    return max(end, last_start + window - size - begin)


def _rounded_down(build: Builder, node: ir.Node) -> Results:
    (x,) = operands(node, 1)
    windows = list(node.attributes["kernel_shape"].as_ints())
    count = len(windows)
    strides = node.attributes.get_ints("strides") or [1] * count
    pads = list(node.attributes.get_ints("pads") or [0] * 2 * count)
    steps = node.attributes.get_ints("dilations") or [1] * count
    windows = [(window - 1) * step + 1 for window, step in zip(windows, steps, strict=True)]
    settings = settings_of(node, "ceil_mode", "pads", "auto_pad", "count_include_pad")
    if (automatic := node.attributes.get_string("auto_pad", "")).startswith("SAME"):
        same = settings_of(node, "ceil_mode", "auto_pad")
        return build.node(node.op_type, x, outputs=len(node.outputs), auto_pad=automatic, **same).outputs
    begins, ends = pads[:count], pads[count:]
    sizes = fixed_sizes(x)[2:] or [None] * count
    longer = [_end_padding(*axis) for axis in zip(sizes, windows, strides, begins, ends, strict=True)]
    if longer == ends:
        settings |= settings_of(node, "ceil_mode", "pads", "auto_pad")
    elif node.attributes.get_int("count_include_pad") and any(pads):
        # The model's own padding counts in the average, and the overhang does not.
        x = build.op("Pad", x, [0, 0, *begins, 0, 0, *ends])
        begins, longer = [0] * count, [more - end for more, end in zip(longer, ends, strict=True)]
    return build.node(node.op_type, x, outputs=len(node.outputs), pads=begins + longer, **settings).outputs


def _from_slices(build: Builder, node: ir.Node) -> Results:
    """A dilated MaxPool, one axis after another, as the largest of shifted and strided slices."""
    (x,) = operands(node, 1)
    if node.attributes.get_string("auto_pad", "").startswith("SAME"):
        return None
    windows, result = node.attributes["kernel_shape"].as_ints(), x
    count = len(windows)
    if any(pads := list(node.attributes.get_ints("pads", ()))):
        lowest = like(x, float(np.finfo(np.float16 if x.dtype == ir.DataType.FLOAT16 else np.float32).min))
        result = build.op("Pad", x, [0, 0, *pads[:count], 0, 0, *pads[count:]], lowest)
    strides, steps = (
        node.attributes.get_ints("strides") or [1] * count,
        node.attributes["dilations"].as_ints(),
    )
    for axis, (window, stride, step) in enumerate(zip(windows, strides, steps, strict=True), start=2):
        reach = (window - 1) * step
        shifts = range(0, reach + 1, step)
        slices = [
            build.op("Slice", result, [at], [at - reach or 2**31 - 1], [axis], [stride]) for at in shifts
        ]
        result = build.op("Max", *slices)
    return [result]


def _padded_apart(build: Builder, node: ir.Node) -> Results:
    """Unless the padding counts, each average is divided by the share of its window that is image."""
    (x,) = operands(node, 1)
    pads, sizes = list(node.attributes["pads"].as_ints()), sizes_of(build, x)
    count = len(pads) // 2

    def averaged(value: ir.Value) -> ir.Value:
        padded = build.op("Pad", value, [0, 0, *pads[:count], 0, 0, *pads[count:]])
        return build.op("AveragePool", padded, **settings_of(node, "pads"))

    if node.attributes.get_int("count_include_pad"):
        return [averaged(x)]
    if not sizes:
        return None
    ones = build.op("Expand", like(x, 1), shape_of(build, [1, 1, *sizes[2:]]))
    return [build.op("Div", averaged(x), averaged(ones))]


def _is_dilated(target: Target, node: ir.Node) -> bool:
    return any(step != 1 for step in node.attributes.get_ints("dilations", ()))


def _rounds_up(target: Target, node: ir.Node) -> bool:
    return bool(node.attributes.get_int("ceil_mode"))


REWRITES = (
    Rewrite(
        ("AveragePool", "LpPool", "MaxPool"),
        _rounded_down,
        _rounds_up,
        "{op}'s ceil_mode as explicit padding",
        "lower_pooling",
    ),
    Rewrite(("MaxPool",), _from_slices, _is_dilated, "a dilated MaxPool as slices", "lower_pooling"),
    mending(LOPSIDED_AVERAGE, _padded_apart, "AveragePool's uneven padding as a Pad"),
)
