"""These functions read the detection outputs, and match an engine's detections with the graph's."""

from typing import Dict, Iterator, List, NamedTuple, Tuple

import numpy as np

from .matching import Matches, pair_up
from .outputs import ANGLES, DETECTION_OUTPUTS, EXTRA_OUTPUTS, KEYPOINTS, MASKS, Limits
from .runner import Outputs, Pairs

_SAME_PLACE, _SAME_BOX = 2e-3, 0.8


class Detections(NamedTuple):
    """These are one image's detections, without the padding."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    full: bool
    """Whether they fill the outputs, so that weaker ones may have been cut off."""
    further: Dict[str, np.ndarray] = {}  # noqa: RUF012
    """Their masks, keypoints or angles, by the output's name."""


def detections_of(outputs: Outputs) -> List[Detections]:
    """One entry an image."""
    boxes, scores, classes, counts = (np.asarray(outputs[name], np.float64) for name in DETECTION_OUTPUTS)
    room = scores.shape[1]
    sizes = np.clip(np.nan_to_num(counts.reshape(-1)), 0, room).astype(int)
    return [
        Detections(
            boxes[image, :size],
            scores[image, :size],
            classes[image, :size],
            size == room,
            {name: _first(outputs[name][image], size) for name in EXTRA_OUTPUTS if name in outputs},
        )
        for image, size in enumerate(sizes)
    ]


def _first(rows: np.ndarray, count: int) -> np.ndarray:
    """Masks may be stored without their last rows of zeros."""
    missing = np.zeros((max(count - len(rows), 0), *rows.shape[1:]), rows.dtype)
    return np.concatenate([rows, missing]) if len(missing) else rows[:count]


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


def alike_further(wanted: Detections, got: Detections, pairs: np.ndarray, least: float) -> np.ndarray:
    """Those of the flagged pairs whose masks, keypoints or angles are alike too.

    Each likeness is 1 for equal values and about 0 for unrelated ones, so an IoU's limit serves for it.
    """
    alike = pairs.copy()
    for name, values in wanted.further.items():
        for row, column in np.argwhere(alike):
            one, other = (np.asarray(each, np.float64) for each in (values[row], got.further[name][column]))
            alike[row, column] = 1 - _UNLIKENESS[name](one, other, wanted.boxes[row]) >= least
    return alike


def _unlike_masks(wanted: np.ndarray, got: np.ndarray, box: np.ndarray) -> float:
    """The logits' relative error inside the box, which is all that is used of a mask."""
    sides = np.array(wanted.shape[:2])
    starts = np.clip(np.nan_to_num(box[:2]) * sides, 0, sides - 1).astype(int)
    ends = np.maximum(np.ceil(np.nan_to_num(box[2:]).clip(0, 1) * sides).astype(int), starts + 1)
    inside = tuple(map(slice, starts, ends))
    return float(np.linalg.norm((wanted - got)[inside]) / np.maximum(np.linalg.norm(wanted[inside]), 1e-12))


def _unlike_keypoints(wanted: np.ndarray, got: np.ndarray, box: np.ndarray) -> float:
    """Keypoints are unrelated at a quarter of the box's diagonal. One that is not seen may lie anywhere."""
    weights = wanted[:, 2].clip(1e-3) if wanted.shape[1] > 2 else None
    distance = np.average(np.hypot(*(wanted - got)[:, :2].T), weights=weights)
    confidence = np.abs(wanted - got)[:, 2:].sum(1).mean()
    return float(np.maximum(4 * distance / max(np.hypot(*(box[2:] - box[:2])), _SAME_PLACE), 2 * confidence))


def _unlike_angles(wanted: np.ndarray, got: np.ndarray, box: np.ndarray) -> float:
    """Half a turn changes nothing, and the angle of a round or square object means little."""
    short, long = np.sort(np.abs(box[2:] - box[:2]))
    return float(2 * np.abs(np.sin(wanted - got)) * max(1 - short / max(long, 1e-12), 0.25))


_UNLIKENESS = {MASKS: _unlike_masks, KEYPOINTS: _unlike_keypoints, ANGLES: _unlike_angles}


def without_empty_masks(masks: np.ndarray) -> np.ndarray:
    """[N,K,h,w] up to the last row that any image uses. Most of the output is the zeros after it."""
    used = np.flatnonzero(masks.any((0, 2, 3)))
    return masks[:, : used.max() + 1 if used.size else 1]


def with_empty_masks(outputs: Outputs) -> Outputs:
    """The outputs with those zeros put back."""
    if MASKS not in outputs or DETECTION_OUTPUTS[1] not in outputs or outputs[MASKS].ndim != 4:
        return outputs
    missing = max(outputs[DETECTION_OUTPUTS[1]].shape[1] - outputs[MASKS].shape[1], 0)
    return {**outputs, MASKS: np.pad(outputs[MASKS], [(0, 0), (0, missing), (0, 0), (0, 0)], "constant")}


def match_detections(pairs: Pairs, limits: Limits, threshold: float) -> Matches:
    """One without a partner is contested if it is so weak that rounding may drop it under `threshold`."""
    return Matches.total(_match(wanted, got, limits, threshold) for wanted, got in images_of(pairs))


def _match(wanted: Detections, got: Detections, limits: Limits, threshold: float) -> Matches:
    # Boxes that coincide are partners even if they have no area.
    coincide = (np.abs(wanted.boxes[:, None] - got.boxes) < _SAME_PLACE).all(-1)
    overlap = np.where(coincide, 1, overlaps(wanted.boxes, got.boxes))
    fits = (overlap >= limits.iou) & (wanted.classes[:, None] == got.classes)
    fits &= np.abs(wanted.scores[:, None] - got.scores) <= limits.score
    same_box, fits = fits & (overlap >= _SAME_BOX), alike_further(wanted, got, fits, limits.iou)
    # The graph's detections choose in their own order, which is best first.
    rows, columns = pair_up(np.arange(len(overlap))[:, None] - overlap / 2, fits)
    # In a full list, the weakest detection sets the bar in place of the threshold.
    bar = (wanted.scores.min() if wanted.full else threshold) + limits.score
    # However weak a detection is, no threshold explains the same box with another mask.
    same_box = np.delete(np.delete(same_box, rows, 0), columns, 1) & bool(wanted.further)
    missed = (np.delete(wanted.scores, rows) > bar) | same_box.any(1)
    spurious = (np.delete(got.scores, columns) > bar) | same_box.any(0)
    contested = int((~missed).sum() + (~spurious).sum())
    return Matches(len(rows), int(missed.sum()), int(spurious.sum()), contested)
