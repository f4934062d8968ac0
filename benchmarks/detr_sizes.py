"""Compares ways to give DETR one input size, by how many of its own clear detections each keeps.

    python benchmarks/detr_sizes.py PHOTO... [--side 800]

Run it in an interpreter that has transformers. DETR's processor gives each photo a size of its own.
"""

import argparse
from collections import Counter

import torch
from PIL import Image
from torchvision.ops import box_iou
from transformers import AutoImageProcessor, AutoModelForObjectDetection

REPO, CLEAR, OVERLAPS = "facebook/detr-resnet-50", 0.9, (0.9, 0.5)


def fitted(photo, size):
    """The photo between bars, and how to take a box from its shares to the photo's pixels."""
    scale = min(size[0] / photo.width, size[1] / photo.height)
    canvas = Image.new("RGB", size, (114,) * 3)
    canvas.paste(photo.resize([round(side * scale) for side in photo.size], Image.BILINEAR))
    return canvas, [side / scale for side in size]


def main(photos, side):
    model = AutoModelForObjectDetection.from_pretrained(REPO).eval()
    size = {"shortest_edge": side, "longest_edge": round(side * 1333 / 800)}
    processor = AutoImageProcessor.from_pretrained(REPO, size=size)

    def detect(picture, extent, **options):
        result = model(**processor(picture, return_tensors="pt", **options))
        return processor.post_process_object_detection(result, target_sizes=[extent[::-1]])[0]

    clear, kept = 0, Counter()
    for photo in (Image.open(path).convert("RGB") for path in photos):
        own = detect(photo, photo.size)
        wanted = own["scores"] > CLEAR
        clear += int(wanted.sum())
        for size in ((side * 4 // 3, side), (side, side)):
            ways = {
                "stretch": (photo.resize(size, Image.BILINEAR), photo.size),
                "letterbox": fitted(photo, size),
            }
            for name, (picture, extent) in ways.items():
                found = detect(picture, extent, do_resize=False)
                overlaps = box_iou(own["boxes"], found["boxes"]) * (own["labels"][:, None] == found["labels"])
                for least in OVERLAPS:
                    kept[name, size, least] += int((overlaps[wanted] >= least).any(1).sum())
    print(f"{clear} detections score above {CLEAR}, on {len(photos)} photos.")
    for (name, size, least), count in kept.items():
        print(f"{name} to {size[1]} × {size[0]}: {count / clear:.1%} at IoU {least}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--side", type=int, default=800, help="the processor's shortest edge")
    with torch.no_grad():
        main(**vars(parser.parse_args()))
