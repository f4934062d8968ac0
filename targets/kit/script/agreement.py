"""Judges an engine's outputs against the graph's."""

from functools import partial
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from .rows import Tally, fault_in_order, fault_in_padding, tally_rows
from .spec import Limits, Rows

Arrays = Dict[str, Any]
Pairs = List[Tuple[Arrays, Arrays]]

_DETECTIONS = ("detection_boxes", "detection_scores", "detection_classes", "num_detections")
_EXACT_DB = 150.0  # stands for no error at all, since JSON has no infinity
_SILENCE = 1e-5  # an output this close to zero throughout has no signal to measure noise against
_PIXELS = 16  # no probability is this large, and no picture's side is smaller
_AN_OBJECT = 0.25
_FEWEST_PLACES = 100  # of an output, to judge a part of it on
_DISTINCT_DB = 20.0  # two samples' outputs that agree less than this cannot round to the same
_ONE_SWAP = 2  # rows without a partner, when the other of two tied boxes wins


class Verdict(NamedTuple):
    status: str
    detail: str
    figures: Dict[str, float]


def judge(
    pairs: Pairs, limits: Limits, score_threshold: Optional[float], lists: Sequence[Rows] = ()
) -> Verdict:
    """`pairs` holds the graph's and the engine's outputs for each run."""
    listed = {name for rows in lists for name in (rows.count, *rows.outputs)}
    problem = _malformed(pairs) or _repeated(pairs, listed) or _badly_padded(pairs, lists)
    if problem:
        return Verdict("failed", problem, {})
    names = [name for name in pairs[0][0] if score_threshold is None or name not in _DETECTIONS]
    names = [name for name in names if name not in listed]
    verdicts = [_judge_output(name, group, limits) for group in _by_shape(pairs) for name in names]
    if score_threshold is not None:
        verdicts += _at_each_size(partial(_judge_detections, limits=limits, threshold=score_threshold), pairs)
    for rows in lists:
        verdicts += _at_each_size(partial(_judge_rows, limits=limits, rows=rows), pairs)
    figures: Dict[str, float] = {}
    for verdict in verdicts:
        figures.update({key: min(value, figures.get(key, value)) for key, value in verdict.figures.items()})
    for status in ("failed", "not_run"):
        for verdict in verdicts:
            if verdict.status == status:
                return Verdict(status, verdict.detail, figures)
    if not figures:
        return Verdict("not_run", "the graph's outputs held no finite value to compare", {})
    return Verdict("passed", "", figures)


def _at_each_size(judge_sets: Callable[[Pairs], Verdict], pairs: Pairs) -> List[Verdict]:
    """A size with too few detections to judge is no gap, so long as all sizes together have enough."""
    by_size = map(judge_sets, _by_shape(pairs))
    return [verdict for verdict in by_size if verdict.status == "failed"] + [judge_sets(pairs)]


def _badly_padded(pairs: Pairs, lists: Sequence[Rows]) -> str:
    faults = (
        fault_in_padding(rows, *pair) or fault_in_order(rows, *pair) for rows in lists for pair in pairs
    )
    return next(filter(None, faults), "")


def _malformed(pairs: Pairs) -> str:
    for expected, actual in pairs:
        for name, wanted in expected.items():
            if name not in actual:
                return f"the engine has no output '{name}'"
            if actual[name].shape != wanted.shape:
                return f"output '{name}' has shape {list(actual[name].shape)}, not {list(wanted.shape)}"
            if (np.isfinite(wanted) & ~np.isfinite(actual[name])).any():
                return f"output '{name}' has NaN or infinity where the graph has numbers"
    return ""


def _repeated(pairs: Pairs, listed: set) -> str:
    """An engine that gives every sample of a batch the same result can be within the limits on average."""
    for expected, actual in pairs:
        for name, wanted in expected.items():
            if name in _DETECTIONS or wanted.dtype.kind != "f" or wanted.ndim < 2 or len(wanted) < 2:
                continue
            if name in listed or wanted[0].size < _FEWEST_PLACES or not np.isfinite(wanted).all():
                continue
            distinct = any(sqnr(wanted[0], row) < _DISTINCT_DB for row in wanted[1:])
            if distinct and (actual[name] == actual[name][0]).all():
                return f"output '{name}' is the same for all {len(wanted)} samples, where the graph's differs"
    return ""


def _by_shape(pairs: Pairs) -> List[Pairs]:
    """A fault at one batch size must not be averaged away by the runs at another."""
    groups: Dict[tuple, Pairs] = {}
    for pair in pairs:
        groups.setdefault(tuple(array.shape for array in pair[0].values()), []).append(pair)
    return list(groups.values())


