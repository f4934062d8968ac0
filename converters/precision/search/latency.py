"""This module estimates an engine's latency, so that the search can tell what a layer in float costs.

It is a roofline model in the proportions of a Jetson Orin, at batch 1. Time is counted in bytes moved.
Only ratios of its figures mean anything.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from converters.graph.names import name_of
from converters.graph.operators import RESHAPES, op
from converters.graph.structure import descendants
from converters.precision.quantization.placement import BETWEEN_LAYERS, within_pointwise
from converters.precision.structure import Layer, activations, after_swish

_LAUNCH = 200_000
# In FP16 tensor cores do half as many. A depthwise convolution cannot use them.
_MULTIPLY_ADDS_A_BYTE, _DEPTHWISE_A_BYTE = 128, 16
_FREE = RESHAPES | {"Concat", "Split", "Slice"}


class Latency:
    """`macs` has every convolution and matrix product, and gives the order of a mask."""

    def __init__(
        self,
        graph: ir.Graph,
        layers: Sequence[Layer],
        shapes: Mapping[str, tuple[int, ...]],
        macs: Mapping[str, int],
    ) -> None:
        self._shapes, self._places = shapes, {name: place for place, name in enumerate(macs)}
        self._work = np.array([count / _MULTIPLY_ADDS_A_BYTE for count in macs.values()])
        self._reformats, self._feeds = np.zeros(len(macs)), np.zeros((len(macs), len(macs)), bool)
        readers: dict[ir.Value, list[int]] = {}
        for layer in layers:
            readers.setdefault(layer.input, []).append(self._places[layer.name])
        inside: set[ir.Value] = set()
        for layer in layers:
            place, result = self._places[layer.name], after_swish(layer) or layer.output
            if layer.is_depthwise:
                self._work[place] = macs[layer.name] / _DEPTHWISE_A_BYTE
            self._work[place] += self._size(layer.input) + self._size(result) + layer.weights.size
            self._reformats[place] = self.pointwise(result)
            for value in descendants([result], lambda node: op(node) in BETWEEN_LAYERS):
                self._feeds[place, readers.get(value, [])] = True
            inside |= {result, *(node.outputs[0] for node in layer.tail)}
        kernels = [
            value
            for name, value in activations(graph).items()
            if value.producer() and op(value.producer()) not in _FREE and name not in macs
            if value not in inside and not within_pointwise(value)
        ]
        self._rest = _LAUNCH * len(macs) + sum(map(self.pointwise, kernels))
        self.in_fp16 = max(self.of(self.mask(())), 1)

    def pointwise(self, value: ir.Value) -> float:
        """A kernel of its own that turns this tensor from FP16 into 8 bits, or back."""
        return _LAUNCH + 3 * self._size(value)

    def mask(self, quantized: Collection[str]) -> np.ndarray:
        return np.array([name in quantized for name in self._places], bool)

    def of(self, quantized: np.ndarray) -> float:
        """With the layers of this mask in 8 bits, and the others in FP16."""
        crossing = (self._feeds & (quantized[:, None] != quantized)).any(1)
        return float(self._rest + (self._work * (2 - quantized)).sum() + self._reformats[crossing].sum())

    def _size(self, value: ir.Value) -> int:
        return math.prod(self._shapes.get(name_of(value), ()))
