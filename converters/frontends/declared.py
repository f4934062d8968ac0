"""This module has what a child process needs to speak of a model's ends. It keeps to Python 3.7."""

from __future__ import annotations

from typing import Iterable, NamedTuple, Sequence

from converters.errors import EngineryError, suggest


class Declared(NamedTuple):
    """This is an input or an output, as the model states it."""

    name: str
    dtype: str
    shape: Sequence[int | None] | None
    """None stands for an open axis, or for a shape whose rank is not known."""


def wrong_output(name: str, own: Iterable[str], every: Iterable[str], kind: str = "tensor") -> EngineryError:
    cause = f"outputs: the model has no {kind} '{name}'. Its own outputs are {', '.join(own)}."
    return EngineryError(cause, suggest(name, dict.fromkeys(every)))
