"""These methods choose a tensor's range from its histogram."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from converters.errors import EngineryError
from converters.precision.formats.number_format import NumberFormat
from converters.precision.statistics.histogram import TensorStatistics, bin_edges, bin_of

Method = Literal["minmax", "entropy", "mse", "percentile"]
METHODS: tuple[Method, ...] = ("mse", "percentile", "entropy", "minmax")

_ENTROPY_BINS = 2048
# Left alone, the divergence clips a heavy tail to nothing: that is how TensorRT's default ruins ResNet-50.
_ENTROPY_MAY_COST = 4


@dataclass(frozen=True)
class Distribution:
    """It counts a tensor's magnitudes, in all channels. Zeros are left out: they are exact at any range."""

    edges: np.ndarray
    weights: np.ndarray
    peak: float
    clipping_cost: float = 1
    """How much more a clipped value's squared error counts than a rounded one's."""

    @classmethod
    def of(
        cls, tensor: TensorStatistics, gains: np.ndarray | None = None, importance: np.ndarray | None = None
    ) -> "Distribution":
        """With each channel multiplied by its gain, and counted by its importance."""
        gains = np.ones(len(tensor.peaks)) if gains is None else gains
        peak = float((tensor.peaks * gains).max())
        counts = tensor.counts.sum(0, dtype=np.uint32)
        counts[:, 0] = 0
        channel, column = np.nonzero(counts)
        weights = counts[channel, column].astype(np.float64)
        if importance is not None:
            weights *= importance[channel]
        bins = bin_of(np.minimum(tensor.centres[column] * gains[channel], peak))
        first = int(bins.min(initial=int(bin_of(np.array(peak)))))
        merged = np.bincount(bins - first, weights, minlength=1)
        return cls(np.minimum(bin_edges(first, len(merged)), peak), merged, peak)

    def below(self, magnitudes: np.ndarray) -> np.ndarray:
        return np.interp(magnitudes, self.edges, np.concatenate([[0], self.weights.cumsum()]))

    def squared_errors(self, ranges: np.ndarray, fmt: NumberFormat, shift: float = 0) -> np.ndarray:
        """What rounding and clipping cost at each of these ranges, around a centre of `shift`."""
        values, limit = (self.edges[:-1] + self.edges[1:]) / 2, ranges[:, None]
        scale = limit / fmt.largest
        step = scale * fmt.spacing(values / scale) if fmt.spacing else scale
        rounding = np.where(values < step / 2, values**2, step**2 / 12)
        return (
            (rounding + self.clipping_cost * np.maximum(values - limit - shift, 0) ** 2) * self.weights
        ).sum(1)


def methods_for(fmt: NumberFormat, asked: Method | Literal["auto"]) -> list[Method]:
    """The methods to try for a `calibration.method`, the likeliest first."""
    if asked == "auto":  # clipping buys a float format no finer steps
        return ["mse", "minmax"] if fmt.is_integer else ["minmax"]
    if asked == "entropy" and not fmt.is_integer:  # the divergence assumes evenly spaced values
        raise EngineryError(f"The method '{asked}' is not for {fmt.title}.", "Remove calibration.method.")
    return [asked]


def choose_range(
    distribution: Distribution, method: Method, fmt: NumberFormat, percentile: float = 99.99
) -> float:
    if method == "minmax" or not distribution.weights.any():
        return distribution.peak
    if method == "percentile":
        return _percentile(distribution, percentile)
    return _least_squares(distribution, fmt) if method == "mse" else _entropy(distribution, fmt)


def _percentile(distribution: Distribution, percentile: float) -> float:
    """Of the values that are not zero: after a ReLU nearly all may be."""
    if percentile == 100:
        return distribution.peak
    below = distribution.below(distribution.edges)
    return float(np.interp(below[-1] * percentile / 100, below, distribution.edges))


def _least_squares(distribution: Distribution, fmt: NumberFormat) -> float:
    ranges = distribution.peak * 2 ** -(np.arange(256) / 32)
    return float(ranges[distribution.squared_errors(ranges, fmt).argmin()])


def _entropy(distribution: Distribution, fmt: NumberFormat) -> float:
    """The least Kullback-Leibler divergence, among the ranges whose squared error is tolerable."""
    edges = np.linspace(0, distribution.peak, _ENTROPY_BINS + 1)
    histogram = np.diff(distribution.below(edges))
    histogram[0] = histogram[1]  # the spike at zero is exact at any range
    levels = fmt.largest + 1
    ends = np.arange(levels, _ENTROPY_BINS + 1, 16)
    errors = distribution.squared_errors(edges[ends], fmt)
    ends = ends[errors <= errors.min() * _ENTROPY_MAY_COST]
    return float(edges[min(ends[::-1], key=lambda end: _divergence(histogram, end, levels))])


def _divergence(histogram: np.ndarray, end: int, levels: int) -> float:
    clipped = histogram[:end].copy()
    clipped[-1] += histogram[end:].sum()
    level, filled = np.arange(end) * levels // end, clipped > 0
    spread = np.bincount(level, histogram[:end]) / np.maximum(np.bincount(level, filled), 1)
    quantized = np.maximum(spread[level][filled], clipped.sum() * 1e-12)
    p, q = clipped[filled] / clipped.sum(), quantized / quantized.sum()
    return float((p * np.log(p / q)).sum())
