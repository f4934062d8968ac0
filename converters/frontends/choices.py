"""These are the choices that a user makes beside naming a model, and the config that comes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Choices:
    """Each goes into the config that `enginery init` writes. Paths are absolute."""

    targets: Mapping[str, Mapping[str, Any]] = field(default_factory=lambda: {"rtx": {"tensorrt": "rtx"}})
    """The keys of each target, by its name."""
    precisions: tuple[str, ...] = ("fp16",)
    data: Path | None = None
    weights: Path | None = None
    python: str | None = None
    batch: int | Mapping[str, int] | None = None
    size: tuple[int, int] | None = None
    """The picture's height and width."""
    task: str | None = None


class Starter(NamedTuple):
    text: str
    summary: str
    """What the model was read as, in a sentence."""
    guesses: Sequence[str]
    """The keys whose values had to be guessed."""
    lacks_preprocess: bool
    """Whether it takes pictures, and nothing says how they are prepared."""
