"""This module measures the rules of an SSD's NMS that its nodes don't state, and which output is which."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Mapping

import numpy as np

from converters.errors import Unsupported
from converters.tensorflow.ssd.cut_points import Suppression

Detect = Callable[[np.ndarray, int, int, float], Mapping[str, np.ndarray]]
"""Gives the outputs, by name, where all scores are too low but one: (box, anchor, column, score)."""

_INSIDE = np.array([0.1, 0.2, 0.4, 0.6])
_OVERHANGING = np.array([-0.2, 0.2, 0.4, 0.6])
_OUTSIDE = np.array([1.1, 0.2, 1.4, 0.6])


@dataclass(frozen=True)
class Rules:
    nms: dict[str, Any]
    """The fields of `converters.heads.nms.rules.Nms`."""
    has_background: bool
    roles: dict[str, str]
    """Each of the four detection outputs → the source's name for it."""


def measure_rules(detect: Detect, stated: Suppression, anchors: int, columns: int) -> Rules:
    if not np.isfinite(stated.score):
        raise Unsupported("its NMS has no score threshold")
    score = stated.score + max(0.05, 0.7123 * (1 - stated.score))
    plain = detect(_INSIDE, 0, columns - 1, score)
    overhanging = detect(_OVERHANGING, anchors - 1, columns - 1, score)
    roles = _roles(plain, overhanging, score)
    boxes, _, classes, count = roles.values()
    has_background = not detect(_INSIDE, 0, 0, score)[count].item()
    clip = None
    if overhanging[boxes][0, 0, 0] == 0:
        clip = "before" if stated.clips_first else "after"
    nms = {
        "score_threshold": stated.score,
        "iou_threshold": stated.iou,
        "max_detections": plain[boxes].shape[1],
        # It counts even where it equals the total, since it applies before empty boxes are dropped.
        "max_per_class": None if stated.best_class_only else stated.per_class,
        "class_offset": int(plain[classes][0, 0]) - (columns - 1 - has_background),
        "class_agnostic": stated.best_class_only,
        "clip": clip,
        "drop_empty": not detect(_OUTSIDE, 0, columns - 1, score)[count].item(),
    }
    return Rules(nms, has_background, roles)


def _roles(plain: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray], score: float) -> dict[str, str]:
    """Tells the outputs by what they hold, since freezing a TF2 model leaves them called Identity_N.

    `other` is the same class at another anchor, which tells the classes from the anchors' indices.
    """
    tests: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {
        "detection_boxes": lambda x, _: x.shape[::2] == (1, 4) and np.allclose(x[0, 0], _INSIDE, atol=1e-3),
        "detection_scores": lambda x, _: x.ndim == 2 and np.isclose(x[0, 0], score),
        "detection_classes": lambda x, moved: x.ndim == 2 and round(x[0, 0]) == x[0, 0] == moved.flat[0],
        "num_detections": lambda x, _: x.shape == (1,) and x[0] == 1,
    }
    roles = {}
    for role, test in tests.items():
        names = [name for name in plain if plain[name].size and test(plain[name], other[name])]
        if not names:
            raise Unsupported(f"none of its outputs holds what the Object Detection API puts in {role}")
        roles[role] = role if role in names else names[0]
    return roles
