"""Candidate plans are made from the statistics: one for each range method, with tuned weights or without."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from converters.graph.names import name_of
from converters.graph.structure import ancestors
from converters.precision.formats.number_format import NumberFormat
from converters.precision.quantization.placement import place
from converters.precision.quantization.shared_ranges import shared_ranges, tied_ranges
from converters.precision.record import FOR_THE_BUDGET, LayerTuning, Plan
from converters.precision.statistics.histogram import TensorStatistics
from converters.precision.statistics.methods import Distribution, Method, choose_range
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import Layer, layers
from converters.precision.tuning.adjustments import by_channel, tunable, with_gains
from converters.precision.tuning.centring import Centred, centrable
from converters.precision.tuning.equalization import Vectors, equalize, importances
from converters.precision.tuning.rounding import round_with_feedback

# Clipped values lie together and err in one direction, so their errors add up where rounding errors cancel.
_CLIPPING_COST = 16


class Candidates:
    """This makes the candidates, and remembers what they have in common. `base` holds shared decisions."""

    def __init__(self, model: ir.Model, statistics: Statistics, base: Plan) -> None:
        assert base.form
        self._graph, self._statistics, self._base = model.graph, statistics, base
        self._format = base.number_format
        self._widest = place(model.graph, base.form, base.in_float)
        self._known_ranges: dict[tuple[Method, bool], dict[str, float]] = {}
        self._known_offsets: dict[tuple[str, float, float], tuple[float, ...]] = {}

    def plan(self, method: Method, tuned: bool, kept: Iterable[str] = ()) -> Plan:
        """`kept` are layers to leave in float for the budget."""
        if (method, tuned) not in self._known_ranges:
            self._known_ranges[method, tuned] = self._ranges(method, tuned)
        in_float = self._base.in_float | dict.fromkeys(kept, FOR_THE_BUDGET)
        plan = self._base.replace(method=method, ranges=self._known_ranges[method, tuned], in_float=in_float)
        return self._tuned(plan) if tuned else plan

    @cached_property
    def rounded_weights(self) -> dict[str, np.ndarray]:
        return {
            layer.name: round_with_feedback(with_gains(layer, *self._gains_around(layer)), self._format)
            for layer in self._widest.layers
            if tunable(layer)
        }

    @cached_property
    def _importance(self) -> Vectors:
        return importances(self._graph, self._statistics)

    @cached_property
    def _gains(self) -> Vectors:
        if not self._format.is_integer:  # a float format rounds small channels as finely as large ones
            return {}
        return equalize(self._graph, self._statistics, self._importance, self._widest)

    @cached_property
    def _centrable(self) -> list[Centred]:
        return centrable(self._graph) if self._base.form == "qdq" and self._format.is_integer else []

    @cached_property
    def _sums(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each kernel's sum before rounding and after, as [group, output, input]."""
        sums = {}
        for layer in self._widest.layers:
            if tunable(layer):
                both = (with_gains(layer, *self._gains_around(layer)), self.rounded_weights[layer.name])
                exact, rounded = (np.einsum("goit->goi", by_channel(layer, weights)) for weights in both)
                sums[layer.name] = (exact, rounded)
        return sums

    def _gains_around(self, layer: Layer) -> tuple[tuple[float, ...], tuple[float, ...]]:
        inputs, outputs = (self._gains.get(name, np.empty(0)) for name in (name_of(layer.input), layer.name))
        return tuple(inputs.tolist()), tuple(outputs.tolist())

    def _ranges(self, method: Method, tuned: bool) -> dict[str, float]:
        # No later layer makes up for a clipped logit or final feature, so those keep their peaks.
        inner = ancestors([layer.input for layer in self._widest.layers])
        clipped = {name_of(value) for value in inner} if method != "minmax" else set()
        ranges = {}
        for name, tensor in self._statistics.tensors.items():
            gains = self._gains.get(name) if tuned else None
            if gains is not None and len(gains) != len(tensor.peaks):
                gains = gains.max(keepdims=True)
            if name not in clipped:
                ranges[name] = float((tensor.peaks * (1 if gains is None else gains)).max())
            else:
                weigh = tuned and method == "mse"
                values = self._weighted(name, tensor, gains) if weigh else Distribution.of(tensor, gains)
                ranges[name] = choose_range(values, method, self._format, self._base.percentile)
        ranges = self._statistics.completed(ranges)
        if self._base.form != "qdq":
            ranges = shared_ranges(self._graph, ranges, set(self._widest.scaled))
        if self._base.form == "nvdla":
            ranges = tied_ranges(self._graph, ranges)
        return {name: float(np.float32(limit)) for name, limit in ranges.items()}

    def _weighted(self, name: str, tensor: TensorStatistics, gains: np.ndarray | None) -> Distribution:
        """With each error counted by what it does to the outputs."""
        importance = self._importance.get(name)
        if importance is None or len(importance) != len(tensor.peaks) or not importance.any():
            importance = None
        elif gains is not None:
            importance = importance / gains**2
        return replace(Distribution.of(tensor, gains, importance), clipping_cost=_CLIPPING_COST)

    def _tuned(self, plain: Plan) -> Plan:
        quantized = self.rounded_weights.keys() - plain.in_float.keys()
        largest, lowest = self._format.largest, self._format.lowest
        steps = {
            name: plain.ranges[found.tensors[-1]] / (largest - lowest)
            for found in self._centrable
            if quantized.issuperset(found.consumers) and plain.ranges[found.tensors[-1]]
            for name in found.tensors
        }
        ranges, tuning = plain.ranges | {name: step * largest for name, step in steps.items()}, {}
        for layer in layers(self._graph):
            (inputs, outputs), source = self._gains_around(layer), name_of(layer.input)
            bias: tuple[float, ...] = ()
            if layer.name in quantized:
                case = (layer.name, plain.ranges[source], ranges[source] / largest)
                if case not in self._known_offsets:
                    self._known_offsets[case] = self._bias_offsets(layer, *case[1:])
                bias = self._known_offsets[case]
            change = LayerTuning(
                input_gains=inputs,
                output_gains=outputs,
                input_shift=steps.get(source, 0) * -lowest,
                output_shift=steps.get(layer.name, 0) * -lowest,
                bias=bias,
                rounded=layer.name in quantized,
            )
            if change != LayerTuning():
                tuning[layer.name] = change
        return plain.replace(ranges=ranges, tuning=tuning)

    def _bias_offsets(self, layer: Layer, limit: float, step: float) -> tuple[float, ...]:
        """What quantization takes from each output channel on average, for the bias to give back."""
        name, (exact, rounded) = name_of(layer.input), self._sums[layer.name]
        seen = self._statistics.tensors.get(name)
        if seen is None or len(seen.peaks) != exact[:, 0].size or not step:
            return ()
        gains = self._gains.get(name, np.ones(len(seen.peaks)))
        means = (seen.means * gains).reshape(layer.groups, -1)
        drift = _drift(seen, gains, limit, step, self._format).reshape(layer.groups, -1)
        offsets = np.einsum("goi,gi->go", exact - rounded, means) - np.einsum("goi,gi->go", rounded, drift)
        return tuple(offsets.reshape(-1).astype(np.float32).tolist())


def _drift(
    tensor: TensorStatistics, gains: np.ndarray, limit: float, step: float, fmt: NumberFormat
) -> np.ndarray:
    """Each channel's mean error: small values vanish, and large ones are cut."""
    values = tensor.centres * gains[:, None]
    rounding, clipping = fmt.round(values / step) * step - values, np.minimum(limit - values, 0)
    errors = np.where(values < 2 * step, rounding, clipping)
    signed = tensor.counts[0].astype(np.float64) - tensor.counts[1:].sum(0)
    return (errors * signed).sum(1) / np.maximum(tensor.counts.sum((0, 2)), 1)
