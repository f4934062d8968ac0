"""This module has one build's part of a config, from which each stage cuts the slice that it reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from converters.settings.base import Settings
from converters.settings.precision import Scheme
from pipelines.config.compiled import Slice
from pipelines.config.document import Location
from pipelines.config.schema import ModelSettings, TargetSettings
from targets.platform import Platform
from targets.settings.build import BuilderOptions
from targets.settings.bundles import BundleOptions, BundleSettings, ModelBundleOptions


@dataclass(frozen=True)
class BuildConfig:
    name: str
    model: ModelSettings
    target: TargetSettings
    platform: Platform
    precision: Any
    device: Slice
    """How the target's machine is reached."""
    scheme: Scheme | None
    """How the target computes in this precision. FP32 has none."""
    problem: tuple[str, str] | None
    """The cause and the fix, if the target cannot do what the config asks."""
    feeds_nvinfer: bool
    """Whether any of the model's targets has a DeepStream bundle."""

    @property
    def has_engine(self) -> bool:
        return self.platform.builder != "nvdla"

    @staticmethod
    def slice(settings: Settings, **more: Any) -> Slice:
        paths = dict(paths_in(settings.model_dump()))
        portable = settings.model_dump(mode="json") | more
        for *parents, last in paths:
            holder: Any = portable
            for part in parents:
                holder = holder[part]
            holder[last] = "(see inputs)"
        named = {".".join(map(str, location)): str(path) for location, path in paths.items()}
        return Slice(settings=settings.model_dump(mode="json") | more, portable=portable, paths=named)

    def bundles(self) -> Slice | None:
        if not (self.has_engine and self.target.bundles):
            return None
        settings = BundleSettings(
            name=self.name,
            platform=self.platform,
            builder=BuilderOptions.of(self.target),
            target=BundleOptions.of(self.target),
            model=ModelBundleOptions.of(self.model),
        )
        return self.slice(settings)


def paths_in(value: Any, location: Location = ()) -> Iterator[tuple[Location, Path]]:
    if isinstance(value, Path):
        yield location, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths_in(item, (*location, key))
