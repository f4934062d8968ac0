"""This backend runs the engine on this machine's GPU, in memory that it takes once."""

from contextlib import contextmanager, suppress
from typing import Dict, Iterator, List, Sequence

import numpy as np

from converters.errors import EngineryError

from .backend import Backend, batch_shape, by_photo
from .cuda import CudaError, EngineError
from .decoding import rows_to_read
from .engine import EngineRunner
from .folder import BuildFolder, Engine, Feed
from .loading import Loaded, load_engine
from .runner import Arrays


class EngineBackend(Backend, EngineRunner):
    """Photos are staged in one of two pinned buffers, while the GPU reads the other.

    Masks stay on the GPU until the count says how many there are.
    """

    ran_on = "engine"

    def __init__(self, folder: BuildFolder, feed: Feed, file: Engine, plugins: Sequence[str] = ()) -> None:
        self._open, self._sides = False, ""
        self._named = {meaning: name for name, meaning in folder.meanings.items()}
        with self._explained():
            loaded = load_engine(folder, file, plugins)
            self._runtime, self._device, self.where, self._sides = (
                loaded.runtime,
                loaded.gpu,
                loaded.where,
                loaded.sides,
            )
            EngineRunner.__init__(self, loaded.trt, loaded.version, loaded.gpu, loaded.engine)
            self._open = True
            if self._inputs != [feed.name] or not set(folder.wanted) <= set(self._names):
                cause = f"{file.path} is not this build's engine: its tensors are {', '.join(self._names)}."
                raise EngineryError(cause, "Name an engine that was built from this folder's model.onnx.")
            self._take_memory(loaded, feed, folder.wanted)

    def _take_memory(self, loaded: Loaded, feed: Feed, wanted: List[str]) -> None:
        gpu, shape = loaded.gpu, batch_shape(feed)
        samples, self._spare = (gpu.pinned(shape, self._dtypes[feed.name]) for _ in range(2))
        Backend.__init__(self, feed, samples)
        self._set_shape(feed.name, shape)
        self._batch, self._count, self._score = shape[0], 0, 0.0
        self._allocate(feed.name, samples.nbytes)
        self._wanted = wanted
        self._landing: Dict[str, np.ndarray] = {}
        for name in (name for name in self._names if name != feed.name):
            whole = self._shape(name)
            if min(whole, default=0) < 0:
                self._allocate_later(name)
                continue
            self._allocate(name, int(np.prod(whole)) * self._dtypes[name].itemsize)
            if name in wanted:  # masks come one photo at a time
                kept = whole[1:] if name == self._named.get("masks") else whole
                self._landing[name] = gpu.pinned(kept, self._dtypes[name])
        self._masks = self._landing.pop(self._named.get("masks", ""), None)

    def submit(self, count: int, score: float) -> None:
        gpu, name, batch = self._device, self.feed.name, max(count, self.feed.fewest)
        with self._explained():
            gpu.open()
            if batch != self._batch:
                self._set_shape(name, (batch, *self.feed.shape))
            self._batch, self._count, self._score = batch, count, score
            gpu.queue_upload(self._addresses[name], self.samples[:batch], self._stream)
            self.samples, self._spare = self._spare, self.samples
            self._enqueue()
            for output, array in self._landed().items():
                gpu.queue_download(array, self._addresses[output], self._stream)

    def collect(self) -> List[Arrays]:
        with self._explained():
            self._device.open()
            self._device.wait(self._stream)
            outputs = {name: array.copy() for name, array in self._landed().items()}
            for name in (name for name in self._wanted if name in self._allocators):
                outputs[name] = np.empty(self._allocators[name].shape, self._dtypes[name])
                if outputs[name].size:
                    self._device.download(outputs[name], self._allocators[name].address)
            photos = by_photo(outputs, self._count, self._batch)
            if self._masks is not None:
                for index, photo in enumerate(photos):
                    photo[self._named["masks"]] = self._masks_of(index, photo, self._masks)
            return photos

    def close(self) -> None:
        if self._open:
            self._open = False
            with suppress(CudaError):  # the driver may have shut down already, as Python exits
                self._device.open()
                self._device.wait(self._stream)
                self.samples = self._spare = np.empty(0)
                self._landing, self._masks = {}, None
                # In this order, as each needs the next.
                del self.context, self._engine, self._runtime
                self._device.release(self._stream)

    def __del__(self) -> None:
        self.close()

    def _landed(self) -> Arrays:
        """The start of each pinned buffer, in the shape of its output at the current batch."""
        shapes = {name: self._shape(name) for name in self._landing}
        return {
            n: self._landing[n].reshape(-1)[: int(np.prod(shape))].reshape(shape)
            for n, shape in shapes.items()
        }

    def _masks_of(self, index: int, photo: Arrays, landing: np.ndarray) -> np.ndarray:
        rows = rows_to_read(photo[self._named["scores"]], photo[self._named["count"]], self._score)
        found = landing[: rows[-1] + 1 if len(rows) else 0]
        address = self._addresses[self._named["masks"]] + index * landing.nbytes
        self._device.queue_download(found, address, self._stream)
        self._device.wait(self._stream)
        return found.copy()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except CudaError as error:
            fix = "If the GPU's memory is full, free some or choose a smaller batch."
            raise EngineryError(f"The GPU cannot be used: {error}.", fix) from error
        except EngineError as error:
            raise EngineryError(f"{error}; TensorRT's log above says why. {self._sides}") from error
