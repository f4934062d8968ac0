"""These rules join several facts about a node, which a row of the catalogue can't do."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from converters.graph.editing import constant_of, input_of
from converters.graph.operators import QDQ, RECURRENT
from converters.heads.nms.rules import TOPK_LIMIT
from targets.check.blocker import Blocker
from targets.check.traced_graph import TracedGraph, fault
from targets.lowering.operators.attributes import misses_allow_zero
from targets.lowering.operators.deconvolution import is_strided_and_dilated
from targets.lowering.operators.einsum import einsum_refused
from targets.lowering.operators.padding import padding_refused
from targets.lowering.operators.recurrent import has_unlike_directions
from targets.lowering.operators.resize import fractional_scales, is_whole, resize_mode_refused
from targets.lowering.parser_bug import LOWERED

Found = Iterator[tuple[str, str, str]]
"""The rule, the cause and the fix."""


def special_cases(traced: TracedGraph) -> Iterator[Blocker]:
    for node in traced.nodes:
        if node.op_type in _RULES and node.op_type in traced.operators:
            for found in _RULES[node.op_type](traced, node):
                yield fault(node, *found)


def _top_k(traced: TracedGraph, node: ir.Node) -> Found:
    given = traced.largest.input(node, 1).value
    k = node.attributes.get_int("k") if given is None else int(given.flat[0])
    if k is not None and k > TOPK_LIMIT:
        cause = f"TopK keeps {k} values; TensorRT's limit is {TOPK_LIMIT}."
        yield "topk", cause, f"Keep at most {TOPK_LIMIT}."


def uneven_resizes(traced: TracedGraph) -> Iterator[Blocker]:
    cause = "Resize's scale can give a size that is not whole, and TensorRT then shifts the pixels."
    fix = (
        "Resize to sizes: in PyTorch, with `recompute_scale_factor=True`. "
        "`enginery build` rewrites it at a fixed height and width, or for a scale such as 0.5 or 1.25."
    )
    for node in traced.nodes:
        if node.op_type != "Resize" or not (scales := fractional_scales(node)):
            continue
        low, high = (each.input(node, 0).shape for each in (traced.smallest, traced.largest))
        if not low or not high:
            continue
        if any(low[axis] != high[axis] or not is_whole(low[axis] or 0, by) for axis, by in scales.items()):
            yield fault(node, "attribute", cause, fix)


def _resize(traced: TracedGraph, node: ir.Node) -> Found:
    if traced.model.opset_imports[""] >= 11 and (modes := resize_mode_refused(traced.platform, node)):
        cause = f"{traced.title}'s Resize does not take {modes}."
        yield "attribute", cause, "Give its input a fixed height and width."
    if "axes" in node.attributes and input_of(node, 3) is not None and traced.varies(node.inputs[0]):
        cause = f"{traced.title}'s Resize takes `axes` with sizes only on an input of fixed shape."
        yield "attribute", cause, LOWERED
    before, after = traced.largest.input(node, 0).shape, traced.largest[node.outputs[0]].shape
    inner = {"linear": 3, "cubic": 2}.get(node.attributes.get_string("mode") or "")
    if inner and before and after and None not in before + after and before[:-inner] != after[:-inner]:
        cause = f"{traced.title}'s Resize interpolates only along the last {inner} axes."
        yield "attribute", cause, "Transpose the tensor around it in the model."


def _pad(traced: TracedGraph, node: ir.Node) -> Found:
    if traced.platform.at_least("8.2"):
        return
    given = traced.largest.input(node, 1).value
    pads = np.reshape(node.attributes.get_ints("pads") or () if given is None else given, (2, -1)).any(axis=0)
    fill = traced.largest.input(node, 2).value
    has_fill = bool(node.attributes.get_float("value") or (fill is not None and fill.any()))
    if padding_refused(traced.platform, np.flatnonzero(pads) - np.size(pads), has_fill):
        cause = f"{traced.title}'s Pad adds only zeros, to two axes at most (before 8.0, the last two)."
        yield "attribute", cause, "Write it as a Concat, or use TensorRT 8.2 or later."


def _reshape(traced: TracedGraph, node: ir.Node) -> Found:
    if misses_allow_zero(traced.platform, traced.model.opset_imports[""], node):
        yield "opset", f"{traced.title}'s Reshape needs `allowzero` written out.", LOWERED


def _axes_as_input(traced: TracedGraph, node: ir.Node) -> Found:
    if input_of(node, 1) is not None and not traced.platform.at_least("8.0"):
        cause = f"{traced.title}'s {node.op_type} is that of opset 11, with one input."
        yield "opset", cause, LOWERED


def _convolution(traced: TracedGraph, node: ir.Node) -> Found:
    given, weights = (traced.largest.input(node, index).shape or () for index in (0, 1))
    if len(given) > 1 and len(weights) > 1 and given[1] and weights[1] and not traced.sizes.guessed:
        wanted = weights[1] * node.attributes.get_int("group", 1)
        if given[1] != wanted:
            cause = f"Conv gets {given[1]} channels, but its weights are for {wanted}."
            yield "shape", cause, "Check the input's shape and layout against the model."


def _deconvolution(traced: TracedGraph, node: ir.Node) -> Found:
    if traced.platform.builder == "rtx" and is_strided_and_dilated(node):
        yield "attribute", "TensorRT-RTX has no ConvTranspose that is both strided and dilated.", LOWERED


def _matrix_product(traced: TracedGraph, node: ir.Node) -> Found:
    left, right = (traced.largest.input(node, index).shape or () for index in (0, 1))
    if traced.platform.at_least("8.0") and len(left) == 1 and len(right) > 2 and right[0] != 1:
        cause = f"{traced.title}'s MatMul takes no vector times a stack of matrices."
        yield "rank", cause, "Make the vector a matrix of one row, in the model."


def _attention(traced: TracedGraph, node: ir.Node) -> Found:
    query = traced.largest.input(node, 0)
    if query.dtype == ir.DataType.FLOAT and (query.shape or ())[-2:-1] != (1,):
        cause = f"{traced.title}'s Attention needs a fused kernel, and has none for float32 sequences."
        yield "type", cause, LOWERED


def _remainder(traced: TracedGraph, node: ir.Node) -> Found:
    dtype = traced.largest.input(node, 0).dtype
    if dtype and dtype.is_floating_point() and not node.attributes.get_int("fmod"):
        yield "attribute", "TensorRT's Mod of floats needs fmod = 1.", "Write it as x - Floor(x / y) * y."


def _einsum(traced: TracedGraph, node: ir.Node) -> Found:
    if einsum_refused(traced.platform, node):
        equation = node.attributes.get_string("equation")
        cause = f"{traced.title}'s Einsum takes no ellipsis, diagonal or third input: '{equation}'."
        yield "attribute", cause, "Write it with MatMul, or spell out its axes."


def _recurrent(traced: TracedGraph, node: ir.Node) -> Found:
    if has_unlike_directions(node):
        cause = f"TensorRT's {node.op_type} needs the same activations in both directions."
        yield "attribute", cause, "Use one node for each direction."


def _dropout(traced: TracedGraph, node: ir.Node) -> Found:
    training = constant_of(input_of(node, 2))
    if training is not None and training.any():
        yield "attribute", "Dropout is in training mode.", "Export the model in evaluation mode."


def _quantization(traced: TracedGraph, node: ir.Node) -> Found:
    fix = "Quantize symmetrically to int8, or start from the float model and set `precision: int8`."
    if not traced.platform.at_least("8.0"):
        cause = f"{traced.title} cannot build a Q/DQ graph, which needs TensorRT 8.0."
        yield "quantization", cause, "Start from the float model and set `precision: int8`."
    zero_point, scale = constant_of(input_of(node, 2)), constant_of(input_of(node, 1))
    if zero_point is not None and zero_point.astype(np.float32).any():
        yield "quantization", f"{node.op_type} has a zero point other than 0.", fix
    if scale is not None and not (scale.astype(np.float32) > 0).all():
        yield "quantization", f"{node.op_type} has a scale that is not positive.", fix
    if traced.options.dla is not None and not traced.platform.strongly_typed:
        cause = f"On {traced.title} the DLA takes no Q/DQ nodes."
        yield "quantization", cause, "Start from the float model, or remove `dla`."


_RULES: dict[str, Callable[[TracedGraph, ir.Node], Found]] = {
    "Attention": _attention,
    "Conv": _convolution,
    "ConvTranspose": _deconvolution,
    "MatMul": _matrix_product,
    "Mod": _remainder,
    "Reshape": _reshape,
    **dict.fromkeys(("ReduceSum", "Split", "Squeeze", "Unsqueeze"), _axes_as_input),
    **dict.fromkeys(QDQ, _quantization),
    **dict.fromkeys(RECURRENT, _recurrent),
    "Dropout": _dropout,
    "Einsum": _einsum,
    "Pad": _pad,
    "Resize": _resize,
    "TopK": _top_k,
}
