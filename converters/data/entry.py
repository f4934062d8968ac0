"""An entry is one file of a data set, and a listing is all those of one of its parts.

The scheduler imports this, so it uses the standard library only.
"""

import hashlib
import heapq
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal, TypeVar

from converters.errors import EngineryError

T = TypeVar("T")

Part = Literal["train", "val"]
"""The training part calibrates, and the validation part judges. Data that has one part gives it for both."""

MAX_SAMPLES = 500_000
MOST_TRAINING_PICTURES = 512

HEIF = (".heic", ".heif", ".hif")
IMAGES = (
    *(".avif", ".bmp", ".dib", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm"),
    *(".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp", *HEIF),
)
ARRAYS = (".npy", ".npz")
SAMPLES = IMAGES + ARRAYS
UNREAD_IMAGES = (
    *(".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".jxl", ".nef", ".orf", ".pfm", ".raf", ".rw2", ".tga"),
)
FORMS = (
    "Data is a folder of images, a text file that lists them, an Ultralytics data.yaml, a COCO JSON file, "
    "or .npy/.npz arrays of model input."
)


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    name: str
    """What messages call it: its path within the data, which is the same on every machine."""
    label: int | None = None
    folder: str = ""
    """The subfolder that it lies in, which may name its class."""
    objects: Path | None = None
    """Its file of YOLO labels."""
    class_map: Path | None = None

    @property
    def is_image(self) -> bool:
        return is_image(self.path.name)


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    form: Literal["plain", "folders", "yolo", "coco"] = "plain"
    """`folders` has every picture in a subfolder. `plain` is any other folder, a list or an array."""
    description: Path | None = None
    """The data.yaml or the COCO file."""
    has_parts: bool = False
    """Whether the training part and the validation part are different files."""
    read: list[Path] = field(default_factory=list)
    """The files that name the entries."""
    looked_at: list[str] = field(default_factory=list)
    """The listing stays the same while these paths and those in `read` do, present or absent."""

    @property
    def files(self) -> list[Path]:
        """Every file that reading this part depends on."""
        own = (file for each in self.entries for file in (each.path, each.objects, each.class_map) if file)
        return list(dict.fromkeys([*self.read, *own]))


def taken_for(part: Part, items: Iterable[T], name: Callable[[T], str], data: Path) -> list[T]:
    """All of a validation part. A training part is sampled by its names, so the rest is never opened."""
    if part == "val":
        every = list(islice(items, MAX_SAMPLES + 1))
        check_count(len(every), data)
        return every

    def rank(item: T) -> bytes:
        return hashlib.sha256(os.fsencode(name(item))).digest()

    return sorted(heapq.nsmallest(MOST_TRAINING_PICTURES, items, key=rank), key=name)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGES)


def is_sample(name: str) -> bool:
    return name.lower().endswith(SAMPLES)


def class_number(value: float) -> int | None:
    """Data sets mark a sample that has no label with -1 or NaN."""
    return int(value) if value.is_integer() and 0 <= value < 2**31 else None


def check_count(count: int, data: object) -> None:
    if count > MAX_SAMPLES:
        raise EngineryError(
            f"The data '{data}' holds more than {MAX_SAMPLES:,} samples, which is the limit.",
            "Give a part of it: calibration.data needs a few hundred, and validation.data a few thousand.",
        )
