"""This module estimates an engine's latency, so that the search can tell what a layer in float costs.

It is a roofline model in the proportions of a Jetson Orin at batch 1, which are about those of an H200 at
batch 32. Time is counted in bytes moved.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from converters.graph.names import name_of
from converters.graph.operators import RESHAPES, op
from converters.graph.structure import ancestors, descendants
from converters.precision.formats.number_format import Form
from converters.precision.quantization.placement import (
    BETWEEN_LAYERS,
    KEEPS_VALUES,
    place,
    within_pointwise,
)
from converters.precision.structure import AVERAGES, POINTWISE, Layer, activations, layers
from converters.precision.tuning.rescaling import Rescalable
from converters.settings.precision import Scheme

_LAUNCH = 400_000
# In FP16 tensor cores do half as many. A depthwise convolution cannot use them.
_MULTIPLY_ADDS_A_BYTE, _DEPTHWISE_A_BYTE = 256, 8
# Convolutions read and write 8-bit channels in blocks of this many.
_BLOCK = 32
# In FP16, TensorRT 8.5 has a fast depthwise kernel only up to 3×3.
_FAST_TAPS, _SLOW_DEPTHWISE = 9, 2.5
_FREE = RESHAPES | {"Concat", "Split", "Slice"}
_JOINED_BY_A_RESCALING = POINTWISE - {"Relu", "Clip", "Add"} | {"Gelu", "Mish"}


class Latency:
    """`macs` has every convolution and matrix product, and gives the order of a mask."""

    def __init__(
        self,
        graph: ir.Graph,
        form: Form,
        scheme: Scheme,
        shapes: Mapping[str, tuple[int, ...]],
        macs: Mapping[str, int],
    ) -> None:
        self._scheme, self._shapes = scheme, shapes
        self._places = {name: index for index, name in enumerate(macs)}
        self._work = np.array([count / _MULTIPLY_ADDS_A_BYTE for count in macs.values()])
        self._reformats, self._feeds = np.zeros(len(macs)), np.zeros((len(macs), len(macs)), bool)
        found, readers = layers(graph), dict[ir.Value, list[int]]()
        for layer in found:
            readers.setdefault(layer.input, []).append(self._places[layer.name])
        # With Q/DQ, any other kernel between two layers converts for them.
        inside, between = set[ir.Value](), KEEPS_VALUES if form == "qdq" else BETWEEN_LAYERS
        for layer in found:
            index, result = self._places[layer.name], layer.result
            if layer.is_depthwise:
                self._work[index] = macs[layer.name] / _DEPTHWISE_A_BYTE
            self._work[index] += self._size(layer.input) + self._size(result) + layer.weights.size
            self._reformats[index] = self._pointwise(result)
            for value in descendants([result], lambda node: op(node) in between):
                self._feeds[index, readers.get(value, [])] = True
            inside |= {result, *(node.outputs[0] for node in layer.tail)}
        self._quantized_work, self._float_work = self._work.copy(), 2 * self._work
        for layer in () if scheme.rtx else (layer for layer in found if op(layer.node) == "Conv"):
            index = self._places[layer.name]
            self._quantized_work[index] += self._filler(layer.input) + self._filler(layer.result)
            if scheme.tensorrt_8 and layer.is_depthwise and layer.weights[0].size > _FAST_TAPS:
                self._float_work[index] *= _SLOW_DEPTHWISE
        if form == "qdq":
            rounded = ancestors(place(graph, form, ()).rounded, lambda node: op(node) in KEEPS_VALUES)
            feeding = ancestors([layer.input for layer in found])  # the other results must be float anyway
            for layer in (layer for layer in found if layer.output in feeding):
                self._quantized_work[self._places[layer.name]] += self._unfused(layer, rounded)
        kernels = [
            value
            for name, value in activations(graph).items()
            if value.producer() and op(value.producer()) not in _FREE and name not in macs
            if value not in inside and not within_pointwise(value)
        ]
        self._rest = _LAUNCH * len(macs) + sum(map(self._pointwise, kernels))
        self._in_fp16 = max(self._rest + self._float_work.sum(), 1)

    def mask(self, quantized: Collection[str]) -> np.ndarray:
        return np.array([name in quantized for name in self._places], bool)

    def of(self, quantized: np.ndarray) -> float:
        """With the layers of this mask in 8 bits, as a share of the latency with all in FP16."""
        work = np.where(quantized, self._quantized_work, self._float_work).sum()
        # RTX converts in the pointwise kernel that it puts after every quantized layer.
        crossing = (self._feeds & (quantized[:, None] != quantized)).any(1) & ~(quantized & self._scheme.rtx)
        return float((self._rest + work + self._reformats[crossing].sum()) / self._in_fp16)

    def of_rescaling(self, tensor: Rescalable) -> float:
        """TensorRT 8 joins no factors by channel to a pointwise kernel, nor a QuantizeLinear to them."""
        if tensor.maker == "LayerNormalization" or self._scheme.rtx:
            return 0
        kernels = 2 if self._scheme.tensorrt_8 else tensor.maker not in _JOINED_BY_A_RESCALING
        return kernels * self._pointwise(tensor.value) / self._in_fp16

    def _unfused(self, layer: Layer, rounded: Collection[ir.Value]) -> float:
        """What Q/DQ adds to a convolution, which computes in float all that is not written around it."""
        if op(layer.node) != "Conv":
            return 0
        result = layer.result
        extra = self._pointwise(layer.input) * (op(layer.input.producer()) in AVERAGES)
        if layer.is_depthwise and self._scheme.rtx:  # it pads each channel to four
            return extra + 3 * self._work[self._places[layer.name]]
        if result in rounded or self._scheme.rtx:
            return extra
        if layer.is_depthwise:  # it has no kernel with a float result, so it runs in FP16
            index = self._places[layer.name]
            slower = self._float_work[index] - self._quantized_work[index]
            return extra + slower + self._pointwise(layer.input)
        return extra + 3 * self._size(result) + self._pointwise(result)  # the result comes in FP32

    def _pointwise(self, value: ir.Value) -> float:
        """A kernel of its own that turns this tensor from FP16 into 8 bits, or back."""
        return _LAUNCH + 3 * self._size(value)

    def _filler(self, value: ir.Value) -> int:
        """The bytes that fill up the last block of channels. A picture's few have a layout of their own."""
        channels = (*self._shapes.get(name_of(value), ()), 1, 1)[1]
        return self._size(value) // channels * (-channels % _BLOCK) if channels > 4 else 0

    def _size(self, value: ir.Value) -> int:
        return math.prod(self._shapes.get(name_of(value), ()))
