"""All that a bundle is derived from."""

from dataclasses import dataclass
from pathlib import Path

from converters.interface import Interface, Tensor
from converters.settings.shapes import Span
from targets.bundles.labels import read_labels
from targets.bundles.servers import deepstream_release
from targets.kit.specs import engine_interface
from targets.prepared import Prepared
from targets.settings.bundles import BundleSettings


@dataclass(frozen=True)
class Subject:
    folder: Path
    """What `prepare_target` wrote."""
    prepared: Prepared
    interface: Interface
    settings: BundleSettings
    labels: tuple[str, ...]

    @classmethod
    def read(cls, folder: Path, settings: BundleSettings) -> "Subject":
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
