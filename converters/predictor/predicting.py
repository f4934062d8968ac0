"""A predictor gives what a build finds in photos."""

import itertools
import os
import threading
from pathlib import Path
from typing import Any, Iterable, Iterator, List, Optional, Sequence, Tuple

import numpy as np

from converters.errors import EngineryError

from .backend import Backend
from .decoding import decode
from .folder import BuildFolder, Engine, Feed
from .photos import read_photo
from .prediction import Prediction
from .preprocessing import Photo, Placement, as_image
from .runner import Arrays
from .streaming import EngineBackend


class _Batch:
    """A batch has been submitted. Its outputs are there once it has been collected."""

    def __init__(self, staged: List[Tuple[Optional[str], Placement]], score: float) -> None:
        self.staged, self.score = staged, score
        self.outputs: Optional[List[Arrays]] = None


class Predictor:
    """This runs the engine of a build's folder on photos. Threads may share it, and then take turns.

    `score` leaves out weaker objects. `batch`, and `size` as a height and a width, must be sizes that the
    build takes. `engine` names another file than the folder's, and `plugins` further libraries.
    """

    def __init__(
        self,
        folder: Any,
        score: float = 0.0,
        batch: Optional[int] = None,
        size: Optional[Sequence[int]] = None,
        engine: Any = None,
        plugins: Sequence[str] = (),
        white_level: Optional[float] = None,
    ) -> None:
        if not 0 <= score <= 1:
            raise EngineryError(f"A score is from 0 to 1, not {score}.", "Give a share, such as 0.25.")
        self.folder, self.score = BuildFolder(folder), score
        self.labels = self.folder.labels
        feed = self.folder.feed(batch, size)
        self._white = white_level or feed.preprocessing.white_level
        self._lock = threading.Lock()
        self._running: Optional[_Batch] = None
        self._closed = False
        self._backend = self._open(feed, engine, plugins)
        self.ran_on, self.where = self._backend.ran_on, self._backend.where

    def __call__(self, pictures: Any) -> Any:
        """A prediction for a path, a Pillow image or an RGB array, or a list for a list of them."""
        if isinstance(pictures, (list, tuple)) or (isinstance(pictures, np.ndarray) and pictures.ndim == 4):
            return list(self.stream(pictures))
        return next(self.stream([pictures]))

    def stream(self, pictures: Iterable[Any]) -> Iterator[Prediction]:
        """In the pictures' order. One batch runs while the next is read and the last is decoded."""
        waiting, earlier = iter(pictures), None
        while True:
            batch = self._start(
                [self._taken(each) for each in itertools.islice(waiting, self._backend.feed.batch)]
            )
            if earlier:
                yield from self._finish(earlier)
            if not batch:
                return
            earlier = batch

    def read(self, picture: Any) -> Photo:
        """The picture as predictions mean it: upright, in RGB of 8 bits."""
        return read_photo(picture, self._white)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._backend.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _open(self, feed: Feed, engine: Any, plugins: Sequence[str]) -> Backend:
        return EngineBackend(self.folder, feed, self._engine_file(engine), plugins)

    def _engine_file(self, named: Any) -> Engine:
        if named is not None and not Path(named).is_file():
            raise EngineryError(f"There is no engine at {named}.", "Correct the path.")
        return self.folder.engine() if named is None else Engine(Path(named))

    def _taken(self, picture: Any) -> Tuple[Optional[str], Photo]:
        photo = self.read(picture)
        if self._backend.feed.channels == 1:
            photo = as_image(photo).convert("L")
        elif photo is picture and self._backend.feed.batch > 1:
            photo = photo.copy()  # a camera's loop may fill the same array again before the batch is full
        return os.fspath(picture) if isinstance(picture, (str, os.PathLike)) else None, photo

    def _start(self, photos: List[Tuple[Optional[str], Photo]]) -> Optional[_Batch]:
        if not photos:
            return None
        with self._lock:
            self._require_open()
            staged = [(path, self._backend.stage(index, photo)) for index, (path, photo) in enumerate(photos)]
            self._collect()
            self._backend.submit(len(staged), self.score)
            self._running = _Batch(staged, self.score)
            return self._running

    def _finish(self, batch: _Batch) -> Iterator[Prediction]:
        with self._lock:
            if batch is self._running:
                self._require_open()
                self._collect()
        if batch.outputs is None:
            raise EngineryError("The model failed to run on this batch, in another call of the predictor.")
        for (path, placement), outputs in zip(batch.staged, batch.outputs):
            prediction = decode(
                outputs, self.folder.meanings, placement, self.labels, batch.score, empty_masks=False
            )
            prediction.path = path
            yield prediction

    def _collect(self) -> None:
        batch, self._running = self._running, None
        if batch:
            batch.outputs = self._backend.collect()

    def _require_open(self) -> None:
        if self._closed:
            raise EngineryError("This predictor has been closed.", "Make a new one.")
