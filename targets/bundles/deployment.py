"""All that a bundle is derived from."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from converters.graph.files import load_graph
from converters.graph.interface import Interface, Tensor
from converters.precision.structure import upstream
from converters.settings.shapes import Span
from targets.bundles.labels import read_labels
from targets.bundles.servers import deepstream_release
from targets.kit.script import files
from targets.kit.specs import engine_interface
from targets.prepared import Prepared
from targets.settings.bundles import BundleSettings

_SELECTIONS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


@dataclass(frozen=True)
class Deployment:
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
        labels = read_labels(settings.model.labels) if settings.model.labels else ()
        return cls(folder, prepared, interface, settings, labels)

    @property
    def deepstream(self) -> tuple[int, ...]:
        """The major and minor number of the target's DeepStream."""
        return deepstream_release(self.settings.platform)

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
        makers = (value.producer() for value in upstream([self.value_of(output)], lambda node: True))
        return any(node and node.op_type in _SELECTIONS for node in makers)

    def value_of(self, output: Tensor) -> ir.Value:
        graph = load_graph(self.folder / files.MODEL).graph
        return next(value for value in graph.outputs if value.name == output.name)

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
