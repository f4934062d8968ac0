"""This module cuts a config into the slice that each step reads, as plain JSON.

The result is remembered, so a run with an unchanged config needs neither the YAML reader nor the schema.
"""

from pathlib import Path
from typing import Any

from converters.errors import EngineryError
from pipelines.config.compiled import CompiledBuild, CompiledConfig, CompiledModel, Slice
from pipelines.config.document import Document, read_document
from pipelines.config.load import validate
from pipelines.config.schema import Config, ModelSettings, TargetSettings
from pipelines.config.slices import BuildConfig, paths_in
from pipelines.stages import STAGES
from pipelines.store.hashing import digest_of
from targets.bundles.servers import require_loadable
from targets.catalogue.lookup import resolve_platform
from targets.platform import Platform
from targets.scheme import scheme_for
from targets.settings.build import BuilderOptions, Transport
from targets.settings.graph import GraphOptions, PlatformChoice


def compile_config(path: Path, tensorrt: str | None, has_rtx: bool) -> CompiledConfig:
    """`tensorrt` and `has_rtx` say what this interpreter could build with."""
    document = read_document(path)
    config = validate(document)
    if not config.models:
        raise EngineryError(f"{document.where(('models',))}: no model is listed.", "Add one under `models:`.")
    compiler = _Compiler(document, config, tensorrt, has_rtx)
    models = {name: compiler.model(name, model) for name, model in config.models.items()}
    return {
        "name": config.name or path.stem,
        # An unnamed project is told from others in a shared store by where it lives.
        "scope": config.name or str(path.parent),
        "targets": list(config.targets),
        "models": models,
        "slices": compiler.slices,
        "thresholds": config.nightly.model_dump(),
    }


class _Compiler:
    def __init__(self, document: Document, config: Config, tensorrt: str | None, has_rtx: bool) -> None:
        self._document = document
        self._config = config
        self._platforms = {name: self._platform(name, target) for name, target in config.targets.items()}
        self._devices = {name: self._device(name, tensorrt, has_rtx) for name in config.targets}
        self._numbers: dict[str, int] = {}
        self.slices: list[Slice] = []

    def _platform(self, name: str, target: TargetSettings) -> Platform:
        try:
            return resolve_platform(PlatformChoice.of(target), self._config.catalogue)
        except EngineryError as error:
            named = [key for key, value in PlatformChoice.of(target) if value and f"'{value}'" in error.cause]
            where = self._document.where(("targets", name, *named[:1]))
            raise EngineryError(f"{where}: {error.cause}", error.fix) from error

    def _device(self, name: str, tensorrt: str | None, has_rtx: bool) -> Slice:
        """An engine is keyed on its target as declared, so that no board is called to plan a run."""
        target, platform = self._config.targets[name], self._platforms[name]
        transport = Transport.of(target).model_dump(mode="json")
        typed = self._document.value.get("targets", {}).get(name, {})  # with `python` not made absolute
        declared = {"target": name, "python": typed.get("python")}
        declared |= {key: transport[key] for key in ("ssh", "docker", "gpu")}
        if target.local is None:
            fits = bool(tensorrt) and not target.board and f"{tensorrt}.".startswith(f"{platform.tensorrt}.")
            elsewhere = target.python or target.ssh or target.docker
            transport["local"] = not elsewhere and (has_rtx if platform.builder == "rtx" else fits)
        settings = {"transport": transport, "builder": platform.builder}
        portable = {"declared": declared, "local": bool(transport["local"])}
        return Slice(settings=settings, portable=portable, paths={})

    def _add(self, piece: Slice) -> int:
        number = self._numbers.setdefault(digest_of(piece), len(self.slices))
        if number == len(self.slices):
            self.slices.append(piece)
        return number

    def model(self, name: str, model: ModelSettings) -> CompiledModel:
        if (given := model.preprocess) and self._feeds_nvinfer(model):
            model = model.model_copy(update={"preprocess": given.for_nvinfer(given.model_fields_set)})
        where: dict[str, str] = {}
        for location, path in paths_in(model.model_dump()):
            where.setdefault(str(path), self._document.where(("models", name, *location)))
        shared: dict[str, int | None] = {}
        builds = [
            self._build(name, model, target, precision, shared)
            for target in dict.fromkeys(model.targets or self._config.targets)
            for precision in self._precisions(model, target)
        ]
        if not builds:
            place = self._document.where(("models", name, "precision"))
            cause = f"{place}: no target builds these precisions."
            raise EngineryError(cause, "Widen the model's `precision`, or a target's.")
        labels = str(model.labels) if isinstance(model.labels, Path) else list(model.labels or ()) or None
        return {"timeout": model.timeout, "labels": labels, "builds": builds, "where": where}

    def _feeds_nvinfer(self, model: ModelSettings) -> bool:
        targets = self._config.targets
        return any("deepstream" in targets[name].bundles for name in model.targets or targets)

    def _precisions(self, model: ModelSettings, target: str) -> list[str]:
        narrowed = self._config.targets[target].precision
        platform = self._platforms[target]
        if not narrowed and platform.builder == "nvdla" and "int8" in model.precision:
            narrowed = platform.precisions  # it takes a table of INT8 ranges, and nothing else
        return [each for each in dict.fromkeys(model.precision) if not narrowed or each in narrowed]

    def _build(
        self, name: str, model: ModelSettings, target_name: str, precision: Any, shared: dict[str, int | None]
    ) -> CompiledBuild:
        """`shared` keeps the slices that are the same for all of the model's builds."""
        target, platform = self._config.targets[target_name], self._platforms[target_name]
        scheme = problem = None
        try:
            require_loadable(target.bundles, platform, BuilderOptions.of(target))
            scheme = scheme_for(platform, GraphOptions.of(target), precision)
        except EngineryError as error:
            problem = (error.cause, error.fix)
        device, nvinfer = self._devices[target_name], self._feeds_nvinfer(model)
        build = BuildConfig(name, model, target, platform, precision, device, scheme, problem, nvinfer)
        numbers: dict[str, int | None] = {}
        for kind, stage in STAGES.items():
            if kind not in shared:
                piece = stage.configure(build)
                (shared if stage.per_model else numbers)[kind] = self._add(piece) if piece else None
        slices = {kind: number for kind in STAGES if (number := (shared | numbers)[kind]) is not None}
        return {"target": target_name, "precision": precision, "slices": slices}
