"""Predicts with transformers' own processor and post-processing, in the form of predictions.json.

    python benchmarks/oracles/transformers_oracle.py SOURCE OUT.json PHOTO...

Class maps are written beside OUT.json. Boxes are clipped to the photo. DETR's processor keeps each photo's
proportions, so only a 4:3 photo has the same pixels as in an engine of the default size.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageOps


def predict(source, photos, folder):
    place, _, revision = source[3:].partition("@") if source.startswith("hf:") else (source, "", "")
    pinned = {"revision": revision} if revision else {}
    architecture = transformers.AutoConfig.from_pretrained(place, **pinned).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(place, **pinned).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(place, **pinned)

    def entry(at, score):
        return {"class": int(at), "label": model.config.id2label[int(at)], "score": float(score)}

    for photo in photos:
        image = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
        with torch.no_grad():
            result = model(**processor(image, return_tensors="pt"))
        sizes, found = [(image.height, image.width)], {"path": str(photo)}
        if "ForObjectDetection" in architecture:
            kept = processor.post_process_object_detection(result, target_sizes=sizes)[0]
            boxes = kept["boxes"].clamp(min=0).minimum(torch.tensor(image.size * 2)).tolist()
            rows = zip(kept["labels"], kept["scores"], boxes, strict=True)
            objects = [entry(at, score) | {"box": box} for at, score, box in rows]
            found["objects"] = sorted(objects, key=lambda each: -each["score"])
        elif "ForSemanticSegmentation" in architecture:
            classes = processor.post_process_semantic_segmentation(result, target_sizes=sizes)[0].numpy()
            found["class_map"] = f"{Path(photo).stem}.classes.png"
            kind = "uint8" if model.config.num_labels <= 256 else "uint16"
            Image.fromarray(classes.astype(kind)).save(Path(folder, found["class_map"]))
        elif "ForImageClassification" in architecture:
            logits = result.logits[0]
            is_multi = model.config.problem_type == "multi_label_classification"
            best = (logits.sigmoid() if is_multi else logits.softmax(0)).topk(min(5, len(logits)))
            found["classes"] = list(map(entry, best.indices, best.values))
        yield found


if __name__ == "__main__":
    source, out, *photos = sys.argv[1:]
    images = list(predict(source, photos, Path(out).parent))
    Path(out).write_text(json.dumps({"format": 1, "ran_on": "transformers", "images": images}))
