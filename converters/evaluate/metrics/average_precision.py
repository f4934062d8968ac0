"""This is COCO's mAP: ten overlaps from 0.5 to 0.95, and precision at 101 recalls.

pycocotools computes the same, but holds every object of every photo, and cannot resample or take rotated
boxes. The tests hold this module to it.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from converters.evaluate.metrics.tally import OfClass, Tally, mean_of_classes

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_BITS = 1 << np.arange(len(_OVERLAPS))
_VALUES_AT_ONCE = 1 << 17


class _Ranking(NamedTuple):
    """These are one class's detections, best first."""

    photos: np.ndarray
    labelled: np.ndarray
    """The photo of each labelled object."""
    places: np.ndarray
    """Those detections that are not plainly false. Precision needs to be known only there."""
    hits: np.ndarray
    """[overlaps, places]"""
    ignored: np.ndarray


class AveragePrecision(Tally):
    row = np.dtype([("class", "<i4"), ("score", "<f4"), ("hits", "<u2"), ("ignored", "<u2")])
    """A detection has a bit for each overlap. A labelled object is a row too, whose score is infinite."""

    @classmethod
    def table(
        cls,
        similarity: np.ndarray,
        classes: np.ndarray,
        scores: np.ndarray,
        labelled: np.ndarray,
        ignored: np.ndarray,
        crowd: np.ndarray,
        most: int,
    ) -> np.ndarray:
        """Matches a photo's detections to its labelled objects, the `most` best of each class.

        `similarity` is [detections, objects], and `labelled` has the objects' classes. A detection of an
        `ignored` object is neither right nor wrong, and any number may fall on a `crowd`.
        """
        order = np.lexsort((-scores, classes))
        order = order[np.arange(len(order)) - classes[order].searchsorted(classes[order]) < most]
        similarity = np.where(classes[order, None] == labelled, similarity[order], 0)
        table = np.zeros(len(order) + int((~ignored).sum()), cls.row)
        table["class"] = np.concatenate([classes[order], labelled[~ignored]])
        table["score"], table["score"][: len(order)] = np.inf, scores[order]
        free = np.ones((len(_OVERLAPS), len(labelled)), bool)
        levels, preferred = np.arange(len(_OVERLAPS)), 2.0 * ~ignored
        for row in np.flatnonzero((similarity >= _OVERLAPS[0]).any(1)):
            near = free & (similarity[row] >= _OVERLAPS[:, None])
            best = -1 - np.where(near, similarity[row] + preferred, 0)[:, ::-1].argmax(
                1
            )  # the last of equals
            found = near[levels, best]
            free[levels, best] &= ~found | crowd[best]
            table["hits"][row] = _BITS @ (found & ~ignored[best])
            table["ignored"][row] = _BITS @ (found & ignored[best])
        return table

    @cached_property
    def _rankings(self) -> dict[int, _Ranking]:
        order = np.lexsort((-self._rows["score"], self._rows["class"]))
        classes, starts = np.unique(self._rows["class"][order], return_index=True)
        rankings = {}
        for number, own in zip(classes.tolist(), np.split(order, starts[1:]), strict=False):
            rows, photos = self._rows[own], self._photo[own]
            if count := int(np.isposinf(rows["score"]).sum()):
                rows = rows[count:]
                places = np.flatnonzero(rows["hits"] | rows["ignored"])
                hits, ignored = (rows[key][places] & _BITS[:, None] > 0 for key in ("hits", "ignored"))
                rankings[number] = _Ranking(photos[count:], photos[:count], places, hits, ignored)
        return rankings

    def resampled(self, weights: np.ndarray) -> np.ndarray:
        values = np.empty((len(weights), len(self._rankings)))
        for column, ranking in enumerate(self._rankings.values()):
            step = max(_VALUES_AT_ONCE // max(ranking.hits.size, len(ranking.photos), 1), 1)
            for start in range(0, len(weights), step):
                values[start : start + step, column] = _of_class(ranking, weights[start : start + step])
        return mean_of_classes(values)

    def by_class(self) -> dict[int, OfClass]:
        once = np.ones((1, self.photos), np.float32)
        return {
            number: OfClass(float(_of_class(ranking, once)[0]), len(ranking.labelled))
            for number, ranking in self._rankings.items()
        }


def _of_class(ranking: _Ranking, weights: np.ndarray) -> np.ndarray:
    """One class's average precision, for each row of the photos' weights."""
    wanted = weights[:, ranking.labelled].sum(1, dtype=np.float64)
    if not len(ranking.places):
        return np.where(wanted > 0, 0.0, np.nan)
    counts = weights[:, ranking.photos[: ranking.places[-1] + 1]]
    claimed, own = counts.cumsum(1)[:, None, ranking.places], counts[:, None, ranking.places]
    hits = (own * ranking.hits).cumsum(2)
    if ranking.ignored.any():
        claimed = claimed - (own * ranking.ignored).cumsum(2)
    precision = np.maximum.accumulate((hits / np.maximum(claimed, 1))[..., ::-1], 2)[..., ::-1]
    # How many of the recalls each number of hits reaches.
    possible = np.arange(wanted.max() + 1) / np.maximum(wanted, 1)[:, None]
    reached = _RECALLS.searchsorted(possible, "right").astype(np.float32)
    reached = reached[np.arange(len(weights))[:, None, None], hits.astype(np.intp)]
    area = (precision * np.diff(reached, prepend=np.float32(0))).sum((1, 2), dtype=np.float64)
    return np.where(wanted > 0, area / (len(_RECALLS) * len(_OVERLAPS)), np.nan)
