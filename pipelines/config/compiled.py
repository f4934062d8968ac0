"""These records are a compiled config. They are plain JSON, so a rerun reads them without the schema."""

from typing import Any, NotRequired, TypedDict


class Slice(TypedDict):
    """A slice is the part of a config that one stage reads."""

    settings: dict[str, Any]
    """The stage's settings class, as JSON."""
    portable: dict[str, Any]
    """The same without paths, for its key."""
    paths: dict[str, str]
    """The paths among the settings, by their key."""
    problem: NotRequired[tuple[str, str] | None]
    """The cause and the fix, if the config shows that the stage must fail."""


class CompiledBuild(TypedDict):
    target: str
    precision: str
    slices: dict[str, int]
    """For each kind of stage, an index into the config's `slices`."""


class CompiledModel(TypedDict):
    timeout: float
    labels: str | list[str] | None
    """A file's path, or the names themselves."""
    builds: list[CompiledBuild]
    where: dict[str, str]
    """The file and line on which each of its paths was typed."""


class CompiledConfig(TypedDict):
    name: str
    scope: str
    targets: list[str]
    models: dict[str, CompiledModel]
    slices: list[Slice]
    thresholds: dict[str, float]
