"""The statistics of one tensor are counted in bins that are fixed in advance.

A value's bin is the leading bits of its float32 form: the exponent and four bits of the mantissa, so 16
bins an octave. Only the octaves just under the tensor's largest value are stored; all that is smaller
counts as zero. Counts are integers, so the result does not depend on the order of the samples.
"""

from dataclasses import dataclass

import numpy as np

_SHIFT = 19
_STEPS = 16
BINS = 20 * _STEPS
_SIGN = 1 << (31 - _SHIFT)


def bin_of(magnitudes: np.ndarray) -> np.ndarray:
    return magnitudes.astype(np.float32).view(np.int32) >> _SHIFT


def bin_edges(first: int, count: int) -> np.ndarray:
    """The `count + 1` edges of the bins from `first` on."""
    edges = (np.arange(first, first + count + 1, dtype=np.int32) << _SHIFT).view(np.float32)
    return np.minimum(edges, np.finfo(np.float32).max).astype(np.float64)


@dataclass
class TensorStatistics:
    peaks: np.ndarray
    """Each channel's largest finite magnitude, over all of its values."""
    sums: np.ndarray
    """Each channel's sum of the samples' means."""
    counts: np.ndarray
    """[sign, channel, bin], over evenly spaced values. A tensor that is never negative has one sign."""
    rows: int = 0
    """How many means `sums` holds."""
    infinite: bool = False
    doubt: float = 0.2
    """The standard deviation of the log of a channel's peak, were it measured on other samples."""

    @classmethod
    def empty(cls, channels: int, signed: bool) -> "TensorStatistics":
        counts = np.zeros((1 + signed, channels, BINS), np.uint32)
        return cls(np.zeros(channels, np.float32), np.zeros(channels), counts)

    @property
    def peak(self) -> float:
        return float(self.peaks.max())

    @property
    def likely_peaks(self) -> np.ndarray:
        """A channel that was quiet in calibration may yet fire. For a tensor that is not all zeros."""
        return np.maximum(self.peaks, np.median(self.peaks[self.peaks > 0]) / 2).astype(np.float64)

    @property
    def means(self) -> np.ndarray:
        return self.sums / max(self.rows, 1)

    @property
    def first_bin(self) -> int:
        top = (int(bin_of(self.peaks.max())) // _STEPS + 1) * _STEPS
        return max(top - BINS, 0)

    @property
    def centres(self) -> np.ndarray:
        edges = bin_edges(self.first_bin, BINS)
        return np.concatenate([[0], (edges[1:-1] + edges[2:]) / 2])

    @property
    def depth(self) -> float:
        """How far below zero the counted values reach."""
        filled = np.flatnonzero(self.counts[1:].any((0, 1)))
        return float(bin_edges(self.first_bin, BINS)[filled[-1] + 1]) if filled.size else 0

    @property
    def shares(self) -> np.ndarray:
        """[channel, bin]: how each channel's magnitudes are distributed."""
        counts = self.counts.sum(0)
        return counts / np.maximum(counts.sum(1, keepdims=True), 1)

    @property
    def powers(self) -> np.ndarray:
        """Each channel's mean square."""
        return (self.shares * self.centres**2).sum(1)

    def count(self, peaks: np.ndarray, values: np.ndarray) -> None:
        """Adds [row, channel] of peaks, and [row, channel, position] of values."""
        if not np.isfinite(peaks).all():  # an attention mask, or the log of zero
            self.infinite = True
            values = np.where(np.isfinite(values), values, np.float32(0))
            peaks = np.where(np.isfinite(peaks), peaks, np.abs(values).max((0, 2)))
        before = self.first_bin
        np.maximum(self.peaks, peaks.max(0), out=self.peaks)
        first = self.first_bin
        if first > before:
            self._slide(min(first - before, BINS - 1))
        signs, channels, _ = self.counts.shape
        index = (values.view(np.int32) >> _SHIFT) & (_SIGN - 1)
        index -= first
        np.clip(index, 0, BINS - 1, out=index)
        if signs == 2:
            index += (values < 0) * np.int32(channels * BINS)
        index = index + np.arange(0, channels * BINS, BINS)[:, None]
        np.add.at(self.counts.reshape(-1), index.reshape(-1), np.uint32(1))

    def add_means(self, means: np.ndarray) -> None:
        """Adds [row, channel] one row after another, so that a batch's size cannot change the rounding."""
        means = means[np.isfinite(means).all(1)]
        self.sums = np.concatenate([self.sums[None], means]).cumsum(0)[-1]
        self.rows += len(means)

    def _slide(self, bins: int) -> None:
        self.counts[..., bins] += self.counts[..., :bins].sum(-1, dtype=np.uint32)
        self.counts[..., :-bins] = self.counts[..., bins:]
        self.counts[..., -bins:] = 0
