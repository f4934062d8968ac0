"""This module exports SavedModels, frozen graphs, TF1 checkpoints and Keras files."""

import tempfile
from pathlib import Path

from converters.depfile.collect import Depfile
from converters.findings import Findings
from converters.frontends.frontend import Description
from converters.isolation.call import Child
from converters.predictor.outputs import DETECTION_OUTPUTS
from converters.progress import report
from converters.settings.source import ExportSettings, Source
from converters.tensorflow.formats import locate
from converters.tensorflow.messages import AskedInput, Request
from converters.text import utf8_copy

GRAPH_WEIGHTS_LIMIT = 1 << 30
"""A GraphDef stops at 2 GB. Weights beyond this many bytes go round it."""

_ENTRY = "converters.tensorflow.worker.entry"


def export(settings: ExportSettings, out: Path, depfile: Depfile | None) -> Findings:
    report("converting with tf2onnx")
    with tempfile.TemporaryDirectory(prefix="enginery-") as temporary:
        folder = Path(temporary)
        request = _request(settings, folder)
        with Child(settings.source.python, depfile) as child:
            child.call(f"{_ENTRY}:export", {"request": request, "folder": folder})
            # Only now, so that our libraries load while TensorFlow's do.
            from converters.tensorflow.finishing import finish, load_converted
            from converters.tensorflow.planning import Planner

            planner = Planner(settings)
            conversion = child.result(planner.settle)
        findings = finish(load_converted(folder, planner.plan), conversion, planner, "tensorflow", out)
    findings.facts["format"] = request.kind
    return findings


def describe_source(source: Source) -> Description:
    """An SSD is described as it is once repaired."""
    from converters.frontends.inputs import as_input, as_tensor

    with tempfile.TemporaryDirectory(prefix="enginery-") as folder, Child(source.python) as child:
        request = _request(ExportSettings(source=source), Path(folder))
        child.call(f"{_ENTRY}:describe", {"request": request})
        inputs, outputs = ([as_tensor(each) for each in side] for side in child.result())
    is_ssd = {each.name for each in outputs} == set(DETECTION_OUTPUTS)
    # A checkpoint mostly holds a training graph, whose output can only be guessed.
    stated = is_ssd or request.kind != "checkpoint"
    described = [as_input(each, "nhwc") for each in inputs]
    return Description(described, outputs, states_outputs=stated, normalises=is_ssd)


def _request(settings: ExportSettings, folder: Path) -> Request:
    kind, graph, weights = locate(settings.source)
    keys = {"tags", "signature", "pin", "layers", "allow_pickle", "repair_ssd"}
    return Request(
        kind,
        utf8_copy(graph, folder) if graph.suffix == ".pbtxt" else graph,
        weights,
        inputs={name: AskedInput(it.shape, it.layout, it.dtype) for name, it in settings.inputs.items()},
        outputs=settings.outputs or (),
        most_bytes=GRAPH_WEIGHTS_LIMIT,
        **settings.source.model_dump(mode="json", include=keys),
    )
