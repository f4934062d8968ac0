"""Equalization rescales channels so that each fills the range that it shares with the rest of its tensor.

    Conv ─ Relu ─ Conv    →    Conv × g ─ Relu ─ Conv / g

The function stays the same. The producer's weights have a scale a channel and lose nothing; the
consumer's lose what the activation gains, so the gains are those with the least estimated noise of both.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.graph.editing import integers, required
from converters.graph.names import name_of
from converters.graph.operators import op
from converters.graph.structure import readers
from converters.precision.quantization.placement import Placement
from converters.precision.sensitivity.gradients import Importances
from converters.precision.statistics.histogram import TensorStatistics
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import Layer, layers
from converters.precision.tuning.adjustments import by_channel, is_plain_conv, takes_gains

Vectors = dict[str, np.ndarray]

_PER_CHANNEL = frozenset(
    {"Relu", "LeakyRelu", "PRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Identity"}
)
_NORM = 8  # a smooth stand-in for the maximum
_ROUNDS = 40
_MOST_GAIN = 16
# A channel's peak is a noisy estimate. This power of it is believed, less so much for each unit of doubt.
_TRUST, _DISTRUST = 0.9, 1.5
# Of what plain rounding would give: error feedback cancels the rest.
_WEIGHT_NOISE = 0.2


@dataclass(frozen=True)
class Group:
    """A group is tensors that must take the same gains, such as a whole residual stream."""

    tensors: tuple[ir.Value, ...]
    consumers: tuple[Layer, ...]


def carries_channels(node: ir.Node) -> list[ir.Value]:
    """The inputs whose channel gains come out unchanged in the node's result."""
    first, result = node.inputs[0] if node.inputs else None, node.outputs[0]
    if first is None or len(node.outputs) > 1 or first.shape is None or result.shape is None:
        return []
    before, after = list(first.shape)[1:], list(result.shape)[1:]
    if not before or not isinstance(before[0], int) or before[:1] != after[:1]:
        return []
    if op(node) == "Add":
        other = required(node, 1)
        sizes = list(other.shape or ())[1:]
        return [first, other] if len(sizes) == len(before) and sizes[0] == before[0] else []
    pooled = all(size == 1 for size in before[1:] + after[1:])
    averaged = integers(node, "axes", 1) if op(node) == "ReduceMean" else None
    spatial = averaged and all(axis % len(first.shape) > 1 for axis in averaged)
    resized = op(node) == "Resize" and not node.attributes.get_float("extrapolation_value", 0)
    same = op(node) in _PER_CHANNEL or resized
    return [first] if same or spatial or (pooled and op(node) in ("Flatten", "Reshape", "Squeeze")) else []


def _mixes_channels(layer: Layer) -> bool:
    return is_plain_conv(layer) or (op(layer.node) == "Gemm" and takes_gains(layer))


def groups(graph: ir.Graph) -> list[Group]:
    """Those that only convolutions write, and that only convolutions and Gemm read."""
    by_node = {layer.node: layer for layer in layers(graph)}
    members: dict[ir.Value, list[ir.Value]] = {}
    for node in graph:
        together = members[node.outputs[0]] = [node.outputs[0]]
        for value in carries_channels(node):
            if members.setdefault(value, [value]) is not together:
                together += members[value]
                members |= dict.fromkeys(members[value], together)

    def written_freely(value: ir.Value) -> bool:
        node = value.producer()
        return is_plain_conv(by_node[node]) if node in by_node else bool(node and carries_channels(node))

    def read_freely(value: ir.Value, node: ir.Node) -> bool:
        if node.graph is not graph:
            return False
        if node in by_node:
            return _mixes_channels(by_node[node]) and value not in node.inputs[1:]
        return list(node.inputs).count(value) == carries_channels(node).count(value)

    return [
        Group(tuple(tensors), tuple(by_node[n] for value in tensors for n in readers(value) if n in by_node))
        for tensors in {id(together): together for together in members.values()}.values()
        if all(
            written_freely(value)
            and not value.is_graph_output()
            and all(read_freely(value, node) for node in readers(value))
            for value in tensors
        )
    ]


