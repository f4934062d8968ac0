"""Writes the bundles that a target asks for. A new kind of bundle is one module, and one row here."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from converters.findings import Findings
from targets.bundles.deepstream.bundle import plan_deepstream
from targets.bundles.deployment import Deployment
from targets.bundles.servers import require_loadable
from targets.bundles.triton import plan_triton
from targets.settings.bundles import BundleSettings


class Bundle(Protocol):
    """Planning one makes every decision and raises every refusal; it needs no engine."""

    @property
    def warnings(self) -> list[str]: ...

    def write(self, engine: Path | None, out: Path) -> None: ...


_PLANNERS: dict[str, Callable[[Deployment], Bundle]] = {"deepstream": plan_deepstream, "triton": plan_triton}


def check_bundles(prepared: Path, settings: BundleSettings) -> None:
    """Raises what `write_bundles` would, before an engine is built in vain."""
    _plan(prepared, settings)


def write_bundles(prepared: Path, engine: Path | None, settings: BundleSettings, out: Path) -> Findings:
    """Without an engine, as for a kit that is yet to be run, the bundles lack only that file."""
    findings = Findings()
    for name, bundle in _plan(prepared, settings).items():
        bundle.write(engine, out / name)
        findings.warnings += [warning for warning in bundle.warnings if warning not in findings.warnings]
    return findings


def _plan(prepared: Path, settings: BundleSettings) -> dict[str, Bundle]:
    if not settings.target.bundles:
        return {}
    require_loadable(settings.target.bundles, settings.platform, settings.builder)
    deployment = Deployment.read(prepared, settings)
    return {name: _PLANNERS[name](deployment) for name in sorted(settings.target.bundles)}
