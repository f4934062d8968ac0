"""Holds a head against what the model gives, since outputs of another form often have the same shape.

Generated pictures are enough: a head gives boxes all over any picture, and low scores for most of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from converters.errors import EngineryError
from converters.heads.decoding import sigmoid
from converters.heads.layouts import KEEP_RAW, Head, has_a_row_a_cell, other_head, rows_of
from converters.settings.cleanup import Detection

Arrays = Mapping[str, np.ndarray]

_SLACK = 1e-3
_LARGEST_NORMALIZED = 2.0
_MANY_BOXES = 16
_DENSE = 1000
_LARGEST_BOX_LOGIT = 4.0


@dataclass(frozen=True)
class Evidence:
    samples: Sequence[Arrays]
    """The outputs for some pictures."""
    extremes: Sequence[Arrays]
    """The outputs if the Sigmoids behind the last layers all give 0, and all 1. Empty if there are none."""
    operators: frozenset[str]
    """Those between the last layers and the scores."""


def prove_head(head: Head, detection: Detection, evidence: Evidence) -> Head:
    """The head with its units and background, or an error that names the form which the outputs have."""
    if head.anchors:
        _prove_maps(head, evidence.samples[-1])
        return head
    images = np.concatenate([rows_of(sample, head) for sample in evidence.samples])
    rows = images[np.isfinite(images).all(-1)]
    if not rows.size:
        raise EngineryError("No row of the head holds only finite numbers.", "Check the model's weights.")
    _refuse_finished_rows(head, rows, evidence.operators)
    head = _prove_boxes(head, detection, np.nan_to_num(images[-2:, :, :4], posinf=0, neginf=0))
    scores = rows[:, 4 : head.first_score + head.classes]
    extremes = [rows_of(each, head)[0, :, 4 : 4 + scores.shape[1]] for each in evidence.extremes]
    _prove_scores(head, scores, extremes)
    if head.kind == "boxes_scores":
        return _with_background(head, detection, scores)
    _prove_objectness(head, scores if head.activation == "none" else sigmoid(scores), images.shape[1])
    return head


def _refuse_finished_rows(head: Head, rows: np.ndarray, operators: frozenset[str]) -> None:
    if head.kind == "boxes_scores":
        finished = head.classes == 1 and operators & {"ReduceMax", "TopK"}
    else:
        last = rows[:, -1]
        ids = rows.shape[1] in (6, 7) and (last == last.round()).all() and last.min() >= 0
        ids = ids and (last.max() > 1 or ((last == 0).any() and not has_a_row_a_cell(head)))
        finished = ids or operators & {"TopK", "ArgMax", "NonMaxSuppression"}
    if finished:
        raise EngineryError(
            f"{_named(head)} holds finished detections, whose class the model has chosen, as an end-to-end "
            f"export's do. A {head.kind} head needs every class's score.",
            "Remove `detection`: the engine then gives these rows. Or export the model without its NMS or "
            "end-to-end selection.",
        )


def _prove_boxes(head: Head, detection: Detection, images: np.ndarray) -> Head:
    """`images` are the boxes of two pictures."""
    distinct = _distinct(images[-1])
    pixels = bool(distinct.size and np.median(np.abs(distinct)) > _LARGEST_NORMALIZED)
    head = replace(head, pixels=pixels if detection.units is None else detection.units == "pixels")
    if fault := _fault_in_boxes(head, images):
        # No YOLO gives corners in 0..1, and a cell's offsets and log sizes can pass for them.
        forms = (head.boxes, "xywh", "xyxy")[: 3 if pixels or head.kind == "boxes_scores" else 2]
        readings = [replace(head, boxes=form, pixels=pixels) for form in forms]
        fitting = next((other for other in readings if not _fault_in_boxes(other, images)), None)
        raise EngineryError(f"{_named(head)} does not hold {head.form}: {fault}.", _box_fix(head, fitting))
    if detection.boxes is None and _runs_down_first(head, images[-1]):
        raise EngineryError(
            f"{_named(head)} does not hold {head.form}: its boxes follow the picture's cells only if y "
            "comes first.",
            "Set detection.boxes to yxyx." if head.boxes == "xyxy" else KEEP_RAW,
        )
    return head


def _box_fix(head: Head, fitting: Head | None) -> str:
    if fitting is None:
        return (
            "These are undecoded boxes: offsets from cells or priors, as YOLOX's export and a bare SSD give. "
            "No head decodes those. Export the model with its box decoding: for YOLOX that is "
            "`--decode_in_inference`, and `head: yolov5` then fits. Or remove `detection`."
        )
    steps = ["remove detection.units"] * (fitting.pixels != head.pixels)
    if fitting.boxes != head.boxes:
        order = ", or to yxyx if y comes first" if fitting.boxes == "xyxy" else ""
        steps.append(f"set detection.boxes to {fitting.boxes}{order}")
    return f"They fit {fitting.form}: {' and '.join(steps)}."


def _distinct(boxes: np.ndarray) -> np.ndarray:
    return np.unique(boxes[boxes.any(1)], axis=0)


def _fault_in_boxes(head: Head, images: np.ndarray) -> str:
    boxes = _distinct(images[-1])
    if not boxes.size:
        return ""
    centres, sides = _centres_and_sides(head, boxes)
    many = len(boxes) >= _MANY_BOXES
    if (share := (sides < 0).any(1).mean()) > 0.25:
        return f"{share:.0%} of them would have a negative width or height"
    if (share := (np.abs(centres - 0.5) > 0.6).any(1).mean()) > 0.25:
        return f"{share:.0%} of them would lie outside the picture"
    if many and (share := (sides > 1.05).any(1).mean()) > 0.5:
        return f"{share:.0%} of them would be larger than the picture"
    low, high = np.quantile(centres, [0.05, 0.95], axis=0)
    if head.pixels and (np.abs(boxes).max() <= _LARGEST_NORMALIZED or (many and high.max() < 0.3)):
        return "they would all lie in one corner of the picture"
    dense = head.kind == "yolov5" or len(boxes) >= _DENSE or has_a_row_a_cell(head)
    if not head.pixels and many and dense:
        if (high - low).max() < 0.6:
            return "they would all lie in one part of the picture"
        one, other = (_centres_and_sides(head, image)[0] for image in images[[0, -1]])
        if ((one - other).std(0) > 0.7 * one.std(0)).all():
            return "a row's box would not stay at its place from one picture to the next"
    if head.boxes == "xywh" and len(boxes) > 2 and (boxes[:, 2:] > boxes[:, :2]).all(1).mean() > 0.95:
        return "each one's size would exceed its centre, as a far corner exceeds a near one"
    return ""


def _centres_and_sides(head: Head, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As x and y, in shares of the picture."""
    if head.boxes == "yxyx":
        boxes = boxes[:, [1, 0, 3, 2]]
    boxes = boxes / (head.size[::-1] * 2 if head.pixels else 1)
    first, second = boxes[:, :2], boxes[:, 2:]
    return (first, second) if head.boxes == "xywh" else ((first + second) / 2, second - first)


