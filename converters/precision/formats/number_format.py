"""This module defines what a number format is. Like every format's file, it imports no NumPy at the top."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from numpy import ndarray

Form = Literal["cache", "qdq", "nvdla"]
"""How scales reach a builder: in a calibration cache, as Q/DQ nodes, or in NVDLA's table."""

PER_CHANNEL_OPSET = 13


@dataclass(frozen=True)
class NumberFormat:
    """A tensor in a number format is a scale times the format's values. TensorRT's zero point is always 0."""

    name: str
    """Its `precision` in a config."""
    element_type: str
    """ONNX's name for the type of its values and of its zero point."""
    opset: int
    """The first opset whose Q/DQ nodes take that type."""
    ir_version: int
    """The first version of ONNX's file format that has it."""
    largest: int
    """The value to which a tensor's range is scaled."""
    lowest: int
    """The value at which QuantizeLinear cuts off negative numbers."""
    per_channel_weights: bool
    """Whether weights have a scale for each output channel, or one for all."""
    forms: tuple[Form, ...]
    round: "Callable[[ndarray], ndarray]"
    """Gives the nearest values of the format, clipped at `largest` on both sides."""
    spacing: "Callable[[ndarray], ndarray] | None" = None
    """Gives the gap between the format's values at each magnitude. None where they are the integers."""
    headroom: float = 1
    """How many times the largest magnitude a range is, where nothing is to be clipped."""
    channel_multiple: int = 1
    """A convolution takes the format only if both its channel counts pad alike to a multiple of this."""
    head_sizes: tuple[int, ...] = ()
    most_tokens: int | None = None
    """TensorRT fuses attention in the format for these head sizes, and up to this many keys."""

    @property
    def title(self) -> str:
        return self.name.upper()

    @property
    def is_integer(self) -> bool:
        return self.spacing is None

    @property
    def lowest_opset(self) -> int:
        """The first opset in which a graph with quantized weights can be written."""
        return max(self.opset, PER_CHANNEL_OPSET) if self.per_channel_weights else self.opset
