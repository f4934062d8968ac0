"""A labelled object has the keys of one in predictions.json, and may have `crowd` and `area` too."""

from typing import Any

import numpy as np
from pycocotools import mask as rle

from converters.errors import EngineryError
from converters.predictor.preprocessing import Size

Object = dict[str, Any]

_NEEDED = {"segment": "masks", "pose": "keypoints", "obb": "rotated boxes"}


def mask_of(segmentation: Any, size: Size) -> dict[str, Any]:
    """COCO's compressed run lengths, from polygons or from run lengths. Raises ValueError for neither."""
    width, height = size
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        if list(segmentation["size"]) != [height, width]:
            raise ValueError(f"its mask is {segmentation['size']}, in a picture of [{height}, {width}]")
        if isinstance(counts, str):
            return {"size": [height, width], "counts": counts}
        if sum(counts) != width * height or min(counts) < 0:
            raise ValueError("the runs of its mask do not add up to the picture")
        encoded = rle.frPyObjects(segmentation, height, width)
    else:
        polygons = [np.asarray(polygon, float).ravel() for polygon in segmentation]
        if not all(np.abs(polygon).max(initial=0) <= 10 * max(size) for polygon in polygons):
            raise ValueError("its polygon lies far outside the picture")
        # COCO itself has a few polygons of two points, which cover nothing.
        drawn = [polygon.tolist() for polygon in polygons if len(polygon) >= 6] or [[0.0] * 6]
        encoded = rle.merge(rle.frPyObjects(drawn, height, width))
    return {"size": [height, width], "counts": encoded["counts"].decode()}


def box_around(points: np.ndarray) -> list[float]:
    return [*points.min(0).tolist(), *points.max(0).tolist()]


def unfit(place: str, has: str, task: str) -> EngineryError:
    return EngineryError(
        f"{place} has {has}, but a model of task {task} is measured on {_NEEDED[task]}.",
        f"Give labels that have {_NEEDED[task]}. To measure against the float model's own predictions, set "
        "validation.data to the folder of pictures.",
    )
