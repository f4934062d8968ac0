"""This module finds attention: queries times keys, a Softmax, and its odds times the values.

TensorRT fuses the three into one kernel, in 8 bits if all four factors have Q/DQ nodes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from converters.graph.editing import required
from converters.graph.names import key, name_of
from converters.graph.operators import op
from converters.graph.structure import sole_reader
from converters.precision.formats.number_format import NumberFormat
from converters.precision.structure import activations

_SCALES_OR_MASKS = frozenset({"Mul", "Div", "Add", "Where"})


class Attention(NamedTuple):
    scores: ir.Node
    result: ir.Node

    @property
    def names(self) -> list[str]:
        return [key(node) for node in self]

    @property
    def edges(self) -> list[tuple[ir.Node, int]]:
        return [(node, index) for node in self for index in (0, 1)]

    def has_kernel(self, fmt: NumberFormat, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether TensorRT has a fused kernel for these sizes. Without one, FP16's is the faster."""
        keys = shapes.get(name_of(required(self.scores, 1)), ())
        return len(keys) > 2 and keys[-2] in fmt.head_sizes and keys[-1] <= (fmt.most_tokens or keys[-1])


def attention_blocks(graph: ir.Graph) -> list[Attention]:
    live = set(activations(graph).values())
    blocks = []
    for node in graph:
        if op(node) == "MatMul" and live.issuperset(node.inputs):
            after = sole_reader(node.outputs[0])
            while after and op(after) in _SCALES_OR_MASKS:
                after = sole_reader(after.outputs[0])
            last = sole_reader(after.outputs[0]) if after and op(after) == "Softmax" else None
            if (
                after
                and last
                and op(last) == "MatMul"
                and last.inputs[1] in live
                and last.inputs[1] not in after.outputs
            ):
                blocks.append(Attention(node, last))
    return blocks
