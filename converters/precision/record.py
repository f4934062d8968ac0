"""The plan: every decision about a model's precision, as one file."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from converters.records import Record

PLAN_FILE = "plan.json"


class LayerTuning(Record):
    """How one layer's constants change. Each tuple has a number a channel, or is empty."""

    input_gains: tuple[float, ...] = ()
    """What its input was multiplied by, and its weights must undo."""
    output_gains: tuple[float, ...] = ()
    input_shift: float = 0
    """What was taken off its input, and its bias must undo."""
    output_shift: float = 0
    bias: tuple[float, ...] = ()
    """Added to the bias, to cancel the mean error of INT8."""
    rounded: bool = False
    """Whether its weights are put on the INT8 grid with care."""

    def lossless(self) -> "LayerTuning":
        """Only the part that leaves the float graph's results as they were."""
        return self.model_copy(update={"bias": (), "rounded": False})


class Plan(Record):
    """Nodes go by the name of their first output."""

    format: Literal[1] = 1
    precision: Literal["fp16", "int8"]
    form: Literal["cache", "qdq", "nvdla"] | None = None
    fp16: tuple[str, ...] = ()
    """The nodes that are safe in FP16."""
    fp32: dict[str, str] = Field(default_factory=dict)
    """The nodes that are not, each with the reason."""
    method: str | None = None
    """Where the ranges came from: a method, `cache` for the user's, or `trained` for the model's own Q/DQ."""
    percentile: float = 99.99
    ranges: dict[str, float] = Field(default_factory=dict)
    """By tensor: the magnitude that becomes 127."""
    in_float: dict[str, str] = Field(default_factory=dict)
    """The layers and joins that stay out of INT8, each with the reason."""
    raw_pixels: bool = False
    """Whether pictures that the config says nothing of are taken to hold 0..255, and not small values."""
    tuning: dict[str, LayerTuning] = Field(default_factory=dict)

    @property
    def tuned(self) -> bool:
        return bool(self.tuning)

    def save(self, folder: Path) -> None:
        self.write(folder / PLAN_FILE)
