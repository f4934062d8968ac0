"""These functions predict what rounding a tensor or a layer's weights adds to the loss."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir

from converters.graph.editing import required
from converters.graph.names import key, name_of
from converters.graph.operators import op
from converters.graph.structure import ancestors, descendants, readers
from converters.precision.formats.number_format import Form, NumberFormat
from converters.precision.formats.scales import round_to_nearest
from converters.precision.quantization.placement import BETWEEN_LAYERS, Placement, is_a_view
from converters.precision.sensitivity.gradients import NamedEdge
from converters.precision.statistics.histogram import TensorStatistics
from converters.precision.statistics.methods import Distribution
from converters.precision.structure import Layer, after_swish
from converters.precision.tuning.adjustments import by_channel, takes_gains

# Clipped values lie together and err in one direction, so their errors add up where rounding errors cancel.
# As far as a tensor's rounding errors add up too, its importance already counts that.
_CLIPPING_COST = 16


def weighted_values(
    tensor: TensorStatistics, importance: np.ndarray | None, gains: np.ndarray | None, coherence: float
) -> Distribution:
    """The tensor's values, each weighted so that the squared errors add up to their loss."""
    channels = len(tensor.peaks)
    if importance is None:
        importance = np.ones(channels)
    elif len(importance) != channels:
        importance = np.full(channels, importance.sum() / channels)
    weights = importance / np.maximum(tensor.counts.sum((0, 2)), 1) / (1 if gains is None else gains**2)
    clipping_cost = max(_CLIPPING_COST / coherence, 1)
    return replace(Distribution.of(tensor, gains, weights), clipping_cost=clipping_cost)


def weight_noise(
    layer: Layer, weights: np.ndarray, powers: np.ndarray, importance: np.ndarray, fmt: NumberFormat
) -> float:
    """`powers` has the mean square of each channel of the input, and `importance` is that of the result."""
    errors = np.square(round_to_nearest(weights, layer.axis, fmt) - weights)
    if takes_gains(layer):
        errors = by_channel(layer, errors).sum(3)
        if powers.size == errors[:, 0].size and importance.size == errors[..., 0].size:
            groups = len(errors)
            return float(
                np.einsum("goi,gi,go->", errors, powers.reshape(groups, -1), importance.reshape(groups, -1))
            )
    return float(errors.sum() * powers.mean() * importance.mean())


def layers_behind(placement: Placement, form: Form) -> dict[NamedEdge, frozenset[str]]:
    """For each rounded input, the layers that must all be in float for it to be left as it is."""
    by_node = {node: set(block.names) for block in placement.attention for node in block}
    by_node |= {node: {layer.name} for layer in placement.layers for node in (layer.node, *layer.tail)}
    makers = {
        value: {layer.name}
        for layer in placement.layers
        for value in (layer.output, after_swish(layer) or layer.output)
    }

    def is_between(node: ir.Node) -> bool:
        return op(node) in BETWEEN_LAYERS and node not in by_node

    def readers_of(values: Iterable[ir.Value]) -> set[str]:
        return {name for value in values for node in readers(value) for name in by_node.get(node, ())}

    @cache
    def giving_a_scale(value: ir.Value) -> set[str]:
        """In a cache, a tensor has one if a layer beside it is quantized, or what it is joined with."""
        parts = descendants([value], is_a_view)
        joins = (node for part in parts for node in readers(part) if is_between(node))
        others = [each for node in joins for each in node.inputs if each and each not in parts]
        names = {name for each in ancestors(others, is_between) - {value} for name in makers.get(each, ())}
        names |= readers_of(parts)
        return names | (makers.get(value) or readers_of(descendants([value], is_between)))

    found = {}
    for node, index in placement.edges:
        value = required(node, index)
        if names := (by_node.get(node) or makers[value]) if form == "qdq" else giving_a_scale(value):
            found[key(node), index, name_of(value)] = frozenset(names)
    return found
