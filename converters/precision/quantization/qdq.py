"""Writes INT8 into a graph as QuantizeLinear and DequantizeLinear pairs, in the form that TensorRT fuses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.editing import Builder, required
from converters.precision.quantization.placement import KEEPS_VALUES, Placement
from converters.precision.statistics.methods import LEVELS
from converters.precision.structure import FLOAT, POINTWISE, downstream, name_of, op, readers, upstream
from converters.precision.tuning.constants import initializer, set_constant

_PER_CHANNEL_SINCE = 13
# TensorRT wants positive scales, and GPUs flush denormal numbers to zero.
_SMALLEST_SCALE = 1e-30


def has_qdq(model: ir.Model) -> bool:
    return any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in model.graph.all_nodes())


def scale_of(limit: float | np.ndarray) -> np.ndarray:
    """For a range. A tensor that was always zero takes any scale."""
    scale = np.asarray(limit, np.float32) / np.float32(LEVELS)
    return np.where(scale > 0, np.maximum(scale, _SMALLEST_SCALE), 1 / LEVELS).astype(np.float32)


def weight_scales(weights: np.ndarray, axis: int) -> np.ndarray:
    """One for each output channel, with the weights' rank."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    peaks = np.abs(weights).max(others, keepdims=True)
    # A pruned channel borrows a neighbour's scale: one far off would cost its bias its precision.
    return scale_of(np.where(peaks > 0, peaks, peaks.max()))


def rounded_weights(weights: np.ndarray, axis: int) -> np.ndarray:
    scales = weight_scales(weights, axis)
    return np.rint(weights / scales) * scales


def insert_qdq(model: ir.Model, placement: Placement, ranges: Mapping[str, float]) -> None:
    """Symmetric: a scale a tensor for activations, a scale a channel for weights. Biases stay float."""
    if model.opset_imports[""] < _PER_CHANNEL_SINCE:
        raise EngineryError(
            f"Q/DQ needs opset {_PER_CHANNEL_SINCE}, but the graph has {model.opset_imports['']}.",
            "Set `int8: cache` on this target.",
        )
    build = _round_activations(model, placement, ranges)
    for layer in placement.layers:
        if op(layer.node) in ("Conv", "ConvTranspose"):
            # TensorRT 8.5 does not take the kernel's size from weights that are no longer a constant.
            layer.node.attributes.add(ir.AttrInt64s("kernel_shape", layer.weights.shape[2:]))
        scales = weight_scales(layer.weights, layer.axis).reshape(-1)
        weights = _pair(
            build.at(layer.node, f"{layer.name}/weights"), required(layer.node, 1), scales, layer.axis
        )
        layer.node.replace_input_with(1, weights)


def simulate_int8(model: ir.Model, placement: Placement, ranges: Mapping[str, float]) -> None:
    """The same numbers at any opset, with the weights rounded once and not for every batch."""
    build = _round_activations(model, placement, ranges)
    for layer in placement.layers:
        set_constant(layer.node, 1, rounded_weights(layer.weights, layer.axis), build.taken)
    for value in placement.rounded_outputs:
        index = list(model.graph.outputs).index(value)
        model.graph.outputs[index] = rounded = _pair(build, value, scale_of(ranges[name_of(value)]))
        if value.producer():
            ir.convenience.rename_values([value, rounded], [name_of(rounded), name_of(value)])


def fused_with_qdq(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that TensorRT turns into INT8 kernels. A Cast among them would split the kernel."""
    dequantized = [node.outputs[0] for node in graph if op(node) == "DequantizeLinear"]
    quantized = [required(node, 0) for node in graph if op(node) == "QuantizeLinear"]
    first = {node for value in dequantized for node in readers(value)}
    after = downstream([node.outputs[0] for node in first], lambda node: op(node) in POINTWISE)
    before = upstream(quantized, lambda node: op(node) in KEEPS_VALUES)
    moving = {node for value in before if (node := value.producer()) and op(node) in KEEPS_VALUES}
    return first | moving | {node for value in after if (node := value.producer())}


def _round_activations(model: ir.Model, placement: Placement, ranges: Mapping[str, float]) -> Builder:
    build = Builder(model.graph, "int8")
    position = {node: index for index, node in enumerate(model.graph)}
    rounded: dict[ir.Value, ir.Value] = {}
    for node, index in sorted(placement.edges, key=lambda edge: (position[edge[0]], edge[1])):
        value = required(node, index)
        if value not in rounded:
            rounded[value] = _pair(build.at(node, name_of(value)), value, scale_of(ranges[name_of(value)]))
        node.replace_input_with(index, rounded[value])
    return build


def _pair(build: Builder, value: ir.Value, scales: np.ndarray, axis: int | None = None) -> ir.Value:
    attributes: dict[str, Any] = {} if axis is None else {"axis": axis}
    quantize = build.node("QuantizeLinear", value, None, None, **attributes)
    scale = initializer(quantize, "scale", scales, build.taken)
    zero = initializer(quantize, "zero", np.zeros(scales.shape, np.int8), build.taken)
    quantize.replace_input_with(1, scale)
    quantize.replace_input_with(2, zero)
    result = build.op("DequantizeLinear", quantize.outputs[0], scale, zero, **attributes)
    quantize.outputs[0].dtype, result.dtype = ir.DataType.INT8, FLOAT
    result.shape = value.shape
    return result
