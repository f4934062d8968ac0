"""Runs Ultralytics' own post-processing, in its interpreter, on each `NAME.npz` of a folder.

A file holds one picture's `table`, or its feature maps, and the settings. The rows go to `NAME.npy`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from ultralytics.nn.modules.head import Pose
from ultralytics.utils.nms import non_max_suppression


def decoded_faces(maps):
    head = Pose(nc=1, kpt_shape=(5, 3), ch=(16, 16, 16)).eval()
    head.stride = torch.tensor([8.0, 16.0, 32.0])
    boxes, scores, points = torch.cat([each.flatten(2) for each in maps], 2).split([64, 1, 15], 1)
    return head._inference({"boxes": boxes, "scores": scores, "kpts": points, "feats": maps})


for path in Path(sys.argv[1]).glob("*.npz"):
    given = np.load(path)
    maps = [torch.from_numpy(given[name]) for name in given if name.startswith("arr_")]
    table = decoded_faces(maps) if maps else torch.from_numpy(given["table"])
    options = {
        key: given[key].item()
        for key in ("nc", "rotated", "end2end", "agnostic", "conf_thres")
        if key in given
    }
    (rows,) = non_max_suppression(table, iou_thres=0.45, max_det=100, **options)
    np.save(path.with_suffix(".npy"), rows.detach().numpy())
