"""Ultralytics' own `val`, in an interpreter that has it. It takes MODEL DATA.yaml TASK SIZE OUT.json.

It runs as it is, and then with one class a box and masks at the input's size, as its own `predict` has them.
The second run leaves predicted/predictions.json beside OUT.json.
"""

import json
import os
import sys
from pathlib import Path

os.environ["YOLO_OFFLINE"] = "true"

import ultralytics.data.utils
from ultralytics import YOLO
from ultralytics.utils import nms

ultralytics.data.utils.check_font = lambda *_: None  # it would download one


def main(model, data, task, size, out):
    def figures(**more):
        options = {"project": str(Path(out).parent), "plots": False, "verbose": False, "workers": 0} | more
        found = YOLO(model, task=task).val(data=data, imgsz=int(size), batch=1, rect=False, **options)
        return {"map": found.box.map} | ({"mask_map": found.seg.map} if task == "segment" else {})

    results, suppress = {"val": figures()}, nms.non_max_suppression
    nms.non_max_suppression = lambda *given, **named: suppress(*given, **named | {"multi_label": False})
    whole_masks = {"mask_ratio": 1, "overlap_mask": False} if task == "segment" else {}
    Path(out).write_text(
        json.dumps(results | {"as it predicts": figures(name="predicted", save_json=True, **whole_masks)})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
