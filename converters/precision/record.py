"""A plan is every decision about a model's precision, as one file."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from converters.precision.formats.number_format import Form, NumberFormat
from converters.precision.formats.table import FORMATS, PrecisionName
from converters.records import Record

PLAN_FILE = "plan.json"
FOR_THE_BUDGET = "needed for the accuracy budget"
FOR_THE_AIM = "loses much accuracy for the time that it saves"


class LayerTuning(Record):
    """This says how one layer's constants change. Each tuple has a number a channel, or is empty."""

    input_gains: tuple[float, ...] = ()
    """What its input was multiplied by, and its weights must undo."""
    output_gains: tuple[float, ...] = ()
    input_shift: float = 0
    """What was taken off its input, and its bias must undo."""
    output_shift: float = 0
    bias: tuple[float, ...] = ()
    """Added to the bias, to cancel the mean error of quantization."""
    rounded: bool = False
    """Whether its weights are rounded with error feedback."""


class Rescaling(Record):
    """A tensor becomes its gains times itself, less the shift. Its readers' tuning undoes that."""

    axis: int
    rank: int
    gains: tuple[float, ...]
    shift: float = 0
    pads: tuple[int, ...] = ()
    """The readers' padding, which moves in front of them so that it can hold the shifted zero."""


class Plan(Record):
    """Nodes go by the name of their first output."""

    format: Literal[1] = 1
    precision: PrecisionName
    form: Form | None = None
    """None for FP16."""
    fp16: tuple[str, ...] = ()
    """The nodes that are safe in FP16."""
    fp32: dict[str, str] = Field(default_factory=dict)
    """The nodes that are not, each with the reason."""
    method: str | None = None
    """Where the ranges came from: a method, `cache` for the user's, or `trained` for the model's own Q/DQ."""
    percentile: float = 99.99
    ranges: dict[str, float] = Field(default_factory=dict)
    """By tensor: the magnitude that becomes the format's largest value."""
    in_float: dict[str, str] = Field(default_factory=dict)
    """The layers and joins that are not quantized, each with the reason."""
    raw_pixels: bool = False
    """Whether pictures that the config says nothing of are taken to hold 0..255, and not small values."""
    tuning: dict[str, LayerTuning] = Field(default_factory=dict)
    rescaled: dict[str, Rescaling] = Field(default_factory=dict)
    """By tensor."""

    @property
    def tuned(self) -> bool:
        return bool(self.tuning)

    @property
    def number_format(self) -> NumberFormat:
        """Only a plan with a `form` has one."""
        return FORMATS[self.precision]

    def replace(self, **fields: object) -> "Plan":
        return self.model_copy(update=fields)

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        return cls.read(folder / PLAN_FILE)

    def save(self, folder: Path) -> None:
        self.write(folder / PLAN_FILE)
