"""This module turns one picture's outputs into a prediction in the photo's own pixels."""

import math
from typing import Dict, Mapping, Sequence

import numpy as np

from converters.errors import EngineryError

from .borders import refine
from .prediction import Patch, Prediction
from .preprocessing import Placement
from .resampling import Line, enlarged

Meant = Dict[str, np.ndarray]
"""One picture's outputs, by their meaning."""

_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def decode(
    outputs: Mapping[str, np.ndarray],
    meanings: Mapping[str, str],
    placement: Placement,
    labels: Sequence[str] = (),
    score: float = 0.0,
    empty_masks: bool = True,
) -> Prediction:
    """`outputs` are by name, without the batch axis. Objects under `score` are left out.

    Without `empty_masks`, so are those whose mask has no pixel in the photo, as in Ultralytics' `predict`.
    The rows of masks, keypoints and angles may end after the last object.
    """
    meant = {meanings[name]: array for name, array in outputs.items() if name in meanings}
    prediction = Prediction(placement.photo, labels)
    prediction.outputs = {name: array for name, array in outputs.items() if name not in meanings}
    if "boxes" in meant:
        _decode_objects(prediction, meant, placement, score)
        if not empty_masks:
            _drop_empty_masks(prediction)
    if "probabilities" in meant:
        prediction.probabilities = meant["probabilities"].astype(np.float32).ravel()
    elif "logits" in meant:
        prediction.probabilities = _probabilities(meant["logits"].astype(np.float32).ravel())
    elif "logits_or_probabilities" in meant:
        values = meant["logits_or_probabilities"].astype(np.float32).ravel()
        are_shares = values.min() >= 0 and abs(values.sum() - 1) < 0.02
        prediction.probabilities = values if are_shares else _probabilities(values)
    if prediction.probabilities is not None and not np.isfinite(prediction.probabilities).all():
        raise EngineryError(
            "The model gave NaN for a class.", "Check `preprocess`, or try a higher precision."
        )
    if "class_map" in meant or "class_scores" in meant:
        prediction.class_map = _class_map(meant, placement)
    return prediction


def rows_to_read(scores: np.ndarray, count: np.ndarray, score: float) -> np.ndarray:
    """The numbers of the rows that hold an object of at least this score."""
    stated = float(count.flat[0])
    return np.flatnonzero(scores.ravel()[: int(stated) if 0 < stated < math.inf else 0] >= score)


def _decode_objects(prediction: Prediction, meant: Meant, placement: Placement, score: float) -> None:
    scores = meant["scores"].ravel()
    rows = rows_to_read(scores, meant.get("count", np.array(np.count_nonzero(scores))), score)
    prediction.scores = scores[rows].astype(np.float32)
    prediction.classes = meant["classes"].ravel()[rows].astype(np.int64)
    ends = meant["boxes"].reshape(-1, 2, 2)[rows, :, ::-1] * np.array(placement.input, float)
    if "angles" in meant:
        corners = placement.to_photo(_turned(ends, meant["angles"].ravel()[rows]))
        prediction.corners = np.nan_to_num(corners)
        ends = np.stack([corners.min(1), corners.max(1)], 1)
    else:
        ends = placement.to_photo(ends)
    boxes = prediction.boxes = _inside(ends, placement).reshape(-1, 4)
    if "keypoints" in meant:
        points = np.nan_to_num(meant["keypoints"][rows].astype(np.float32))
        points[..., :2] = _inside(placement.to_photo(points[..., :2] * placement.input), placement)
        prediction.keypoints = points
    if "masks" in meant:
        prediction.patches = [_patch(meant["masks"][row], box, placement) for row, box in zip(rows, boxes)]


def _drop_empty_masks(prediction: Prediction) -> None:
    if not prediction.patches:
        return
    rows = [row for row, patch in enumerate(prediction.patches) if patch.pixels.any()]
    prediction.patches = [prediction.patches[row] for row in rows]
    for name in ("boxes", "scores", "classes", "keypoints", "corners"):
        array = getattr(prediction, name)
        setattr(prediction, name, None if array is None else array[rows])


def _inside(points: np.ndarray, placement: Placement) -> np.ndarray:
    """fmax and fmin also put a number in the place of NaN, which JSON cannot hold."""
    return np.fmin(np.fmax(points, 0), np.array(placement.photo, np.float32))


def _turned(ends: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The corners. They are turned in the input, since a stretch does not keep angles."""
    x, y = ((ends[:, 1:] - ends[:, :1]) * _CORNERS).transpose(2, 0, 1)
    cos, sin = np.cos(angles.astype(float))[:, None], np.sin(angles.astype(float))[:, None]
    return ends.mean(1, keepdims=True) + np.stack([x * cos - y * sin, x * sin + y * cos], 2)


def _line(placement: Placement, axis: int, first: int, count: int, size: int) -> Line:
    """Where some of the photo's columns (axis 0) or rows lie in a map of `size` over the whole input."""
    start, length = (placement.top, placement.height) if axis else (placement.left, placement.width)
    zoom = size / placement.input[axis]
    return Line(first, count, length / placement.photo[axis] * zoom, start * zoom)


def _patch(logits: np.ndarray, box: np.ndarray, placement: Placement) -> Patch:
    """A pixel is in the box if its top left corner is, as in Ultralytics. It shows in a small mask."""
    left, top, right, bottom = (math.ceil(edge) for edge in box.tolist())
    if right <= left or bottom <= top:
        return Patch(0, 0, np.zeros((0, 0), bool))
    rows = _line(placement, 1, top, bottom - top, logits.shape[0])
    columns = _line(placement, 0, left, right - left, logits.shape[1])
    pixels = np.empty((rows.length, columns.length), bool)
    for strip, values in enlarged(logits, rows, columns):
        np.greater(values, 0, out=pixels[strip])
    return Patch(left, top, pixels)


def _probabilities(logits: np.ndarray) -> np.ndarray:
    if len(logits) == 1:  # the softmax of one logit is always 1
        return 0.5 + 0.5 * np.tanh(logits / 2)
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def _class_map(meant: Meant, placement: Placement) -> np.ndarray:
    classes = meant["class_map"] if "class_map" in meant else _best_class(meant["class_scores"], placement)
    height, width = classes.shape[-2:]
    rows, columns = (
        np.floor(_line(placement, axis, 0, placement.photo[axis], size).centres() + 0.5).astype(np.intp)
        for axis, size in ((1, height), (0, width))
    )
    found = classes.reshape(height, width).astype(np.int32, copy=False)
    found = found.take(columns, 1, mode="clip").take(rows, 0, mode="clip")
    if "class_scores" in meant and (placement.width, placement.height) != placement.photo:
        places = (
            _line(placement, axis, 0, placement.photo[axis], size).centres()
            for axis, size in ((1, height), (0, width))
        )
        refine(found, classes.reshape(height, width), meant["class_scores"], *places)
    found[(rows < 0) | (rows >= height)] = -1
    found[:, (columns < 0) | (columns >= width)] = -1
    return found


def _best_class(scores: np.ndarray, placement: Placement) -> np.ndarray:
    """At the input's size, one class at a time, since 150 enlarged planes would fill a board's memory."""
    width, height = placement.input
    rows, columns = Line(0, height, scores.shape[1] / height), Line(0, width, scores.shape[2] / width)
    best, classes = np.full((height, width), -np.inf, np.float32), np.zeros((height, width), np.int32)
    for number, plane in enumerate(scores):
        for strip, values in enlarged(plane, rows, columns):
            classes[strip][values > best[strip]] = number
            np.maximum(best[strip], values, out=best[strip])
    return classes
