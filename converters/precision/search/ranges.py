"""This module gives every tensor its range, by one of the methods."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from converters.graph.names import name_of
from converters.graph.operators import op
from converters.graph.structure import ancestors, sole_reader
from converters.precision.quantization.placement import Placement
from converters.precision.quantization.shared_ranges import shared_ranges, tied_ranges
from converters.precision.record import Plan
from converters.precision.sensitivity.gradients import Importances
from converters.precision.sensitivity.noise import weighted_values
from converters.precision.statistics.methods import Distribution, Method, choose_range
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import FLAT_BELOW, swish_of
from converters.precision.tuning.equalization import Vectors


class Ranges:
    def __init__(
        self,
        graph: ir.Graph,
        statistics: Statistics,
        base: Plan,
        placement: Placement,
        importances: Importances,
    ) -> None:
        self._graph, self._statistics, self._base, self._importances = graph, statistics, base, importances
        self._scaled = set(placement.scaled)
        # No later layer makes up for a clipped logit or final feature, so those keep their peaks.
        inner = ancestors([layer.input for layer in placement.layers])
        self._clipped = {name_of(value) for value in inner if base.form != "qdq" or value in self._scaled}
        after = {value: "Swish" if swish_of(value) else op(sole_reader(value)) for value in self._scaled}
        self._flat_below = {name_of(v): FLAT_BELOW[kind] for v, kind in after.items() if kind in FLAT_BELOW}

    def of_all(self, method: Method, gains: Vectors | None) -> dict[str, float]:
        """`gains` is None for a plan that is not tuned."""
        ranges = self._statistics.completed(
            {
                name: self.of(name, method, (gains or {}).get(name), weigh=gains is not None)
                for name in self._statistics.tensors
            }
        )
        if self._base.form != "qdq":
            ranges = shared_ranges(self._graph, ranges, self._scaled)
        if self._base.form == "nvdla":
            ranges = tied_ranges(self._graph, ranges)
        return {name: float(np.float32(limit)) for name, limit in ranges.items()}

    def of(self, name: str, method: Method, gains: np.ndarray | None, *, weigh: bool) -> float:
        """With `weigh`, the least squared error counts each channel by what it does to the outputs."""
        tensor, fmt = self._statistics.tensors[name], self._base.number_format
        if gains is not None and len(gains) != len(tensor.peaks):
            gains = gains.max(keepdims=True)
        if method == "minmax" or name not in self._clipped:
            return float((tensor.peaks * (1 if gains is None else gains)).max()) * fmt.headroom
        least = min(self._flat_below.get(name, 0), tensor.depth)
        if least:
            tensor = replace(tensor, counts=tensor.counts[:1])
        if weigh and method == "mse":
            importance = self._importances.tensors.get(name)
            values = weighted_values(
                tensor,
                importance if importance is not None and importance.any() else None,
                gains,
                self._importances.coherence.get(name, 1),
            )
        else:
            values = Distribution.of(tensor, gains)
        return max(choose_range(values, method, fmt, self._base.percentile), least)
