"""These functions read the four detection outputs, and match an engine's detections with the graph's."""

from typing import Iterator, List, NamedTuple, Tuple

import numpy as np

from .matching import Matches, pair_up
from .outputs import DETECTION_OUTPUTS, Limits
from .runner import Outputs, Pairs

_SAME_PLACE = 2e-3


class Detections(NamedTuple):
    """These are one image's detections, without the padding."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    full: bool
    """Whether they fill the outputs, so that weaker ones may have been cut off."""


def detections_of(outputs: Outputs) -> List[Detections]:
    """One entry an image."""
    boxes, scores, classes, counts = (np.asarray(outputs[name], np.float64) for name in DETECTION_OUTPUTS)
    room = scores.shape[1]
    sizes = np.clip(np.nan_to_num(counts.reshape(-1)), 0, room).astype(int)
    return [
        Detections(boxes[image, :size], scores[image, :size], classes[image, :size], size == room)
        for image, size in enumerate(sizes)
    ]


def images_of(pairs: Pairs) -> Iterator[Tuple[Detections, Detections]]:
    """The expected and the actual detections of each image."""
    for expected, actual in pairs:
        yield from zip(detections_of(expected), detections_of(actual))


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of every box of `first` with every box of `second`."""
    one, other = first[:, None], second[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1) for boxes in (one, other)) - shared
    return np.divide(shared, union, out=(one == other).all(-1).astype(np.float64), where=union > 0)


def match_detections(pairs: Pairs, limits: Limits, threshold: float) -> Matches:
    """One without a partner is contested if it is so weak that rounding may drop it under `threshold`."""
    return Matches.total(_match(wanted, got, limits, threshold) for wanted, got in images_of(pairs))


def _match(wanted: Detections, got: Detections, limits: Limits, threshold: float) -> Matches:
    # Boxes that coincide are partners even if they have no area.
    coincide = (np.abs(wanted.boxes[:, None] - got.boxes) < _SAME_PLACE).all(-1)
    overlap = np.where(coincide, 1, overlaps(wanted.boxes, got.boxes))
    fits = (overlap >= limits.iou) & (wanted.classes[:, None] == got.classes)
    fits &= np.abs(wanted.scores[:, None] - got.scores) <= limits.score
    # The graph's detections choose in their own order, which is best first.
    rows, columns = pair_up(np.arange(len(overlap))[:, None] - overlap / 2, fits)
    # In a full list, the weakest detection sets the bar in place of the threshold.
    bar = (wanted.scores.min() if wanted.full else threshold) + limits.score
    missed, spurious = np.delete(wanted.scores, rows) > bar, np.delete(got.scores, columns) > bar
    contested = int((~missed).sum() + (~spurious).sum())
    return Matches(len(rows), int(missed.sum()), int(spurious.sum()), contested)
