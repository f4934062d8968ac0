"""Compares two predictions.json files, with no code of Enginery's own."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

CLEAR = 0.05
"""A detection is clear if it scores this much above the weakest that either side kept in any photo."""


def agreement(theirs: Path, ours: Path) -> tuple[str, bool]:
    """What was found, in words, and whether that meets the limits."""
    wanted, got = (
        {Path(i["path"]).name: i for i in json.loads(f.read_text())["images"]} for f in (theirs, ours)
    )
    pairs = [(image, got[name]) for name, image in wanted.items()]
    if "classes" in pairs[0][0]:
        return _classes([(one["classes"][0], other["classes"][0]) for one, other in pairs])
    if "class_map" in pairs[0][0]:
        return _class_maps([(theirs.parent / a["class_map"], ours.parent / b["class_map"]) for a, b in pairs])
    return _objects([(one["objects"], other["objects"]) for one, other in pairs])


def _classes(pairs: list) -> tuple[str, bool]:
    same = sum(one["class"] == other["class"] for one, other in pairs)
    gap = max(abs(one["score"] - other["score"]) for one, other in pairs)
    return f"{same} of {len(pairs)} classes, scores within {gap:.3f}", same == len(pairs) and gap < 0.02


def _class_maps(pairs: list) -> tuple[str, bool]:
    one, other = (
        np.concatenate([np.ravel(Image.open(file)) for file in side]) for side in zip(*pairs, strict=True)
    )
    shown = [number for number, count in enumerate(np.bincount(one)) if count > one.size / 100]
    worst = min(((one == n) & (other == n)).sum() / ((one == n) | (other == n)).sum() for n in shown)
    return f"{len(shown)} classes, each at IoU {worst:.3f} or more", len(shown) > 1 and worst >= 0.95


def _objects(images: list) -> tuple[str, bool]:
    cut = max(
        min((each["score"] for image in side for each in image), default=1)
        for side in zip(*images, strict=True)
    )
    clear = [
        (each, b)
        for sides in images
        for a, b in (sides, sides[::-1])
        for each in a
        if each["score"] > cut + CLEAR
    ]
    pairs = [(each, partner) for each, others in clear if (partner := _partner(each, others))]
    found = f"{len(pairs) / max(len(clear), 1):.1%} of {len(clear) // 2} detections"
    holds = bool(clear) and len(pairs) >= 0.99 * len(clear)
    if pairs and "mask" in pairs[0][0]:
        overlaps = np.array([_mask_iou(one["mask"], other["mask"]) for one, other in pairs])
        found += f"; {np.mean(overlaps >= 0.95):.1%} of masks at IoU 0.95, the lowest {overlaps.min():.3f}"
        holds &= np.mean(overlaps >= 0.95) >= 0.99
    if pairs and "keypoints" in pairs[0][0]:
        gap = max(
            np.abs(np.subtract(one["keypoints"], other["keypoints"]))[:, :2].max() for one, other in pairs
        )
        found, holds = f"{found}; keypoints within {gap:.2f} px", holds and gap <= 1
    if pairs and "corners" in pairs[0][0]:
        gaps = (np.abs(np.array(one["corners"])[:, None] - other["corners"]).max(2) for one, other in pairs)
        gap = max(each.min(1).max() for each in gaps)
        found, holds = f"{found}; corners within {gap:.2f} px", holds and gap <= 1
    return found, holds


def _partner(one: dict, others: list) -> dict | None:
    """Of those of its class that overlap it by 0.9, the nearest in box and score."""
    near = [(_iou(one, other), other) for other in others if other["class"] == one["class"]]
    ranked = [(iou - abs(one["score"] - other["score"]), other) for iou, other in near if iou >= 0.9]
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _iou(one: dict, other: dict) -> float:
    a, b = (np.reshape(each.get("corners") or each["box"], (-1, 2)) for each in (one, other))
    shared = np.maximum(np.minimum(a.max(0), b.max(0)) - np.maximum(a.min(0), b.min(0)), 0).prod()
    union = np.ptp(a, axis=0).prod() + np.ptp(b, axis=0).prod() - shared
    return shared / union if union else float(np.allclose(a, b, atol=1))


def _mask_iou(one: dict, other: dict) -> float:
    a, b = _pixels(one["counts"]), _pixels(other["counts"])
    return (a & b).sum() / (a | b).sum() if (a | b).any() else 1.0


def _pixels(text: str) -> np.ndarray:
    """COCO writes each run in signed groups of five bits, from the fourth on as a difference."""
    runs, value, shift = [], 0, 0
    for group in (ord(letter) - 48 for letter in text):
        value, shift = value | (group & 31) << shift, shift + 5
        if group < 32:
            runs.append(value - (group >> 4 << shift) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)
