"""This NMS takes one box at a time, as the frameworks do. The graph's NMS is checked against it."""

import numpy as np

from converters.heads.nms.rules import Nms
from converters.predictor.detections import overlaps
from converters.predictor.outputs import DETECTION_OUTPUTS


def greedy_nms(boxes: np.ndarray, scores: np.ndarray, nms: Nms) -> dict[str, np.ndarray]:
    """The four detection outputs for boxes [N,A,4] or [N,A,C,4] and scores [N,A,C]."""
    rows = np.zeros((len(scores), nms.max_detections, 6), np.float32)
    counts = np.zeros((len(scores), 1), np.float32)
    for image in range(len(scores)):
        found = _one_image(boxes[image], scores[image], nms)
        rows[image, : len(found)], counts[image] = found, len(found)
    return dict(zip(DETECTION_OUTPUTS, (rows[..., :4], rows[..., 4], rows[..., 5], counts), strict=True))


def _one_image(boxes: np.ndarray, scores: np.ndarray, nms: Nms) -> np.ndarray:
    anchors, columns = _candidates(scores, nms)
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
            kept.append([*shown[index], scores[anchors[index], column], column + nms.class_offset])
        if len(kept) == nms.max_detections:
            break
    return np.reshape(kept, (-1, 6))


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
