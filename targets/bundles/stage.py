"""This stage writes the bundles that a target asks for."""

import shutil
from pathlib import Path
from pkgutil import resolve_name

from converters.findings import Findings
from targets.bundles.deployment import Bundle, Deployment
from targets.bundles.servers import SERVERS, require_loadable
from targets.settings.bundles import BundleSettings


def check_bundles(prepared: Path, settings: BundleSettings) -> None:
    """Raises what `write_bundles` would, before an engine is built in vain."""
    _plan(prepared, settings)


def write_bundles(prepared: Path, engine: Path | None, settings: BundleSettings, out: Path) -> Findings:
    """Without an engine, as for a kit that is yet to be run, the bundles lack only that file."""
    findings = Findings()
    for name, bundle in _plan(prepared, settings).items():
        for path, content in {**bundle.files, bundle.engine: engine}.items():
            (file := out / name / path).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                file.write_bytes(content)
            elif content:
                with content.open("rb") as source, file.open("wb") as copy:
                    copy.write(bundle.header if path == bundle.engine else b"")
                    shutil.copyfileobj(source, copy)
        findings.warnings += [warning for warning in bundle.warnings if warning not in findings.warnings]
    return findings


def _plan(prepared: Path, settings: BundleSettings) -> dict[str, Bundle]:
    if not settings.target.bundles:
        return {}
    require_loadable(settings.target.bundles, settings.platform, settings.builder)
    deployment = Deployment.read(prepared, settings)
    return {name: resolve_name(SERVERS[name].planner)(deployment) for name in sorted(settings.target.bundles)}
