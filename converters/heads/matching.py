"""Compares detections as sets, since rounding alone can reorder them or tip one over a threshold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from converters.graph.interface import DETECTION_OUTPUTS
from converters.heads.nms.rules import Nms

Outputs = Mapping[str, np.ndarray]

_LOWEST_USUAL_IOU = 0.3
_CROWDED_CUT = 0.01


@dataclass(frozen=True)
class Detections:
    """One image's detections, without the padding."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    full: bool
    """Whether they fill the outputs, so that weaker ones may have been cut off."""

    def __len__(self) -> int:
        return len(self.scores)


@dataclass(frozen=True)
class Agreement:
    """Counts of detections. Add up those of several batches with `+`."""

    matched: int = 0
    """Pairs."""
    missed: int = 0
    """Expected, without a partner or an excuse."""
    spurious: int = 0
    """Not expected, and without an excuse."""
    contested: int = 0
    """Without a partner, on either side, but a tie or a borderline overlap would explain it."""
    error: float = 0.0
    """The largest difference within a pair."""

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(
            self.matched + other.matched,
            self.missed + other.missed,
            self.spurious + other.spurious,
            self.contested + other.contested,
            max(self.error, other.error),
        )

    @property
    def share(self) -> float | None:
        """The share of both sides' detections that have a partner (F1). None if there was none to judge."""
        total = 2 * self.matched + self.missed + self.spurious
        return 2 * self.matched / total if total else None


def holds_detections(outputs: Outputs) -> bool:
    return all(name in outputs for name in DETECTION_OUTPUTS)


def detections_of(outputs: Outputs) -> list[Detections]:
    """One entry an image."""
    boxes, scores, classes, counts = (np.asarray(outputs[name], np.float64) for name in DETECTION_OUTPUTS)
    room = scores.shape[1]
    sizes = np.clip(np.nan_to_num(counts.reshape(-1)), 0, room).astype(int)
    return [
        Detections(boxes[image, :size], scores[image, :size], classes[image, :size], size == room)
        for image, size in enumerate(sizes)
    ]


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of every box of `first` with every box of `second`."""
    one, other = first[:, None], second[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1) for boxes in (one, other)) - shared
    return np.divide(shared, union, out=(one == other).all(-1).astype(np.float64), where=union > 0)


def match_exactly(expected: Outputs, actual: Outputs, tolerance: float, nms: Nms | None = None) -> Agreement:
    """Pairs detections whose class is equal and whose score and corners are within `tolerance`.

    One that sits on the score threshold, or that found no room in the other side's outputs, is not counted.
    """
    total = Agreement()
    for wanted, got in _images(expected, actual):
        box_scale = max(np.abs(wanted.boxes[np.isfinite(wanted.boxes)]).max(initial=0), 1)
        score_scale = max(np.abs(wanted.scores).max(initial=0), 1e-12)
        distance = np.maximum(
            np.abs(wanted.boxes[:, None] - got.boxes).max(-1, initial=0) / box_scale,
            np.abs(wanted.scores[:, None] - got.scores) / score_scale,
        )
        rows, columns = _pairs(distance, (distance <= tolerance) & (wanted.classes[:, None] == got.classes))
        missed, contested = _unexplained(wanted, rows, got, tolerance * score_scale, nms)
        spurious, also_contested = _unexplained(got, columns, wanted, tolerance * score_scale, nms)
        error = float(distance[rows, columns].max(initial=0))
        total += Agreement(len(rows), missed, spurious, contested + also_contested, error)
    return total


def match_loosely(
    expected: Outputs, actual: Outputs, *, iou: float = 0.5, min_score: float = 0.0, margin: float = 0.05
) -> Agreement:
    """Pairs detections of one class that overlap by `iou`: the measure for FP16 and INT8.

    Only detections that clear the cut by `margin` are counted, though a weaker one may be their partner.
    The cut is `min_score` (give the NMS's threshold or more), or the last score of outputs that are full.
    """
    total = Agreement()
    for wanted, got in _images(expected, actual):
        cut = max([min_score, *(side.scores.min() for side in (wanted, got) if side.full and len(side))])
        sure, claimed = (~(side.scores < cut + margin) for side in (wanted, got))
        overlap = overlaps(wanted.boxes, got.boxes)
        allowed = (overlap >= iou) & (wanted.classes[:, None] == got.classes) & (sure[:, None] | claimed)
        rows, columns = _pairs(-overlap, allowed)
        error = float(np.abs(wanted.scores[rows] - got.scores[columns]).max(initial=0))
        missed, spurious = int(np.delete(sure, rows).sum()), int(np.delete(claimed, columns).sum())
        total += Agreement(len(rows), missed, spurious, error=error)
    return total


def _images(expected: Outputs, actual: Outputs) -> Iterator[tuple[Detections, Detections]]:
    return zip(detections_of(expected), detections_of(actual), strict=True)


def _pairs(cost: np.ndarray, allowed: np.ndarray) -> tuple[list[int], list[int]]:
    """Pairs rows with columns, cheapest first."""
    partner: dict[int, int] = {}
    used: set[int] = set()
    for row, column in np.argwhere(allowed)[np.argsort(cost[allowed], kind="stable")].tolist():
        if row not in partner and column not in used:
            partner[row] = column
            used.add(column)
    return list(partner), list(partner.values())


def _unexplained(
    own: Detections, paired: list[int], other: Detections, slack: float, nms: Nms | None
) -> tuple[int, int]:
    """Of the detections without a partner: how many nothing explains, and how many are contested."""
    alone = np.delete(np.arange(len(own)), paired)
    scores, weakest = own.scores[alone], other.scores.min(initial=np.inf)
    same_class = own.classes[alone, None] == other.classes
    cut_off = (scores <= weakest + slack) & other.full
    if nms:
        cut_off |= np.abs(scores - nms.score_threshold) <= slack
        if nms.max_per_class:
            ahead = same_class & (other.scores >= scores[:, None] - slack)
            cut_off |= ahead.sum(1) >= nms.max_per_class
    # Clipping after suppression changes the overlaps, so the threshold says little about these boxes.
    exact = nms and nms.clip != "after"
    limit = nms.iou_threshold - 0.01 if nms and exact else _LOWEST_USUAL_IOU
    rivals = (overlaps(own.boxes[alone], other.boxes) >= limit) & (other.scores >= scores[:, None] - slack)
    contested = (rivals & (same_class | bool(nms and nms.class_agnostic))).any(1)
    if not nms:
        contested |= (scores <= weakest) & (scores >= weakest - _CROWDED_CUT)
    return int((~cut_off & ~contested).sum()), int((~cut_off & contested).sum())
