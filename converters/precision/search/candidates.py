"""Candidate plans are made from the statistics: one for each range method, with tuned weights or without."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
import onnx_ir as ir

from converters.graph.names import name_of
from converters.precision.quantization.placement import Placement
from converters.precision.record import LayerTuning, Plan, Rescaling
from converters.precision.search.fallback import Noise
from converters.precision.search.ranges import Ranges
from converters.precision.sensitivity.gradients import Importances
from converters.precision.sensitivity.noise import layers_behind, weight_noise, weighted_values
from converters.precision.statistics.methods import Method
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import Layer, layers
from converters.precision.tuning.adjustments import bias_input, takes_gains, with_gains
from converters.precision.tuning.bias import bias_offsets
from converters.precision.tuning.centring import Centred, centrable
from converters.precision.tuning.equalization import Group, Vectors, best_gains, equalize
from converters.precision.tuning.rescaling import Rescalable, rescalable
from converters.precision.tuning.rounding import round_with_feedback

Gains = tuple[float, ...]

# A tensor is one-sided if its lowest value is no further below zero than this share of its range.
_ONE_SIDED = 0.5


class Candidates:
    """This makes the candidates, and remembers what they have in common.

    `base` holds the shared decisions, and `widest` is its placement. With `may_pad`, a rescaling can take
    over its readers' padding.
    """

    def __init__(
        self,
        graph: ir.Graph,
        statistics: Statistics,
        base: Plan,
        widest: Placement,
        importances: Importances,
        *,
        may_pad: bool = False,
    ) -> None:
        self._may_pad = may_pad
        self._graph, self.statistics, self.base, self.widest = graph, statistics, base, widest
        self._format, self._importances = base.number_format, importances
        self._ranges = Ranges(graph, statistics, base, widest, importances)
        self._known_ranges: dict[tuple[Method, bool], dict[str, float]] = {}
        self._known_limits: dict[tuple[Method, str], float] = {}
        self._known_weights: dict[tuple[str, Gains, Gains], np.ndarray] = {}
        self._known_offsets: dict[tuple[str, Gains, float, float], Gains] = {}

    def plan(
        self,
        method: Method,
        tuned: bool,
        kept: Mapping[str, str] | None = None,
        rescaled: Collection[str] = (),
    ) -> Plan:
        """`kept` has more layers to leave in float, with the reasons. `rescaled` is some of `rescalable`."""
        if (method, tuned) not in self._known_ranges:
            self._known_ranges[method, tuned] = self._ranges.of_all(method, self._gains if tuned else None)
        in_float = self.base.in_float | dict(kept or {})
        plan = self.base.replace(method=method, ranges=self._known_ranges[method, tuned], in_float=in_float)
        return self._tuned(plan, method, rescaled) if tuned else plan

    def rounded_weights(self, plan: Plan) -> dict[str, np.ndarray]:
        """Those of a plan of its own, which a simulation then need not compute again."""
        changes = ((layer, plan.tuning.get(layer.name)) for layer in self.widest.layers)
        return {
            layer.name: self._rounded(layer, change.input_gains, change.output_gains)
            for layer, change in changes
            if change and change.rounded
        }

    @cached_property
    def rescalable(self) -> dict[str, Rescalable]:
        """Those that equalisation cannot reach."""
        if self.base.form != "qdq" or not self._format.is_integer:
            return {}
        settled = {
            *self._gains,
            *self.base.fp32,
            *(name for each in self._centrable for name in each.tensors),
        }
        known = self.statistics.tensors.keys() & self._importances.tensors.keys() - settled
        found = rescalable(self.widest, may_pad=self._may_pad)
        return {name: found[name] for name in found if name in known and self.statistics.tensors[name].peak}

    def noises(self, plan: Plan, method: Method | None = None) -> list[Noise]:
        """The predicted loss of each rounding in a plan. With its `method`, also after rescaling."""
        other = self.plan(method, True, rescaled=self.rescalable) if method else plan
        behind, noises = layers_behind(self.widest, self.base.form or "qdq"), []
        for edge, importance in self._importances.edges.items():
            if edge in behind and (name := edge[2]) in self.statistics.tensors and name in plan.ranges:
                loss = self._tensor_noise(plan, name, importance)
                after = self._tensor_noise(other, name, importance) if name in other.rescaled else loss
                noises.append(Noise(loss, behind[edge], name, after))
        for layer in self.widest.layers:
            loss, name = self._weight_noise(plan, layer), name_of(layer.input)
            after = self._weight_noise(other, layer) if name in other.rescaled else loss
            noises.append(Noise(loss, frozenset([layer.name]), name, after))
        return noises

    def _tensor_noise(self, plan: Plan, name: str, importance: np.ndarray) -> float:
        reader = self._readers.get(name)
        change = plan.tuning.get(reader.name, LayerTuning()) if reader else LayerTuning()
        gains = np.array(change.input_gains) if change.input_gains else self._gains.get(name)
        tensor, limit = self.statistics.tensors[name], plan.ranges[name]
        fits = plan.tuned and gains is not None and len(gains) == len(tensor.peaks)
        values = weighted_values(
            tensor, importance, gains if fits else None, self._importances.coherence.get(name, 1)
        )
        return (
            float(values.squared_errors(np.array([limit]), self._format, change.input_shift)[0])
            if limit
            else 0
        )

    def _weight_noise(self, plan: Plan, layer: Layer) -> float:
        seen, importance = self.statistics.tensors.get(name_of(layer.input)), self._importances.results
        if seen is None or layer.name not in importance:
            return 0
        change = plan.tuning.get(layer.name, LayerTuning())
        inputs, outputs = (np.square(gains or 1) for gains in (change.input_gains, change.output_gains))
        weights = (
            with_gains(layer, change.input_gains, change.output_gains) if change.rounded else layer.weights
        )
        return weight_noise(
            layer, weights, seen.powers * inputs, importance[layer.name] / outputs, self._format
        )

    @cached_property
    def _readers(self) -> dict[str, Layer]:
        return {name_of(layer.input): layer for layer in self.widest.layers}

    @cached_property
    def _gains(self) -> Vectors:
        if not self._format.is_integer:  # a float format rounds small channels as finely as large ones
            return {}
        return equalize(self._graph, self.statistics, self._importances, self.widest)

    @cached_property
    def _rescaling_gains(self) -> Vectors:
        groups = {name: Group((each.value,), each.consumers) for name, each in self.rescalable.items()}
        found = {
            name: best_gains(each, self.statistics, self._importances, self.widest)
            for name, each in groups.items()
        }
        return {name: gains for name, gains in found.items() if gains is not None}

    @cached_property
    def _centrable(self) -> list[Centred]:
        return centrable(self._graph) if self.base.form == "qdq" and self._format.is_integer else []

    def _rounded(self, layer: Layer, inputs: Gains, outputs: Gains) -> np.ndarray:
        if (case := (layer.name, inputs, outputs)) not in self._known_weights:
            weights = with_gains(layer, inputs, outputs)
            self._known_weights[case] = round_with_feedback(weights, self._format, layer.axis)
        return self._known_weights[case]

    def _tuned(self, plain: Plan, method: Method, rescaled: Collection[str]) -> Plan:
        quantized = {layer.name for layer in self.widest.layers if takes_gains(layer)} - plain.in_float.keys()
        largest, lowest = self._format.largest, self._format.lowest
        gains, limits, rescalings = dict(self._gains), dict(plain.ranges), {}
        shifts: dict[str, float] = {}
        for found in self._centrable:
            if quantized.issuperset(found.consumers) and (limit := limits[found.tensors[-1]]):
                limits |= dict.fromkeys(found.tensors, limit)
                shifts |= dict.fromkeys(found.tensors, limit * -lowest / (largest - lowest))
        for name in rescaled:
            each = self.rescalable[name]
            if name in self._rescaling_gains and any(layer.name in quantized for layer in each.consumers):
                gains[name] = self._rescaling_gains[name]
                limits[name], shifts[name] = self._limit_and_shift(name, method)
                rank, vector = len(each.value.shape or ()), tuple(gains[name].tolist())
                pads = each.pads if shifts[name] else ()
                rescalings[name] = Rescaling(
                    axis=each.axis, rank=rank, gains=vector, shift=shifts[name], pads=pads
                )
        ranges, tuning = limits | {name: limits[name] - shift for name, shift in shifts.items()}, {}
        for layer in layers(self._graph):
            source, bias = name_of(layer.input), Gains()
            inputs = tuple(gains[source].tolist()) if source in gains else ()
            outputs = tuple(self._gains[layer.name].tolist()) if layer.name in self._gains else ()
            if layer.name in quantized and bias_input(layer):
                bias = self._bias(layer, inputs, outputs, limits[source], ranges[source] / largest)
            change = LayerTuning(
                input_gains=inputs,
                output_gains=outputs,
                input_shift=shifts.get(source, 0),
                output_shift=shifts.get(layer.name, 0),
                bias=bias,
                rounded=layer.name in quantized,
            )
            if change != LayerTuning():
                tuning[layer.name] = change
        return plain.replace(ranges=ranges, tuning=tuning, rescaled=rescalings)

    def _limit_and_shift(self, name: str, method: Method) -> tuple[float, float]:
        """The shift is a whole number of steps, so that zero stays exact."""
        gains, largest = self._rescaling_gains[name], self._format.largest
        if (method, name) not in self._known_limits:
            self._known_limits[method, name] = self._ranges.of(name, method, gains, weigh=True)
        limit, depth = self._known_limits[method, name], self.statistics.tensors[name].depth * gains.max()
        if not self.rescalable[name].can_shift or depth > _ONE_SIDED * limit:
            return limit, 0
        levels = int(2 * largest * limit / (limit + depth))
        return limit, limit * (levels - largest) / levels

    def _bias(self, layer: Layer, inputs: Gains, outputs: Gains, limit: float, step: float) -> Gains:
        if (case := (layer.name, inputs, limit, step)) not in self._known_offsets:
            seen = self.statistics.tensors.get(name_of(layer.input))
            both = with_gains(layer, inputs, outputs), self._rounded(layer, inputs, outputs)
            offsets = (
                bias_offsets(layer, *both, seen, inputs, limit, step, self._format) if seen and step else ()
            )
            self._known_offsets[case] = offsets
        return self._known_offsets[case]
