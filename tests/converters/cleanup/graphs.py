"""Small graphs for cleanup's tests, and the real builder as their judge."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

from converters.cleanup.stage import clean_model
from converters.data.generated import probe
from converters.evaluate.runtime import Session
from converters.export import export_model
from converters.findings import Findings
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.graph.names import tensors_of
from converters.settings.cleanup import CleanSettings
from converters.settings.source import ExportSettings


def write_graph(path, text, opset=13, ir_version=8, **constants):
    """A graph in ONNX text. A tuple stands for seeded weights of that shape, a list for int64 values."""
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}, "my": 1]> g {text}'
    )
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = (
            rng.normal(0, 0.5, value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


@dataclass
class Cleaned:
    exported: Path
    path: Path
    findings: Findings

    def __post_init__(self):
        self.interface, self.model = Interface.beside(self.path), load_graph(self.path)
        self.ops = [node.op_type for node in self.model.graph]
        self.repairs = [repair.name for repair in self.findings.repairs]
        self.checks = {check.name: check.status for check in self.findings.checks}
        self.shapes = {output.name: output.shape for output in self.interface.outputs}
        self.warnings = "\n".join(self.findings.warnings)

    def run(self, feeds):
        return Session(self.path).run(feeds)

    def assert_each_image_its_own(self):
        """On inputs that cleanup has not seen, against the export at batch 1."""
        feeds, source = probe(self.interface, "max", seed=99), Session(self.exported)
        results = self.run(feeds)
        batched = {spec.name for spec in self.interface.inputs if "batch" in spec.shape}
        for image in range(self.interface.batch.max):
            own = {name: array[[image]] if name in batched else array for name, array in feeds.items()}
            for name, wanted in source.run(own).items():
                np.testing.assert_allclose(results[name][image].ravel(), wanted.ravel(), rtol=1e-4, atol=1e-5)
        assert self.checks["batch independence"] == "passed"

    def assert_same_rows(self, feeds):
        """Each image's padded outputs against the export's for it alone. Returns the export's first."""
        results, source, firsts = self.run(feeds), Session(self.exported), []
        for image in range(len(feeds["x"])):
            wanted = source.run({name: array[[image]] for name, array in feeds.items()})
            firsts.append(next(iter(wanted.values())))
            for name, array in wanted.items():
                got = results[name][image].ravel()
                np.testing.assert_allclose(got[: array.size], array.ravel(), rtol=1e-4, atol=1e-4)
                assert not got[array.size :].any()
                if (count := results.get(f"{name}_count")) is not None:
                    assert count[image, 0] in array.shape
        return firsts


def clean(source, batch=3, export=None, **settings):
    """Exports and cleans an ONNX file, in new folders beside it."""
    folder = source.with_name(f"{source.stem}_{len(list(source.parent.iterdir()))}")
    (folder / "clean").mkdir(parents=True)
    span = {"max": batch} if isinstance(batch, int) else batch
    export_model(ExportSettings(source=str(source), batch=span, **export or {}), folder)
    exported = folder / "exported.onnx"
    findings = clean_model(exported, CleanSettings(**settings), folder / "clean")
    cleaned = Cleaned(exported, folder / "clean" / "clean.onnx", findings)
    assert list(cleaned.interface.layers) == list(Interface.beside(exported).layers)
    assert set(cleaned.interface.layers.values()) <= set(tensors_of(cleaned.model))
    return cleaned


def build_engine(path, largest=2):
    """Builds with TensorRT-RTX, every dynamic axis from 1 to `largest`. Returns the outputs' shapes."""
    trt = pytest.importorskip("tensorrt_rtx")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(path)), [str(parser.get_error(i)) for i in range(parser.num_errors)]
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        low, high = ([size if size >= 0 else bound for size in tensor.shape] for bound in (1, largest))
        profile.set_shape(tensor.name, low, high, high)
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config) is not None
    return {
        tensor.name: tuple(tensor.shape) for tensor in map(network.get_output, range(network.num_outputs))
    }
