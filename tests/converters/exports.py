"""Runs the export stage from a few keys of a model's config."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from converters.evaluate.runtime import Session
from converters.export import export_model
from converters.findings import Findings
from converters.graph.interface import Interface
from converters.settings.source import ExportSettings


@dataclass(frozen=True)
class Export:
    graph: Path
    findings: Findings

    @property
    def interface(self):
        return Interface.beside(self.graph)

    @property
    def shapes(self):
        return {tensor.name: tensor.shape for tensor in (*self.interface.inputs, *self.interface.outputs)}

    @property
    def parity(self):
        return next(check for check in self.findings.checks if check.name == "source parity")

    def run(self, feeds):
        return Session(self.graph).run(feeds)


def export(folder, source, **keys):
    """Paths are relative to `folder`, as they are to a config, and the result goes to a new folder in it."""
    settings = ExportSettings.model_validate({"source": source, **keys}, context={"folder": folder})
    out = Path(tempfile.mkdtemp(prefix="out-", dir=folder))
    return Export(out / "exported.onnx", export_model(settings, out))
