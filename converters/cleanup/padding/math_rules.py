"""These rules pad the operators that compute."""

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.padder import INT64, Padder, Shape
from converters.cleanup.padding.sizes import Dim, Size, bound, broadcast
from converters.errors import Unsupported
from converters.graph.editing import required
from converters.graph.operators import axes_of
from converters.heads.nms.crowds import sort_keys
from converters.heads.nms.rules import TOPK_LIMIT

_ACROSS = "works across the rows, so the padding would change its result"
# A NaN in the padding would stop calibration, and so would an infinity once it is multiplied by zero.
_NOT_FOR_EVERY_VALUE = {"Div", "Mod", "Log", "Sqrt", "Reciprocal", "Pow", "Exp", "Acos", "Asin", "Acosh"}
_HUGE = 1e30


def elementwise(pad: Padder, node: ir.Node) -> Shape:
    shape = broadcast(pad.shape(value) for value in node.inputs if value is not None)
    if node.op_type in _NOT_FOR_EVERY_VALUE:
        index = 1 if node.op_type in ("Div", "Mod") else 0
        node.replace_input_with(index, pad.blanked(required(node, index), 1))
    return shape


def row_by_row(pad: Padder, node: ir.Node) -> Shape:
    """Convolutions, pools, Gemm and the like, with the rows on axis 0 of the first input."""
    rows, *rest = first_shape(pad, node)
    if any(isinstance(dim, Size) for dim in rest) or node.attributes.get_int("transA") == 1:
        raise Unsupported(_ACROSS)
    return [rows, *pad.example(node.outputs[0]).shape[1:]]


def matmul(pad: Padder, node: ir.Node) -> Shape:
    left, right = pad.shape(required(node)), pad.shape(required(node, 1))
    if isinstance(left[-1], Size) or isinstance(right[-2:][0], Size):
        raise Unsupported(_ACROSS)
    return [*broadcast([left[:-2], right[:-2]]), *left[-2:-1], *right[1:][-1:]]


def normalize(pad: Padder, node: ir.Node) -> Shape:
    shape = first_shape(pad, node)
    if any(isinstance(shape[axis], Size) for axis in axes_of(node, len(shape), pad.build.opset)):
        raise Unsupported(_ACROSS)
    return shape


def cumulative_sum(pad: Padder, node: ir.Node) -> Shape:
    shape = first_shape(pad, node)
    node.replace_input_with(0, pad.blanked(required(node), axes=range(len(shape))))
    return shape


def reduce(pad: Padder, node: ir.Node) -> Shape:
    """ArgMax and ArgMin too."""
    data, shape = required(node), first_shape(pad, node)
    axes = axes_of(node, len(shape), pad.build.opset)
    if any(isinstance(shape[axis], Size) for axis in axes):
        node.replace_input_with(0, pad.blanked(data, _neutral(node, pad.example(data).dtype), axes))
    keeps = node.attributes.get_int("keepdims", 1)
    return [1 if axis in axes else dim for axis, dim in enumerate(shape) if keeps or axis not in axes]


def _neutral(node: ir.Node, dtype: np.dtype) -> float:
    if node.op_type == "ReduceSum":
        return 0
    extreme = node.op_type.endswith(("Max", "Min")) and not node.attributes.get_int("select_last_index")
    if not extreme or dtype.kind not in "fi":
        raise Unsupported(_ACROSS)
    # Releases before 9.0 compute int64 as int32.
    is_float = dtype.kind == "f"
    largest = min(float(np.finfo(dtype).max), _HUGE) if is_float else min(np.iinfo(dtype).max, 2**31 - 1)
    return -largest if node.op_type.endswith("Max") else largest


def top_k(pad: Padder, node: ir.Node) -> None:
    build, data = pad.build, required(node)
    shape = pad.shape(data)
    axis = node.attributes.get_int("axis", -1) % len(shape)
    if pad.known(required(node, 1)) is not None:
        asked = pad.sizes(node, 1)[0]
    else:  # a K that is computed in some other way than by counting is bounded by the axis itself
        asked = pad.select(node, build.cast(required(node, 1), INT64), bound(shape[axis]))
    kept = pad.least(node, shape[axis], asked)
    if isinstance(kept, Size) and bound(kept) > TOPK_LIMIT:
        # A sort of more rows than TensorRT can sort is sound if only the first are read.
        part = kept.capped(pad.limits.get(node.name, bound(kept)))
        kept = pad.rankings[node] = pad.select(node, pad.value(part), bound(part))
    pad.feed(node, 1, [kept])
    result = [*shape[:axis], kept, *shape[axis + 1 :]]
    if isinstance(shape[axis], Size):
        if pad.example(data).dtype.kind != "f":
            raise Unsupported("sorts whole numbers, behind which no padding can be put")
        values = build.cast(data, ir.DataType.FLOAT)
        values = values if node.attributes.get_int("largest", 1) else build.op("Neg", values)
        keys = sort_keys(build, values, pad.real(shape, axis))
        places = build.node("TopK", keys, [bound(kept)], axis=axis, outputs=2).outputs[1]
        pad.replace(node, build.op("GatherElements", data, places, axis=axis), result)
        pad.replace(node, places, result, output=1)
    else:
        for value in node.outputs:
            pad.record(value, result)


def first_shape(pad: Padder, node: ir.Node) -> list[Dim]:
    """The shape of the first input, which must be the only padded one."""
    if any(value in pad.shapes for value in node.inputs[1:]):
        raise Unsupported(_ACROSS)
    return pad.shape(required(node))
