"""A tally holds one metric's tables for a set of photos."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

RESAMPLES = 400
_CONFIDENCE = 0.95
_WEIGHTS_AT_ONCE = 1 << 20


class OfClass(NamedTuple):
    value: float
    support: int
    """How many labelled photos, objects or pixels it rests on."""


class Tally(ABC):
    row: ClassVar[np.dtype]
    """The columns of a photo's table."""

    def __init__(self, tables: Sequence[np.ndarray]) -> None:
        self.photos = len(tables)
        self._rows = np.frombuffer(b"".join(table.tobytes() for table in tables), self.row)
        self._photo = np.arange(len(tables), dtype=np.int32).repeat([len(table) for table in tables])

    @abstractmethod
    def resampled(self, weights: np.ndarray) -> np.ndarray:
        """The metric for each row of `weights`, which say how often each photo counts. NaN with no labels."""

    @abstractmethod
    def by_class(self) -> dict[int, OfClass]:
        """For the classes that count."""

    def value(self) -> float | None:
        (value,) = self.resampled(np.ones((1, self.photos), np.float32))
        return None if np.isnan(value) else float(value)


def interval(build: Tally, source: Tally) -> tuple[float, float] | None:
    """The 95% interval of `build` less `source`. Both get the same resamples, so what they share cancels."""
    count, rng = build.photos, np.random.default_rng(0)
    step = max(_WEIGHTS_AT_ONCE // count, 1)
    parts = []
    for start in range(0, RESAMPLES, step):
        drawn = rng.integers(0, count, (min(step, RESAMPLES - start), count))
        weights = np.array([np.bincount(photos, minlength=count) for photos in drawn], np.float32)
        parts.append(build.resampled(weights) - source.resampled(weights))
    differences = np.concatenate(parts)
    if count < 2 or np.isnan(differences).all():
        return None
    low, high = np.nanquantile(differences, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])
    return float(low), float(high)


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where there is no whole."""
    return np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole > 0)


def mean_of_classes(values: np.ndarray) -> np.ndarray:
    """Along the last axis, without the NaN of classes that a resample lacks."""
    return share(np.nansum(values, -1), (~np.isnan(values)).sum(-1))
