"""Tuning changes a layer's constants as a plan says: channel gains, rounded weights and a corrected bias."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.editing import constant_of, input_of, names_in
from converters.graph.initializers import set_constant
from converters.graph.operators import op
from converters.precision.record import Plan
from converters.precision.structure import Layer, layers
from converters.precision.tuning.rounding import round_with_feedback

NOT_IN_THE_GRAPH = "Set calibration.tune_weights to false."


def tune_layers(model: ir.Model, plan: Plan, known: Mapping[str, np.ndarray] | None = None) -> None:
    """`known` holds rounded weights that the caller has already computed."""
    found = {layer.name: layer for layer in layers(model.graph)}
    taken = names_in(model.graph)
    for name, change in plan.tuning.items():
        layer = found.get(name)
        moves_bias = change.output_gains or change.bias or change.input_shift or change.output_shift
        slot = bias_input(layer) if layer else None
        if layer is None or (change.output_shift and not layer.tail) or (moves_bias and not slot):
            raise EngineryError(
                f"The plan tunes the layer that makes '{name}', but this target's graph has no such layer.",
                NOT_IN_THE_GRAPH,
            )
        if change.rounded and known and name in known:
            weights = known[name]
        else:
            weights = with_gains(layer, change.input_gains, change.output_gains)
            if change.rounded:
                weights = round_with_feedback(weights, plan.number_format, layer.axis)
        if moves_bias and slot:
            sums = by_channel(layer, weights).sum((2, 3), dtype=np.float64).reshape(-1)
            bias = constant_of(input_of(*slot))
            bias = (np.zeros(len(sums)) if bias is None else bias) * np.array(change.output_gains or 1)
            bias += np.array(change.bias or 0) + change.input_shift * sums - change.output_shift
            set_constant(*slot, bias.astype(np.float32), taken)
        if change.output_shift:
            _lower_bounds(layer.tail[0], change.output_shift, taken)
        set_constant(layer.node, 1, weights, taken)


def _lower_bounds(rectifier: ir.Node, shift: float, taken: set[str]) -> None:
    rectifier.op_type = "Clip"
    set_constant(rectifier, 1, np.array(-shift, np.float32), taken)
    if (top := constant_of(input_of(rectifier, 2))) is not None:
        set_constant(rectifier, 2, np.array(top - shift, np.float32), taken)


def takes_gains(layer: Layer) -> bool:
    """Whether its weights can undo a gain on each channel of its input."""
    return op(layer.node) != "ConvTranspose" and not layer.node.attributes.get_int("transA", 0)


def takes_a_shift(layer: Layer) -> bool:
    """Whether its bias can undo a shift of its input. Padding would stand for the shift, and not for zero."""
    attributes = layer.node.attributes
    if attributes.get_string("auto_pad", "").startswith("SAME"):
        return bool(bias_input(layer)) and all(size == 1 for size in layer.weights.shape[2:])
    return bool(bias_input(layer)) and not any(attributes.get_ints("pads", ()))


def bias_input(layer: Layer) -> tuple[ir.Node, int] | None:
    """The node and the input that hold a constant bias for each channel, or that could."""
    node, index = layer.node, 2
    if op(node) == "MatMul":
        if not layer.tail or op(layer.tail[0]) != "Add":
            return None
        node, index = layer.tail[0], int(layer.tail[0].inputs[0] is node.outputs[0])
    is_plain = takes_gains(layer) and all(
        node.attributes.get_float(name, 1) == 1 for name in ("alpha", "beta")
    )
    bias, channels = constant_of(input_of(node, index)), layer.weights.shape[layer.axis]
    fits = not input_of(node, index) or (bias is not None and bias.shape[-1:] == (channels,) == (bias.size,))
    return (node, index) if is_plain and fits else None


def is_plain_conv(layer: Layer) -> bool:
    """Whether it is a Conv with a constant bias or none."""
    return op(layer.node) == "Conv" and bool(bias_input(layer))


def by_channel(layer: Layer, weights: np.ndarray | None = None) -> np.ndarray:
    """The weights of a layer that takes gains, as [group, output, input, tap]."""
    weights = layer.weights if weights is None else weights
    weights = weights.T if layer.axis else weights
    return weights.reshape(layer.groups, len(weights) // layer.groups, weights.shape[1], -1)


def with_gains(layer: Layer, inputs: tuple[float, ...], outputs: tuple[float, ...]) -> np.ndarray:
    weights = by_channel(layer)
    if inputs:
        weights = weights / np.array(inputs, np.float32).reshape(layer.groups, 1, -1, 1)
    if outputs:
        weights = weights * np.array(outputs, np.float32).reshape(layer.groups, -1, 1, 1)
    shape = layer.weights.shape
    return np.ascontiguousarray(weights.reshape(shape[::-1]).T if layer.axis else weights.reshape(shape))
