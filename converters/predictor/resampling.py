"""These functions interpolate with a filter that keeps its width, as OpenCV does. Pillow's widen.

They multiply by small blocks of the matrix of weights. NumPy does that several times faster than it picks
single pixels out of a row, and it parts the colours on the way.
"""

import functools
from typing import Iterator, NamedTuple, Tuple

import numpy as np

_REACH = {"bilinear": 1, "bicubic": 2, "lanczos": 4}
_BLOCK = 16


class Line(NamedTuple):
    """A line is some new pixels along one axis, and where they lie among the old ones."""

    first: int
    length: int
    scale: float
    """Old pixels to a new one."""
    shift: float = 0.0
    """Where new pixel 0 starts."""

    def centres(self) -> np.ndarray:
        """An old pixel's own centre is at its number."""
        return (np.arange(self.first, self.first + self.length) + 0.5) * self.scale + (self.shift - 0.5)


def resampled(
    pixels: np.ndarray, rows: Line, columns: Line, name: str, rounded: bool
) -> Iterator[np.ndarray]:
    """From bytes of [height, width, channels] to floats of [channels, height, width].

    They come in strips from the top down, which stay in the CPU's cache. Each overwrites the one before.
    """
    height, width, channels = pixels.shape
    picked, across = _blocks(columns, width, name)
    left = picked.min()
    lines, picked = pixels[:, left : picked.max() + 1], picked - left
    strip = np.empty((channels * _BLOCK, len(picked), _BLOCK), np.float32)
    planes = strip.reshape(channels, _BLOCK, -1)
    for start, old, down in zip(range(0, rows.length, _BLOCK), *_blocks(rows, height, name)):
        turned = lines[old].astype(np.float32).reshape(len(old), -1).T.dot(down)
        parts = turned.reshape(-1, channels * _BLOCK).take(picked, 0).swapaxes(1, 2)
        if isinstance(np.matmul, np.ufunc):
            np.matmul(parts, across, out=strip.swapaxes(0, 1))
        else:  # before 1.16, NumPy writes a product only into a whole array
            strip.swapaxes(0, 1)[...] = np.matmul(parts, across)
        if name != "bilinear":
            strip.clip(0, 255, out=strip)
        if rounded:
            np.rint(strip, out=strip)
        yield planes[:, : rows.length - start, : columns.length]


def halved(pixels: np.ndarray, rows: Line, columns: Line) -> Iterator[np.ndarray]:
    """The same as the bilinear, rounded `resampled`, where both scales are even: each is the mean of four."""
    down, across, channels = int(rows.scale), int(columns.scale), pixels.shape[2]
    pixels = pixels[rows.first * down + down // 2 - 1 :, columns.first * across + across // 2 - 1 :]
    above, below = (pixels[row::down][: rows.length] for row in (0, 1))
    for start in range(0, rows.length, 2 * _BLOCK):
        sums = above[start : start + 2 * _BLOCK].astype(np.uint16)
        sums += below[start : start + 2 * _BLOCK]
        flat = sums.reshape(-1)
        flat[:-channels] = flat[:-channels] + flat[channels:]
        strip = sums[:, ::across][:, : columns.length].transpose(2, 0, 1).copy()
        strip += 2
        strip >>= 2
        yield strip


def enlarged(plane: np.ndarray, rows: Line, columns: Line) -> Iterator[Tuple[slice, np.ndarray]]:
    """A plane of floats, interpolated bilinearly. It comes in strips, each with its rows."""
    (top, down), (left, across) = _hats(rows, plane.shape[0]), _hats(columns, plane.shape[1])
    wide = plane[top : top + len(down), left : left + len(across)].astype(np.float32).dot(across)
    for start in range(0, rows.length, 4 * _BLOCK):
        new = slice(start, start + 4 * _BLOCK)
        old = down[:, new].any(1)
        yield new, down[old, new].T.dot(wide[old])


def _hats(line: Line, size: int) -> Tuple[int, np.ndarray]:
    """The first old pixel that counts, and the bilinear weights from it on, as [old, new]."""
    places = np.minimum(np.maximum(line.centres(), 0), size - 1)
    first, before = int(places[0]), places.astype(np.intp)
    weights = np.zeros((before[-1] - first + 2, line.length), np.float32)
    new, share = np.arange(line.length), places - before
    weights[before - first, new] = 1 - share
    weights[before - (first - 1), new] = share
    return first, weights[: size - first]


@functools.lru_cache(32)
def _blocks(line: Line, size: int, name: str) -> Tuple[np.ndarray, np.ndarray]:
    """For each block of new pixels, the old ones that it is made of, and their weights as [old, new]."""
    count = -(-line.length // _BLOCK)
    reach, places = _REACH[name], line.centres().take(np.arange(count * _BLOCK), mode="clip")
    taps = np.floor(places).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    far = np.abs(taps - places)
    if name == "bilinear":
        weights = 1 - far
    elif name == "bicubic":
        weights = np.where(far < 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (far - 1) * (far - 2) ** 2)
    else:
        weights = np.sinc(far) * np.sinc(far / reach)
    weights /= weights.sum(0)
    taps = np.where(weights == 0, taps[reach - 1], taps).clip(0, size - 1)
    used = np.bincount(taps.ravel()) > 0  # a photo that shrinks much has pixels that count for nothing
    block, column = np.divmod(np.arange(len(places)), _BLOCK)
    ranks = (used.cumsum() - 1)[taps]
    firsts = ranks.min(0).reshape(count, _BLOCK).min(1)
    ranks -= firsts[block]
    depth = ranks.max() + 1
    cells = (block * depth + ranks) * _BLOCK + column
    matrices = np.bincount(cells.ravel(), weights.ravel(), count * depth * _BLOCK).astype(np.float32)
    picked = np.flatnonzero(used).take(firsts[:, None] + np.arange(depth), mode="clip")
    return picked, matrices.reshape(count, depth, _BLOCK)
