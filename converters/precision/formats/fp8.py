"""FP8 is E4M3 in TensorRT: four bits of exponent and three of mantissa, with no infinity."""

from typing import TYPE_CHECKING

from converters.precision.formats.number_format import NumberFormat

if TYPE_CHECKING:
    from numpy import ndarray

_LARGEST, _SMALLEST_NORMAL, _MANTISSA_BITS = 448, 2**-6, 3


def _spacing(magnitudes: "ndarray") -> "ndarray":
    import numpy as np

    exponents = np.frexp(np.maximum(magnitudes, _SMALLEST_NORMAL))[1]
    return np.ldexp(np.ones_like(magnitudes), exponents - 1 - _MANTISSA_BITS)


def _round(values: "ndarray") -> "ndarray":
    step = _spacing(abs(values))
    return ((values / step).round() * step).clip(-_LARGEST, _LARGEST)


FP8 = NumberFormat(
    name="fp8",
    element_type="FLOAT8E4M3FN",
    opset=19,
    ir_version=9,
    largest=_LARGEST,
    lowest=-_LARGEST,
    per_channel_weights=True,
    forms=("qdq",),
    round=_round,
    spacing=_spacing,
    headroom=2,  # a float format loses no precision by it
    channel_multiple=16,
    head_sizes=tuple(range(32, 257, 16)),
)
