"""A grid says which real numbers the integers of a quantized tensor stand for."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Grid:
    """real = (level - zero) × scale. There is one scale, one for each place on `axis`, or one a block."""

    scale: np.ndarray
    zero: np.ndarray
    axis: int = 1
    block: int = 0

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.size == 1 and self.zero.size == 1

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest level."""
        limits = ml_dtypes.iinfo(self.zero.dtype)
        return int(limits.min), int(limits.max)

    def equals(self, other: "Grid") -> bool:
        same_axis = self.is_per_tensor or (self.axis, self.block) == (other.axis, other.block)
        same_zero = np.array_equal(self.zero.ravel().astype(np.int64), other.zero.ravel().astype(np.int64))
        return same_axis and same_zero and np.array_equal(self.scale.ravel(), other.scale.ravel())

    def spread(self, shape: tuple[int | None, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The scales and the zero points as floats, which broadcast against a tensor of this shape."""

        def shaped(array: np.ndarray) -> np.ndarray:
            array = array.astype(np.float32)
            if array.size == 1:
                return array.reshape(())
            if self.block:
                return array.repeat(self.block, self.axis).take(range(shape[self.axis] or 0), self.axis)
            if array.ndim > 1:
                return array
            return array.reshape(-1, *[1] * (len(shape) - 1 - self.axis % len(shape)))

        return shaped(self.scale), shaped(self.zero)

    def real(self, levels: np.ndarray) -> np.ndarray:
        scale, zero = self.spread(levels.shape)
        return np.asarray((levels.astype(np.float64) - zero) * scale, np.float32)

    def levels(self, real: np.ndarray) -> np.ndarray:
        scale, zero = self.spread(real.shape)
        return np.asarray(np.clip(np.rint(real / scale) + zero, *self.limits)).astype(self.zero.dtype)
