"""Writes what Ultralytics' own `predict` finds in photos, in the form of predictions.json.

VISION_PYTHON benchmarks/oracles/ultralytics_oracle.py SOURCE OUT.json PHOTO...
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

_SETTINGS = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=_SETTINGS.name)

import numpy as np
import onnx
from pycocotools import mask as rle
from ultralytics import YOLO


def encoded(mask: Any) -> dict[str, Any]:
    coded = rle.encode(np.asfortranarray(mask.numpy().astype(np.uint8)))
    return {"size": coded["size"], "counts": coded["counts"].decode()}


def described(result: Any) -> dict[str, Any]:
    def named(number: Any, score: Any) -> dict[str, Any]:
        return {"class": int(number), "label": result.names[int(number)], "score": float(score)}

    if result.probs is not None:
        return {"classes": list(map(named, result.probs.top5, result.probs.top5conf))}
    found = result.boxes if result.obb is None else result.obb
    # Of all its predictors, only RT-DETR's leaves boxes beyond the photo.
    boxes = np.clip(found.xyxy.numpy(), 0, result.orig_shape[::-1] * 2)
    objects = [
        named(found.cls[row], found.conf[row]) | {"box": boxes[row].tolist()} for row in range(len(found))
    ]
    for row, each in enumerate(objects):
        if result.masks is not None:
            each["mask"] = encoded(result.masks.data[row])
        if result.keypoints is not None:
            each["keypoints"] = [[*point, 1.0][:3] for point in result.keypoints.data[row].tolist()]
        if result.obb is not None:
            each["corners"] = found.xyxyxyxy[row].tolist()
    return {"objects": objects}


def main(source: str, out: Path, photos: list[str]) -> None:
    model = YOLO(source)
    # An engine's input is square. Without `retina_masks`, masks have the input's size and not the photo's.
    options = {"rect": False, "retina_masks": True, "device": "cpu", "verbose": False}
    if source.endswith(".onnx"):  # or a dynamic export is run at 640, whatever size it states
        stated = {each.key: each.value for each in onnx.load(source).metadata_props}
        options["imgsz"] = json.loads(stated["imgsz"])
    images = [{"path": photo} | described(model.predict(photo, **options)[0]) for photo in photos]
    out.write_text(json.dumps({"format": 1, "ran_on": "ultralytics", "images": images}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
