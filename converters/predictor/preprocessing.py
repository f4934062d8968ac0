"""This module turns a photo into a sample of a model's input, for calibration and prediction alike."""

from typing import Any, Iterator, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np
from PIL import Image

from .resampling import Line, halved, resampled

Size = Tuple[int, int]
"""Width and height."""
Photo = Union[Image.Image, np.ndarray]
"""An upright picture, RGB or grey. An array has bytes of [height, width, channels]."""

# Pillow's numbers, whose names have moved between its releases.
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "area": 4}
# A ratio such as 224/232 is written with a few digits, and must still give 232.
_ROUNDED_RATIO = 0.02
_PANORAMA = 16
"""A crop that keeps less than one part in this many is not cut out of the whole scaled photo."""
_STRIP_ROWS = 48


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
    rounded: bool = True
    color: Optional[str] = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    white_level: Optional[float] = None
    crop_rounding: str = "nearest"

    @classmethod
    def of(cls, keys: Mapping[str, Any]) -> "Preprocessing":
        return cls(**{key: keys[key] for key in cls._fields if key in keys})

    @property
    def _crops_to_nearest(self) -> bool:
        return self.resize == "crop" and self.crop_rounding == "nearest"

    def place(self, photo: Size, size: Size) -> Placement:
        """Letterboxes are rounded as Ultralytics rounds them."""
        if self.resize == "stretch":
            return Placement(photo, size, 0, 0, *size)
        if self.resize == "letterbox":
            scale = min(size[0] / photo[0], size[1] / photo[1])
            width, height = (max(1, round(side * scale)) for side in photo)
            corner = (0, 0) if self.align == "corner" else ((size[0] - width) // 2, (size[1] - height) // 2)
            return Placement(photo, size, *corner, width, height)
        if self._crops_to_nearest:
            scale = max(size[0] / photo[0], size[1] / photo[1]) / self.crop_ratio
            width, height = (round(side * scale) for side in photo)
            return Placement(
                photo, size, -((width - size[0]) // 2), -((height - size[1]) // 2), width, height
            )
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

    def fill(self, sample: np.ndarray, photo: Photo, before: Optional[Placement] = None) -> Placement:
        """Writes the photo into a sample of [channels, height, width], which may be a transposed view.

        `before` is that of the photo which the sample still holds, whose bars need not be written again.
        It never reads the sample, since a Jetson does not cache pinned memory.
        """
        placement = self.place(size_of(photo), (sample.shape[2], sample.shape[1]))
        left, top, right, bottom = placement.visible
        means, stds = (
            np.array([*numbers] * len(sample), np.float32)[: len(sample)] for numbers in (self.mean, self.std)
        )
        if not before or before.visible != placement.visible:
            bar = ((np.float32(self.pad) - means) / stds).reshape(-1, 1, 1)
            x1, y1, x2, y2 = before.visible if before else (0, 0, *placement.input)
            sample[:, y1:top, x1:x2] = sample[:, bottom:y2, x1:x2] = bar
            sample[:, top:bottom, x1:left] = sample[:, top:bottom, right:x2] = bar
        alike = len(set(self.mean)) == len(set(self.std)) == 1
        planes, order = sample[:, :, left:right], slice(None, None, -1 if self.color == "bgr" else 1)
        for strip in self._resized(photo, placement, self.rounded or sample.dtype.kind != "f"):
            rows = slice(top, top + strip.shape[1])
            if alike and strip.strides[::2] == (1, len(strip)):  # fastest while the colours lie side by side
                values = strip.astype(np.float32)
                if means[0]:
                    values -= means[0]
                values /= stds[0]
                planes[:, rows] = values[order]
            else:
                _normalise(planes[:, rows], strip[order], means, stds)
            top = rows.stop
        return placement

    def _resized(self, photo: Photo, placement: Placement, rounded: bool) -> Iterator[np.ndarray]:
        """The visible part of the photo at the input's scale, in strips of [channels, rows, width]."""
        left, top, right, bottom = placement.visible
        width, height = right - left, bottom - top
        left, top = left - placement.left, top - placement.top
        across, down = placement.photo[0] / placement.width, placement.photo[1] / placement.height
        keeps_width = not self.antialias and self.filter not in ("nearest", "area")
        # Then every new pixel lies on an old one, as from 1920 to 640.
        if across == down == 1 or (keeps_width and across % 2 == down % 2 == 1):
            pixels = as_array(photo)[int(down / 2) :: int(down), int(across / 2) :: int(across)]
            return _strips(pixels[top : top + height, left : left + width])
        if keeps_width:
            lines = Line(top, height, down), Line(left, width, across)
            if rounded and self.filter == "bilinear" and across % 2 == down % 2 == 0:
                return halved(as_array(photo), *lines)
            return resampled(as_array(photo), *lines, self.filter, rounded)
        image, resample = as_image(photo), _FILTERS[self.filter]
        if not self._crops_to_nearest and placement.width * placement.height <= _PANORAMA * width * height:
            whole = as_array(image.resize((placement.width, placement.height), resample))
            return _strips(whole[top : top + height, left : left + width])
        # Resampling only the part that is kept is cheaper, but Pillow then rounds otherwise.
        ends = min((left + width) * across, image.width), min((top + height) * down, image.height)
        return _strips(as_array(image.resize((width, height), resample, (left * across, top * down, *ends))))


def _normalise(planes: np.ndarray, strip: np.ndarray, means: np.ndarray, stds: np.ndarray) -> None:
    if strip.strides[2] != strip.itemsize:  # NumPy converts bytes far faster once they lie side by side
        strip = strip.copy()
    for plane, pixels, mean, std in zip(planes, strip, means, stds):
        values = pixels.astype(np.float32, copy=False)
        if mean:
            values -= mean
        np.divide(values, std, out=plane, casting="unsafe")


def _strips(pixels: np.ndarray) -> Iterator[np.ndarray]:
    """A strip stays in the CPU's cache."""
    for top in range(0, len(pixels), _STRIP_ROWS):
        yield pixels[top : top + _STRIP_ROWS].transpose(2, 0, 1)


def size_of(photo: Photo) -> Size:
    return (photo.shape[1], photo.shape[0]) if isinstance(photo, np.ndarray) else photo.size


def as_array(photo: Photo) -> np.ndarray:
    pixels = np.asarray(photo)
    return pixels if pixels.ndim == 3 else pixels[..., None]


def as_image(photo: Photo) -> Image.Image:
    if not isinstance(photo, np.ndarray):
        return photo
    return Image.fromarray(photo[..., 0] if photo.shape[2] == 1 else photo)
