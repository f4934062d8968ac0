"""Writes what a torchvision model's own transforms and forward() find in photos, as predictions.json.

    VISION_PYTHON benchmarks/oracles/torchvision_oracle.py torchvision:NAME OUT.json PHOTO... [--weights F]

Detectors and segmenters follow each photo's proportions, so the engine must be built with those.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch.nn.functional import interpolate
from torchvision import models

# A tensor, and how many rows it has for each class.
CLASS_ROWS = {
    "roi_heads.box_predictor.cls_score.bias": 1,
    "head.classification_head.module_list.0.bias": 4,
    "head.classification_head.module_list.0.1.bias": 6,
    "classifier.high_classifier.bias": 1,
    "classifier.4.bias": 1,
}


def load(source: str, file: Path | None, settings: dict[str, Any]) -> tuple[Any, Any]:
    name, _, chosen = source.removeprefix("torchvision:").partition("@")
    weights = models.get_model_weights(name)[chosen or "DEFAULT"]
    if not file:
        return models.get_model(name, weights=weights, **settings).eval(), weights
    state = torch.load(file, map_location="cpu", weights_only=True)
    if name in models.list_models(models):
        model = models.get_model(name, num_classes=len(list(state.values())[-1]))
    else:
        rows = CLASS_ROWS | {"head.classification_head.cls_logits.bias": 9 if "retinanet" in name else 1}
        classes = next(len(state[key]) // rows[key] for key in rows if key in state)
        aux = {"aux_loss": True} if any(key.startswith("aux_classifier") for key in state) else {}
        model = models.get_model(name, weights_backbone=None, num_classes=classes, **aux, **settings)
    model.load_state_dict(state)
    return model.eval(), weights


def classes_of(logits: torch.Tensor) -> list[dict[str, Any]]:
    scores, classes = logits.softmax(0).topk(min(5, len(logits)))
    return [{"class": int(at), "score": float(score)} for at, score in zip(classes, scores, strict=True)]


def objects_of(found: dict[str, torch.Tensor]) -> list[dict[str, Any]]:
    rows = zip(found["labels"].tolist(), found["scores"].tolist(), found["boxes"].tolist(), strict=True)
    return [{"class": label, "score": score, "box": box} for label, score, box in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("out", type=Path)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--min-size", type=int, help="a detector's own setting of that name")
    arguments = parser.parse_args()
    settings = {"min_size": arguments.min_size} if arguments.min_size else {}
    model, weights = load(arguments.source, arguments.weights, settings)
    images = []
    for path in arguments.photos:
        photo, found = ImageOps.exif_transpose(Image.open(path)).convert("RGB"), {"path": str(path)}
        result = model(weights.transforms()(photo)[None])
        if ".detection." in type(model).__module__:
            found["objects"] = objects_of(result[0])
        elif ".segmentation." in type(model).__module__:
            found["class_map"] = f"{path.stem}.classes.png"
            classes = interpolate(result["out"], photo.size[::-1], mode="bilinear")[0].argmax(0)
            Image.fromarray(classes.byte().numpy()).save(arguments.out.with_name(found["class_map"]))
        else:
            found["classes"] = classes_of(result[0])
        images.append(found)
    arguments.out.write_text(json.dumps({"format": 1, "ran_on": "torchvision", "images": images}))


if __name__ == "__main__":
    with torch.no_grad():
        main()
