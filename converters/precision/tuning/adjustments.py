"""Tuning changes a graph's constants as a plan says: channel gains, rounded weights and corrected biases."""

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


def apply_tuning(model: ir.Model, plan: Plan, known: Mapping[str, np.ndarray] | None = None) -> None:
    """`known` holds rounded weights that the caller has already computed."""
    found = {layer.name: layer for layer in layers(model.graph)}
    taken = names_in(model.graph)
    for name, change in plan.tuning.items():
        layer = found.get(name)
        if layer is None or (change.output_shift and not layer.tail):
            raise EngineryError(
                f"The plan tunes the layer that makes '{name}', but this target's graph has no such layer.",
                "Set calibration.tune_weights to false.",
            )
        if change.rounded and known and name in known:
            weights = known[name]
        else:
            weights = with_gains(layer, change.input_gains, change.output_gains)
            weights = round_with_feedback(weights, plan.number_format) if change.rounded else weights
        if change.output_gains or change.bias or change.input_shift or change.output_shift:
            bias = bias_of(layer) * np.array(change.output_gains or 1) + np.array(change.bias or 0)
            bias += change.input_shift * weights.reshape(len(weights), -1).sum(1, dtype=np.float64)
            set_constant(layer.node, 2, (bias - change.output_shift).astype(np.float32), taken)
        if change.output_shift:
            _lower_bounds(layer.tail[0], change.output_shift, taken)
        set_constant(layer.node, 1, weights, taken)


def _lower_bounds(rectifier: ir.Node, shift: float, taken: set[str]) -> None:
    rectifier.op_type = "Clip"
    set_constant(rectifier, 1, np.array(-shift, np.float32), taken)
    if (top := constant_of(input_of(rectifier, 2))) is not None:
        set_constant(rectifier, 2, np.array(top - shift, np.float32), taken)


def tunable(layer: Layer) -> bool:
    """Whether it is a Conv with a constant bias or none."""
    bias = layer.node.inputs[2:]
    return op(layer.node) == "Conv" and all(value is None or constant_of(value) is not None for value in bias)


def bias_of(layer: Layer) -> np.ndarray:
    bias = constant_of(input_of(layer.node, 2))
    return np.zeros(len(layer.weights), np.float32) if bias is None else bias


def by_channel(layer: Layer, weights: np.ndarray | None = None) -> np.ndarray:
    """A Conv's or Gemm's weights as [group, output, input, tap]."""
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
