"""A ConvTranspose whose dilation the builder lacks, or whose padding the parser misreads or refuses."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, settings_of
from targets.check.deconvolution import implied_totals
from targets.check.rules.parser_bugs import IMPLIED_PADDING, LOPSIDED_VOLUME
from targets.check.rules.special_cases import is_strided_and_dilated
from targets.lowering.operators.padding import cropped
from targets.lowering.rewrite import Results, Rewrite, Target, mending, operands


def _spread(build: Builder, node: ir.Node) -> Results:
    """Undilated, with zeros between its weights."""
    x, kernel = operands(node, 2)
    if (weights := constant_of(kernel)) is None:
        return None
    steps = node.attributes["dilations"].as_ints()
    sizes = [(size - 1) * step + 1 for size, step in zip(weights.shape[2:], steps, strict=True)]
    spread = np.zeros((*weights.shape[:2], *sizes), weights.dtype)
    spread[tuple(slice(None, None, step) for step in (1, 1, *steps))] = weights
    settings = settings_of(node, "dilations", "kernel_shape")
    return [build.op("ConvTranspose", x, spread, *node.inputs[2:], kernel_shape=sizes, **settings)]


def _explicitly_padded(build: Builder, node: ir.Node) -> Results:
    if (totals := implied_totals(node)) is None:
        return None
    cut = np.maximum(totals, 0)
    begins = cut // 2 if node.attributes.get_string("auto_pad") == "SAME_UPPER" else cut - cut // 2
    added = cut - totals + node.attributes.get_ints("output_padding", [0])
    settings = settings_of(node, "auto_pad", "output_shape")
    settings |= {"pads": [*begins.tolist(), *(cut - begins).tolist()], "output_padding": added.tolist()}
    return [build.op("ConvTranspose", *node.inputs, **settings)]


def _cropped_after(build: Builder, node: ir.Node) -> Results:
    pads = np.reshape(node.attributes["pads"].as_ints(), (2, -1))
    pads[1] -= node.attributes.get_ints("output_padding", [0])
    settings = settings_of(node, "pads") | {"output_padding": np.maximum(-pads[1], 0).tolist()}
    result = build.op("ConvTranspose", *node.inputs, **settings)
    for axis, (before, after) in enumerate(pads.T.tolist(), start=2):
        result = cropped(build, result, axis, -before, -after)
    return [result]


def _refused(target: Target, node: ir.Node) -> bool:
    return target.refuses_attribute(node) or is_strided_and_dilated(node)


REWRITES = (
    Rewrite(("ConvTranspose",), _spread, _refused, "ConvTranspose's dilation as a wider kernel"),
    mending(IMPLIED_PADDING, _explicitly_padded, "ConvTranspose's padding written out"),
    mending(LOPSIDED_VOLUME, _cropped_after, "ConvTranspose's uneven padding as Slice"),
)
