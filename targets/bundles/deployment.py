"""This module holds what a bundle is planned from, and what its planner gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from converters.graph.files import load_graph
from converters.graph.interface import Interface, Tensor
from converters.graph.operators import DATA_DEPENDENT, op
from converters.graph.structure import ancestors
from converters.heads.raw import Head
from converters.heads.table import head_of
from converters.settings.shapes import Span
from targets.bundles.labels import read_labels
from targets.kit.script import files
from targets.kit.specs import engine_interface
from targets.prepared import Prepared
from targets.settings.bundles import BundleSettings, DeepStream


@dataclass(frozen=True)
class Bundle:
    """A bundle is a server's folder. Planning it needs no engine, and raises every refusal."""

    files: Mapping[str, bytes | Path]
    """By its path in the folder, each file's content or the file to copy."""
    engine: str
    """The engine's path in the folder."""
    warnings: list[str]
    header: bytes = b""
    """What the server expects in front of the engine, in the same file."""


@dataclass(frozen=True)
class Deployment:
    """A deployment is a prepared graph with its settings and labels: all that a bundle is derived from."""

    folder: Path
    """What `prepare_target` wrote."""
    prepared: Prepared
    interface: Interface
    settings: BundleSettings
    labels: tuple[str, ...]

    @classmethod
    def read(cls, folder: Path, settings: BundleSettings) -> "Deployment":
        prepared = Prepared.read(folder / "prepared.json")
        interface = engine_interface(folder)
        labels = read_labels(settings.model.labels or (interface.card.labels if interface.card else ()))
        return cls(folder, prepared, interface, settings, labels)

    @property
    def head(self) -> Head:
        return head_of(self.interface.output_names, self.prepared.nms)

    @property
    def deepstream(self) -> tuple[int, ...]:
        """The major and minor number of the target's DeepStream."""
        return self.settings.platform.deepstream_release

    @property
    def nvinfer(self) -> DeepStream:
        return self.settings.model.deepstream

    def span(self, dim: int | str) -> Span | None:
        """The sizes that an axis can take, or None if only a run can tell."""
        if isinstance(dim, str):
            return self.interface.axes.get(dim)
        return Span.model_validate(dim) if dim else None

    def is_sized_by_data(self, output: Tensor) -> bool:
        """Whether the inputs' shapes leave its size open."""
        if all(isinstance(dim, int) or dim in self.interface.axes for dim in output.shape):
            return False
        if not any(isinstance(dim, str) for spec in self.interface.inputs for dim in spec.shape[1:]):
            return True
        return any(op(each.producer()) in DATA_DEPENDENT for each in ancestors([self.values[output.name]]))

    @cached_property
    def values(self) -> dict[str | None, ir.Value]:
        """The graph's outputs, by name. The graph is loaded only for a bundle that asks."""
        return {value.name: value for value in load_graph(self.folder / files.MODEL).graph.outputs}

    @property
    def has_loop(self) -> bool:
        return any(op(each.producer()) == "Loop" for each in ancestors(list(self.values.values())))

    def unused_labels(self) -> list[str]:
        """A warning, if the model looks like a classifier but for the number of its labels."""
        first, *others = self.interface.outputs
        sizes = [dim for dim in first.shape[1:] if dim != 1]
        if not self.labels or others or len(sizes) != 1 or self.is_class_vector(first):
            return []
        return [
            f"'labels' has {len(self.labels)} names, but '{first.name}' has {sizes[0]} values, "
            "so the bundle doesn't name the classes. Give one name a line for every class."
        ]

    def is_class_vector(self, tensor: Tensor) -> bool:
        """Whether it holds one value for each label, and nothing more, for each sample."""
        return bool(self.labels) and [dim for dim in tensor.shape[1:] if dim != 1] == [len(self.labels)]