def _runs_down_first(head: Head, boxes: np.ndarray) -> bool:
    """A feature map is listed line by line, so over its first lines y grows and x goes round."""
    centres, _ = _centres_and_sides(head, boxes[: len(boxes) // 6])
    if len(boxes) < _DENSE or not centres.std(0).all():
        return False
    with_x, with_y = np.corrcoef(np.arange(len(centres)), centres.T)[0, 1:]
    return bool(with_x > 0.7 and abs(with_y) < 0.35)


def _prove_scores(head: Head, scores: np.ndarray, extremes: Sequence[np.ndarray]) -> None:
    every = np.concatenate([scores, *extremes])
    bounded = ((every >= -_SLACK) & (every <= 1 + _SLACK)).all(0)
    squashed = bounded & ((extremes[1] - extremes[0]).max(0) > 0.5 if extremes else False)
    sound = squashed if squashed.any() else bounded
    # An objectness need not come from a Sigmoid: YOLOv6's is always 1.
    sound[0] = bounded[0]
    if not sound.all() and (squashed.any() or (head.activation == "none" and sound[0])):
        raise EngineryError(
            f"{_named(head)} has other values after the box and {sound.argmin()} scores, such as keypoints, "
            "an angle or the weights of masks. No head reads those.",
            KEEP_RAW,
        )
    if head.activation != "none" and bounded.all():
        raise EngineryError(
            f"detection.activation is {head.activation}, but the head's scores already run from 0 to 1.",
            "Remove detection.activation.",
        )
    if head.activation == "none" and not bounded.all():
        raise EngineryError(
            f"The head's scores run from {every.min():.3g} to {every.max():.3g}, not from 0 to 1.",
            "If every column after the box is a logit, set detection.activation to the function that the "
            "model was trained with. Otherwise remove `detection`."
            if every.min() < 0
            else KEEP_RAW,
        )


def _prove_objectness(head: Head, scores: np.ndarray, rows: int) -> None:
    """Where there is no object, the classes behind an objectness stay high, and all other scores are low."""
    if scores.shape[1] < 2:
        return
    first, best = np.median(scores[:, 0]), np.median(scores[:, 1:].max(1))
    if head.kind == "yolov8" and ((first < 0.02 and best > 0.1) or (scores[:, 0] == 1).all()):
        raise other_head(head, "scores")
    varied = len(np.unique(scores[:rows], axis=0)) >= _MANY_BOXES
    if head.kind == "yolov5" and varied and has_a_row_a_cell(head, anchors=(1,)) and max(first, best) < 0.005:
        raise other_head(head, "scores")


def _with_background(head: Head, detection: Detection, scores: np.ndarray) -> Head:
    if detection.background is not None or head.classes == 1:
        return head
    wins = np.bincount(scores.argmax(1), minlength=head.classes) / len(scores)
    column = int(wins.argmax())
    usual = column in (0, head.classes - 1) and wins[column] > 0.5
    if head.activation == "softmax" or np.allclose(scores.sum(1), 1, atol=10 * _SLACK):
        # Every row must name a class, so one of them means "nothing here".
        if usual:
            return replace(head, background=column)
        raise EngineryError(
            "The head's scores add up to 1, but neither the first nor the last wins in most rows, as a "
            "background does.",
            "If the model was trained with a sigmoid, set detection.activation to that. Otherwise give the "
            "background's column as detection.background.",
        )
    typical = np.median(scores if head.activation == "none" else sigmoid(scores), axis=0)
    if usual and typical[column] > 0.8 and np.delete(typical, column).max() < 0.5:
        raise EngineryError(
            f"Score column {column} is high in most rows, as a background is, so each would be a detection.",
            "If the model was trained with a softmax, set detection.activation to that."
            if head.activation == "sigmoid"
            else f"Set detection.background to {column}.",
        )
    return head


def _prove_maps(head: Head, sample: Arrays) -> None:
    for name, anchors in zip(head.outputs, head.anchors or (), strict=True):
        maps, count = np.nan_to_num(sample[name][0].astype(np.float32)), len(anchors) // 2
        if maps.ndim == 3:
            maps = np.moveaxis(maps.reshape(count, -1, *maps.shape[1:]), 1, -1)
        if maps.min() >= 0:
            raise EngineryError(
                f"Output '{name}' has no negative value, so it is not the logits that `anchors` decodes.",
                "Name the results of the model's last Conv layers in `outputs`.",
            )
        boxes = maps[..., :4].reshape(count, -1, 4)
        varied = len(np.unique(boxes[0], axis=0)) >= _MANY_BOXES
        if varied and np.abs(np.median(boxes, axis=1)).max() > _LARGEST_BOX_LOGIT:
            raise EngineryError(
                f"Output '{name}' is no YOLOv5 feature map of {count} anchors: its boxes would sit at the "
                "ends of their range.",
                "Check detection.anchors. A model without anchors must be exported with its box decoding.",
            )


def _named(head: Head) -> str:
    return f"Output '{next(iter(head.outputs))}'"
