"""These functions match the rows that a model selects by itself, without knowing what their columns mean.

Rounding alone can swap two rows, or drop one under a threshold and so move all that follow it.
"""

from typing import List, Tuple

import numpy as np

from .comparison import Malformed
from .matching import Matches
from .outputs import Rows
from .runner import Outputs, Pairs

_FILLERS = (0, -1)
_FEWEST_ROWS = 8  # to tell a column of whole numbers from one that is clipped to 0 by chance
_A_CLEAR_SCORE = 0.25


def require_sound_rows(rows: Rows, pairs: Pairs) -> None:
    """A reader may stop at the count, the first blank row or, if the graph sorts, the first weak one."""
    if rows.count is None:
        return  # which rows are real is then only inferred
    for expected, actual in pairs:
        low, high = actual[rows.count].min(), actual[rows.count].max()
        if low < 0 or high > _table(rows, actual).shape[1]:
            raise Malformed(f"output '{rows.count}' counts {low} to {high} rows, which do not fit")
        if _blank_behind_the_count(rows, expected) and not _blank_behind_the_count(rows, actual):
            raise Malformed(f"the engine has rows beyond those that '{rows.count}' counts")
        for wanted, got in zip(_real(rows, expected), _real(rows, actual)):
            steps = np.diff(wanted, axis=0)
            falling = (steps <= 0).all(0) & ((steps < 0).sum(0) >= _FEWEST_ROWS)
            rises = (np.diff(got, axis=0) > 0).sum(0)
            if (rises[falling] > max(len(got) / 4, 1)).any():
                raise Malformed("the graph gives its rows best first, and the engine does not")


def match_rows(rows: Rows, pairs: Pairs, tolerance: float) -> Matches:
    """A score may differ by `tolerance`, and any other value by half that share of its kind's largest."""
    wanted, got = ([image for pair in pairs for image in _real(rows, pair[side])] for side in (0, 1))
    every, seen = np.concatenate(wanted), np.concatenate(got)
    both = every if len(every) >= _FEWEST_ROWS else np.concatenate([every, seen])
    whole = (both == both.round()).all(0)
    shares = ~whole & (every >= 0).all(0) & (every <= 1).all(0)
    # The weakest row stands in for the threshold, or in a full list for the bar that its length sets.
    weakest, room = every[~_blank(every)].min(0, initial=1), _table(rows, pairs[0][0]).shape[1]
    scores = _score_column(wanted, shares, weakest)
    slack = tolerance * np.where(scores, 1, 0.5) * _scales(rows, every, whole, shares)
    images = []
    for own, other in zip(wanted, got):
        paired, lone = _pair(own, other, slack)
        bar = (own.min(0) if len(own) == room else weakest) + slack
        weak = (lone <= bar)[:, scores].any(1) & ~_blank(lone) & (len(every) > 0)
        missed, spurious = (int(side.sum()) for side in np.split(~weak, [len(own) - len(paired)]))
        images.append(Matches(int((~_blank(paired)).sum()), missed, spurious, int(weak.sum())))
    return Matches.total(images)


def _table(rows: Rows, outputs: Outputs) -> np.ndarray:
    """The outputs side by side: [images, rows, columns]."""
    parts = [outputs[name].reshape(-1, *shape).swapaxes(1, 2) for name, shape in rows.outputs.items()]
    table = np.concatenate([part.reshape(*part.shape[:2], -1).astype(np.float64) for part in parts], 2)
    return np.where(np.isfinite(table), table, 0)


def _blank(table: np.ndarray) -> np.ndarray:
    return np.asarray(np.isin(table, _FILLERS).all(-1))


def _real(rows: Rows, outputs: Outputs) -> List[np.ndarray]:
    """Each image's rows, without the padding."""
    table = _table(rows, outputs)
    if rows.count is None:
        return [image[~_blank(image) & ~_repeats_the_last(image)] for image in table]
    return [image[: int(count)] for image, count in zip(table, outputs[rows.count].reshape(-1))]


def _repeats_the_last(image: np.ndarray) -> np.ndarray:
    """Padding that was scaled or shifted along with the real rows is no longer blank."""
    same = (image == image[-1]).all(1)
    return same & (same.sum() > 1)


def _blank_behind_the_count(rows: Rows, outputs: Outputs) -> bool:
    table = _table(rows, outputs)
    behind = np.arange(table.shape[1]) >= outputs[rows.count or ""].reshape(-1, 1)
    return bool(_blank(table[behind]).all())


def _score_column(images: List[np.ndarray], shares: np.ndarray, weakest: np.ndarray) -> np.ndarray:
    """Marks one column of 0..1 if there is any: a sorted one, and the one that a threshold keeps highest."""
    falling = shares & np.all([(np.diff(image, axis=0) <= 0).all(0) for image in images], 0)
    best = np.where(falling if falling.any() else shares, weakest, -1).argmax()
    return shares & (np.arange(len(shares)) == best)


def _scales(rows: Rows, every: np.ndarray, whole: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """For each column, the size of its kind in its output. Classes and indices get 0: they must be equal."""
    widths = [before * after for before, _, after in rows.outputs.values()]
    owners, peaks = np.repeat(np.arange(len(widths)), widths), np.abs(every).max(0, initial=0)
    scales = np.zeros(len(peaks))
    for output in range(len(widths)):
        small, large = (owners == output) & shares, (owners == output) & ~shares & ~whole
        scales[small] = min(peaks[small].max(initial=0) / _A_CLEAR_SCORE, 1)
        scales[large] = peaks[large].max(initial=0)
    return scales


def _pair(wanted: np.ndarray, got: np.ndarray, slack: np.ndarray) -> Tuple[np.ndarray, np.ndarray]:
    """The wanted rows that have a partner, and both sides' rows that have none."""
    lone_wanted, lone_got = np.ones(len(wanted), bool), np.ones(len(got), bool)
    units = np.maximum(slack, 1e-30)
    # Closest pairs first, so that a row whose partner was dropped does not take its neighbour's.
    for reach in (0.01, 0.1, 0.3, 1):
        for row in np.flatnonzero(lone_wanted):
            near = np.flatnonzero(lone_got & (np.abs(got[:, -1] - wanted[row, -1]) <= reach * units[-1]))
            distances = (np.abs(got[near] - wanted[row]) / units).max(1, initial=0)
            if distances.min(initial=2) <= reach:
                lone_wanted[row] = lone_got[near[distances.argmin()]] = False
    return wanted[~lone_wanted], np.concatenate([wanted[lone_wanted], got[lone_got]])
