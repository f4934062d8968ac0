"""Small data sets on disk, and short ways to list them."""

import json

import numpy as np
from PIL import Image

from converters.data.listing import listing


def entries(path, part="val"):
    return listing(path, part).entries


def data_files(path, part="val"):
    return listing(path, part).files


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_photo(path, seed=0, size=(40, 20)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)).save(path)
    return path


def write_coco(path, names, annotations=(), categories=None):
    images = [{"id": 10 + at, "file_name": name} for at, name in enumerate(names)]
    listed = [{"id": number, "name": name} for number, name in (categories or {1: "cat"}).items()]
    return write(path, json.dumps({"images": images, "annotations": list(annotations), "categories": listed}))
