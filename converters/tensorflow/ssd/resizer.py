"""This module measures what an SSD does to a picture on its way to the backbone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from converters.errors import EngineryError, Unsupported

_WIDE, _TALL, _USUAL = (96, 128), (192, 96), (480, 640)
_WHITE = 255


@dataclass(frozen=True)
class Resizer:
    """For a picture of `size`, which needs no resampling, the backbone gets `pixels @ gain + offset`."""

    size: tuple[int, int]
    gain: np.ndarray
    offset: np.ndarray
    canvas: tuple[int, int]
    """Larger than `size` where the picture is padded, below and to the right."""
    padding: np.ndarray
    keeps_aspect: bool
    fixed: bool
    """Whether every picture gives the same canvas."""

    @property
    def mixes_colours(self) -> bool:
        rows, columns = self.gain.shape
        return rows != columns or bool(np.count_nonzero(self.gain - np.diag(np.diag(self.gain))))


def measure_resizer(
    resize: Callable[[np.ndarray], np.ndarray],
    channels: int,
    asked: tuple[int, int] | None,
    stated: tuple[int, int] | None,
) -> Resizer:
    """`resize` runs the graph from its input to the backbone. Sizes come from the config, and the input."""

    def of_colour(size: tuple[int, int], colour: int | np.ndarray) -> np.ndarray:
        return resize(np.full((*size, channels), colour, np.uint8)).astype(np.float64)

    def filled(size: tuple[int, int]) -> tuple[int, int]:
        lit = (resize(_noise(size, channels) | 1) != of_colour(size, 0)).any(axis=2)
        if not lit.any():
            raise Unsupported("what its backbone reads does not depend on the picture")
        return int(lit.any(axis=1).sum()), int(lit.any(axis=0).sum())

    canvases = [of_colour(size, 0).shape[:2] for size in (_WIDE, _TALL)]
    fixed = canvases[0] == canvases[1]
    size = filled(asked or (canvases[0] if fixed else stated or _USUAL))
    black = of_colour(size, 0)
    gain = np.stack([of_colour(size, colour)[0, 0] - black[0, 0] for colour in np.eye(channels) * _WHITE])
    keeps_aspect = fixed and filled(_WIDE) != filled(_TALL)
    resizer = Resizer(size, gain / _WHITE, black[0, 0], black.shape[:2], black[-1, -1], keeps_aspect, fixed)
    _confirm(resize, resizer)
    return resizer


def _noise(size: tuple[int, int], channels: int) -> np.ndarray:
    return np.random.RandomState(0).randint(0, _WHITE + 1, (*size, channels), np.uint8)


def check_size(resizer: Resizer, name: str, asked: tuple[int, int] | None, stated: bool) -> None:
    """For a graph that has proved to be an SSD: any other is free to take what size it likes."""
    height, width = resizer.size
    shape = f"[{len(resizer.gain)}, {height}, {width}]"
    if not (asked or stated or resizer.fixed):
        raise EngineryError(
            "The SSD's resizer has no fixed size, but an engine needs one.",
            f"Give inputs.{name}.shape. For pictures of 640×480, the model works at {shape}.",
        )
    if asked and asked != resizer.size:
        raise EngineryError(
            f"inputs.{name}.shape asks for {asked[0]}×{asked[1]}, but the SSD resizes such a picture to "
            f"{height}×{width}. The engine takes it already resized.",
            f"Write {shape}, or remove the key." if resizer.fixed else f"Write {shape}.",
        )


def _confirm(resize: Callable[[np.ndarray], np.ndarray], resizer: Resizer) -> None:
    height, width = resizer.size
    picture = _noise(resizer.size, len(resizer.gain))
    predicted = np.tile(resizer.padding, (*resizer.canvas, 1))
    predicted[:height, :width] = picture @ resizer.gain + resizer.offset
    actual = resize(picture)
    if actual.shape != predicted.shape or np.abs(actual - predicted).max() > 1e-5 * np.abs(predicted).max():
        raise Unsupported("its preprocessing does more than resize, pad, and scale each pixel's colours")
