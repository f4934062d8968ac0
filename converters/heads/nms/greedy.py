"""This NMS takes one box at a time, as the frameworks do. The graph's NMS is checked against it."""

from collections.abc import Mapping

import numpy as np

from converters.heads.nms.further import further_of
from converters.heads.nms.levels import handed_on
from converters.heads.nms.rotated import rotated_overlaps
from converters.heads.nms.rules import Nms, Role
from converters.predictor.detections import overlaps
from converters.predictor.outputs import DETECTION_OUTPUTS

_CLASS, _ANCHOR = 5, 6


def greedy_nms(
    boxes: np.ndarray, scores: np.ndarray, nms: Nms, further: Mapping[Role, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """The detection outputs for boxes [N,A,4] or [N,A,C,4] and scores [N,A,C]."""
    rows, further = np.zeros((len(scores), nms.max_detections, 6), np.float32), further or {}
    counts, anchors = np.zeros((len(scores), 1), np.float32), np.full(rows.shape[:2], -1)
    for image in range(len(scores)):
        if nms.suppression == "greedy":
            found = _one_image(boxes[image], scores[image], nms)
        else:
            own = {role: array[image] for role, array in further.items()}
            found = _at_once(boxes[image], scores[image], nms, own)
        counts[image], anchors[image, : len(found)] = len(found), found[:, _ANCHOR]
        if "classes" in further:
            found[:, _CLASS] = further["classes"][image, anchors[image, : len(found)], 0]
        rows[image, : len(found)] = found[:, :_ANCHOR]
    four = (rows[..., :4], rows[..., 4], rows[..., _CLASS], counts)
    return dict(zip(DETECTION_OUTPUTS, four, strict=True)) | further_of(further, anchors)


def _at_once(
    boxes: np.ndarray, scores: np.ndarray, nms: Nms, further: Mapping[Role, np.ndarray]
) -> np.ndarray:
    """For the kinds in which it does not matter whether the stronger box is kept."""
    most = nms.candidate_count(len(scores), scores.shape[1] - (nms.background_class is not None))
    anchors, columns = (each[:most] for each in _candidates(scores, nms))
    if nms.suppression == "rotated":
        overlap = rotated_overlaps(further["pixel_boxes"][anchors], further["angles"][anchors, 0])
        rivals = (overlap > nms.iou_threshold) & ((columns[:, None] == columns) | nms.class_agnostic)
        kept = ~np.triu(rivals, 1).any(0)
        anchors, columns = anchors[kept], columns[kept]
    shown = boxes[anchors].clip(0, 1) if nms.clip else boxes[anchors]
    found = np.column_stack([shown, scores[anchors, columns], columns + nms.class_offset, anchors])
    return found[: nms.max_detections]


def _one_image(boxes: np.ndarray, scores: np.ndarray, nms: Nms) -> np.ndarray:
    anchors, columns = _candidates(handed_on(scores, nms), nms)
    raw = boxes[anchors, columns] if boxes.ndim == 3 else boxes[anchors]
    shown = raw.clip(0, 1) if nms.clip else raw
    judged = shown if nms.clip == "before" else raw
    empty = (shown[:, 2:] <= shown[:, :2]).any(1) & nms.drop_empty
    alive = ~empty | (nms.clip == "after")
    taken = np.zeros(scores.shape[1], int)
    kept = []
    for index, column in enumerate(columns):
        if not alive[index]:
            continue
        alive[index] = False
        rivals = np.flatnonzero(alive & ((columns == column) | nms.class_agnostic))
        if (judged[index, 2:] > judged[index, :2]).all():
            alive[rivals] = ~(overlaps(judged[[index]], judged[rivals])[0] > nms.iou_threshold)
        taken[column] += 1
        if taken[column] == nms.max_per_class:
            alive[rivals] = False
        if not empty[index]:
            anchor = anchors[index]
            kept.append([*shown[index], scores[anchor, column], column + nms.class_offset, anchor])
        if len(kept) == nms.max_detections:
            break
    return np.reshape(kept, (-1, 7))


def _candidates(scores: np.ndarray, nms: Nms) -> tuple[np.ndarray, np.ndarray]:
    """The anchors and columns of the scores that pass, best first."""
    passing = np.zeros(scores.T.shape, bool)
    for column in set(range(scores.shape[1])) - {nms.background_class}:
        anchors = np.flatnonzero(scores[:, column] > np.float32(nms.score_threshold))
        ranked = anchors[np.argsort(-scores[anchors, column], kind="stable")]
        passing[column, ranked[: nms.candidates_per_class or None]] = True
    column_of, anchor_of = np.nonzero(passing)
    best = np.argsort(-scores[anchor_of, column_of], kind="stable")
    return anchor_of[best], column_of[best]
