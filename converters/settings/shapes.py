"""These settings give the sizes that a model's inputs take."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from converters.settings.base import Choice, Many, Settings

MAX_BATCH = 65_536
MAX_INPUT_VALUES = 1 << 28
"""In all the inputs of the largest batch: 1 GiB of float32."""


class Span(Settings):
    """The sizes of one axis. One number stands for all three."""

    min: PositiveInt = 1
    """The smallest size that the engine accepts."""
    opt: PositiveInt = 1
    """The size that the engine is tuned for. Default: `max`."""
    max: PositiveInt = 1
    """The largest size that the engine accepts."""

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, value: Any) -> Any:
        if isinstance(value, int | str):
            return dict.fromkeys(("min", "opt", "max"), value)
        if isinstance(value, dict):
            largest = value.get("max", value.get("opt", value.get("min", 1)))
            return {"opt": largest, "max": largest} | value
        return value

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.min <= self.opt <= self.max:
            raise ValueError(f"min ≤ opt ≤ max must hold, but they are {self.min}, {self.opt} and {self.max}")
        return self


AxisName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class InputSettings(Settings):
    """One input, where the model doesn't say enough itself."""

    shape: Many[PositiveInt | AxisName] | None = None
    """The input's shape, without the batch. A name in it is a dynamic axis, whose sizes go under `axes`."""
    dtype: Choice[Literal["float32", "float16", "float64", "int32", "int64", "uint8", "bool"]] | None = None
    """The element type. Default: the model's own, or float32."""
    layout: Choice[Literal["nchw", "nhwc"]] | None = None
    """The layout that the engine takes. `nchw` gives an NHWC model an NCHW input."""
    range: tuple[float, float] | None = None
    """The checks generate inputs between these two values. Set it for inputs such as token ids."""


def size_problem(shapes: Mapping[str, Sequence[int | str]], axes: Mapping[str, Span]) -> str | None:
    """Why inputs of these whole shapes are too large. `axes` has the batch too."""
    largest = {
        name: [axes.get(dim, Span()).max if isinstance(dim, str) else dim for dim in shape]
        for name, shape in shapes.items()
    }
    if (batch := axes.get("batch", Span()).max) > MAX_BATCH:
        return f"batch is {batch:,}, and the limit is {MAX_BATCH:,}"
    for sizes in filter(None, largest.values()):
        sizes[0] = max(sizes[0], batch)  # cleanup frees a batch that the model has built in
    values = sum(map(math.prod, largest.values()))
    if values <= MAX_INPUT_VALUES:
        return None
    name = max(largest, key=lambda name: math.prod(largest[name]))
    varying = " and ".join(dict.fromkeys(f"axes.{dim}" for dim in shapes[name][1:] if isinstance(dim, str)))
    keys = f", at the max of {varying}," if varying else ""
    return (
        f"inputs.{name}.shape {largest[name][1:]}{keys} times a batch of {largest[name][0]} brings "
        f"the inputs to {values:,} values, and the limit is {MAX_INPUT_VALUES:,}"
    )
