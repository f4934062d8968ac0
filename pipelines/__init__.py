"""This package has Enginery's Luigi tasks and Python API. Importing it loads no ML library."""

from enginery_command import hidden_package

if _message := hidden_package(__path__[0]):
    raise ImportError(_message)

from typing import TYPE_CHECKING

from converters.errors import EngineryError
from pipelines import launch
from pipelines.api import build, run_nightly, run_release, select
from pipelines.report.outcome import Outcome, Stage
from pipelines.report.report import Report
from pipelines.request import Request
from pipelines.tasks import (
    BuildEngine,
    Calibrate,
    CleanOnnx,
    ExportOnnx,
    Nightly,
    PlanPrecision,
    PrepareTarget,
    Release,
)
from pipelines.version import VERSION as __version__

if TYPE_CHECKING:
    from pipelines.prediction.predictor import Predictor

__all__ = [
    "BuildEngine",
    "Calibrate",
    "CleanOnnx",
    "EngineryError",
    "ExportOnnx",
    "Nightly",
    "Outcome",
    "PlanPrecision",
    "Predictor",
    "PrepareTarget",
    "Release",
    "Report",
    "Request",
    "Stage",
    "__version__",
    "build",
    "run_nightly",
    "run_release",
    "select",
]


def __getattr__(name: str) -> type:
    """The predictor needs NumPy, which a rerun must not wait for."""
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pipelines.prediction.predictor import Predictor

    return Predictor


launch.install()
