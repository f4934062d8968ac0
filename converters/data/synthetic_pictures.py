"""These generated pictures drive a network's activations as high as photos do."""

from functools import partial

import numpy as np

from converters.data.dataset import Sample
from converters.data.generated import as_input
from converters.data.recorded import generated_samples
from converters.graph.interface import Interface
from converters.predictor.runner import Arrays

_DRAWN = 6
_LEAVES = 300
_LONGEST_SIDE = 640


def photo_like_samples(interface: Interface) -> list[Sample]:
    """Six drawn pictures, a black one and a white one. Other inputs get the usual generated values."""
    samples = generated_samples(interface, _DRAWN + 2)
    return [
        Sample(sample.name, sample.digest, partial(_with_pictures, sample, interface, seed))
        for seed, sample in enumerate(samples)
    ]


def _with_pictures(sample: Sample, interface: Interface, seed: int) -> Arrays:
    feeds = sample.read()
    for spec in interface.inputs:
        values = feeds[spec.name]
        if spec.layout and values.ndim == 3:
            axes = (0, 1, 2) if spec.layout == "nchw" else (2, 0, 1)
            shape = values.transpose(axes).shape
            unit = _dead_leaves(shape, seed) if seed < _DRAWN else np.full(shape, seed % 2, np.float32)
            feeds[spec.name] = as_input(np.ascontiguousarray(unit.transpose(np.argsort(axes))), spec)
    return feeds


def _dead_leaves(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Overlapping ellipses of all sizes, some striped, in 0..1: they have a photo's edges and contrast.

    By seed they are grey or coloured, and of any level or saturated.
    """
    rng = np.random.default_rng(seed)
    channels, height, width = shape[0], *(min(side, _LONGEST_SIDE) for side in shape[1:])
    picture = np.zeros((channels, height, width), np.float32)
    rows, columns = np.arange(height, dtype=np.float32)[:, None], np.arange(width, dtype=np.float32)
    for radius in np.geomspace(max(height, width) / 2, 1.5, _LEAVES).tolist():
        colour = rng.random((channels if seed % 2 else 1, 1))
        row, column, angle = (rng.random(3) * (height, width, np.pi)).tolist()
        top, left = max(int(row - radius), 0), max(int(column - radius), 0)
        down, across = slice(top, int(row + radius) + 1), slice(left, int(column + radius) + 1)
        y, x = rows[down] - row, columns[across] - column
        along, athwart = y * np.cos(angle) + x * np.sin(angle), x * np.cos(angle) - y * np.sin(angle)
        inside = np.hypot(along, athwart * rng.choice([1, 2, 8])) < radius
        if rng.random() < 0.3:
            inside &= np.sin(athwart * rng.uniform(0.3, 3)) > 0
        picture[:, down, across][:, inside] = colour.round() if seed % 4 > 1 else colour
    return np.pad(picture, [(0, 0), (0, shape[1] - height), (0, shape[2] - width)], "symmetric")
