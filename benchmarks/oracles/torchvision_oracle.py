"""Writes what a torchvision model's own transforms and forward() find in photos, as predictions.json.

    VISION_PYTHON benchmarks/oracles/torchvision_oracle.py torchvision:NAME OUT.json PHOTO... [--weights F]

An engine has one input size, where most detectors and all segmenters follow the photo's proportions. So the
photo is first brought to that size as docs/guides/torchvision.md says, unless --own-size is given. That
also rounds it to bytes, which torchvision's detectors do not do.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch.nn.functional import interpolate
from torchvision import models
from torchvision.transforms import functional

BARS = 114 / 255
# A tensor, and how many rows it has for each class.
CLASS_ROWS = {
    "roi_heads.box_predictor.cls_score.bias": 1,
    "head.classification_head.module_list.0.bias": 4,
    "head.classification_head.module_list.0.1.bias": 6,
    "classifier.high_classifier.bias": 1,
    "classifier.4.bias": 1,
}


def load(source: str, file: Path | None) -> tuple[Any, Any]:
    name, _, chosen = source.removeprefix("torchvision:").partition("@")
    weights = models.get_model_weights(name)[chosen or "DEFAULT"]
    if not file:
        return models.get_model(name, weights=weights).eval(), weights
    state = torch.load(file, map_location="cpu", weights_only=True)
    if name in models.list_models(models):
        model = models.get_model(name, num_classes=len(list(state.values())[-1]))
    else:
        rows = CLASS_ROWS | {"head.classification_head.cls_logits.bias": 9 if "retinanet" in name else 1}
        classes = next(len(state[key]) // rows[key] for key in rows if key in state)
        aux = {"aux_loss": True} if any(key.startswith("aux_classifier") for key in state) else {}
        model = models.get_model(name, weights_backbone=None, num_classes=classes, **aux)
    model.load_state_dict(state)
    return model.eval(), weights


def classes_of(model: Any, transform: Any, photo: Image.Image, size: int | None) -> list[dict[str, Any]]:
    if size:
        resize = int(size * transform.resize_size[0] / transform.crop_size[0])
        given = {"mean": transform.mean, "std": transform.std, "interpolation": transform.interpolation}
        transform = type(transform)(crop_size=size, resize_size=resize, **given)
    shares = model(transform(photo)[None])[0].softmax(0)
    scores, classes = shares.topk(min(5, len(shares)))
    return [{"class": int(at), "score": float(score)} for at, score in zip(classes, scores, strict=True)]


def class_map_of(model: Any, transform: Any, photo: Image.Image, size: int | None, own: bool) -> Image.Image:
    side = size or transform.resize_size[0]
    fitted = functional.resize(photo, [side] if own else [side, side], transform.interpolation)
    picture = functional.normalize(functional.to_tensor(fitted), transform.mean, transform.std)
    logits = interpolate(model(picture[None])["out"], photo.size[::-1], mode="bilinear")
    return Image.fromarray(logits[0].argmax(0).byte().numpy())


def objects_of(model: Any, photo: Image.Image, canvas: tuple[int, int] | None) -> list[dict[str, Any]]:
    picture, scale = functional.to_tensor(photo), torch.ones(4)
    if canvas:
        factor = min(canvas[0] / photo.height, canvas[1] / photo.width)
        height, width = round(photo.height * factor), round(photo.width * factor)
        if model.transform.fixed_size:
            height, width = canvas
        fitted = functional.resize(picture, [height, width], antialias=False)
        picture = torch.full((3, *canvas), BARS)
        picture[:, :height, :width] = (fitted * 255).round() / 255  # it is a photo of bytes again
        scale = torch.tensor([photo.width / width, photo.height / height] * 2)
    (found,) = model([picture])
    boxes = (found["boxes"] * scale).minimum(torch.tensor(photo.size * 2))
    rows = zip(found["labels"].tolist(), found["scores"].tolist(), boxes.tolist(), strict=True)
    return [{"class": label, "score": score, "box": box} for label, score, box in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("out", type=Path)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--size", help="N or HEIGHTxWIDTH, as the engine was built")
    parser.add_argument("--own-size", action="store_true", help="let torchvision size each photo")
    arguments = parser.parse_args()
    model, weights = load(arguments.source, arguments.weights)
    sides = [int(side) for side in arguments.size.split("x")] if arguments.size else []
    size, canvas = min(sides, default=None), None
    detects = ".detection." in type(model).__module__
    if detects and not model.transform.fixed_size:
        if sides:
            model.transform.min_size, model.transform.max_size = (size,), max(sides)
        whole = (sides[0], sides[-1]) if sides else (model.transform.min_size[-1], model.transform.max_size)
        canvas = None if arguments.own_size else whole
    elif detects and not arguments.own_size:
        canvas = model.transform.fixed_size[::-1]
    images = []
    for path in arguments.photos:
        photo, found = ImageOps.exif_transpose(Image.open(path)).convert("RGB"), {"path": str(path)}
        if detects:
            found["objects"] = objects_of(model, photo, canvas)
        elif ".segmentation." in type(model).__module__:
            found["class_map"] = f"{path.stem}.classes.png"
            class_map = class_map_of(model, weights.transforms(), photo, size, arguments.own_size)
            class_map.save(arguments.out.with_name(found["class_map"]))
        else:
            found["classes"] = classes_of(model, weights.transforms(), photo, size)
        images.append(found)
    arguments.out.write_text(json.dumps({"format": 1, "ran_on": "torchvision", "images": images}))


if __name__ == "__main__":
    with torch.no_grad():
        main()