def _judge_output(name: str, pairs: Pairs, limits: Limits) -> Verdict:
    wanted, got = (np.stack([pair[side][name] for pair in pairs]) for side in (0, 1))
    finite = np.isfinite(wanted)
    if not finite.any():
        return Verdict("passed", "", {})
    where = f"output '{name}' at shape {list(wanted.shape[1:])}"
    if wanted.dtype.kind != "f":
        return _judge_integers(where, wanted, got, limits.equal_share)
    decibels = sqnr(wanted[finite], got[finite])
    detail = f"{where} has an SQNR of {decibels:.1f} dB against the graph; {limits.sqnr_db:g} dB is needed"
    scores = _scores_beside_pixels(wanted) if decibels >= limits.sqnr_db else None
    # Without an object the scores are all in a sigmoid's tail, where sound engines differ too.
    if scores is not None and wanted[scores].max() >= _AN_OBJECT:
        apart, needed = sqnr(wanted[scores], got[scores]), limits.sqnr_db / 2
        if apart < needed:
            problem = f"the scores in {where} have an SQNR of {apart:.1f} dB; {needed:g} dB is needed"
            return Verdict("failed", problem, {"sqnr_db": round(apart, 2)})
    return _verdict(decibels >= limits.sqnr_db, detail, {"sqnr_db": round(decibels, 2)})


def _scores_beside_pixels(runs: Any) -> Optional[tuple]:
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


def _judge_integers(where: str, wanted: Any, got: Any, needed: float) -> Verdict:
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
    return _verdict(share >= needed, detail, {"equal_share": share})


def _verdict(holds: bool, problem: str, figures: Dict[str, float]) -> Verdict:
    return Verdict("passed", "", figures) if holds else Verdict("failed", problem, figures)


def sqnr(wanted: Any, got: Any) -> float:
    wanted = wanted.astype(np.float64)
    signal, noise = np.mean(wanted**2), np.mean((wanted - got) ** 2)
    if noise == 0 or (signal == 0 and noise < _SILENCE**2):
        return _EXACT_DB
    return float(np.clip(10 * np.log10(max(signal, 1e-300) / noise), -_EXACT_DB, _EXACT_DB))


def _judge_detections(pairs: Pairs, limits: Limits, threshold: float) -> Verdict:
    tallies = [
        _tally(_detections(expected, image), _detections(actual, image), limits, threshold, expected)
        for expected, actual in pairs
        for image in range(len(expected["detection_scores"]))
    ]
    return _judge_tally(Tally(*map(sum, zip(*tallies))), limits, "detections")


def _judge_rows(pairs: Pairs, limits: Limits, rows: Rows) -> Verdict:
    tally = tally_rows(rows, pairs, limits.score)
    what = "rows of " + ", ".join(f"'{name}'" for name in rows.outputs)
    verdict = _judge_tally(tally, limits, what)
    # Which column decides is a guess, so one swap among a few rows proves nothing either way.
    if verdict.status == "failed" and tally.missed <= _ONE_SWAP:
        return _too_few(what, verdict.figures)
    return verdict


def _judge_tally(tally: Tally, limits: Limits, what: str) -> Verdict:
    matched, missed, borderline = tally
    share = matched / max(matched + missed, 1)
    figures = {"matched_share": round(share, 4), "detections": matched // 2} if matched + missed else {}
    if missed and share < limits.matched_share:
        detail = f"{share:.1%} of the engine's and the graph's {what} match; {limits.matched_share:.0%} must"
        return Verdict("failed", detail, figures)
    return _too_few(what, figures) if matched <= borderline else Verdict("passed", "", figures)


def _too_few(what: str, figures: Dict[str, float]) -> Verdict:
    detail = f"the engine ran, but the recorded inputs gave too few clear {what} to compare; "
    return Verdict("not_run", detail + "give the model validation data that has some", figures)


def _detections(outputs: Arrays, image: int) -> Any:
    """Rows of y1, x1, y2, x2, score and class."""
    count = max(int(outputs["num_detections"].reshape(-1)[image]), 0)
    return np.column_stack([outputs[name][image][:count] for name in _DETECTIONS[:3]])


def _tally(wanted: Any, got: Any, limits: Limits, threshold: float, outputs: Arrays) -> Tuple[int, int, int]:
    """Counts both sides' detections: matched, missed, and missed but so weak that rounding may drop them."""
    fits = (wanted[:, None, 5] == got[:, 5]) & (np.abs(wanted[:, None, 4] - got[:, 4]) <= limits.score)
    closeness = np.where(fits, _overlap(wanted[:, None, :4], got[None, :, :4]), 0)
    lone_wanted, lone_got = np.ones(len(wanted), bool), np.ones(len(got), bool)
    for row in range(len(wanted) if len(got) else 0):
        column = np.argmax(closeness[row] * lone_got)
        if lone_got[column] and closeness[row, column] >= limits.iou:
            lone_wanted[row] = lone_got[column] = False
    # In a full list, the weakest detection sets the bar in place of the threshold.
    full = len(wanted) == outputs["detection_scores"].shape[1]
    bar = (wanted[:, 4].min() if full else threshold) + limits.score
    lone = np.concatenate([wanted[lone_wanted, 4], got[lone_got, 4]])
    return 2 * int((~lone_wanted).sum()), int((lone > bar).sum()), int((lone <= bar).sum())


def _overlap(first: Any, second: Any) -> Any:
    """Intersection over union; 1 for boxes that coincide, even if they have no area."""
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = np.clip(sides, 0, None).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (first, second)]
    coincide = np.abs(first - second).max(-1) < 2e-3
    return np.where(coincide, 1, shared / np.maximum(areas[0] + areas[1] - shared, 1e-12))
