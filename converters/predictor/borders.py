"""This module draws the borders of a class map at the photo's resolution, as the models' own libraries do.

They enlarge every class's scores to the photo. Only the classes that meet at a border can win there, so only
those pixels and classes are looked at.
"""

from typing import Tuple

import numpy as np

_TINY = np.finfo(np.float32).tiny


def refine(
    found: np.ndarray, classes: np.ndarray, scores: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> None:
    """Corrects `found`, the nearest cell of `classes` at each of these rows and columns of it."""
    (top, bottom, _), (left, right, _) = _between(rows, classes.shape[0]), _between(columns, classes.shape[1])
    cells = np.pad(classes, ((0, 1), (0, 1)), "edge")
    differs = (classes != cells[1:, :-1]) | (classes != cells[:-1, 1:]) | (classes != cells[1:, 1:])
    y, x = np.nonzero(differs.take(left, 1).take(top, 0))
    candidates = np.stack([classes[row[y], column[x]] for row in (top, bottom) for column in (left, right)])
    (top, bottom, down), (left, right, across) = (
        _between((places + 0.5) * size / coarse - 0.5, size)
        for places, size, coarse in zip((rows, columns), scores.shape[1:], classes.shape)
    )
    # The logarithms of probabilities are the logits, but for a term that all classes share.
    logits = np.zeros(candidates.shape, np.float32)
    for row, share in ((top, 1 - down), (bottom, down)):
        for column, other in ((left, 1 - across), (right, across)):
            corner = np.maximum(scores[candidates, row[y], column[x]].astype(np.float32), _TINY)
            logits += np.log(corner) * (share[y] * other[x])
    found[y, x] = candidates[logits.argmax(0), np.arange(len(y))]


def _between(places: np.ndarray, size: int) -> Tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells on either side of each place, and the second one's weight."""
    inside = np.clip(places, 0, size - 1)
    first = inside.astype(np.intp)
    return first, np.minimum(first + 1, size - 1), (inside - first).astype(np.float32)
