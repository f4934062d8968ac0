"""Exports SavedModels, frozen graphs, TF1 checkpoints and Keras files."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from converters.depfile.collect import Depfile
from converters.findings import Findings
from converters.frontends.sources import runs_user_code
from converters.graph.interface import Input, Tensor
from converters.isolation.call import call_isolated
from converters.progress import report
from converters.settings.source import ExportSettings, Source
from converters.tensorflow.dialogue import answer, hang_up
from converters.tensorflow.formats import ModelFiles, locate
from converters.text import utf8_copy

GRAPH_WEIGHTS_LIMIT = 1 << 30
"""A GraphDef stops at 2 GB. Weights beyond this many bytes go round it."""


def export(settings: ExportSettings, out: Path) -> Findings:
    files = locate(settings.source)
    source = settings.source.model_dump(mode="json")
    depfile = Depfile(source) if runs_user_code(source) else None
    report("converting with tf2onnx")
    with tempfile.TemporaryDirectory(prefix="enginery-") as temporary, ThreadPoolExecutor(1) as pool:
        folder = Path(temporary)
        arguments = {"request": _request(settings, files, folder), "folder": temporary}
        entry = "converters.tensorflow.worker.entry:export"
        child = pool.submit(call_isolated, entry, arguments, settings.source.python, depfile)
        try:
            # Only now, so that our libraries load while TensorFlow's do.
            from converters.tensorflow.finishing import finish
            from converters.tensorflow.planning import Planner

            planner = Planner(settings, folder)
            answer(folder, planner, until=child.done)
        finally:
            hang_up(folder)
        findings = finish(child.result(), planner, folder, out)
    findings.facts["format"] = files.kind
    if depfile:
        findings.measurements["depfile"] = depfile.entries
    return findings


def inspect(source: Source) -> tuple[tuple[Input, ...], tuple[Tensor, ...]]:
    """An SSD is described as it is once repaired."""
    from converters.tensorflow.planning import declared_input, declared_tensor

    with tempfile.TemporaryDirectory(prefix="enginery-") as folder:
        arguments = {"request": _request(ExportSettings(source=source), locate(source), Path(folder))}
        ends = call_isolated("converters.tensorflow.worker.entry:inspect", arguments, source.python)
    return tuple(map(declared_input, ends["inputs"])), tuple(map(declared_tensor, ends["outputs"]))


def states_outputs(source: Source) -> bool:
    """A checkpoint mostly holds a training graph, whose output `inspect` can only guess."""
    return locate(source).kind != "checkpoint"


def _request(settings: ExportSettings, files: ModelFiles, folder: Path) -> dict[str, Any]:
    if files.graph.suffix == ".pbtxt":
        files = files.model_copy(update={"graph": utf8_copy(files.graph, folder)})
    keys = {"tags", "signature", "pin", "layers", "allow_pickle", "repair_ssd"}
    return {
        **files.model_dump(mode="json"),
        **settings.source.model_dump(mode="json", include=keys),
        "inputs": {name: asked.model_dump(mode="json") for name, asked in settings.inputs.items()},
        "outputs": settings.outputs or [],
        "most_bytes": GRAPH_WEIGHTS_LIMIT,
    }
