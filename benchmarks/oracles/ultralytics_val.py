"""Ultralytics' own `val`, in an interpreter that has it. It takes MODEL DATA.yaml TASK SIZE OUT.json.

It also writes what `predict` finds at the same thresholds, as COCO results. `val` cannot give those: its own
file's masks are a pixel thinner, since it enlarges them and then rounds down.
"""

import json
import os
import sys
from pathlib import Path

os.environ["YOLO_OFFLINE"] = "true"

import numpy as np
import ultralytics.data.utils
from pycocotools import mask as rle
from ultralytics import YOLO

ultralytics.data.utils.check_font = lambda *_: None  # it would download one


def validated(model, data, size, folder):
    options = {"project": str(folder), "plots": False, "verbose": False, "workers": 0}
    found = model.val(data=data, imgsz=size, batch=1, rect=False, **options)
    return {"map": found.box.map} | ({"mask_map": found.seg.map} if model.task == "segment" else {})


def predicted(model, photos, size):
    options = {"conf": 0.001, "rect": False, "retina_masks": True, "stream": True, "verbose": False}
    for found in model.predict(str(photos), imgsz=size, **options):
        for row, (left, top, right, bottom, score, number) in enumerate(found.boxes.data.tolist()):
            result = {"image_id": int(Path(found.path).stem), "category_id": int(number), "score": score}
            if found.masks is not None:
                mask = rle.encode(np.asfortranarray(found.masks.data[row].numpy().astype(np.uint8)))
                result["segmentation"] = mask | {"counts": mask["counts"].decode()}
            yield result | {"bbox": [left, top, right - left, bottom - top]}


def main(source, data, task, size, out):
    figures = validated(YOLO(source, task=task), data, int(size), Path(out).parent)
    results = list(predicted(YOLO(source, task=task), Path(data).with_name("images"), int(size)))
    Path(out).write_text(json.dumps({"val": figures, "results": results}))


if __name__ == "__main__":
    main(*sys.argv[1:])
