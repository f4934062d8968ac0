"""Cuts a config into the slice that each step reads, as plain JSON.

The result is remembered, so a run with an unchanged config needs neither the YAML reader nor the schema.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from converters.errors import EngineryError
from converters.settings.base import Settings
from converters.settings.cleanup import CleanSettings
from converters.settings.precision import CalibrateSettings, Calibration, PlanSettings, Sampling, Scheme
from converters.settings.source import ExportSettings
from pipelines.config.document import Document, Location, read_document
from pipelines.config.load import validate
from pipelines.config.schema import Config, ModelSettings, TargetSettings
from pipelines.store.hashing import digest_of
from targets.bundles.servers import as_nvinfer_pads, require_loadable
from targets.catalogue.lookup import resolve_platform
from targets.platform import Platform
from targets.scheme import scheme_for
from targets.settings.build import BuilderOptions, KitSettings, Transport
from targets.settings.bundles import BundleOptions, BundleSettings, ModelBundleOptions
from targets.settings.graph import GraphOptions, PlatformChoice, PrepareSettings

Slice = dict[str, Any]
"""`settings` for the stage, the same as `portable` for its key, and the `paths` among them by setting."""


def compile_config(path: Path, tensorrt: str | None, has_rtx: bool) -> dict[str, Any]:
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
        "where": compiler.where,
        "thresholds": config.nightly.model_dump(),
    }


class _Compiler:
    def __init__(self, document: Document, config: Config, tensorrt: str | None, has_rtx: bool) -> None:
        self._document = document
        self._config = config
        self._platforms = {name: self._platform(name, target) for name, target in config.targets.items()}
        self._devices = {
            name: _device(name, target, self._platforms[name], document, tensorrt, has_rtx)
            for name, target in config.targets.items()
        }
        self._numbers: dict[str, int] = {}
        self.slices: list[Slice] = []
        self.where: dict[str, dict[str, str]] = {}
        """For each model, the line on which each of its paths was typed."""

    def _platform(self, name: str, target: TargetSettings) -> Platform:
        try:
            return resolve_platform(PlatformChoice.of(target), self._config.catalogue)
        except EngineryError as error:
            key = next(
                (k for k, value in PlatformChoice.of(target) if value and f"'{value}'" in error.cause), None
            )
            where = self._document.where(("targets", name, key) if key else ("targets", name))
            raise EngineryError(f"{where}: {error.cause}", error.fix) from error

    def _add(self, piece: Slice) -> int:
        number = self._numbers.setdefault(digest_of(piece), len(self.slices))
        if number == len(self.slices):
            self.slices.append(piece)
        return number

    def model(self, name: str, model: ModelSettings) -> dict[str, Any]:
        targets = [self._config.targets[target] for target in model.targets or self._config.targets]
        if any("deepstream" in target.bundles for target in targets):
            model = model.model_copy(update={"preprocess": as_nvinfer_pads(model.preprocess)})
        where = self.where[name] = {}
        for location, path in _paths(model.model_dump()):
            where.setdefault(str(path), self._document.where(("models", name, *location)))
        export = _slice(ExportSettings.of(model))
        export["portable"]["source"]["python"] = bool(model.source.python)  # its packages are in the key
        slices = {"export": export, "clean": _slice(CleanSettings.of(model))}
        if model.calibration.data:
            sampling = Sampling.of(model.calibration)
            hold_out = not model.validation or model.validation.data == model.calibration.data
            slices["calibrate"] = _slice(CalibrateSettings(calibration=sampling, hold_out=hold_out))
        builds = [
            self._build(name, model, target, precision)
            for target in dict.fromkeys(model.targets or self._config.targets)
            for precision in self._precisions(model, target)
        ]
        if not builds:
            cause = (
                f"{self._document.where(('models', name, 'precision'))}: no target builds these precisions."
            )
            raise EngineryError(cause, "Widen the model's `precision`, or a target's.")
        numbers = {kind: self._add(piece) for kind, piece in slices.items()}
        return {"slices": numbers, "timeout": model.timeout, "builds": builds}

    def _precisions(self, model: ModelSettings, target: str) -> list[str]:
        narrowed = self._config.targets[target].precision
        platform = self._platforms[target]
        if not narrowed and platform.builder == "nvdla" and "int8" in model.precision:
            narrowed = platform.precisions  # it takes a table of INT8 ranges, and nothing else
        return [
            precision
            for precision in dict.fromkeys(model.precision)
            if precision in (narrowed or model.precision)
        ]

    def _build(self, name: str, model: ModelSettings, target_name: str, precision: Any) -> dict[str, Any]:
        target, platform = self._config.targets[target_name], self._platforms[target_name]
        options, builder = GraphOptions.of(target), BuilderOptions.of(target)
        slices: dict[str, Slice] = {}
        scheme = problem = None
        try:
            require_loadable(target.bundles, platform, builder)
            scheme = scheme_for(platform, options, precision)
        except EngineryError as error:
            problem = [error.cause, error.fix]
        if scheme:
            slices["plan"] = _slice(PlanSettings.of(model), scheme=scheme.model_dump())
        elif not problem and (checks := _fp32_checks(model)):
            slices["plan"] = _slice(checks, scheme=Scheme(precision="fp32").model_dump())
        data = model.calibration.data
        slices["prepare"] = _slice(
            PrepareSettings(
                platform=platform,
                options=options,
                precision=precision,
                plugin_ops=model.plugin_ops,
                data=data if precision == "int8" else None,
                deepstream="deepstream" in target.bundles,
            )
        )
        if platform.builder != "nvdla":
            # An FP32 build doesn't depend on calibration, so its device check doesn't borrow those images.
            samples = model.validation.data if model.validation else data if scheme else None
            slices["kit"] = _slice(
                KitSettings(platform=platform, builder=builder, accuracy=model.accuracy, data=samples)
            )
            slices["engine"] = slices["check"] = self._devices[target_name]
            if target.bundles:
                sides: dict[str, Any] = {
                    "target": BundleOptions.of(target),
                    "model": ModelBundleOptions.of(model),
                }
                bundle = BundleSettings(name=name, platform=platform, builder=builder, **sides)
                slices["preflight"] = slices["bundle"] = _slice(bundle)
        numbers = {kind: self._add(piece) for kind, piece in slices.items()}
        return {"target": target_name, "precision": precision, "slices": numbers, "problem": problem}


def _fp32_checks(model: ModelSettings) -> PlanSettings | None:
    """What FP32 is measured on, if there is anything to hold it to.

    Calibration data stands in for validation data only for a limit, or in a form that can hold labels.
    """
    data = None if model.validation else model.calibration.data
    if not (model.validation or model.accuracy.asked or (data and data.suffix.lower() not in ("", ".npy"))):
        return None
    calibration = Calibration.model_construct(data=data)
    return PlanSettings(calibration=calibration, validation=model.validation, accuracy=model.accuracy)


def _device(
    name: str,
    target: TargetSettings,
    platform: Platform,
    document: Document,
    tensorrt: str | None,
    has_rtx: bool,
) -> Slice:
    """An engine is keyed on its target as declared: nobody calls a board to learn whether it is up
    to date.
    """
    transport = Transport.of(target).model_dump(mode="json")
    typed = document.value.get("targets", {}).get(name, {})  # `python` as written, not made absolute
    declared = {"target": name, "python": typed.get("python")} | {
        key: transport[key] for key in ("ssh", "docker", "gpu")
    }
    if target.local is None:
        installed = bool(tensorrt) and not target.board and f"{tensorrt}.".startswith(f"{platform.tensorrt}.")
        elsewhere = target.python or target.ssh or target.docker
        transport["local"] = not elsewhere and (has_rtx if platform.builder == "rtx" else installed)
    settings = {"transport": transport, "builder": platform.builder}
    return {
        "settings": settings,
        "portable": {"declared": declared, "local": bool(transport["local"])},
        "paths": {},
    }


def _slice(settings: Settings, **more: Any) -> Slice:
    paths = dict(_paths(settings.model_dump()))
    portable = settings.model_dump(mode="json") | more
    for *parents, last in paths:
        holder: Any = portable
        for part in parents:
            holder = holder[part]
        holder[last] = "(see inputs)"
    return {
        "settings": settings.model_dump(mode="json") | more,
        "portable": portable,
        "paths": {".".join(map(str, location)): str(path) for location, path in paths.items()},
    }


def _paths(value: Any, location: Location = ()) -> Iterator[tuple[Location, Path]]:
    if isinstance(value, Path):
        yield location, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths(item, (*location, key))
