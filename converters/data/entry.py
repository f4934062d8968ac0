"""An entry is one file of a data set. The scheduler imports this, so it uses the standard library only."""

from dataclasses import dataclass
from pathlib import Path

from converters.errors import EngineryError

MAX_SAMPLES = 500_000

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
FORMS = "Data is a folder of images, a text file that lists them, or .npy/.npz arrays of model input."


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    name: str
    """What messages call it: its path within the data, which is the same on every machine."""
    label: int | None = None

    @property
    def is_image(self) -> bool:
        return self.path.name.lower().endswith(IMAGES)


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
