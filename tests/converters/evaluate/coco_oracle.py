"""pycocotools' own evaluation, and predictions that are labelled objects with errors added."""

import contextlib
import copy
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from converters.predictor.prediction import Patch, Prediction

KINDS = {"map": "bbox", "mask_map": "segm", "keypoint_map": "keypoints"}


def coco_map(content, results, name):
    """`content` is that of a COCO file."""
    kind = KINDS[name]
    key = {"segm": "segmentation"}.get(kind, kind)
    results = [{k: each[k] for k in ("image_id", "category_id", "score", key)} for each in results]
    with contextlib.redirect_stdout(io.StringIO()):
        labelled = COCO()
        labelled.dataset = {"info": {}} | copy.deepcopy(content)
        labelled.createIndex()
        evaluation = COCOeval(labelled, labelled.loadRes(results), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def as_results(prediction, image_id, category_ids):
    results = []
    for found in prediction["objects"]:
        left, top, right, bottom = found["box"]
        results.append(
            {"image_id": image_id, "category_id": category_ids[found["class"]], "score": found["score"]}
            | {"bbox": [left, top, right - left, bottom - top], "segmentation": found.get("mask")}
            | {"keypoints": np.ravel(found.get("keypoints", ())).tolist()}
        )
    return results


def blurred(annotations, size, category_ids, task, rng, copies=3):
    """Each object is found several times, ever less exactly, and now and then as another class."""
    chosen = [each for each in annotations for _ in range(copies)]
    found, errors = Prediction(size), rng.uniform(0, 0.2, (len(chosen), 1))
    boxes = np.array([each["bbox"] for each in chosen], float).reshape(-1, 4)
    sides = np.tile(boxes[:, 2:], 2)
    boxes[:, 2:] += boxes[:, :2]
    found.boxes = (boxes + rng.normal(size=boxes.shape) * errors * sides).clip(0, size * 2).round(2)
    found.boxes[:, 2:] = np.maximum(found.boxes[:, 2:], found.boxes[:, :2])
    found.scores = (rng.uniform(0.3, 1, len(chosen)) - errors[:, 0]).astype("f4")
    right = np.array([category_ids.index(each["category_id"]) for each in chosen], int)
    found.classes = np.where(rng.random(len(chosen)) < 0.1, rng.integers(len(category_ids)), right)
    if task == "segment":
        corners = found.boxes.astype(int).tolist()
        found.patches = [Patch(x, y, rng.random((y2 - y, x2 - x)) < 0.95) for x, y, x2, y2 in corners]
    if task == "pose":
        points = np.array([each["keypoints"] for each in chosen], float).reshape(-1, 17, 3)
        points[..., :2] = np.where(points[..., 2:] > 0, points[..., :2], boxes[:, None, :2])
        points[..., :2] += rng.normal(size=(len(chosen), 17, 2)) * (errors * sides[:, :2])[:, None] / 2
        found.keypoints = points.round(2)
    return found
