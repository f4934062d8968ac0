"""Bias correction gives each output channel back what quantization takes from it on average."""

import numpy as np

from converters.precision.formats.number_format import NumberFormat
from converters.precision.statistics.histogram import TensorStatistics
from converters.precision.structure import Layer
from converters.precision.tuning.adjustments import by_channel


def bias_offsets(
    layer: Layer,
    exact: np.ndarray,
    rounded: np.ndarray,
    seen: TensorStatistics,
    gains: tuple[float, ...],
    limit: float,
    step: float,
    fmt: NumberFormat,
) -> tuple[float, ...]:
    """From the weights before rounding and after, and the statistics, gains and grid of the layer's input."""
    exact, rounded = (np.einsum("goit->goi", by_channel(layer, weights)) for weights in (exact, rounded))
    if len(seen.peaks) != exact[:, 0].size:
        return ()
    factors = np.array(gains) if gains else np.ones(len(seen.peaks))
    means = (seen.means * factors).reshape(layer.groups, -1)
    drift = _drift(seen, factors, limit, step, fmt).reshape(layer.groups, -1)
    offsets = np.einsum("goi,gi->go", exact - rounded, means) - np.einsum("goi,gi->go", rounded, drift)
    return tuple(offsets.reshape(-1).astype(np.float32).tolist())


def _drift(
    tensor: TensorStatistics, gains: np.ndarray, limit: float, step: float, fmt: NumberFormat
) -> np.ndarray:
    """Each channel's mean error: small values vanish, and large ones are cut."""
    signed = tensor.counts[0].astype(np.int64) - tensor.counts[1:].sum(0, dtype=np.int64)
    channel, column = np.nonzero(signed)
    values = tensor.centres[column] * gains[channel]
    rounding, clipping = fmt.round(values / step) * step - values, np.minimum(limit - values, 0)
    errors = np.where(values < 2 * step, rounding, clipping) * signed[channel, column]
    return np.bincount(channel, errors, len(gains)) / np.maximum(tensor.counts.sum((0, 2)), 1)
