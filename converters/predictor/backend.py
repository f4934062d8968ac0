"""A backend runs batches of photos through a model, while the next batch is being prepared."""

from abc import ABC, abstractmethod
from typing import Dict, List, Tuple

import numpy as np

from .folder import Feed
from .preprocessing import Photo, Placement
from .runner import Arrays, Outputs


class Backend(ABC):
    """The calls come as: `stage` for each photo, `collect` if a batch is running, and `submit`."""

    ran_on: str
    """`engine` or `simulation`."""
    where: str
    """The same in words, with the GPU or the precision."""

    def __init__(self, feed: Feed, samples: np.ndarray) -> None:
        self.feed, self.samples = feed, samples
        self._held: Dict[Tuple[int, int], Placement] = {}
        """Where the last photo lies in each sample. A backend may swap `samples` with a second array."""

    def stage(self, index: int, photo: Photo) -> Placement:
        """Puts a photo into the next batch."""
        sample, slot = self.samples[index], (id(self.samples), index)
        planes = sample if self.feed.channels_first else sample.transpose(2, 0, 1)
        self._held[slot] = self.feed.preprocessing.fill(planes, photo, self._held.pop(slot, None))
        return self._held[slot]

    @abstractmethod
    def submit(self, count: int, score: float) -> None:
        """Starts on the first photos that were staged. Objects under `score` will not be read."""

    @abstractmethod
    def collect(self) -> List[Arrays]:
        """Waits for the batch, and gives each photo's outputs, which the caller may keep."""

    @abstractmethod
    def close(self) -> None:
        """Frees what the backend holds."""


def batch_shape(feed: Feed) -> tuple:
    return (max(feed.batch, feed.fewest), *feed.shape)


def by_photo(outputs: Outputs, count: int, batch: int) -> List[Arrays]:
    """The first samples' outputs. An output that has no batch axis is given whole."""
    return [
        {name: array[index] if array.shape[:1] == (batch,) else array for name, array in outputs.items()}
        for index in range(count)
    ]
