"""A measurement is one model's metrics on the validation data, with the float model's beside them."""

import heapq
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from converters.data.dataset import Sample
from converters.evaluate.figures import SCORE_CUT
from converters.evaluate.metrics.average_precision import AveragePrecision
from converters.evaluate.metrics.scorers import Scored
from converters.evaluate.metrics.tally import Tally, interval
from converters.evaluate.reference import Judged, Reference, key_of
from converters.predictor.prediction import Prediction
from converters.predictor.preprocessing import Placement
from converters.predictor.runner import Arrays

_PHOTOS_SHOWN = 6
_DIGITS = 4


class Seen(NamedTuple):
    judged: Judged
    build: Scored
    difference: float


class Measurement:
    """It is a baseline's watcher: `look` runs on any thread, and `keep` in the samples' order."""

    def __init__(self, reference: Reference) -> None:
        assert reference.scorer
        self._reference, self.scorer = reference, reference.scorer
        self.photos: list[str] = []
        """The keys of those that it counts."""
        self._tables: dict[str, list[dict[str, np.ndarray]]] = {"source": [], "build": []}
        self._furthest: list[tuple[float, int, dict[str, Any]]] = []

    @classmethod
    def of_source(cls, reference: Reference, samples: Iterable[Sample]) -> "Measurement":
        """That of a build which computes what the float model does."""
        measurement = cls(reference)
        for sample in samples:
            if judged := reference.judged(sample):
                measurement.keep(sample, None, Seen(judged, judged.source, 0))
        return measurement

    def wants(self, sample: Sample) -> bool:
        return self._reference.judges(sample)

    def look(self, sample: Sample, outputs: Arrays, placement: Placement) -> Seen | None:
        judged = self._reference.judged(sample)
        return judged and self._seen(judged, self.scorer.decode(outputs, placement, judged.truth))

    def add(self, sample: Sample, prediction: Prediction) -> None:
        judged = self._reference.judged(sample)
        self.keep(sample, None, judged and self._seen(judged, prediction))

    def _seen(self, judged: Judged, prediction: Prediction) -> Seen:
        scored = self.scorer.score(prediction, judged.truth)
        return Seen(judged, scored, self.scorer.difference(judged.source.shown, scored.shown))

    def keep(self, sample: Sample, outputs: Arrays | None, seen: Seen | None) -> None:
        if not seen:
            return
        self.photos.append(key_of(sample))
        self._tables["source"].append(seen.judged.source.tables)
        self._tables["build"].append(seen.build.tables)
        if seen.difference > 10**-_DIGITS and sample.entry:
            photo: dict[str, Any] = {"name": sample.name, "sha256": sample.digest.hex()}
            photo |= {"source": seen.judged.source.shown, "build": seen.build.shown}
            heapq.heappush(self._furthest, (seen.difference, -len(self.photos), photo))
            if len(self._furthest) > _PHOTOS_SHOWN:
                heapq.heappop(self._furthest)

    def tally(self, side: str, name: str, cut: float | None = None) -> Tally:
        """`side` is `source` or `build`. With a `cut`, only the objects above that score were found."""
        kind, tables = self.scorer.tallies[name], [tables[name] for tables in self._tables[side]]
        if cut and kind is AveragePrecision:
            tables = [table[table["score"] > np.float32(cut)] for table in tables]
        return kind(tables)

    def values(self, side: str, cut: float | None = None) -> dict[str, float]:
        """The metrics for which there are labels."""
        found = {name: self.tally(side, name, cut).value() for name in self.scorer.tallies if self.photos}
        return {name: value for name, value in found.items() if value is not None}

    def figures(self) -> dict[str, Any]:
        """The fields that it adds to `Figures`. A classifier's head has given its own."""
        if self.scorer.scoring.task == "classify" or not (figures := self.values("build")):
            return {}
        main = self.scorer.main
        if source := self.tally("source", main).value():
            figures["retained"] = figures[main] / source
        return figures | ({} if self.scorer.scoring.own_labels else {"labelled": len(self.photos)})

    def is_surely_under(self, share: float) -> bool:
        """Whether the main metric's whole confidence interval is under this share of the float model's."""
        source, build = (self.tally(side, self.scorer.main) for side in ("source", "build"))
        before, after = source.value(), build.value()
        if not before or after is None or after >= share * before:
            return False
        ends = interval(build, source)
        return ends is not None and before + ends[1] < share * before

    def details(self, has_source: bool = True) -> dict[str, Any]:
        """What reports show. A model that came with Q/DQ nodes has no float source to be held against."""
        scoring, main = self.scorer.scoring, self.scorer.main
        if main not in (at_cut := self.values("build", scoring.engine_cut)):
            return {}
        source, build = self.tally("source", main), self.tally("build", main)
        details: dict[str, Any] = {"name": main, "own_labels": scoring.own_labels, "photos": len(self.photos)}
        if scoring.engine_cut is not None:
            details |= {"score_cut": SCORE_CUT, "engine_cut": scoring.engine_cut}
        details["at_engine_cut"] = rounded(at_cut)
        before, after = source.by_class(), build.by_class()
        names = Prediction((0, 0), scoring.labels)
        details["classes"] = [
            {"class": number, "label": names.label(number), "support": own.support}
            | rounded({"source": own.value} if has_source else {})
            | rounded({"build": after[number].value if number in after else 0.0})
            for number, own in before.items()
            if own.support
        ]
        if has_source:
            details["source"] = rounded(self.values("source"))
            is_same = all(a is b for a, b in zip(*self._tables.values(), strict=True))
            if ends := (0.0, 0.0) if is_same else interval(build, source):
                details["interval"] = [round(end, _DIGITS) for end in ends]
        return details

    def differences(self) -> list[dict[str, Any]]:
        """The photos on which the two are furthest apart, the furthest first."""
        furthest = sorted(self._furthest, reverse=True)
        return [photo | rounded({"difference": difference}) for difference, _, photo in furthest]


def rounded(figures: dict[str, float]) -> dict[str, float]:
    return {name: round(value, _DIGITS) for name, value in figures.items()}
