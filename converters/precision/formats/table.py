"""This table lists the precisions that a config can name. The scheduler reads it, so it stays light."""

from typing import TYPE_CHECKING, Literal

from converters.precision.formats.fp8 import FP8
from converters.precision.formats.int8 import INT8

FORMATS = {each.name: each for each in (INT8, FP8)}
PRECISIONS = ("fp32", "fp16", *FORMATS)
PRECISIONS_IN_WORDS = f"{', '.join(PRECISIONS[:-1])} or {PRECISIONS[-1]}"

if TYPE_CHECKING:
    PrecisionName = str
else:
    PrecisionName = Literal[PRECISIONS]
