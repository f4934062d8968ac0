"""This module writes QuantizeLinear and DequantizeLinear pairs in the form that TensorRT fuses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.editing import Builder, required, swap_names
from converters.graph.initializers import initializer, set_constant
from converters.graph.names import name_of
from converters.graph.operators import CONVOLUTIONS, QDQ, op
from converters.graph.structure import ancestors, descendants, readers
from converters.precision.formats.number_format import NumberFormat
from converters.precision.formats.scales import round_to_nearest, scale_of, weight_scales
from converters.precision.quantization.placement import KEEPS_VALUES, Placement
from converters.precision.structure import FLOAT, POINTWISE

# A rescaling may end in a Pad, which RTX fuses with the QuantizeLinear.
_BEFORE_A_QUANTIZE = KEEPS_VALUES | {"Pad"}


def has_qdq(model: ir.Model) -> bool:
    return any(node.op_type in QDQ for node in model.graph.all_nodes())


def insert_qdq(model: ir.Model, placement: Placement, ranges: Mapping[str, float], fmt: NumberFormat) -> None:
    """Each activation has one scale, and biases stay in float."""
    if model.opset_imports[""] < fmt.lowest_opset:
        raise EngineryError(
            f"Q/DQ needs opset {fmt.lowest_opset}, but the graph has {model.opset_imports['']}.",
            f"Set `{fmt.name}: cache` on this target." if "cache" in fmt.forms else "Use a newer TensorRT.",
        )
    build = _round_activations(model, placement, ranges, fmt)
    for layer in placement.layers:
        if op(layer.node) in CONVOLUTIONS:
            # TensorRT 8.5 does not take the kernel's size from weights that are no longer a constant.
            layer.node.attributes.add(ir.AttrInt64s("kernel_shape", layer.weights.shape[2:]))
        scales = weight_scales(layer.weights, layer.axis, fmt).reshape(-1 if fmt.per_channel_weights else ())
        beside = build.at(layer.node, f"{layer.name}/weights")
        weights = _pair(beside, required(layer.node, 1), scales, fmt, layer.axis)
        layer.node.replace_input_with(1, weights)


def simulate_quantization(
    model: ir.Model, placement: Placement, ranges: Mapping[str, float], fmt: NumberFormat
) -> None:
    """Gives the numbers of `insert_qdq`, but rounds the weights once and not for every batch."""
    build = _round_activations(model, placement, ranges, fmt)
    for layer in placement.layers:
        set_constant(layer.node, 1, round_to_nearest(layer.weights, layer.axis, fmt), build.taken)
    for value in placement.rounded_outputs:
        index = list(model.graph.outputs).index(value)
        model.graph.outputs[index] = rounded = _pair(build, value, scale_of(ranges[name_of(value)], fmt), fmt)
        if value.producer():
            swap_names(value, rounded)


def fused_with_qdq(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that TensorRT turns into quantized kernels. A Cast among them would split the kernel."""
    dequantized = [node.outputs[0] for node in graph if op(node) == "DequantizeLinear"]
    quantized = [required(node, 0) for node in graph if op(node) == "QuantizeLinear"]
    first = {node for value in dequantized for node in readers(value)}
    after = descendants([node.outputs[0] for node in first], lambda node: op(node) in POINTWISE)
    before = ancestors(quantized, lambda node: op(node) in _BEFORE_A_QUANTIZE)
    moving = {node for value in before if (node := value.producer()) and op(node) in _BEFORE_A_QUANTIZE}
    return first | moving | {node for value in after if (node := value.producer())}


def _round_activations(
    model: ir.Model, placement: Placement, ranges: Mapping[str, float], fmt: NumberFormat
) -> Builder:
    model.ir_version = max(model.ir_version, fmt.ir_version)
    build = Builder(model.graph, fmt.name)
    position = {node: index for index, node in enumerate(model.graph)}
    rounded: dict[ir.Value, ir.Value] = {}
    for node, index in sorted(placement.edges, key=lambda edge: (position[edge[0]], edge[1])):
        value = required(node, index)
        if value not in rounded:
            scale = scale_of(ranges[name_of(value)], fmt)
            rounded[value] = _pair(build.at(node, name_of(value)), value, scale, fmt)
        node.replace_input_with(index, rounded[value])
    return build


def _pair(build: Builder, value: ir.Value, scales: np.ndarray, fmt: NumberFormat, axis: int = 0) -> ir.Value:
    dtype = ir.DataType[fmt.element_type]
    attributes: dict[str, Any] = {"axis": axis} if scales.ndim else {}
    quantize = build.node("QuantizeLinear", value, None, None, **attributes)
    scale = initializer(quantize, "scale", scales, build.taken)
    zero = initializer(quantize, "zero", np.zeros(scales.shape, dtype.numpy()), build.taken)
    quantize.replace_input_with(1, scale)
    quantize.replace_input_with(2, zero)
    result = build.op("DequantizeLinear", quantize.outputs[0], scale, zero, **attributes)
    quantize.outputs[0].dtype, result.dtype = dtype, FLOAT
    result.shape = value.shape
    return result
