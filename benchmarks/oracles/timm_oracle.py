"""Classifies photos with timm's own transform and model, and writes them as predictions.json does.

python benchmarks/oracles/timm_oracle.py SOURCE OUT.json PHOTO...
"""

import json
import sys
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps


def predict(source, photos):
    prefix, _, name = source.partition(":")
    name = {"timm": name, "hf": f"hf-hub:{name}"}.get(prefix, f"local-dir:{source}")
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    labels = model.pretrained_cfg.get("label_names")
    if not labels and (subset := timm.data.infer_imagenet_subset(model)):
        labels = timm.data.ImageNetInfo(subset).label_descriptions()
    for photo in photos:
        with torch.no_grad():
            logits = model(transform(ImageOps.exif_transpose(Image.open(photo)).convert("RGB"))[None])[0]
        scores, classes = (each.tolist() for each in logits.softmax(0).topk(min(5, len(logits))))
        best = zip(classes, scores, strict=True)
        found = [
            {"class": at, "label": labels[at] if labels else str(at), "score": score} for at, score in best
        ]
        yield {"path": str(photo), "classes": found}


if __name__ == "__main__":
    source, out, *photos = sys.argv[1:]
    Path(out).write_text(json.dumps({"format": 1, "ran_on": "timm", "images": list(predict(source, photos))}))
