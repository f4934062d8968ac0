"""These functions measure how far a tensor is from the expected one."""

import math
from typing import Iterable, Tuple

import numpy as np

EXACT_DB = 150.0
"""The figure for outputs that do not differ at all, since JSON has no infinity."""


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """The largest difference between finite values, as a share of the largest expected one."""
    finite = np.isfinite(expected)
    wanted, got = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    return float(np.abs(wanted - got).max(initial=0) / max(np.abs(wanted).max(initial=0), 1e-12))


def sqnr_db(pairs: Iterable[Tuple[np.ndarray, np.ndarray]], silence: float = 0) -> float:
    """Over all (expected, actual) together. Noise under `silence` is none, where only zeros are expected.

    A NaN or infinity that was not expected makes it zero. So do values that are all NaN or infinite on both
    sides, which is no agreement.
    """
    signal = noise = 0.0
    values = numbers = 0
    for expected, actual in pairs:
        finite = np.isfinite(expected)
        if expected.shape != actual.shape:
            return 0.0
        if not finite.all():
            expected, actual = expected[finite], actual[finite]
        if not np.isfinite(actual).all():
            return 0.0
        values, numbers = values + finite.size, numbers + expected.size
        wanted = expected.astype(np.float64)
        signal += float(np.square(wanted).sum())
        noise += float(np.square(wanted - actual).sum())
    if not noise or (not signal and noise < numbers * silence**2):
        return EXACT_DB if numbers or not values else 0.0
    return float(np.clip(10 * math.log10(max(signal / noise, 1e-30)), -EXACT_DB, EXACT_DB))
