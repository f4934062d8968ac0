"""These functions turn ranges and weights into the scales of a number format."""

import numpy as np

from converters.precision.formats.number_format import NumberFormat

# TensorRT wants positive scales, and GPUs flush denormal numbers to zero.
_SMALLEST_SCALE = 1e-30


def scale_of(limit: float | np.ndarray, fmt: NumberFormat) -> np.ndarray:
    """The scale for a range. A tensor that was always zero takes any."""
    scale = np.asarray(limit, np.float32) / np.float32(fmt.largest)
    return np.where(scale > 0, np.maximum(scale, _SMALLEST_SCALE), 1 / fmt.largest).astype(np.float32)


def weight_scales(weights: np.ndarray, axis: int, fmt: NumberFormat) -> np.ndarray:
    """The scales have the weights' rank. `axis` is that of the output channels."""
    others = tuple(other for other in range(weights.ndim) if other != axis)
    peaks = np.abs(weights).max(others if fmt.per_channel_weights else None, keepdims=True)
    # A pruned channel borrows a neighbour's scale: one far off would cost its bias its precision.
    return scale_of(np.where(peaks > 0, peaks, peaks.max()), fmt)


def round_to_nearest(weights: np.ndarray, axis: int, fmt: NumberFormat) -> np.ndarray:
    scales = weight_scales(weights, axis, fmt)
    return fmt.round(weights / scales) * scales
