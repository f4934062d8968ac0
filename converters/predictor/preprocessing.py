"""This module turns a photo into a sample of a model's input, for calibration and prediction alike."""

from typing import Any, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np
from PIL import Image

from .resampling import centres, resampled

Size = Tuple[int, int]
"""Width and height."""
Photo = Union[Image.Image, np.ndarray]
"""An upright picture, RGB or grey. An array has bytes of [height, width, channels]."""

# Pillow's numbers, whose names have moved between its releases.
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "area": 4}
# A ratio such as 224/232 is written with a few digits, and must still give 232.
_ROUNDED_RATIO = 0.02


class Placement(NamedTuple):
    """A placement says where a photo lies in the input. A cropped photo reaches beyond the input's edges."""

    photo: Size
    input: Size
    left: int
    top: int
    width: int
    """That of the whole photo once it is scaled, in the input's pixels."""
    height: int

    @property
    def visible(self) -> Tuple[int, int, int, int]:
        """The part of the input that shows the photo: left, top, right and bottom."""
        right, bottom = self.left + self.width, self.top + self.height
        return max(self.left, 0), max(self.top, 0), min(right, self.input[0]), min(bottom, self.input[1])

    def to_photo(self, points: np.ndarray) -> np.ndarray:
        """From x and y in the input's pixels, along the last axis, to the photo's."""
        scale = (self.photo[0] / self.width, self.photo[1] / self.height)
        return ((points - (self.left, self.top)) * scale).astype(np.float32)


class Preprocessing(NamedTuple):
    """These are the keys of a config's `preprocess`, which describes them."""

    resize: str = "stretch"
    crop_ratio: float = 0.875
    align: str = "center"
    pad: int = 114
    filter: str = "bilinear"
    antialias: bool = True
    color: Optional[str] = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    white_level: Optional[float] = None

    @classmethod
    def of(cls, keys: Mapping[str, Any]) -> "Preprocessing":
        return cls(**{key: keys[key] for key in cls._fields if key in keys})

    def place(self, photo: Size, size: Size) -> Placement:
        """Letterboxes are rounded as Ultralytics rounds them, and crops as torchvision and timm do."""
        if self.resize == "stretch":
            return Placement(photo, size, 0, 0, *size)
        if self.resize == "letterbox":
            scale = min(size[0] / photo[0], size[1] / photo[1])
            width, height = (max(1, round(side * scale)) for side in photo)
            corner = (0, 0) if self.align == "corner" else ((size[0] - width) // 2, (size[1] - height) // 2)
            return Placement(photo, size, *corner, width, height)
        least = [int(side / self.crop_ratio + _ROUNDED_RATIO) for side in size]
        if self.resize == "squash":
            width, height = least
        elif least[0] == least[1]:
            width, height = (least[0] * side // min(photo) for side in photo)
        else:
            shrink = min(photo[0] / least[0], photo[1] / least[1])
            width, height = (round(side / shrink) for side in photo)
        left, top = -round((width - size[0]) / 2), -round((height - size[1]) / 2)
        return Placement(photo, size, left, top, width, height)

    def fill(self, sample: np.ndarray, photo: Photo) -> Placement:
        """Writes the photo into a sample of [channels, height, width], which may be a transposed view."""
        placement = self.place(size_of(photo), (sample.shape[2], sample.shape[1]))
        left, top, right, bottom = placement.visible
        planes = self.resized(photo, placement).transpose(2, 0, 1)
        values = sample if sample.dtype == np.float32 else np.empty(sample.shape, np.float32)
        means, stds = (np.resize(np.float32(numbers), len(sample)) for numbers in (self.mean, self.std))
        for plane, pixels, mean, std in zip(values, planes[:: -1 if self.color == "bgr" else 1], means, stds):
            bar = (np.float32(self.pad) - mean) / std
            plane[:top] = plane[bottom:] = bar
            rows = plane[top:bottom]
            rows[:, :left] = rows[:, right:] = self.pad
            rows[:, left:right] = pixels
            if mean:
                rows -= mean
            if std != 1:
                rows /= std
        if values is not sample:
            sample[...] = values
        return placement

    def resized(self, photo: Photo, placement: Placement) -> np.ndarray:
        """The visible part of the photo at the input's scale, as bytes of [height, width, channels]."""
        left, top, right, bottom = placement.visible
        size = (right - left, bottom - top)
        left, top = left - placement.left, top - placement.top
        if placement.photo == (placement.width, placement.height):
            return as_array(photo)[top : top + size[1], left : left + size[0]]
        # Resampling only the part that is kept costs the same for a panorama as for a square.
        across, down = placement.photo[0] / placement.width, placement.photo[1] / placement.height
        if not self.antialias and self.filter not in ("nearest", "area"):
            rows, columns = centres(top, size[1], down), centres(left, size[0], across)
            return resampled(as_array(photo), rows, columns, self.filter)
        ends = ((left + size[0]) * across, (top + size[1]) * down)
        box = (left * across, top * down, min(ends[0], placement.photo[0]), min(ends[1], placement.photo[1]))
        return as_array(
            as_image(photo).resize(
                size, _FILTERS[self.filter], box if self.resize in ("crop", "squash") else None
            )
        )


def size_of(photo: Photo) -> Size:
    return (photo.shape[1], photo.shape[0]) if isinstance(photo, np.ndarray) else photo.size


def as_array(photo: Photo) -> np.ndarray:
    pixels = np.asarray(photo)
    return pixels if pixels.ndim == 3 else pixels[..., None]


def as_image(photo: Photo) -> Image.Image:
    if not isinstance(photo, np.ndarray):
        return photo
    return Image.fromarray(photo[..., 0] if photo.shape[2] == 1 else photo)
