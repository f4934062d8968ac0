"""Enginery's own predictor adds the simulation, the target's machine, and more kinds of picture file."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from converters.data.decoding import read_deep, read_plain
from converters.data.entry import Entry
from converters.errors import EngineryError
from converters.predictor import predicting
from converters.predictor.backend import Backend
from converters.predictor.folder import Feed
from converters.predictor.photos import settled_white
from converters.predictor.preprocessing import Photo

if TYPE_CHECKING:
    from targets.settings.build import Transport


class Predictor(predicting.Predictor):
    """This runs a build's engine where it can. Otherwise it runs the simulation, and says so and why.

    `on` allows only one of the two. With a `transport`, the engine runs where that leads.
    """

    def __init__(
        self,
        folder: str | os.PathLike,
        *,
        on: Literal["engine", "simulation"] | None = None,
        transport: "Transport | None" = None,
        **options: Any,
    ) -> None:
        if on not in (None, "engine", "simulation"):
            raise EngineryError(f"A predictor cannot run on {on!r}.", "Choose 'engine' or 'simulation'.")
        self._on, self._transport = on, transport
        super().__init__(folder, **options)

    def read(self, picture: Any) -> Photo:
        """A file is read as calibration reads it."""
        if not isinstance(picture, str | os.PathLike) or not os.path.isfile(picture):
            return super().read(picture)
        entry = Entry(Path(picture), os.fspath(picture))
        if not (deep := read_deep(entry)):
            return read_plain(entry, "RGB")
        white = settled_white(deep.values, deep.white or self._white, f"The image '{entry.name}'")
        return deep.eight_bit(white).convert("RGB")

    def _open(self, feed: Feed, engine: Any, plugins: Sequence[str]) -> Backend:
        if self._on == "simulation":
            return self._simulation(feed)
        try:
            return self._engine(feed, engine, plugins)
        except EngineryError as error:
            if self._on == "engine" or engine is not None:
                raise
            no_engine = error
        try:
            simulation = self._simulation(feed)
        except EngineryError as error:
            raise EngineryError(f"{no_engine.cause}\n{error.cause}", error.fix) from error
        print(f"This is {simulation.where}, not the engine. {no_engine.cause}", file=sys.stderr)
        return simulation

    def _engine(self, feed: Feed, engine: Any, plugins: Sequence[str]) -> Backend:
        if not self._transport:
            return super()._open(feed, engine, plugins)
        from pipelines.prediction.elsewhere import ElsewhereBackend

        return ElsewhereBackend(self.folder, feed, self._engine_file(engine), list(plugins), self._transport)

    def _simulation(self, feed: Feed) -> Backend:
        from pipelines.prediction.simulation import SimulationBackend

        return SimulationBackend(self.folder, feed)
