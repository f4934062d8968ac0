"""These weights say what an error in each of a model's results costs.

The sum of the squares of the weighted errors is the loss. The constants set a loss of 1 at about 1% of the
task's metric, as measured on ImageNet classifiers and on YOLO detectors.
"""

from collections.abc import Iterable, Mapping

import numpy as np

# As predicted. On new photos, which are clipped a little more, the SQNR is about 3 dB less.
_HARMLESS_SQNR_DB = 28
_BOX_ERROR, _SCORE_ERROR, _ANGLE_ERROR = 0.04, 0.1, 0.1
"""The errors that cost that much. A box's is a share of its side, and a score's is that of a sure object."""
_WEAK_SCORE, _SMALLEST_SIDE = 0.01, 0.01


def relative_weight(tensors: Iterable[np.ndarray], parts: int = 1) -> np.ndarray:
    """For tensors that are judged by their SQNR, as one of so many equal parts of the loss."""
    power = sum(float(np.square(each[np.isfinite(each)], dtype=np.float64).sum()) for each in tensors)
    return np.array((10 ** (_HARMLESS_SQNR_DB / 10) / (power * parts)) ** 0.5 if power else 0, np.float32)


def detection_weights(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For the inputs of NMS, by their roles. Each row counts by its score, so the background hardly does."""
    scores, boxes = inputs["scores"].clip(0, 1), np.nan_to_num(inputs["boxes"])
    best = scores.max(-1, keepdims=True)
    objects = np.maximum(best.sum(1, keepdims=True), 1) * len(scores)
    rows = np.sqrt(best / objects)
    sides = np.maximum(np.abs(boxes[..., 2:] - boxes[..., :2]), _SMALLEST_SIDE)
    counted = np.sqrt(scores / objects)[..., None] if boxes.ndim == 4 else rows
    weights = {
        "scores": 1 / (_SCORE_ERROR * np.sqrt((scores + _WEAK_SCORE) * objects)),
        "boxes": counted / (2 * _BOX_ERROR * np.concatenate([sides, sides], -1)),
    }
    if "angles" in inputs:
        weights["angles"] = rows / _ANGLE_ERROR
    if "keypoints" in inputs:  # x, y and a visibility, which the metric does not read
        count = inputs["keypoints"].shape[-1] // 3
        side = sides.reshape(*best.shape[:2], -1).mean(-1, keepdims=True)
        weights["keypoints"] = (
            rows / (2 * _BOX_ERROR * side) * np.tile(np.array([1, 1, 0], np.float32), count) / count**0.5
        )
    if "prototypes" in inputs:
        weights["mask_weights"] = rows * relative_weight([inputs["mask_weights"] * rows], 16)
        weights["prototypes"] = relative_weight([inputs["prototypes"]], 16)
    return weights
