"""These rules keep layers in float whatever the budget, because quantizing them is unsafe or useless."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from converters.graph.editing import constant_of, required
from converters.graph.names import key, name_of
from converters.graph.operators import MATRIX_PRODUCTS, RESHAPES, WEIGHTED, op
from converters.graph.structure import ancestors, descendants, readers
from converters.precision.formats.number_format import NumberFormat
from converters.precision.quantization.attention import attention_blocks
from converters.precision.quantization.placement import MOVES_VALUES, is_a_view, place, whole_of
from converters.precision.record import Plan
from converters.precision.structure import POINTWISE, Layer, after_swish, layers

# Of a joined range this many times its own, a tensor would keep four levels.
_UNLIKE = 32
_MOST_TAPS = 32
AFTER_A_CLIP = "reads a Clip with a negative minimum"


def float_by_rule(
    graph: ir.Graph,
    plan: Plan,
    tensorrt_8: bool,
    peaks: Mapping[str, float],
    shapes: Mapping[str, tuple[int, ...]],
    macs: Mapping[str, int],
) -> dict[str, str]:
    """The layers and joins that are never quantized in a plan's form and format, each with the reason."""
    form, fmt = plan.form, plan.number_format
    if form == "nvdla":
        return {}
    kept = {key(node): "joins unlike ranges" for node in graph if _joins_unlike(node, peaks)}
    joined = descendants([node.outputs[0] for node in graph if key(node) in kept], _only_moves)
    odds = descendants([node.outputs[0] for node in graph if op(node) == "Softmax"], _only_moves)
    found = layers(graph)
    feeding = ancestors([layer.input for layer in found])
    for layer in found:
        last = layer.output not in feeding
        if layer.input in joined:
            kept[layer.name] = "reads a tensor that joins unlike ranges"
        elif layer.input in odds and last:
            kept[layer.name] = "decodes boxes"
        elif form == "qdq" and op(layer.node) == "ConvTranspose" and layer.groups > 1:
            kept[layer.name] = "a grouped deconvolution has no axis of output channels"
        elif op(layer.node) in MATRIX_PRODUCTS and last and macs[layer.name] < sum(macs.values()) / 100:
            kept[layer.name] = f"a final matrix product too small to gain from {fmt.title}"
        elif form == "cache" and tensorrt_8 and (swish := after_swish(layer)) and swish.is_graph_output():
            kept[layer.name] = "its SiLU is an output, which TensorRT 8 cannot write from INT8"
        elif not _has_kernel(layer, fmt):
            kept[layer.name] = f"TensorRT has no {fmt.title} kernel for a convolution of its shape"
    if form == "cache":
        kept = on_unlike_parts(graph, peaks) | kept
    for block in attention_blocks(graph) if form == "qdq" else ():
        if tensorrt_8 or not block.has_kernel(fmt, shapes):
            kept |= dict.fromkeys(block.names, f"TensorRT does not fuse this attention in {fmt.title}")
    if form == "qdq" and tensorrt_8:
        clipped, scaled = _clipped_below_zero(graph), _scaled_by_channel(graph)
        for node, index in place(graph, form, ()).edges:
            if required(node, index) in clipped:
                kept.setdefault(key(node), AFTER_A_CLIP)
            elif required(node, index) in scaled:
                kept.setdefault(key(node), "reads a Mul by channel, which TensorRT 8.5 cannot quantize")
    return kept


def on_unlike_parts(graph: ir.Graph, ranges: Mapping[str, float]) -> dict[str, str]:
    """For a cache: the splits with a part that the whole's scale would drown, and the parts' readers."""
    splits = [
        node
        for part in place(graph, "cache", ()).scaled
        if (node := part.producer()) and is_a_view(node)
        if 0 < _UNLIKE * ranges.get(name_of(part), 0) < ranges.get(name_of(whole_of(part)), 0)
    ]
    parts = descendants([part for node in splits for part in node.outputs], is_a_view)
    reading = (layer.name for layer in layers(graph) if layer.input in parts)
    return dict.fromkeys(map(key, splits), "splits unlike ranges") | dict.fromkeys(
        reading, "reads a part of a tensor with unlike ranges"
    )


def _has_kernel(layer: Layer, fmt: NumberFormat) -> bool:
    """As NVIDIA's Model Optimizer has it for FP8."""
    if fmt.channel_multiple == 1 or op(layer.node) in MATRIX_PRODUCTS:
        return True
    outputs, inputs, *kernel = layer.weights.shape
    fits = min(inputs, outputs) >= fmt.channel_multiple and (inputs - outputs) % fmt.channel_multiple == 0
    return fits and op(layer.node) == "Conv" and layer.groups == 1 and math.prod(kernel) <= _MOST_TAPS


def _only_moves(node: ir.Node) -> bool:
    return op(node) in RESHAPES


def _joins_unlike(node: ir.Node, peaks: Mapping[str, float]) -> bool:
    if op(node) != "Concat":
        return False
    joined = [peak for value in node.inputs if value and (peak := peaks.get(name_of(value)))]
    return bool(joined) and max(joined) > _UNLIKE * min(joined)


def _clipped_below_zero(graph: ir.Graph) -> dict[ir.Value, ir.Node]:
    """The tensors that must not be quantized, each with the Clip that it comes from.

        Conv ─ Clip(min < 0) ─ QuantizeLinear

    TensorRT 8.5 builds this into a wrong engine, without a word. A Hardtanh is such a Clip, and ReLU6 is not.
    """
    products = [node.outputs[0] for node in graph if op(node) in WEIGHTED]
    results = descendants(products, lambda node: op(node) in POINTWISE | MOVES_VALUES)
    return {
        value: node
        for node in graph
        if op(node) == "Clip" and node.inputs[0] in results and _passes_negatives(node)
        for value in descendants(node.outputs, lambda after: op(after) in MOVES_VALUES)
    }


def quantized_clips(graph: ir.Graph) -> list[ir.Node]:
    """Those that the graph's own Q/DQ nodes read."""
    clips = _clipped_below_zero(graph)
    found = {clip for value, clip in clips.items() if "QuantizeLinear" in map(op, readers(value))}
    return [node for node in graph if node in found]


def _passes_negatives(clip: ir.Node) -> bool:
    lowest = constant_of(clip.inputs[1]) if len(clip.inputs) > 1 else clip.attributes.get_float("min")
    return lowest is None or bool(lowest < 0)


def _scaled_by_channel(graph: ir.Graph) -> set[ir.Value]:
    """The tensors on which we blame an assertion that TensorRT 8.5 failed in `mergeScales`.

        Mul by one factor for each channel ─ QuantizeLinear

    Merged into one layer, they have many factors and one offset. An SSD's L2 normalisation ends so.
    A Mul that fuses into a weighted layer is not among them, nor one that follows an offset of its own.
    """
    fused = {node for layer in layers(graph) for node in layer.tail}
    return {
        node.outputs[0]
        for node in graph
        if node not in fused
        and _is_by_channel(node, "Mul")
        and not any(_is_by_channel(value.producer(), "Add", "Sub") for value in node.inputs if value)
    }


def _is_by_channel(node: ir.Node | None, *op_types: str) -> bool:
    if node is None or op(node) not in op_types:
        return False
    constants = (numbers for value in node.inputs if (numbers := constant_of(value)) is not None)
    return any(each.ndim >= 3 and each.size == each.shape[-3] > 1 for each in constants)
