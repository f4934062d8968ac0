"""These are the choices that a user makes on the command line, beside naming a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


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
