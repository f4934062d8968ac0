"""Valid nodes that a release's parser gets wrong, where a row of the catalogue can't state which.

The source is each release's importer in onnx/onnx-tensorrt, read up to 10.1.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.serde import deserialize_attribute

from converters.graph.editing import constant_of, input_of, required
from targets.check.blocker import Blocker
from targets.check.deconvolution import is_padded_otherwise
from targets.check.rules.operators import WRONG
from targets.check.rules.quantized import QDQ
from targets.check.traced_graph import LOWERED, TracedGraph, fault
from targets.platform import Platform

_FIRST_UNREAD = "10.2"
_NEWEST_OPSET = 24
"""Of any release in the catalogue."""
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


@dataclass(frozen=True)
class Misreading:
    op_types: tuple[str, ...]
    shows: Callable[[ir.Node], bool]
    cause: str
    before: str | None = _FIRST_UNREAD
    """None for a fault that TensorRT-RTX, the newest parser, still has."""
    since: str = "7.0"
    fix: str = LOWERED

    def is_certain(self, platform: Platform, node: ir.Node) -> bool:
        return not (self.before and platform.at_least(self.before)) and self.is_possible(platform, node)

    def is_possible(self, platform: Platform, node: ir.Node) -> bool:
        return self.concerns(platform, node) and self.shows(node)

    def concerns(self, platform: Platform, node: ir.Node) -> bool:
        """By operator and release alone. A fault that 10.1 still has may be in any later parser."""
        if node.domain or node.op_type not in self.op_types or not platform.at_least(self.since):
            return False
        return not self.before or self.before == _FIRST_UNREAD or not platform.at_least(self.before)


def _has_negative_constant(node: ir.Node) -> bool:
    numbers = constant_of(input_of(node, 1))
    return numbers is not None and bool((numbers < 0).any())


def _has_no_axes(node: ir.Node) -> bool:
    if input_of(node, 1) is None:
        return bool(node.attributes.get_int("noop_with_empty_axes"))
    axes = constant_of(node.inputs[1])
    return axes is not None and not axes.size


def _names_axes_by_input(node: ir.Node) -> bool:
    if _has_no_axes(node):
        return bool(node.attributes.get_int("noop_with_empty_axes"))
    return input_of(node, 1) is not None


def _splits_unevenly(node: ir.Node) -> bool:
    shape = required(node).shape
    if "num_outputs" not in node.attributes or shape is None:
        return False
    size = shape[node.attributes.get_int("axis", 0)]
    return isinstance(size, int) and size % len(node.outputs) > 0


def _rank(node: ir.Node, index: int = 0) -> int | None:
    shape = required(node, index).shape
    return None if shape is None else len(shape)


def _flattens_at_an_edge(node: ir.Node) -> bool:
    rank, axis = _rank(node), node.attributes.get_int("axis", 1)
    return rank is not None and (axis == rank or (rank <= 2 and (rank, axis) not in ((2, 1), (2, -1))))


def _squeezes_all(node: ir.Node) -> bool:
    return "axes" not in node.attributes and input_of(node, 1) is None


def _squeezes_all_of_dynamic(node: ir.Node) -> bool:
    shape = required(node).shape
    return _squeezes_all(node) and shape is not None and not shape.is_static()


def _slices_backwards(node: ir.Node) -> bool:
    """But for the reversal of a whole axis, which the parser knows by its bounds."""
    starts, ends, steps = (constant_of(input_of(node, index)) for index in (1, 2, 4))
    if steps is None:
        return False
    is_reversal = np.zeros(steps.shape, bool)
    if starts is not None and ends is not None:
        is_reversal = (starts == -1) & (ends <= INT32_MIN) & (steps == -1)
    return bool(((steps < 0) & ~is_reversal).any())


def _has_no_bias(node: ir.Node) -> bool:
    return input_of(node, 2) is None and constant_of(node.inputs[1]) is not None


def _is_not_fully_connected(node: ir.Node) -> bool:
    """The parser makes that layer of any Gemm with constant weights, a flat bias or none, and no factors."""
    given, weights, bias = node.attributes, constant_of(node.inputs[1]), constant_of(input_of(node, 2))
    if weights is None or any(given.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        return False
    if bias is None or bias.ndim != 1:
        return _has_no_bias(node)
    return bool(given.get_int("transA")) or len(bias) != weights.shape[0 if given.get_int("transB") else 1]


def _multiplies_one_vector(node: ir.Node) -> bool:
    ranks = [_rank(node, index) for index in (0, 1)]
    return None not in ranks and ranks.count(1) == 1


def _excess_at_the_end(node: ir.Node) -> list[int]:
    pads = node.attributes.get_ints("pads", ())
    return [end - begin for begin, end in zip(pads, pads[len(pads) // 2 :], strict=False)]


def _is_lopsided_volume(node: ir.Node) -> bool:
    pads, added = node.attributes.get_ints("pads", ()), node.attributes.get_ints("output_padding", (0, 0, 0))
    axes = zip(pads, pads[3:], added, strict=False)
    return len(pads) == 6 and any(begin != max(end - more, 0) for begin, end, more in axes)


def _fills_with_an_integer(node: ir.Node) -> bool:
    fill = constant_of(input_of(node, 2))
    is_used = node.attributes.get_string("mode", "constant") == "constant"
    return is_used and fill is not None and fill.dtype.kind in "iu" and bool(fill.any())


def _keeps_signs(node: ir.Node) -> bool:
    source = required(node).producer()
    return node.attributes.get_int("p", 2) % 2 == 1 and not (source and source.op_type == "Abs")


def _is_linear_and_asymmetric(node: ir.Node) -> bool:
    modes = [node.attributes.get_string(name) for name in ("mode", "coordinate_transformation_mode")]
    return modes == ["linear", "asymmetric"]


def _has_idle_pads(node: ir.Node) -> bool:
    return "pads" in node.attributes and node.attributes.get_string("auto_pad", "").startswith("SAME")


def _scales_by_default_axis(node: ir.Node) -> bool:
    scales = constant_of(input_of(node, 1))
    return "axis" not in node.attributes and scales is not None and scales.size > 1


_FIX_SIZES = "Give its input a fixed height and width, and `enginery build` rewrites it."
_NAME_AXES = "Name its axes in the model: in PyTorch, `squeeze(dim)`."

INDEX_FROM_THE_END = Misreading(
    ("Gather",), _has_negative_constant, f"does not count a negative index from the end, {WRONG}", "8.2"
)
NO_AXES = Misreading(("ReduceLogSum", "ReduceSum"), _has_no_axes, "misreads an empty list of axes", "10.0")
AXES_INPUT = Misreading(
    tuple(f"Reduce{kind}" for kind in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")),
    _names_axes_by_input,
    f"reduces every axis unless an attribute names some, {WRONG}",
    "10.0",
)
UNEVEN = Misreading(("Split",), _splits_unevenly, f"makes equal parts of an uneven size, {WRONG}", "10.0")
CROPPING = Misreading(("Pad",), _has_negative_constant, "takes no negative amount")
KERNEL_SHAPE = Misreading(
    ("Conv",),
    lambda node: constant_of(input_of(node, 1)) is None and "kernel_shape" not in node.attributes,
    "needs `kernel_shape` where its weights are computed or quantized",
)
UPPER = Misreading(
    ("Trilu",), lambda node: "upper" not in node.attributes, f"takes `upper` for 0 by default, {WRONG}"
)
SAMPLING_RATIO = Misreading(
    ("RoiAlign",),
    lambda node: "sampling_ratio" not in node.attributes,
    f"takes `sampling_ratio` for 1 by default, {WRONG}",
)
GRID_MODE = Misreading(
    ("GridSample",),
    lambda node: node.attributes.get_string("mode") in ("linear", "cubic"),
    f"knows the modes by their names before opset 20, and takes any other for nearest, {WRONG}",
)
FLAT_EDGE = Misreading(
    ("Flatten",), _flattens_at_an_edge, "skips a vector or a matrix, and takes no axis after the last", "8.4"
)
SQUEEZE_ALL = Misreading(("Squeeze",), _squeezes_all, "needs its axes", "7.2")
SQUEEZE_DYNAMIC = Misreading(
    ("Squeeze",), _squeezes_all_of_dynamic, "needs its axes where a size is dynamic", fix=_NAME_AXES
)
BACKWARDS = Misreading(("Slice",), _slices_backwards, "can miscount a negative step", "7.2")
NO_BIAS = Misreading(("Gemm",), _has_no_bias, "needs a bias", "8.0")
FULLY_CONNECTED = Misreading(
    ("Gemm",), _is_not_fully_connected, "needs a bias for each output, and ignores `transA`", "8.2", "7.2"
)
VECTOR = Misreading(("MatMul",), _multiplies_one_vector, "takes a vector for a matrix of one row", "8.0")
LOPSIDED_AVERAGE = Misreading(
    ("AveragePool",),
    lambda node: any(excess not in (0, 1) for excess in _excess_at_the_end(node)[:2]),
    "needs as much padding at the end as at the start, or one more",
    "8.5",
)
LOPSIDED_VOLUME = Misreading(
    ("ConvTranspose",),
    _is_lopsided_volume,
    "needs equal padding at both ends of a volume, once `output_padding` is taken off",
    "8.4",
)
LOPSIDED_DEFORMATION = Misreading(
    ("DeformConv",),
    lambda node: any(_excess_at_the_end(node)),
    "needs equal padding at both ends",
    fix=_FIX_SIZES,
)
IMPLIED_PADDING = Misreading(
    ("ConvTranspose",),
    is_padded_otherwise,
    f"derives other padding than ONNX does from `output_shape` or `auto_pad`, {WRONG}",
    fix=_FIX_SIZES,
)
INTEGER_FILL = Misreading(
    ("Pad",), _fills_with_an_integer, f"reads an integer's bits as a float, {WRONG}", "8.4", "8.2"
)
ODD_POWER = Misreading(("GlobalLpPool",), _keeps_signs, f"takes no absolute value, {WRONG}")
ASYMMETRIC = Misreading(
    ("Resize",),
    _is_linear_and_asymmetric,
    f"aligns the corners in place of linear with asymmetric, {WRONG}",
    "8.0",
    "7.1",
    _FIX_SIZES,
)
# The changelog of 10.9 has "Fixed support for opset 18+ ScatterND".
IDLE_REDUCTION = Misreading(
    ("ScatterND",),
    lambda node: node.attributes.get_string("reduction") == "none",
    "refuses the attribute `reduction`, even as none",
    "10.9",
    "10.0",
)
IDLE_PADS = Misreading(
    ("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"),
    _has_idle_pads,
    "refuses `pads` beside `auto_pad`, even as zeros",
    None,
)
IDLE_AXIS = Misreading(
    QDQ,
    lambda node: "axis" in node.attributes and _rank(node) == 0,
    "refuses an `axis` of a scalar",
    since="8.2",
)
CHANNEL_AXIS = Misreading(
    QDQ, _scales_by_default_axis, f"takes `axis` for 0 by default, {WRONG}", since="8.0"
)
_ALL = (
    *(INDEX_FROM_THE_END, NO_AXES, CROPPING, KERNEL_SHAPE, UPPER, SAMPLING_RATIO, GRID_MODE, FLAT_EDGE),
    *(SQUEEZE_ALL, SQUEEZE_DYNAMIC, BACKWARDS, NO_BIAS, FULLY_CONNECTED, VECTOR, LOPSIDED_AVERAGE),
    *(LOPSIDED_VOLUME, LOPSIDED_DEFORMATION, IMPLIED_PADDING, INTEGER_FILL, ODD_POWER, ASYMMETRIC),
    *(AXES_INPUT, UNEVEN, IDLE_REDUCTION, IDLE_PADS, IDLE_AXIS, CHANNEL_AXIS),
)


def misread_nodes(traced: TracedGraph) -> Iterator[Blocker]:
    for node in traced.nodes:
        for each in _ALL:
            if node.op_type in traced.operators and each.is_certain(traced.platform, node):
                cause = f"{traced.platform.title}'s {node.op_type} {each.cause}."
                yield fault(node, "misread", cause, each.fix)


def misread_values(traced: TracedGraph) -> Iterator[Blocker]:
    """Misreadings that show only in traced values and shapes, or in the graph's opset."""
    platform, traces = traced.platform, (traced.smallest, traced.largest)

    def is_computed_negative(node: ir.Node, index: int) -> bool:
        values = (each.input(node, index).value for each in traces)
        is_negative = any(value is not None and (value < 0).any() for value in values)
        return is_negative and constant_of(input_of(node, index)) is None

    for node in traced.nodes:
        if INDEX_FROM_THE_END.concerns(platform, node) and is_computed_negative(node, 1):
            yield fault(node, "misread", f"{platform.title}'s Gather {INDEX_FROM_THE_END.cause}.", LOWERED)
        elif BACKWARDS.concerns(platform, node) and (
            is_computed_negative(node, 4) or traced.largest.input(node, 4).from_data
        ):
            cause = f"{platform.title}'s Slice {BACKWARDS.cause}, and this step is computed."
            yield fault(node, "misread", cause, "Give it a fixed step, or use TensorRT 7.2 or later.")
        elif node.op_type in ("Softmax", "LogSoftmax") and not platform.at_least("8.0"):
            rank, axis = len(traced.largest.input(node, 0).shape or ()), node.attributes.get_int("axis")
            is_last = axis in (-1, rank - 1) or (axis is None and rank == 2)
            if traced.model.opset_imports[""] >= 13 and not is_last:
                cause = f"{platform.title}'s {node.op_type} spans every axis from `axis` on, {WRONG}."
                yield fault(node, "misread", cause, LOWERED)


def attributes_from_the_future(traced: TracedGraph) -> Iterator[Blocker]:
    """No parser refuses an attribute that it has never heard of. Lowering removes all that it can."""
    if (traced.platform.opset or 0) > _NEWEST_OPSET:
        return
    for node in traced.nodes:
        is_native = not node.domain and node.op_type in traced.operators.native
        if not is_native or not onnx.defs.has(node.op_type, _NEWEST_OPSET):
            continue
        known = onnx.defs.get_schema(node.op_type, _NEWEST_OPSET).attributes
        for name, now in onnx.defs.get_schema(node.op_type).attributes.items():
            given = node.attributes.get(name)
            if given is None or name in known:
                continue
            if not now.default_value.type or given.value != deserialize_attribute(now.default_value).value:
                cause = f"{traced.platform.title}'s {node.op_type} is older than its `{name}`, {WRONG}."
                yield fault(node, "misread", cause, "Export the model at an earlier opset.")
