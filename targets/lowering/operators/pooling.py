"""These lowerings rewrite pooling that is dilated, unevenly padded, or rounds its output size up.

Rounding up, runtimes differ on a last window that starts in the padding, and on the average of one that
overhangs it. With explicit padding there is nothing left to differ on.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, settings_of
from converters.graph.shapes import fixed_sizes
from targets.lowering.indices import INT32_MAX, shape_of, sizes_of
from targets.lowering.parser_bug import ParserBug
from targets.lowering.rewrite import Results, Target, like, lowers

_POOLS = ("AveragePool", "LpPool", "MaxPool")


def _end_padding(size: int | None, window: int, stride: int, begin: int, end: int) -> int:
    """The least that makes rounding down give the same windows."""
    enough = min(end + stride - 1, window - 1)
    if size is None:
        return max(end, enough)
    last_start = (size + begin + enough - window) // stride * stride
    return max(end, last_start + window - size - begin)


def _rounds_up(target: Target, node: ir.Node) -> bool:
    return bool(node.attributes.get_int("ceil_mode"))


@lowers(*_POOLS, when=_rounds_up, detail="{op}'s ceil_mode as explicit padding", name="lower_pooling")
def _rounded_down(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    if node.attributes.get_string("auto_pad", "").startswith("SAME"):
        return build.rebuilt(node, without="ceil_mode")
    kernel = node.attributes["kernel_shape"].as_ints()
    count = len(kernel)
    strides, steps = (node.attributes.get_ints(name) or [1] * count for name in ("strides", "dilations"))
    pads = list(node.attributes.get_ints("pads") or [0] * 2 * count)
    windows = [(cells - 1) * step + 1 for cells, step in zip(kernel, steps, strict=True)]
    settings = settings_of(node, "ceil_mode", "pads", "auto_pad", "count_include_pad")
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


def _is_dilated(target: Target, node: ir.Node) -> bool:
    return any(step != 1 for step in node.attributes.get_ints("dilations", ()))


@lowers("MaxPool", when=_is_dilated, detail="a dilated MaxPool as slices", name="lower_pooling")
def _from_slices(build: Builder, node: ir.Node, x: ir.Value, *, dilations: Sequence[int]) -> Results:
    """A dilated MaxPool, one axis after another, as the largest of shifted and strided slices."""
    if node.attributes.get_string("auto_pad", "").startswith("SAME"):
        return None
    windows, result = node.attributes["kernel_shape"].as_ints(), x
    count = len(windows)
    if any(pads := list(node.attributes.get_ints("pads", ()))):
        lowest = like(x, float(np.finfo(np.float16 if x.dtype == ir.DataType.FLOAT16 else np.float32).min))
        result = build.op("Pad", x, [0, 0, *pads[:count], 0, 0, *pads[count:]], lowest)
    strides = node.attributes.get_ints("strides") or [1] * count
    for axis, (window, stride, step) in enumerate(zip(windows, strides, dilations, strict=True), start=2):
        reach = (window - 1) * step
        spans = ((at, at - reach or INT32_MAX) for at in range(0, reach + 1, step))
        slices = [build.op("Slice", result, [start], [end], [axis], [stride]) for start, end in spans]
        result = build.op("Max", *slices)
    return [result]


def excess_at_the_end(node: ir.Node) -> list[int]:
    pads = node.attributes.get_ints("pads", ())
    return [end - begin for begin, end in zip(pads, pads[len(pads) // 2 :], strict=False)]


@ParserBug(
    ("AveragePool",),
    lambda node: any(excess not in (0, 1) for excess in excess_at_the_end(node)[:2]),
    "needs as much padding at the end as at the start, or one more",
    "AveragePool's uneven padding as a Pad",
    before="8.5",
)
def _padded_apart(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    """Unless the padding counts, each average is divided by the share of its window that is image."""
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
