import importlib.util
import itertools
from dataclasses import dataclass
from pathlib import Path

import pytest

from converters.evaluate.runtime import Session
from converters.export import export_model
from converters.findings import Findings
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.settings.source import ExportSettings
from tests.converters.tensorflow.worker import Worker


@dataclass(frozen=True)
class Exported:
    path: Path
    findings: Findings

    @property
    def interface(self):
        return Interface.beside(self.path)

    @property
    def inputs(self):
        return {each.name: each.shape for each in self.interface.inputs}

    @property
    def outputs(self):
        return [each.name for each in self.interface.outputs]

    @property
    def ops(self):
        return [node.op_type for node in load_graph(self.path).graph.all_nodes()]

    @property
    def proved(self):
        return {check.status for check in self.findings.checks} == {"passed"}

    def run(self, **feeds):
        return Session(self.path).run(feeds)


@pytest.fixture(scope="session")
def worker():
    if not all(map(importlib.util.find_spec, ("tensorflow", "tf2onnx", "tf_keras"))):
        pytest.skip("needs the tensorflow extra")
    with Worker() as started:
        yield started


@pytest.fixture
def export_alone(tmp_path, worker):
    """Exports as the product does, in a fresh process."""
    numbers = itertools.count()

    def run(source, **settings):
        out = tmp_path / f"out{next(numbers)}"
        out.mkdir()
        findings = export_model(ExportSettings.model_validate({"source": source} | settings), out)
        return Exported(out / "exported.onnx", findings)

    return run


@pytest.fixture
def export(export_alone, worker, monkeypatch):
    monkeypatch.setattr("converters.tensorflow.export.Child", worker.as_child)
    return export_alone
