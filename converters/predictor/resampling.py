"""These functions interpolate with a filter that keeps its width, as OpenCV does. Pillow's widen."""

from typing import Tuple

import numpy as np

_REACH = {"bicubic": 2, "lanczos": 4}
# Arrays of this many values stay in the CPU's cache from one step to the next.
_STRIP = 1 << 16


def centres(first: int, count: int, scale: float, shift: float = 0.0) -> np.ndarray:
    """Where the centres of some new pixels lie among the old ones, which are `scale` to a new one."""
    return (np.arange(first, first + count) + 0.5) * scale + (shift - 0.5)


def neighbours(places: np.ndarray, size: int) -> Tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pixel before each place, the one after it, and the weight of the second."""
    places = np.minimum(np.maximum(places, 0), size - 1)
    before = places.astype(np.intp)
    return before, np.minimum(before + 1, size - 1), (places - before).astype(np.float32)


def enlarged(plane: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A plane of floats, interpolated bilinearly at these rows and columns, which must rise."""
    above, below, down = neighbours(rows, plane.shape[0])
    left, right, across = neighbours(columns, plane.shape[1])
    part = plane[above[0] : below[-1] + 1].astype(np.float32, copy=False)
    wide = _between(part.take(left, 1), part.take(right, 1), across)
    return _between(wide.take(above - above[0], 0), wide.take(below - above[0], 0), down[:, None])


def resampled(pixels: np.ndarray, rows: np.ndarray, columns: np.ndarray, name: str) -> np.ndarray:
    """Bytes of [height, width, channels], interpolated at these rows and columns by the filter `name`."""
    if name == "bilinear":
        return _bilinear(pixels, rows, columns)
    values = _filtered(_filtered(pixels, rows, name).swapaxes(0, 1), columns, name).swapaxes(0, 1)
    return np.rint(values).clip(0, 255).astype(np.uint8)


def _between(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    second -= first
    second *= weights
    second += first
    return second


def _bilinear(pixels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    height, width, channels = pixels.shape
    above, below, down = neighbours(rows, height)
    left, right, across = neighbours(columns, width)
    left, right = ((side[:, None] * channels + np.arange(channels)).ravel() for side in (left, right))
    across, lines = across.repeat(channels), pixels.reshape(height, -1)
    result = np.empty((len(rows), len(left)), np.uint8)
    step = max(_STRIP // lines.shape[1], 1)
    for start in range(0, len(rows), step):
        strip = slice(start, start + step)
        pair = (lines.take(side[strip], 0).astype(np.float32) for side in (above, below))
        tall = _between(next(pair), next(pair), down[strip, None])
        values = _between(tall.take(left, 1), tall.take(right, 1), across)
        values += 0.5
        result[strip] = values
    return result.reshape(len(rows), len(columns), channels)


def _filtered(values: np.ndarray, places: np.ndarray, name: str) -> np.ndarray:
    """Along the first axis, with OpenCV's cubic or its Lanczos of four lobes."""
    reach = _REACH[name]
    taps = np.floor(places).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    far = np.abs(taps - places)
    if name == "bicubic":
        weights = np.where(far < 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (far - 1) * (far - 2) ** 2)
    else:
        weights = np.sinc(far) * np.sinc(far / reach)
    weights = (weights / weights.sum(0)).astype(np.float32)
    total = np.zeros((len(places), *values.shape[1:]), np.float32)
    for tap, weight in zip(taps.clip(0, len(values) - 1), weights):
        total += values[tap] * weight[:, None, None]
    return total
