"""This module finds the value of white in images of more than 8 bits, whose files seldom state it.

A dark frame of 12 bits looks like a bright one of 10, so the value is found once, for the whole set.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from converters.data.decoding import DeepImage, read_deep
from converters.data.entry import Entry
from converters.errors import EngineryError
from converters.predictor.photos import OVERSHOOT, WHITES, white_of

_FIX = (
    "Set preprocess.white_level to the value of white: 255 for 8 bits, 1023 for 10, 4095 for 12, 16383 for "
    "14, 65535 for 16, or 1 for floats of 0..1. All the images must have the same."
)


@dataclass(frozen=True)
class _Frame:
    name: str
    dtype: np.dtype
    peak: float
    bright: float
    """The value that a hundredth of its pixels exceed, which a few hot pixels do not move."""


def white_level(pictures: Iterable[Entry]) -> float | None:
    """None if no image needs one."""
    frames = [
        _Frame(entry.name, deep.values.dtype, float(deep.values.max()), _percentile(deep, 99))
        for entry in pictures
        if (deep := read_deep(entry)) and not deep.white
    ]
    if not frames:
        return None
    top = max(frames, key=lambda frame: frame.peak)
    white = white_of(top.dtype, top.peak)
    if white is None:
        raise EngineryError(
            f"The bit depth of the images is unclear: their highest value is {top.peak:g}, in '{top.name}' "
            f"({top.dtype.name}), and their files do not say which value is white.",
            _FIX,
        )
    lower = [level for level in WHITES if level < white]
    dark = [frame for frame in frames if lower and frame.bright <= lower[-1]]
    shallow = [frame for frame in dark if frame.peak and white_of(frame.dtype, frame.peak) in lower]
    if 2 * len(dark) > len(frames) or 10 * len(shallow) > len(frames):
        other = (shallow or dark)[0]
        raise EngineryError(
            f"The bit depth of the images is unclear: '{top.name}' reaches {top.peak:g}, but {len(dark)} of "
            f"{len(frames)}, such as '{other.name}', stay under {lower[-1] + 1} in nearly every pixel.",
            _FIX,
        )
    return white


def check_range(deep: DeepImage, white: float, name: str) -> None:
    """A few pixels out of range are clipped. More mean that the image is not on this scale."""
    if (low := _percentile(deep, 1)) < -white * OVERSHOOT:
        raise EngineryError(
            f"The image '{name}' has values down to {low:g}, where black is 0.",
            "Give values that are already normalised as .npy arrays.",
        )
    if (high := _percentile(deep, 99)) > white * (1 + OVERSHOOT):
        raise EngineryError(f"The image '{name}' has values up to {high:g}, where white is {white:g}.", _FIX)


def _percentile(deep: DeepImage, percent: int) -> float:
    step = max(min(deep.values.shape[:2]) // 256, 1)
    return float(np.percentile(deep.values[::step, ::step], percent, method="nearest"))