def equalize(
    graph: ir.Graph, statistics: Statistics, importances: Importances, placement: Placement
) -> Vectors:
    """The gains of every tensor that can take any."""
    gains: Vectors = {}
    for group in groups(graph):
        if (found := best_gains(group, statistics, importances, placement)) is not None:
            gains |= {name_of(value): found for value in group.tensors}
    return gains


def best_gains(
    group: Group, statistics: Statistics, importances: Importances, placement: Placement
) -> np.ndarray | None:
    """Each kind of noise is the product of a term that grows with the gains and one that shrinks."""
    channels = by_channel(group.consumers[0])[:, 0, :, 0].size if group.consumers else 0
    seen = {
        name: tensor
        for value in group.tensors
        if (tensor := statistics.tensors.get(name := name_of(value))) and len(tensor.peaks) == channels
    }
    importance = importances.tensors
    rounded = [name_of(value) for value in group.tensors if value in placement.rounded]
    activations = [
        (_reach(tensor) ** _NORM, tensor.peak**2 * importance[name] * (1.01 - tensor.shares[:, 0]))
        for name in rounded
        if (tensor := seen.get(name)) and tensor.peak > 0 and np.any(importance.get(name, 0))
    ]
    if not activations:
        return None
    consumers = [
        _consumer(layer, seen[name_of(layer.input)].powers, importances.results)
        for layer in group.consumers
        if layer in placement.layers and name_of(layer.input) in seen and layer.weights.shape[1] > 1
    ]
    gains = np.ones(channels)
    for _ in range(_ROUNDS):
        up, down = np.full(channels, 1e-300), np.full(channels, 1e-300)
        for reach, amounts in activations:
            terms, costs = reach * gains**_NORM, amounts / gains**2
            step = terms.sum() ** (2 / _NORM)
            up += step * costs
            down += step * costs.sum() * terms / terms.sum()
        for spans, amounts, powers in consumers:
            inverse = gains.reshape(len(spans), -1) ** -_NORM
            rows = np.einsum("goi,gi->go", spans, inverse) + 1e-300
            steps, signal = amounts * rows ** (2 / _NORM), (powers * gains**2).reshape(len(spans), -1)
            slopes = np.einsum("goi,go->gi", spans, steps / rows) * inverse
            up += (slopes * signal.sum(1, keepdims=True)).reshape(-1)
            down += (steps.sum(1, keepdims=True) * signal).reshape(-1)
        gains *= np.clip((up / down) ** (1 / (_NORM + 2)), 0.5, 2)
        gains = np.clip(gains / np.median(gains), 1 / _MOST_GAIN**2, _MOST_GAIN)
    # No tensor's range grows, so what was safe in FP16 still is.
    gains /= max((tensor.peaks * gains).max() / tensor.peak for tensor in seen.values() if tensor.peak > 0)
    return 2 ** (np.floor(np.log2(gains) * 16) / 16)


def _reach(tensor: TensorStatistics) -> np.ndarray:
    """The less steady the peaks are, the less their differences are believed."""
    return (tensor.likely_peaks / tensor.peak) ** max(_TRUST - _DISTRUST * tensor.doubt, 0)


def _consumer(layer: Layer, powers: np.ndarray, importance: Vectors) -> tuple[np.ndarray, ...]:
    weights = by_channel(layer)
    spans = np.abs(weights).max(3).astype(np.float64)
    widest = spans.max(2) + 1e-30
    amounts = importance.get(layer.name, np.zeros(1))
    amounts = amounts.reshape(widest.shape) if amounts.size == widest.size else amounts.mean()
    relative = (spans / widest[..., None]) ** _NORM
    return relative, amounts * widest**2, powers * weights.shape[3] * _WEIGHT_NOISE
