"""These lowerings write out an attribute whose default a parser lacks, or drop one that it trips over."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, input_of, required, settings_of
from converters.graph.operators import QDQ
from converters.graph.shapes import fixed_sizes, static_shape
from targets.lowering.operators.definitions import defaults_of
from targets.lowering.parser_bug import DEFAULTS, WRONG, ParserBug
from targets.lowering.rewrite import Results, Target, lowers
from targets.platform import Platform
from targets.tracing.annotation import traced_shapes


@lowers("Constant", when=Target.refuses_attribute, detail="Constant's integers as a tensor")
def _tensor_constant(build: Builder, node: ir.Node) -> Results:
    return [build.constant(constant_of(node.outputs[0]))]


def has_no_axes(node: ir.Node) -> bool:
    if input_of(node, 1) is None:
        return bool(node.attributes.get_int("noop_with_empty_axes"))
    axes = constant_of(node.inputs[1])
    return axes is not None and not axes.size


@ParserBug(
    ("ReduceLogSum", "ReduceSum"),
    has_no_axes,
    "misreads an empty list of axes",
    "ReduceSum without its empty axes",
    before="10.0",
)
def _sum_without_axes(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    if node.op_type != "ReduceSum":
        return None
    does_nothing = node.attributes.get_int("noop_with_empty_axes")
    return [build.op("Identity", x)] if does_nothing else build.rebuilt(node, x)


@ParserBug(
    ("Conv",),
    lambda node: constant_of(input_of(node, 1)) is None and "kernel_shape" not in node.attributes,
    "needs `kernel_shape` where its weights are computed or quantized",
    "Conv's kernel_shape written out",
)
def _with_kernel_shape(build: Builder, node: ir.Node, x: ir.Value, weights: ir.Value) -> Results:
    kernel = fixed_sizes(weights)[2:]
    return build.rebuilt(node, kernel_shape=kernel) if kernel and None not in kernel else None


def _omits(attribute: str) -> Callable[[ir.Node], bool]:
    return lambda node: attribute not in node.attributes


def misses_allow_zero(platform: Platform, opset: int, node: ir.Node) -> bool:
    """The parsers of 8.2 to 8.4.1 know this attribute, but not its default."""
    affected = platform.at_least("8.2") and not platform.at_least("8.4.2")
    return affected and opset >= 14 and "allowzero" not in node.attributes


@lowers("Reshape", when=lambda to, node: misses_allow_zero(to.platform, to.opset, node), detail=DEFAULTS)
@ParserBug(("Trilu",), _omits("upper"), f"takes `upper` for 0 by default, {WRONG}")
@ParserBug(("RoiAlign",), _omits("sampling_ratio"), f"takes `sampling_ratio` for 1 by default, {WRONG}")
def _with_defaults(build: Builder, node: ir.Node) -> Results:
    attributes: dict[str, Any] = defaults_of(node.op_type, build.opset) | settings_of(node)
    return build.rebuilt(node, **attributes)


def squeezes_all(node: ir.Node) -> bool:
    return "axes" not in node.attributes and input_of(node, 1) is None


def _needs_axes(target: Target, node: ir.Node) -> bool:
    is_inferred = target.platform.at_least("7.2") and static_shape(required(node)) is not None
    return squeezes_all(node) and not is_inferred


@lowers("Squeeze", when=_needs_axes, detail="Squeeze's axes written out")
def _with_axes(build: Builder, node: ir.Node, x: ir.Value) -> Results:
    """Only where the same axes have size 1 at every size of the inputs."""
    found = {tuple(axis for axis, size in enumerate(shape) if size == 1) for shape in traced_shapes(x)}
    if len(found) != 1:
        return None
    (axes,) = found
    return [build.along("Squeeze", x, axes) if axes else build.op("Identity", x)]


# The changelog of 10.9 has "Fixed support for opset 18+ ScatterND".
@ParserBug(
    ("ScatterND",),
    lambda node: node.attributes.get_string("reduction") == "none",
    "refuses the attribute `reduction`, even as none",
    "{op}'s reduction left to its default",
    before="10.9",
    since="10.0",
)
def _without_reduction(build: Builder, node: ir.Node) -> Results:
    return build.rebuilt(node, without="reduction")


@ParserBug(
    ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"),
    lambda node: "pads" in node.attributes and node.attributes.get_string("auto_pad", "").startswith("SAME"),
    "refuses `pads` beside `auto_pad`, even as zeros",
    "{op}'s pads left to its auto_pad",
    before=None,
)
def _without_pads(build: Builder, node: ir.Node) -> Results:
    return build.rebuilt(node, without="pads")


@ParserBug(
    QDQ,
    lambda node: "axis" in node.attributes and required(node).shape == (),
    "refuses an `axis` of a scalar",
    "{op} of a scalar without its axis",
    since="8.2",
)
def _without_axis(build: Builder, node: ir.Node) -> Results:
    return build.rebuilt(node, without="axis")


def _scales_by_default_axis(node: ir.Node) -> bool:
    scales = constant_of(input_of(node, 1))
    return "axis" not in node.attributes and scales is not None and scales.size > 1


@ParserBug(QDQ, _scales_by_default_axis, f"takes `axis` for 0 by default, {WRONG}", since="8.0")
def _with_channel_axis(build: Builder, node: ir.Node) -> Results:
    return build.rebuilt(node, axis=1)


@ParserBug(
    ("GridSample",),
    lambda node: node.attributes.get_string("mode") in ("linear", "cubic"),
    f"knows the modes by their names before opset 20, and takes any other for nearest, {WRONG}",
    "GridSample's mode left to its default",
)
def _without_mode(build: Builder, node: ir.Node, *, mode: str) -> Results:
    """Linear is the default under either name."""
    return build.rebuilt(node, without="mode") if mode == "linear" else None
