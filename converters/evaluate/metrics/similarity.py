"""These functions say how alike each found object is to each labelled one, from 0 to 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as rle

from converters.data.truth.objects import Object
from converters.predictor.prediction import Prediction

_COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
# The share of its box that an object fills, as Ultralytics takes it where the labels give no area.
_FILLED = 0.53
_VISIBLE = 0.5


@dataclass(frozen=True)
class Objects:
    """These are a photo's objects as arrays, found or labelled."""

    classes: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray
    masks: Sequence[dict[str, Any] | None]
    """None for one that covers nothing."""
    keypoints: np.ndarray
    corners: np.ndarray

    @classmethod
    def listed(cls, objects: Sequence[Object]) -> "Objects":
        def column(key: str, absent: float) -> np.ndarray:
            return np.array([each.get(key, absent) for each in objects], float)

        boxes, areas = column("box", 0).reshape(-1, 4), column("area", np.nan)
        areas = np.where(np.isnan(areas), _FILLED * _area(boxes), areas)
        classes, crowd = column("class", 0).astype(int), column("crowd", 0) > 0
        masks = [each.get("mask") for each in objects]
        return cls(
            classes,
            column("score", 1),
            boxes,
            crowd,
            areas,
            masks,
            column("keypoints", 0),
            column("corners", 0),
        )

    @classmethod
    def predicted(cls, found: Prediction) -> "Objects":
        assert found.classes is not None and found.scores is not None and found.boxes is not None
        boxes, crowd = found.boxes.astype(float), np.zeros(len(found.boxes), bool)
        masks = [patch.rle(found.size) if patch.pixels.size else None for patch in found.patches or ()]
        points, corners = (
            np.asarray(() if a is None else a, float) for a in (found.keypoints, found.corners)
        )
        return cls(found.classes, found.scores, boxes, crowd, _FILLED * _area(boxes), masks, points, corners)

    @property
    def visible(self) -> np.ndarray:
        """[objects, points]"""
        return self.keypoints[..., 2] >= _VISIBLE if len(self.classes) else np.zeros((0, 0), bool)


def shared_area(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])
    return sides.clip(0).prod(2)


def of_boxes(found: Objects, wanted: Objects) -> np.ndarray:
    return _iou(shared_area(found.boxes, wanted.boxes), _area(found.boxes), _area(wanted.boxes), wanted.crowd)


def of_masks(found: Objects, wanted: Objects) -> np.ndarray:
    similarity = np.zeros((len(found.classes), len(wanted.classes)))
    if (rows := [row for row, mask in enumerate(found.masks) if mask]) and wanted.masks:
        similarity[rows] = rle.iou([found.masks[row] for row in rows], wanted.masks, wanted.crowd.tolist())
    return similarity


def of_keypoints(found: Objects, wanted: Objects, sigmas: Sequence[float] = ()) -> np.ndarray:
    """COCO's OKS. For an object with no labelled point, a point counts by its distance from the box."""
    similarity = np.zeros((len(found.classes), len(wanted.classes)))
    if not similarity.size:
        return similarity
    points = found.keypoints[..., :2]
    count = points.shape[1]
    spread = np.array(sigmas or (_COCO_SIGMAS if count == len(_COCO_SIGMAS) else [1 / count] * count))
    for column, (seen, box) in enumerate(zip(wanted.visible, wanted.boxes, strict=True)):
        if seen.any():
            apart = points - wanted.keypoints[column, :, :2]
        else:
            sides, seen = box[2:] - box[:2], ~seen
            apart = (box[:2] - sides - points).clip(0) + (points - box[2:] - sides).clip(0)
        errors = np.square(apart).sum(2) / (8 * spread**2 * (wanted.areas[column] + np.spacing(1)))
        similarity[:, column] = np.exp(-errors[:, seen]).mean(1)
    return similarity


def of_rotated_boxes(found: Objects, wanted: Objects) -> np.ndarray:
    """The IoU of the two polygons, as DOTA's evaluation has it."""
    shared = np.zeros((len(found.classes), len(wanted.classes)))
    if not shared.size:
        return shared
    around = (np.hstack([side.corners.min(1), side.corners.max(1)]) for side in (found, wanted))
    rows, columns = np.nonzero((shared_area(*around) > 0) & (found.classes[:, None] == wanted.classes))
    shared[rows, columns] = np.abs(_signed_area(_clipped(wanted.corners[columns], found.corners[rows])))
    own, others = (np.abs(_signed_area(side.corners)) for side in (found, wanted))
    return _iou(shared, own, others, wanted.crowd)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)


def _iou(shared: np.ndarray, own: np.ndarray, others: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """With a crowd, it is the share of the found object that lies in it."""
    union = np.where(crowd, own[:, None], own[:, None] + others - shared)
    return np.divide(shared, union, out=np.zeros(shared.shape), where=union > 0)


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _signed_area(polygons: np.ndarray) -> np.ndarray:
    return _cross(polygons, np.roll(polygons, -1, 1)).sum(1) / 2


def _clipped(polygons: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Each polygon inside its convex window, by Sutherland and Hodgman's method.

    A point outside an edge is moved onto that edge's line, where it adds no area. So every polygon has the
    same number of points, and all are clipped at once.
    """
    turn = np.sign(_signed_area(windows))[:, None]
    for corner in range(windows.shape[1]):
        start = windows[:, None, corner - 1]
        depth = turn * _cross(windows[:, None, corner] - start, polygons - start)
        inside, step = depth >= 0, depth - np.roll(depth, -1, 1)
        crosses = inside != np.roll(inside, -1, 1)
        along = np.divide(depth, step, out=np.zeros(depth.shape), where=crosses)[..., None]
        kept = np.where(inside[..., None], polygons, start)
        crossings = np.where(
            crosses[..., None], polygons + along * (np.roll(polygons, -1, 1) - polygons), kept
        )
        polygons = np.stack([kept, crossings], 2).reshape(len(windows), 2 * kept.shape[1], 2)
    return polygons * np.abs(turn)[..., None]
