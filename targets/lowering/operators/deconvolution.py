"""These lowerings rewrite a ConvTranspose whose dilation or padding a release gets wrong."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, required, settings_of
from converters.graph.shapes import static_shape
from targets.lowering.operators.padding import cropped
from targets.lowering.parser_bug import FIX_SIZES, WRONG, ParserBug
from targets.lowering.rewrite import Results, Target, lowers


def is_strided_and_dilated(node: ir.Node) -> bool:
    return all(max(node.attributes.get_ints(name) or [1]) > 1 for name in ("strides", "dilations"))


def _refused(target: Target, node: ir.Node) -> bool:
    return target.refuses_attribute(node) or is_strided_and_dilated(node)


@lowers("ConvTranspose", when=_refused, detail="ConvTranspose's dilation as a wider kernel")
def _spread(build: Builder, node: ir.Node, x: ir.Value, kernel: ir.Value) -> Results:
    """Undilated, with zeros between its weights."""
    if (weights := constant_of(kernel)) is None:
        return None
    steps = node.attributes["dilations"].as_ints()
    sizes = [(size - 1) * step + 1 for size, step in zip(weights.shape[2:], steps, strict=True)]
    spread = np.zeros((*weights.shape[:2], *sizes), weights.dtype)
    spread[tuple(slice(None, None, step) for step in (1, 1, *steps))] = weights
    settings = settings_of(node, "dilations", "kernel_shape")
    return [build.op("ConvTranspose", x, spread, *node.inputs[2:], kernel_shape=sizes, **settings)]


def _overlaps(node: ir.Node) -> list[tuple[int, int]]:
    """For each axis, its stride and how far a window reaches beyond that. Empty if the kernel is unknown."""
    given = node.attributes
    kernel = given.get_ints("kernel_shape") or (static_shape(required(node, 1)) or ())[2:]
    strides, steps = (given.get_ints(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    axes = zip(kernel, strides, steps, strict=False)
    return [(stride, (cells - 1) * step + 1 - stride) for cells, stride, step in axes]


def _implied_totals(node: ir.Node) -> list[int] | None:
    """What ONNX cuts off each axis, at both ends together. None if that depends on a dynamic size."""
    given, axes = node.attributes, _overlaps(node)
    added = given.get_ints("output_padding") or [0] * len(axes)
    if not axes:
        return None
    if "output_shape" not in given:
        is_valid = given.get_string("auto_pad") == "VALID"
        return [0 if is_valid else overlap + more for (_, overlap), more in zip(axes, added, strict=True)]
    sizes = [size for size in list(required(node).shape or ())[2:] if isinstance(size, int)]
    if len(sizes) != len(axes):
        return None
    wanted = given["output_shape"].as_ints()[-len(axes) :]
    return [
        old * stride + overlap + more - new
        for old, (stride, overlap), more, new in zip(sizes, axes, added, wanted, strict=True)
    ]


def _is_padded_otherwise(node: ir.Node) -> bool:
    """The parser cuts an odd pixel off the end, not the start. Under `auto_pad` it reads nothing else."""
    mode = node.attributes.get_string("auto_pad", "NOTSET")
    adds = any(node.attributes.get_ints("output_padding", ()))
    if "output_shape" not in node.attributes and (mode == "NOTSET" or not adds):
        return False
    if (totals := _implied_totals(node)) is None:
        return True
    if mode == "NOTSET":
        return any(total % 2 or total < 0 for total in totals)
    parsed = [0 if mode == "VALID" else max(overlap, 0) for _, overlap in _overlaps(node)]
    return totals != parsed or adds


@ParserBug(
    ("ConvTranspose",),
    _is_padded_otherwise,
    f"derives other padding than ONNX does from `output_shape` or `auto_pad`, {WRONG}",
    "ConvTranspose's padding written out",
    fix=FIX_SIZES,
)
def _explicitly_padded(build: Builder, node: ir.Node) -> Results:
    if (totals := _implied_totals(node)) is None:
        return None
    cut = np.maximum(totals, 0)
    begins = cut // 2 if node.attributes.get_string("auto_pad") == "SAME_UPPER" else cut - cut // 2
    added = cut - totals + node.attributes.get_ints("output_padding", [0])
    settings = settings_of(node, "auto_pad", "output_shape")
    settings |= {"pads": [*begins.tolist(), *(cut - begins).tolist()], "output_padding": added.tolist()}
    return [build.op("ConvTranspose", *node.inputs, **settings)]


def _is_lopsided_volume(node: ir.Node) -> bool:
    pads, added = node.attributes.get_ints("pads", ()), node.attributes.get_ints("output_padding", (0, 0, 0))
    axes = zip(pads, pads[3:], added, strict=False)
    return len(pads) == 6 and any(begin != max(end - more, 0) for begin, end, more in axes)


@ParserBug(
    ("ConvTranspose",),
    _is_lopsided_volume,
    "needs equal padding at both ends of a volume, once `output_padding` is taken off",
    "ConvTranspose's uneven padding as Slice",
    before="8.4",
)
def _cropped_after(build: Builder, node: ir.Node) -> Results:
    pads = np.reshape(node.attributes["pads"].as_ints(), (2, -1))
    pads[1] -= node.attributes.get_ints("output_padding", [0])
    settings = settings_of(node, "pads") | {"output_padding": np.maximum(-pads[1], 0).tolist()}
    result = build.op("ConvTranspose", *node.inputs, **settings)
    for axis, (before, after) in enumerate(pads.T.tolist(), start=2):
        result = cropped(build, result, axis, -before, -after)
    return [result]
