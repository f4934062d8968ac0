"""Finds the pattern that we hold to blame where TensorRT 8.5 failed an assertion in `mergeScales`.

    Mul by one factor for each channel ─ QuantizeLinear

Merged into one layer, they have many factors and one offset. An SSD's L2 normalisation ends so.
"""

import onnx_ir as ir

from converters.graph.editing import constant_of
from converters.precision.structure import layers, op


def scaled_by_channel(graph: ir.Graph) -> set[ir.Value]:
    """A Mul that fuses into a weighted layer is not among them, nor one that follows an offset of its own."""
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
