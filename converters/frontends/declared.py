"""This module has the form in which a child process describes a tensor. It keeps to Python 3.7."""

from __future__ import annotations

from typing import NamedTuple, Sequence


class Declared(NamedTuple):
    """This is an input or an output, as the model states it."""

    name: str
    dtype: str
    shape: Sequence[int | None] | None
    """None stands for an open axis, or for a shape whose rank is not known."""
