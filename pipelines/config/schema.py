"""This module is the config's schema. It joins the settings that are defined beside each stage."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, field_validator, model_validator

from converters.settings.base import Many, Seconds, Settings
from converters.settings.cleanup import CleanSettings
from converters.settings.precision import PlanSettings, Precision
from converters.settings.shapes import size_problem
from converters.settings.source import ExportSettings
from pipelines.config.names import NAME, NAME_RULE, RESERVED
from targets.settings.build import BuilderOptions, Transport
from targets.settings.bundles import BundleOptions, ModelBundleOptions
from targets.settings.catalogue import CatalogueAdditions
from targets.settings.graph import GraphOptions, PlatformChoice

FORMAT = 1


def _safe(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise ValueError(f"this name becomes a folder, so {NAME_RULE}")
    if name.lower() in RESERVED:
        raise ValueError("Enginery's own files in out/ have this name; choose another")
    return name


Name = Annotated[str, AfterValidator(_safe)]


class ModelSettings(ModelBundleOptions, PlanSettings, CleanSettings, ExportSettings):
    """One trained model, and what to build from it."""

    precision: Many[Precision] = Field(("fp32",), min_length=1)
    """The precisions to build."""
    targets: Many[str] | None = Field(None, min_length=1)
    """The targets to build for. Default: all."""
    timeout: Seconds = 4 * 3600
    """How long one stage before the build may take."""

    @model_validator(mode="after")
    def _inputs_within_the_limit(self) -> Self:
        """The export checks the sizes that only the model's file states."""
        shapes = {name: ("batch", *given.shape) for name, given in self.inputs.items() if given.shape}
        if problem := size_problem(shapes, self.axes | {"batch": self.batch}):
            raise ValueError(f"{problem}. Give a smaller shape or batch")
        return self


class TargetSettings(BundleOptions, BuilderOptions, Transport, GraphOptions, PlatformChoice):
    """A board or GPU, its TensorRT, and the way to reach it."""

    precision: Many[Precision] | None = Field(None, min_length=1)
    """Builds only these of each model's precisions."""


class Thresholds(Settings):
    """How much worse than its accepted figures a build may get before `enginery nightly` fails."""

    accuracy_drop: NonNegativeFloat = 0.01
    """How far top-1, mAP, mIoU, agreement or matched detections may fall, as a share of 1."""
    sqnr_drop: NonNegativeFloat = 3.0
    """How far the signal-to-noise ratio may fall, in decibels."""
    latency_increase: NonNegativeFloat = 0.15
    """How much the median latency may grow, as a share of the accepted one."""
    size_increase: NonNegativeFloat = 0.1
    """How much the engine file may grow, as a share of the accepted size."""


class Config(Settings):
    """An Enginery config. Paths are relative to its file."""

    format: int = Field(FORMAT, ge=1)
    """The version of the config format."""
    name: Name | None = None
    """The project: it names releases and keeps nightly histories apart. Default: the file's name."""
    models: dict[Name, ModelSettings] = Field(default_factory=dict)
    """The models, by name."""
    targets: dict[Name, TargetSettings] = Field(
        {"desktop": {"tensorrt": "rtx"}}, validate_default=True, min_length=1
    )
    """The targets, by name."""
    catalogue: CatalogueAdditions = CatalogueAdditions()
    """Your own boards and releases."""
    nightly: Thresholds = Thresholds()
    """What `enginery nightly` counts as a regression."""

    @model_validator(mode="before")
    @classmethod
    def _without_anchors(cls, value: Any) -> Any:
        """A top-level key that starts with `x-` only holds YAML anchors."""
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if not key.startswith("x-")}
        return value

    @field_validator("format")
    @classmethod
    def _readable(cls, value: int) -> int:
        if value > FORMAT:
            raise ValueError(f"this Enginery reads configs up to format {FORMAT}; upgrade it")
        return value

    @field_validator("models", "targets")
    @classmethod
    def _distinct_folders(cls, named: dict[str, Any]) -> dict[str, Any]:
        seen: dict[str, str] = {}
        for name in named:
            if (first := seen.setdefault(name.lower(), name)) != name:
                raise ValueError(f"'{first}' and '{name}' are one folder on many disks; rename one")
        return named
