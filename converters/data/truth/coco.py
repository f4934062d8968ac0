"""This module reads the objects of a COCO file."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from converters.data.coco_file import read_coco
from converters.data.entry import Entry
from converters.data.truth.classes import ClassTable, ModelClasses
from converters.data.truth.objects import Object, mask_of, unfit
from converters.errors import EngineryError
from converters.predictor.preprocessing import Size


class CocoLabels:
    def __init__(self, path: Path, task: str, model: ModelClasses, points: int) -> None:
        """`points` is how many keypoints the model gives."""
        self._path, self._task, self._points = path, task, points
        self._file = read_coco(path, with_annotations=True)
        self.classes = ClassTable(self._file.names, model, path, {0} - self._file.used)

    def __call__(self, entry: Entry, size: Size) -> list[Object]:
        picture = self._file.pictures[entry.name]
        if picture.size not in (None, size):
            assert picture.size
            turned = " once its EXIF rotation is applied" * (picture.size == size[::-1])
            raise EngineryError(
                "{} gives '{}' as {}×{}, but it is {}×{}{}.".format(
                    self._path, entry.name, *picture.size, *size, turned
                ),
                "Give the pictures as they were labelled.",
            )
        objects = []
        for annotation in map(json.loads, self._file.annotations.get(picture.id, ())):
            place = f"{self._path}, annotation {annotation.get('id', '')} of '{entry.name}',"
            try:
                objects.append(self._object(annotation, size, place))
            except (KeyError, TypeError, ValueError) as error:
                reason = f"it has no {error}" if isinstance(error, KeyError) else error
                raise EngineryError(
                    f"{place} cannot be read: {reason}.", "Correct it, or remove it."
                ) from error
        return objects

    def _object(self, annotation: dict[str, Any], size: Size, place: str) -> Object:
        x, y, width, height = map(float, annotation["bbox"])
        if not (np.isfinite(x + y + width + height) and min(width, height) >= 0):
            raise ValueError(f"its box is {annotation['bbox']}")
        found: Object = {
            "class": self.classes.model_id(int(annotation["category_id"]), place),
            "box": [x, y, x + width, y + height],
            "crowd": bool(int(annotation.get("iscrowd") or 0)),
        }
        outline = annotation.get("segmentation")
        if self._task == "segment":
            if not outline:
                raise unfit(place, "only a box", self._task)
            found["mask"] = mask_of(outline, size)
        elif self._task == "obb":
            if not (isinstance(outline, list) and len(outline) == 1 and len(outline[0]) in (8, 10)):
                raise unfit(place, "no polygon of four corners", self._task)
            found["corners"] = np.array(outline[0][:8], float).reshape(4, 2).tolist()
        elif self._task == "pose":
            points = np.array(annotation.get("keypoints") or (), float).reshape(-1, 3)
            if not len(points):
                raise unfit(place, "only a box", self._task)
            if len(points) != self._points:
                raise ValueError(f"it has {len(points)} keypoints, and the model gives {self._points}")
            found["keypoints"] = points.tolist()
            found |= {"area": float(annotation["area"])} if annotation.get("area") else {}
        return found
