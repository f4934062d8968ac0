"""This module measures an SSD's anchors and the scales of its box coder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from converters.errors import Unsupported


@dataclass(frozen=True)
class Coder:
    centres: np.ndarray
    """[A,2]: y, x."""
    sizes: np.ndarray
    """[A,2]: height, width."""
    scales: np.ndarray
    """What y, x, height and width are divided by."""

    def decode(self, encodings: np.ndarray) -> np.ndarray:
        steps = encodings / self.scales
        centres, halves = self.centres + steps[:, :2] * self.sizes, np.exp(steps[:, 2:]) * self.sizes / 2
        return np.concatenate([centres - halves, centres + halves], axis=1)

    def of(self, anchors: np.ndarray) -> Coder:
        return Coder(self.centres[anchors], self.sizes[anchors], self.scales)

    def encode(self, boxes: np.ndarray) -> np.ndarray:
        """What each anchor must predict to give its box, or all of them one box."""
        centre, size = _centre_and_size(boxes.reshape(-1, 4))
        steps = np.concatenate([(centre - self.centres) / self.sizes, np.log(size / self.sizes)], 1)
        return steps * self.scales


def measure_coder(decode: Callable[[np.ndarray], np.ndarray], anchors: int) -> Coder:
    """`decode` runs the graph from encodings to boxes, both [A,4]. Zeros decode to the anchors themselves."""
    centres, sizes = _centre_and_size(decode(np.zeros((anchors, 4))))
    moved, grown = _centre_and_size(decode(np.ones((anchors, 4))))
    noise = np.random.RandomState(0).uniform(-2, 2, (anchors, 4)).astype(np.float32)
    with np.errstate(all="ignore"):
        steps = np.concatenate([(moved - centres) / sizes, np.log(grown / sizes)], axis=1)
        # Float32 leaves the last digits of a measured scale to chance.
        scales = np.array([float(f"{scale:.5g}") for scale in 1 / np.median(steps, axis=0)])
        coder = Coder(centres, sizes, scales)
        fits = (sizes > 0).all() and np.allclose(coder.decode(noise), decode(noise), rtol=2e-5, atol=2e-5)
    if not fits:
        raise Unsupported(
            "its boxes are not decoded as faster_rcnn_box_coder does it, from y, x, height and width"
        )
    return coder


def _centre_and_size(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.split(boxes.astype(np.float64), 2, axis=1)
    return (low + high) / 2, high - low
