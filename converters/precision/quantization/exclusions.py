"""Finds a pattern that TensorRT 8.5 builds into a wrong engine, without a word.

    Conv ─ Clip(min < 0) ─ QuantizeLinear

A Hardtanh is such a Clip. ReLU6, whose minimum is zero, is not.
"""

import onnx_ir as ir

from converters.graph.editing import constant_of
from converters.precision.structure import POINTWISE, RESHAPES, WEIGHTED, downstream, op, readers

# TensorRT moves a QuantizeLinear up through these, until it meets the Clip.
_COMMUTING = RESHAPES | {"MaxPool", "GlobalMaxPool", "Concat", "Resize", "Slice", "Split", "Pad"}


def clipped_below_zero(graph: ir.Graph) -> dict[ir.Value, ir.Node]:
    """The tensors that must not be quantized, each with the Clip that it comes from."""
    results = downstream(
        [node.outputs[0] for node in graph if op(node) in WEIGHTED],
        lambda node: op(node) in POINTWISE | _COMMUTING,
    )
    return {
        value: node
        for node in graph
        if op(node) == "Clip" and node.inputs[0] in results and _passes_negatives(node)
        for value in downstream(node.outputs, lambda after: op(after) in _COMMUTING)
    }


def quantized_clips(graph: ir.Graph) -> list[ir.Node]:
    """Those that the graph's own Q/DQ nodes read."""
    found = {
        clip
        for value, clip in clipped_below_zero(graph).items()
        if any(op(node) == "QuantizeLinear" for node in readers(value))
    }
    return [node for node in graph if node in found]


def _passes_negatives(clip: ir.Node) -> bool:
    lowest = constant_of(clip.inputs[1]) if len(clip.inputs) > 1 else clip.attributes.get_float("min")
    return lowest is None or bool(lowest < 0)
