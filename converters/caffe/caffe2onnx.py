"""This module exports with caffe2onnx, for teams that must keep its graphs, and checks it against ours."""

import tempfile
from pathlib import Path

from converters.caffe.conversion import convert
from converters.caffe.weights import ForeignWeights
from converters.data.generated import probe
from converters.errors import EngineryError
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.findings import Check, Findings
from converters.frontends.files import check_file
from converters.frontends.result import EXPORTED, PARITY
from converters.graph.interface import Interface
from converters.isolation.call import call_isolated
from converters.onnx.export import export as export_onnx
from converters.settings.source import ExportSettings, Source
from converters.text import utf8_copy

AGREEMENT = "agreement with Enginery's importer"


def export_with_caffe2onnx(settings: ExportSettings, out: Path) -> Findings:
    source = settings.source
    check_file(source.file)
    if source.weights is None:
        raise EngineryError("source.weights is missing.", "Name the network's .caffemodel in it.")
    check_file(source.weights, "source.weights")
    with tempfile.TemporaryDirectory(prefix="enginery-") as folder:
        theirs, prototxt = Path(folder, "caffe2onnx.onnx"), utf8_copy(source.file, Path(folder))
        arguments = {"prototxt": prototxt, "weights": source.weights, "out": theirs}
        call_isolated("converters.caffe.child:run_caffe2onnx", arguments, source.python)
        passed = export_onnx(settings.model_copy(update={"source": Source(path=theirs)}), out)
    if faults := [check.detail for check in passed.checks if check.status != "passed"]:
        raise EngineryError(
            f"The graph that caffe2onnx wrote does not run. {faults[0]}",
            "Remove source.converter to use Enginery's own importer.",
        )
    graph = out / EXPORTED
    interface = Interface.beside(graph).model_copy(update={"framework": "caffe"})
    interface.write_beside(graph)
    findings = Findings(facts=passed.facts | {"converter": "caffe2onnx"}, warnings=passed.warnings)
    findings.checks.append(Check.not_run(PARITY, "source.python names caffe2onnx's environment, not Caffe's"))
    findings.require(
        _agreement(settings, graph, interface),
        "caffe2onnx gets this network wrong. Remove source.converter to use Enginery's own importer.",
    )
    return findings


def _agreement(settings: ExportSettings, graph: Path, interface: Interface) -> Check:
    """caffe2onnx names an output after its blob or its layer, and keeps the inputs in order."""
    outputs = tuple(output.name for output in interface.outputs)
    try:
        ours = convert(ExportSettings(source=settings.source, outputs=outputs))
        feeds = probe(interface)
        if [spec.shape[1:] for spec in ours.plan.native] != [spec.shape[1:] for spec in interface.inputs]:
            return Check.not_run(AGREEMENT, "the two graphs take different inputs")
        pairs = zip(ours.plan.native, feeds.values(), strict=True)
        expected = Session(ours.imported.model).run({spec.name: x.astype(spec.dtype) for spec, x in pairs})
    except ForeignWeights:
        raise
    except EngineryError as error:
        return Check.not_run(AGREEMENT, f"the importer cannot convert the network: {error.cause}")
    actual = Session(graph).run(feeds)
    # It may keep axes of size one that Caffe does not have.
    squeezed = [{name: array.squeeze() for name, array in side.items()} for side in (expected, actual)]
    return compare(AGREEMENT, [(squeezed[0], squeezed[1])])
