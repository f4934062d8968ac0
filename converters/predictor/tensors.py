"""These criteria compare tensors place by place."""

from typing import Iterable, Iterator, Optional, Sequence

import numpy as np

from .comparison import Malformed, Verdict, by_shape
from .metrics import relative_error, sqnr_db
from .outputs import Limits
from .runner import Pairs

_SILENCE = 1e-5  # an output this close to zero throughout has no signal to measure noise against
_PIXELS = 16  # no probability is this large, and no picture's side is smaller
_AN_OBJECT = 0.25
_FEWEST_PLACES = 100  # of an output, to judge a part of it on
_DISTINCT_DB = 20.0  # two samples' outputs that agree less than this cannot round to the same


def close_tensors(pairs: Pairs, names: Iterable[str], tolerance: float) -> Iterator[Verdict]:
    """For two models that compute the same, but for the order of their sums."""
    for name in names:
        runs = [(wanted[name], got[name]) for wanted, got in pairs if np.size(wanted.get(name, ()))]
        for wanted, got in runs:
            odd = ~np.isfinite(wanted) | ~np.isfinite(got)
            if not ((wanted[odd] == got[odd]) | (np.isnan(wanted[odd]) & np.isnan(got[odd]))).all():
                raise Malformed(f"output '{name}' has NaN or infinity in other places")
            error = relative_error(wanted, got)
            detail = f"output '{name}' differs by {error:.3g} of its largest value; {tolerance:g} is allowed"
            yield Verdict.of(error <= tolerance, detail, {"relative_error": error})
        # NaN on both sides is no agreement, however well the other outputs do.
        if runs and not any(np.isfinite(wanted).any() for wanted, _ in runs):
            yield Verdict("not_run", f"output '{name}' held no finite value to compare", {})


def similar_tensors(pairs: Pairs, names: Sequence[str], limits: Limits) -> Iterator[Verdict]:
    """For an engine, which rounds otherwise than its graph."""
    for group in by_shape(pairs):
        for name in names:
            wanted, got = (np.stack([pair[side][name] for pair in group]) for side in (0, 1))
            where = f"output '{name}' at shape {list(wanted.shape[1:])}"
            if wanted.dtype.kind == "f" and np.isfinite(wanted).any():
                _require_distinct_samples(name, wanted, got)
                yield _similar_floats(where, wanted, got, limits.sqnr_db)
            elif wanted.dtype.kind != "f" and wanted.size:
                yield _similar_integers(where, wanted, got, limits.equal_share)


def require_numbers(pairs: Pairs) -> None:
    for expected, actual in pairs:
        for name, wanted in expected.items():
            if (np.isfinite(wanted) & ~np.isfinite(actual[name])).any():
                raise Malformed(f"output '{name}' has NaN or infinity where the graph has numbers")


def _require_distinct_samples(name: str, runs: np.ndarray, actual: np.ndarray) -> None:
    """An engine that gives every sample of a batch the same result can be within the limits on average."""
    for wanted, got in zip(runs, actual):
        if wanted.ndim < 2 or wanted[0].size < _FEWEST_PLACES or not np.isfinite(wanted).all():
            continue
        distinct = any(sqnr_db([(wanted[0], row)], _SILENCE) < _DISTINCT_DB for row in wanted[1:])
        if distinct and (got == got[0]).all():
            count = len(wanted)
            raise Malformed(f"output '{name}' is the same for all {count} samples, where the graph's differs")


def _similar_floats(where: str, wanted: np.ndarray, got: np.ndarray, needed: float) -> Verdict:
    decibels = sqnr_db([(wanted, got)], _SILENCE)
    detail = f"{where} has an SQNR of {decibels:.1f} dB against the graph; {needed:g} dB is needed"
    scores = _scores_beside_pixels(wanted) if decibels >= needed else None
    # Without an object the scores are all in a sigmoid's tail, where sound engines differ too.
    if scores is not None and wanted[scores].max() >= _AN_OBJECT:
        apart = sqnr_db([(wanted[scores], got[scores])])
        if apart < needed / 2:
            problem = f"the scores in {where} have an SQNR of {apart:.1f} dB; {needed / 2:g} dB is needed"
            return Verdict("failed", problem, {"sqnr_db": round(apart, 2)})
    return Verdict.of(decibels >= needed, detail, {"sqnr_db": round(decibels, 2)})


def _scores_beside_pixels(runs: np.ndarray) -> Optional[tuple]:
    """The index of the channels that hold probabilities, if all others hold pixels, as in a YOLO's output.

    The pixels would hide any error in them. The first two axes are the run and the batch.
    """
    for axis in range(2, runs.ndim):
        if runs.size < _FEWEST_PLACES * runs.shape[axis]:
            continue
        others = tuple(other for other in range(runs.ndim) if other != axis)
        lowest, highest = runs.min(others), runs.max(others)
        scores = (lowest >= 0) & (highest <= 1) & (highest > 0)
        if scores.any() and not scores.all() and (highest[~scores] >= _PIXELS).all():
            return (slice(None),) * axis + (scores,)
    return None


def _similar_integers(where: str, wanted: np.ndarray, got: np.ndarray, needed: float) -> Verdict:
    share = float(np.mean(wanted == got))
    # A mask that is mostly background would agree well with one that is all background.
    values, counts = np.unique(wanted, return_counts=True)
    rest = wanted != values[counts.argmax()]
    if share >= needed and rest.sum() >= max(_FEWEST_PLACES, wanted.size / 100):
        kept = float(np.mean(wanted[rest] == got[rest]))
        if kept < needed / 2:
            problem = f"{where} has only {kept:.1%} of the graph's values other than the commonest"
            return Verdict("failed", f"{problem}; {needed / 2:.1%} is needed", {"equal_share": kept})
    detail = f"{where} equals the graph's in {share:.1%} of places; {needed:.1%} is needed"
    return Verdict.of(share >= needed, detail, {"equal_share": share})
