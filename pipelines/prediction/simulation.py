"""This backend runs a build's simulation in ONNX Runtime."""

from pathlib import Path

import numpy as np

from converters.errors import EngineryError
from converters.evaluate.runtime import CannotRun, Session
from converters.predictor.backend import Backend, batch_shape, by_photo
from converters.predictor.folder import BuildFolder, Feed
from converters.predictor.runner import Arrays
from targets.platform import Platform


class SimulationBackend(Backend):
    ran_on = "simulation"

    def __init__(self, folder: BuildFolder, feed: Feed) -> None:
        feed = feed._replace(batch=feed.fewest)  # a CPU gains nothing from more
        super().__init__(feed, np.zeros(batch_shape(feed), feed.dtype))
        precision, graph = folder.manifest["precision"], _graph(folder)
        self.where = f"the {precision.upper()} simulation in ONNX Runtime"
        self._wanted = folder.wanted
        self._outputs: list[Arrays] = []
        try:
            # The optimiser would take out or change what rounds.
            self._session = Session(
                graph, optimize=precision == "fp32" and not folder.fact("prepare", "int8")
            )
        except CannotRun as error:
            if plugins := folder.fact("prepare", "plugin_ops"):
                cause = (
                    f"The build has no simulation, since only TensorRT has its plugins: {', '.join(plugins)}."
                )
                raise EngineryError(cause, "Run its engine, on the target's machine.") from error
            raise

    def submit(self, count: int, score: float) -> None:
        outputs = self._session.run({self.feed.name: self.samples}, self._wanted)
        self._outputs = by_photo(outputs, count, len(self.samples))

    def collect(self) -> list[Arrays]:
        return self._outputs

    def close(self) -> None:
        self._outputs = []
        self.__dict__.pop("_session", None)


def _graph(folder: BuildFolder) -> Path:
    name = folder.fact("prepare", "simulation")
    if name is None and not _shows_its_precision(folder):
        raise EngineryError(
            f"{folder.path} holds no simulation: an earlier Enginery wrote it, and its model.onnx leaves the "
            "precision or a plugin to TensorRT.",
            "Run `enginery build` again, which adds one.",
        )
    if not (path := folder.path / (name or "model.onnx")).is_file():
        raise EngineryError(f"The simulation's graph {path} is missing.", "Copy the build's whole folder.")
    return path


def _shows_its_precision(folder: BuildFolder) -> bool:
    """For a manifest that names no simulation, whether model.onnx is one."""
    is_typed = Platform.model_validate(folder.setting("prepare", "platform")).strongly_typed
    rounds = (
        is_typed or folder.fact("prepare", "int8") == "qdq" or folder.manifest["precision"] in ("fp32", "fp8")
    )
    return rounds and not folder.fact("prepare", "plugin_ops")
