"""This module keeps a quantizer's saturation, wherever it can change a value.

A quantizer removes a Relu or a Clip whose work the saturation does, and leaves no trace of it. So the bounds
stay, unless the operators ahead already keep the tensor within them.
"""

from math import inf

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder, constant_of, input_of, required
from converters.graph.operators import RESHAPES, op

Bounds = tuple[float, float]

_BOUNDED = {"Sigmoid": (0.0, 1.0), "HardSigmoid": (0.0, 1.0), "Softmax": (0.0, 1.0), "Tanh": (-1.0, 1.0)}
_WITHIN_INPUT = RESHAPES | {
    *("MaxPool", "GlobalMaxPool", "GlobalAveragePool", "ReduceMean", "ReduceMax", "Slice", "Split"),
    *("Gather", "Expand", "Tile", "DepthToSpace", "SpaceToDepth"),
}
_DEEPEST = 12


def saturated(
    build: Builder, value: ir.Value, low: np.ndarray, high: np.ndarray, step: np.ndarray
) -> tuple[ir.Value, float]:
    """A fresh tensor between the bounds, and by how much it may still pass them, which is at most a step."""
    least, most = bounds_of(value)
    under, over = low - least, most - high
    cuts_low, cuts_high = bool((under > 1.01 * step).any()), bool((over > 1.01 * step).any())
    excess = max(0.0 if cuts_low else float(under.max()), 0.0 if cuts_high else float(over.max()), 0.0)
    if cuts_low and not low.any() and not high.ndim:
        return build.op("Clip", value, low, high) if cuts_high else build.op("Relu", value), excess
    # No Clip: one with a negative minimum would keep the next layer out of INT8.
    value = build.op("Max", value, low) if cuts_low else value
    return build.op("Min", value, high) if cuts_high else build.op("Identity", value), excess


def bounds_of(value: ir.Value, depth: int = 0) -> Bounds:
    """The least and the most that a tensor can hold, whatever the graph is fed."""
    if (constant := constant_of(value)) is not None and constant.size:
        return float(constant.min()), float(constant.max())
    node = value.producer()
    if node is None or value.index() or depth > _DEEPEST:
        return -inf, inf

    def of(index: int, default: Bounds = (-inf, inf)) -> Bounds:
        given = input_of(node, index)
        return default if given is None else bounds_of(given, depth + 1)

    kind = op(node)
    if kind in _WITHIN_INPUT or (kind == "Resize" and _averages(node)):
        return bounds_of(required(node), depth + 1)
    if kind == "Relu":
        return max(of(0)[0], 0.0), max(of(0)[1], 0.0)
    if kind == "Clip":
        floor, ceiling = of(1, (-inf, -inf)), of(2, (inf, inf))
        least, most = (min(max(x, a), b) for x, a, b in zip(of(0), floor, ceiling, strict=True))
        return least, most
    if kind in ("Max", "Min", "Concat"):
        lows, highs = zip(*(of(index) for index in range(len(node.inputs))), strict=True)
        return (max if kind == "Max" else min)(lows), (min if kind == "Min" else max)(highs)
    return _BOUNDED.get(kind, (-inf, inf))


def _averages(resize: ir.Node) -> bool:
    """Cubic weights overshoot, and a crop fills what lies outside."""
    modes = (resize.attributes.get_string(name) for name in ("mode", "coordinate_transformation_mode"))
    return {"cubic", "tf_crop_and_resize"}.isdisjoint(modes)
