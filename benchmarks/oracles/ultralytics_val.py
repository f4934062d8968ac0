"""Ultralytics' own `val`, in an interpreter that has it. It takes MODEL DATA.yaml TASK SIZE OUT.json.

It runs twice: as it is, and with one class a box, as its own `predict` has it.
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
    def figures():
        options = {"project": str(Path(out).parent), "plots": False, "verbose": False, "workers": 0}
        found = YOLO(model, task=task).val(data=data, imgsz=int(size), batch=1, rect=False, **options)
        return {"map": found.box.map} | ({"mask_map": found.seg.map} if task == "segment" else {})

    results, suppress = {"val": figures()}, nms.non_max_suppression
    nms.non_max_suppression = lambda *given, **named: suppress(*given, **named | {"multi_label": False})
    Path(out).write_text(json.dumps(results | {"one class": figures()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
