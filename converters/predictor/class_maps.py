"""These functions enlarge class scores as the graph does, and tell a near tie in a class map from a fault."""

from typing import Tuple

import numpy as np

from .outputs import CLASS_MAP, CLASS_SCORES
from .runner import Outputs

_TINY = 1e-37
# Classes that lie further behind than this, in logits, say nothing of how close the leaders are.
_WIDEST_SPREAD = 5.0


def neighbours(old: int, new: int) -> Tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pixel of an axis enlarged bilinearly: the two that it lies between, and the second's share."""
    places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    before = places.astype(int)
    return before, np.minimum(before + 1, old - 1), places - before


def has_scored_map(outputs: Outputs) -> bool:
    if CLASS_MAP not in outputs or CLASS_SCORES not in outputs:
        return False
    classes, scores = outputs[CLASS_MAP], outputs[CLASS_SCORES]
    return (
        classes.ndim == 3 and classes.dtype.kind == "i" and scores.ndim == 4 and len(classes) == len(scores)
    )


def near_ties(expected: Outputs, classes: np.ndarray, share: float, least: float = 0) -> np.ndarray:
    """Marks the pixels at which `classes` names a class that the expected scores put just behind theirs.

    That is within `share` of the usual spread of a pixel's logits, or within `least`. A fixed margin would
    excuse any map at all of a model whose scores are nearly even.
    """
    wanted, scores = expected[CLASS_MAP], expected[CLASS_SCORES]
    valid = (np.minimum(wanted, classes) >= 0) & (np.maximum(wanted, classes) < scores.shape[1])
    images, rows, columns = places = np.nonzero((wanted != classes) & valid)
    spread = np.minimum(_log(scores.max(1)) - _log(scores.min(1)), _WIDEST_SPREAD).mean()
    top, bottom, down = (each[rows] for each in neighbours(scores.shape[2], wanted.shape[1]))
    left, right, across = (each[columns] for each in neighbours(scores.shape[3], wanted.shape[2]))
    weights = np.stack([(1 - down) * (1 - across), (1 - down) * across, down * (1 - across), down * across])
    corners = np.stack([top, top, bottom, bottom]), np.stack([left, right, left, right])
    ours, theirs = (scores[images, side[places], corners[0], corners[1]] for side in (wanted, classes))
    # The graph enlarges logits, or probabilities if the model gives those.
    of_logits = (weights * (_log(ours) - _log(theirs))).sum(0)
    of_probabilities = _log((weights * ours).sum(0)) - _log((weights * theirs).sum(0))
    ties = np.zeros(wanted.shape, bool)
    ties[places] = np.minimum(np.abs(of_logits), np.abs(of_probabilities)) <= max(share * spread, least)
    return ties


def without_ties(expected: Outputs, actual: Outputs, share: float, least: float = 0) -> Outputs:
    """The actual outputs, with the expected class wherever the two are in a near tie."""
    if not has_scored_map(expected):
        return actual
    ties = near_ties(expected, actual[CLASS_MAP], share, least)
    return {**actual, CLASS_MAP: np.where(ties, expected[CLASS_MAP], actual[CLASS_MAP])}


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(np.maximum(probabilities.astype(np.float64), _TINY)))
