"""Error feedback rounds a convolution's weights so that their errors cancel.

Neighbouring pixels are alike, so what a kernel gets wrong is mostly the sum of its taps' errors. Passing
each tap's error on to the taps not yet rounded, in proportion to how alike their pixels are, keeps that
sum small. This is the optimal brain surgeon's update, with an assumed covariance in place of a measured one.
The result lies on the grid that TensorRT derives from it, so TensorRT's own rounding changes nothing.
"""

from functools import cache

import numpy as np

from converters.precision.formats.number_format import NumberFormat
from converters.precision.formats.scales import round_to_nearest, weight_scales

_NEIGHBOURS = 0.8


def round_with_feedback(weights: np.ndarray, fmt: NumberFormat, axis: int = 0) -> np.ndarray:
    """`axis` is that of a matrix's output channels."""
    kernel = weights.shape[2:]
    if np.prod(kernel) == 1:
        return round_to_nearest(weights, axis, fmt)
    scales = weight_scales(weights, 0, fmt)
    steps = np.ascontiguousarray((weights / scales).reshape(-1, np.prod(kernel)).T)
    largest = np.abs(steps) > fmt.largest - 0.001  # these set the scale
    signs = np.sign(steps[largest])
    for tap, shares in enumerate(_error_shares(kernel)):
        nearest = fmt.round(steps[tap])
        error, steps[tap] = steps[tap] - nearest, nearest
        for later in np.flatnonzero(shares):
            steps[later] += shares[later] * error
    steps[largest] = signs * fmt.largest
    return steps.T.reshape(weights.shape) * scales


@cache
def _error_shares(kernel: tuple[int, ...]) -> np.ndarray:
    """[tap, later tap], for pixels whose correlation falls by a constant factor with each step."""
    places = np.indices(kernel).reshape(len(kernel), -1).T
    covariance = _NEIGHBOURS ** np.abs(places[:, None] - places).sum(-1)
    factor = np.linalg.cholesky(np.linalg.inv(covariance)).T
    return np.triu(-factor / np.diag(factor)[:, None], 1).round(3).astype(np.float32)
