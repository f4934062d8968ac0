"""A two-stage detector hands NMS a row for each proposal. Rounding can reorder those, or swap a few."""

import numpy as np

from converters.predictor.runner import Outputs

PROPOSAL_ROWS = ("proposals/class_boxes", "proposals/class_scores")
"""The names of the NMS node's inputs in such a graph. Both are [N,P,...], with values in 0..1."""

_SWAPPED_SHARE = 0.01


def in_same_order(expected: Outputs, actual: Outputs, tolerance: float) -> Outputs:
    """`actual` with its proposals in the order of `expected`. Any other outputs stay as they are.

    Up to one in a hundred may have no partner, and are then left out of the comparison.
    """
    if not all(name in expected and name in actual for name in PROPOSAL_ROWS):
        return actual
    if any(actual[name].shape != expected[name].shape for name in PROPOSAL_ROWS):
        return actual
    ordered = {name: actual[name].copy() for name in PROPOSAL_ROWS}
    for image, (wanted, got) in enumerate(zip(_rows(expected), _rows(actual), strict=True)):
        partners, alone = _partners(wanted, got, tolerance)
        if max(alone.sum(), _partners(got, wanted, tolerance)[1].sum()) <= np.ceil(_SWAPPED_SHARE * len(got)):
            for name, rows in ordered.items():
                rows[image] = actual[name][image, partners]
                rows[image, alone] = expected[name][image, alone]
    return {**actual, **ordered}


def _rows(outputs: Outputs) -> np.ndarray:
    parts = [outputs[name].reshape(*outputs[name].shape[:2], -1) for name in PROPOSAL_ROWS]
    return np.concatenate(parts, axis=2, dtype=np.float64)


def _partners(rows: np.ndarray, others: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """For each row the nearest of the others, and whether even that is too far."""
    nearest = (np.square(others).sum(1) - 2 * rows @ others.T).argmin(1)
    return nearest, ~(np.abs(rows - others[nearest]).max(1) <= tolerance)
