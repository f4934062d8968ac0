"""This module reads `preprocess` from an image processor of transformers, by running it on test pictures.

Its keys alone would not do: processors have code of their own that crops, flips channels or normalises twice.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from converters.errors import Unsupported

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}
"""By Pillow's numbers."""
_WIDE, _TALL = (1280, 960), (960, 1280)
_TILT = 16
"""A ramp also rises by this much across its direction, so that rounding to bytes averages out."""


class Recipe(NamedTuple):
    """This is what a processor does, for an engine with one input size."""

    shape: tuple[int, int, int]
    preprocess: dict[str, Any]
    warnings: list[str]


def read_recipe(processor: Any) -> Recipe:
    """Raises `Unsupported` if `preprocess` cannot say what the processor does."""
    colours = _Colours(processor)
    wide, tall = (colours.pixels(_ramps(size)) for size in (_WIDE, _TALL))
    height, width = wide.shape[1:]
    warnings = []
    if wide.shape != tall.shape:
        if not getattr(processor, "do_resize", True):
            raise Unsupported("it does not resize, so it states no size")
        resize: dict[str, Any] = {"resize": "stretch"}
        warnings.append(
            f"The image processor gives each photo a size of its own, and an engine has one. Photos are "
            f"stretched to it. The processor's for a 4:3 photo is {height} × {width}."
        )
    elif (wide[2] < 250).any() or (tall[2] < 250).any():
        resize = _letterbox(wide, tall, warnings)
    else:
        resize = _cropping(wide, tall)
    resample = getattr(processor, "resample", None)
    name = str(getattr(resample, "value", resample))
    name = _FILTERS.get(int(name), name) if name.isdigit() else name
    if name not in _FILTERS.values():
        raise Unsupported(f"it resizes with the filter {name}")
    smoothing = {} if name == "nearest" or _antialiases(colours, max(height, width)) else {"antialias": False}
    return Recipe((3, height, width), {**resize, "filter": name, **smoothing, **colours.keys()}, warnings)


class _Colours:
    """This finds the order of the channels, and the mean and deviation of each."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        black, white = (self._of_colour((level,) * 3) for level in (0, 255))
        self._std = 255 / (white - black)
        self._mean = -black * self._std
        colour = (200, 100, 30)
        found = self._of_colour(colour) * self._std + self._mean
        orders = {"rgb": colour, "bgr": colour[::-1]}
        self._order = next((name for name, own in orders.items() if np.allclose(found, own, atol=0.1)), "")
        if not self._order or (self._std <= 0).any():
            raise Unsupported("it changes colours by more than a mean and a deviation")

    def keys(self) -> dict[str, Any]:
        mean, std = ([float(f"{value:.6g}") + 0.0 for value in each] for each in (self._mean, self._std))
        return {"color": self._order, "mean": mean, "std": std}

    def pixels(self, picture: Any) -> Any:
        """The picture as the processor has resized it, in planes of red, green and blue from 0 to 255."""
        planes = self._run(picture) * self._std[:, None, None] + self._mean[:, None, None]
        return planes if self._order == "rgb" else planes[::-1]

    def _of_colour(self, colour: tuple[int, ...]) -> Any:
        planes = self._run(np.full((256, 256, 3), colour, np.uint8))
        return planes[:, planes.shape[1] // 2 - 1, planes.shape[2] // 2 - 1]

    def _run(self, picture: Any) -> Any:
        result = self._processor(images=Image.fromarray(picture), return_tensors="pt").get("pixel_values")
        if result is None or result.dim() != 4 or tuple(result.shape[:2]) != (1, 3):
            raise Unsupported("it does not make one colour picture of a photo")
        return result[0].double().numpy()


def _ramps(size: tuple[int, int]) -> Any:
    """Red rises from left to right, and green from top to bottom. Blue tells the photo from a bar."""
    x, y = np.meshgrid(*((np.arange(side) + 0.5) / side for side in size))
    planes = [x * (255 - _TILT) + y * _TILT, y * (255 - _TILT) + x * _TILT, np.full(x.shape, 255)]
    return np.stack(planes, -1).round().astype(np.uint8)


def _shares(pixels: Any) -> tuple[float, float]:
    """How much of the photo's width and height is kept."""
    shares = []
    for ramp in (pixels[0].mean(0), pixels[1].mean(1)):
        places = (np.arange(len(ramp)) + 0.5) / len(ramp) - 0.5
        share, centre = np.polyfit(places, (ramp - _TILT / 2) / (255 - _TILT), 1)
        if abs(centre - 0.5) > 0.01 + 1 / len(ramp):
            raise Unsupported("it crops off the centre")
        shares.append(float(share))
    return shares[0], shares[1]


def _cropping(wide: Any, tall: Any) -> dict[str, Any]:
    sides = np.array([wide.shape[2], wide.shape[1]])
    # The sizes to which the two photos are scaled before the crop.
    scaled = [np.round(sides / _shares(pixels)) for pixels in (wide, tall)]
    if np.allclose(scaled[0], scaled[1], rtol=0.005, atol=1):
        ratios = sides / scaled[0]
        if np.allclose(ratios, 1, atol=0.004):
            return {"resize": "stretch"}
        if np.allclose(ratios[0], ratios[1], atol=0.004):
            return {"resize": "squash", "crop_ratio": round(float(ratios[0]), 5)}
        raise Unsupported("it crops another share of the width than of the height")
    ratio = float(sides[1] / scaled[0][1])
    for size, found in zip((_WIDE, _TALL), scaled):
        if not np.allclose(found, np.array(size) * max(sides / size) / ratio, rtol=0.01, atol=1):
            raise Unsupported("it scales photos by a rule of its own")
    return {"resize": "crop", "crop_ratio": min(round(ratio, 5), 1), "crop_rounding": "torchvision"}


def _letterbox(wide: Any, tall: Any, warnings: list[str]) -> dict[str, Any]:
    height, width = wide.shape[1:]
    aligns, bars = set(), []
    for size, pixels in ((_WIDE, wide), (_TALL, tall)):
        rows, columns = np.nonzero(pixels[2] >= 250)
        found = np.array([np.ptp(columns), np.ptp(rows)]) + 1
        if not np.allclose(found, np.array(size) * min(width / size[0], height / size[1]), atol=2):
            raise Unsupported("it pads photos that it has not scaled to fit")
        if (pixels[2] < 250).any():
            aligns.add("center" if rows[0] or columns[0] else "corner")
            bars.append(np.median(pixels[:, pixels[2] < 250], axis=1))
    pad = int(np.clip(np.mean(bars), 0, 255).round())
    if np.ptp(bars) > 1:
        colour = ", ".join(f"{value:.0f}" for value in bars[0])
        warnings.append(f"The image processor pads with the colour {colour}. The letterbox's grey is {pad}.")
    return {"resize": "letterbox", "align": aligns.pop(), "pad": pad}


def _antialiases(colours: _Colours, side: int) -> bool:
    """Shrunk to a third, noise keeps over half of its deviation unless the filter widens."""
    noise = np.random.RandomState(0).randint(0, 256, (3 * side, 3 * side, 3), np.uint8)
    pixels = colours.pixels(noise)[:, :32, :32]
    return bool(pixels.std() < 0.45 * noise[:64].std())
