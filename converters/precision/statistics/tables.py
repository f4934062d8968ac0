"""This module holds the statistics of a whole graph, and reads and writes their files."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from converters.precision.statistics.histogram import TensorStatistics
from converters.records import Record

PARTIAL = "partial-"
"""Prefixes the files of the statistics without the last few samples, on which methods are compared."""
ONE = ""
"""Among the tensors that bound another, it stands for the number."""

_INDEX = "statistics.json"
_TABLES = "statistics.npz"
_ARRAYS = ("peaks", "sums", "counts")
_FEWEST_CHANNELS = 8


class _Entry(Record):
    name: str
    rows: int
    infinite: bool


class _Index(Record):
    samples: int
    tensors: tuple[_Entry, ...]
    bounded_by: dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Statistics:
    samples: int
    tensors: dict[str, TensorStatistics]
    bounded_by: dict[str, tuple[str, ...]]
    """The tensors that were not looked at, each with those whose ranges add up to its own."""

    def completed(self, ranges: dict[str, float]) -> dict[str, float]:
        """The ranges of measured tensors, with those that follow for the rest."""

        def bound(name: str) -> float:
            if name == ONE:
                return 1
            return ranges[name] if name in ranges else sum(map(bound, self.bounded_by.get(name, ())))

        return ranges | {name: bound(name) for name in self.bounded_by}

    @property
    def peaks(self) -> dict[str, float]:
        return self.completed({name: tensor.peak for name, tensor in self.tensors.items()})

    def write(self, folder: Path, prefix: str = "") -> None:
        entries = [_Entry(name=name, rows=t.rows, infinite=t.infinite) for name, t in self.tensors.items()]
        index = _Index(samples=self.samples, tensors=tuple(entries), bounded_by=self.bounded_by)
        index.write(folder / (prefix + _INDEX))
        tables = folder / (prefix + _TABLES)
        # numpy.savez_compressed has no faster level, and the default takes as long as a dozen images.
        with zipfile.ZipFile(tables, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for number, tensor in enumerate(self.tensors.values()):
                for part in _ARRAYS:
                    with archive.open(f"{number}.{part}.npy", "w") as file:
                        np.save(file, getattr(tensor, part))

    @classmethod
    def read(cls, folder: Path, prefix: str = "") -> "Statistics":
        index = _Index.read(folder / (prefix + _INDEX))
        tensors = {}
        with np.load(folder / (prefix + _TABLES)) as archive:
            for number, entry in enumerate(index.tensors):
                peaks, sums, counts = (archive[f"{number}.{part}"] for part in _ARRAYS)
                tensors[entry.name] = TensorStatistics(peaks, sums, counts, entry.rows, entry.infinite)
        return cls(index.samples, tensors, index.bounded_by)


def with_doubts(earlier: Statistics, whole: Statistics) -> tuple[Statistics, Statistics]:
    """Both, with each tensor's `doubt` from how far the samples that `earlier` lacks raised its peaks."""
    fresh, doubts = 1 - earlier.samples / whole.samples, {}
    for name, tensor in whole.tensors.items():
        if fresh and tensor.peak and len(tensor.peaks) >= _FEWEST_CHANNELS:
            peaks = tensor.likely_peaks
            growth = np.log(peaks / np.maximum(earlier.tensors[name].peaks, peaks.min()))
            doubts[name] = float(np.sqrt(np.square(growth).mean() / fresh))

    def doubted(each: Statistics) -> Statistics:
        changed = {name: replace(each.tensors[name], doubt=doubt) for name, doubt in doubts.items()}
        return replace(each, tensors=each.tensors | changed)

    return doubted(earlier), doubted(whole)
