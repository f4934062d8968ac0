"""Top-1 and mIoU are ratios of counts."""

from functools import cached_property

import numpy as np

from converters.data.truth.class_maps import IGNORED, Runs
from converters.evaluate.metrics.tally import OfClass, Tally, mean_of_classes, share


class _Counts(Tally):
    row = np.dtype([("class", "<i4"), ("hits", "<i4"), ("tries", "<i4"), ("labelled", "<i4")])

    def by_class(self) -> dict[int, OfClass]:
        classes, places = np.unique(self._rows["class"], return_inverse=True)
        sums = (np.bincount(places, self._rows[key]).tolist() for key in ("hits", "tries", "labelled"))
        return {
            number: OfClass(hits / tries, int(labelled))
            for number, hits, tries, labelled in zip(classes.tolist(), *sums, strict=True)
        }


class Top1(_Counts):
    @classmethod
    def table(cls, label: int, predicted: int) -> np.ndarray:
        return np.array([(label, label == predicted, 1, 1)], cls.row)

    def resampled(self, weights: np.ndarray) -> np.ndarray:
        return share(weights @ self._rows["hits"], weights.sum(1))


class MeanIou(_Counts):
    """Each class's IoU is over all the pixels of the set. A class that neither side has does not count."""

    @classmethod
    def table(cls, truth: Runs, predicted: Runs) -> np.ndarray:
        """Pixels that a crop hid from the model count as little as ignored ones do."""
        wanted, got, lengths = truth.beside(predicted)
        counted = (wanted != IGNORED) & (got >= 0)
        wanted, got, lengths = wanted[counted], got[counted], lengths[counted]
        classes = int(max(wanted.max(initial=0), got.max(initial=0))) + 1
        labelled, claimed = (np.bincount(side, lengths, classes) for side in (wanted, got))
        hits = np.bincount(wanted, lengths * (wanted == got), classes)
        union = labelled + claimed - hits
        return np.array([(at, hits[at], union[at], labelled[at]) for at in union.nonzero()[0]], cls.row)

    @cached_property
    def _by_photo(self) -> np.ndarray:
        """Intersections and unions, as [2, photos, classes]."""
        classes, columns = np.unique(self._rows["class"], return_inverse=True)
        counts = np.zeros((2, self.photos, len(classes)))
        counts[:, self._photo, columns] = self._rows["hits"], self._rows["tries"]
        return counts

    def resampled(self, weights: np.ndarray) -> np.ndarray:
        hits, tries = weights @ self._by_photo
        return mean_of_classes(share(hits, tries))
