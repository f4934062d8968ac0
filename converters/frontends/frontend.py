"""This module defines the interface that each framework implements.

The scheduler recognises a source and lists its files on every run. So a front end's own module needs the
standard library alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from converters.frontends.companions import files_within

if TYPE_CHECKING:
    from converters.depfile.collect import Depfile
    from converters.families.card import ModelCard
    from converters.findings import Findings
    from converters.graph.interface import Input, Tensor
    from converters.settings.source import ExportSettings, Source

StoredSource = Mapping[str, Any]
"""A `Source` as JSON, which is how the scheduler holds it."""


class Companions(NamedTuple):
    """These are the keys of a `Source` that can be told from one of the model's files."""

    path: Path
    weights: Path | None = None
    factory: str | None = None


class Description(NamedTuple):
    """This is what a model says of itself, from which `enginery init` writes a config."""

    inputs: Sequence[Input]
    outputs: Sequence[Tensor]
    states_inputs: bool = True
    """If not, they are guesses. So too for the outputs."""
    states_outputs: bool = True
    normalises: bool = False
    """Whether it takes RGB pixels as they are, as a repaired SSD does."""
    card: ModelCard | None = None


class Frontend:
    """A front end knows the files of one framework, and turns its models into ONNX."""

    name: str
    exporter: str
    """The module with its `describe_source` and `export`, which is imported only when they are needed."""
    suffixes: tuple[str, ...]
    keys: tuple[str, ...]
    """The keys of `source` that it reads, besides those that all front ends do."""
    libraries: tuple[str, ...] = ()
    """The distributions whose versions may change an export."""
    color = "rgb"
    """The order of the channels in which its models are mostly trained."""

    def claims(self, source: StoredSource) -> bool:
        """Whether the source is this framework's, whatever its suffix."""
        return False

    def files_of(self, named: Path) -> list[Path]:
        """The file that the source names, or those in its folder that an export may read."""
        return files_within(named)

    def files_behind(self, named: Path) -> list[Path]:
        """The other files that an export reads because the source names this one."""
        return []

    def companions(self, file: Path) -> Companions:
        """Finds the rest of a model from the one file that a user names."""
        return Companions(file)

    def describe(self, source: Source) -> Description:
        return cast(Description, import_module(self.exporter).describe_source(source))

    def export(self, settings: ExportSettings, out: Path, depfile: Depfile | None) -> Findings:
        """Writes the graph into `out`, and compares it with a run of the original.

        The user's code may run only in a child process that records into `depfile`.
        """
        return cast("Findings", import_module(self.exporter).export(settings, out, depfile))
