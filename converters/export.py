"""This is the export stage: any supported model as ONNX, with proof that it computes what its source does."""

from pathlib import Path

from converters.depfile.collect import Depfile
from converters.errors import EngineryError
from converters.families.table import FAMILIES
from converters.findings import Findings
from converters.frontends.frontend import Frontend
from converters.frontends.sources import FRONTENDS, frontend_of, home_folder, runs_user_code
from converters.settings.source import ExportSettings, Source


def export_model(settings: ExportSettings, out: Path) -> Findings:
    """Writes exported.onnx and exported.json into `out`."""
    source = settings.source.model_dump(mode="json")
    frontend = frontend_of(source)
    _refuse_foreign_keys(settings.source, frontend)
    depfile = Depfile(home_folder(source), source["args"]) if runs_user_code(source) else None
    findings = frontend.export(settings, out, depfile)
    findings.facts = {"framework": frontend.name} | findings.facts
    if depfile:
        findings.measurements["depfile"] = depfile.entries
    return findings


def _refuse_foreign_keys(source: Source, frontend: Frontend) -> None:
    """A key that nothing reads would let its author believe in a setting that has no effect."""
    every = [key for each in (*FRONTENDS.values(), *FAMILIES) for key in each.keys]
    for key in (key for key in every if key not in frontend.keys):
        if getattr(source, key) != Source.model_fields[key].get_default(call_default_factory=True):
            raise EngineryError(
                f"source.{key} does not apply to this model, whose framework is {frontend.name}.",
                "Remove the key, or correct source.framework.",
            )
