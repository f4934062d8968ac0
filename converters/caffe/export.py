"""This module exports a Caffe network, and checks it against Caffe if `source.python` names one."""

from pathlib import Path
from typing import cast

from converters.caffe.caffe2onnx import export_with_caffe2onnx
from converters.caffe.conversion import Conversion, convert, declared_inputs
from converters.caffe.definition import read_definition
from converters.caffe.feeds import Feed
from converters.caffe.importer import OPSET
from converters.caffe.network import wire_network
from converters.caffe.pycaffe import caffe_results
from converters.caffe.registry import layer_types
from converters.depfile.collect import Depfile
from converters.findings import Check, Findings
from converters.frontends.ends import adapt_inputs
from converters.frontends.frontend import Description
from converters.frontends.inputs import as_input
from converters.frontends.result import PARITY, check_parity, write_export
from converters.graph.interface import Tensor
from converters.heads.nms.node import find_nms
from converters.isolation.call import Crashed, call_isolated
from converters.settings.preprocess import Preprocess
from converters.settings.source import ExportSettings, Source


def export(settings: ExportSettings, out: Path, depfile: Depfile | None = None) -> Findings:
    if depfile:  # the user's layers run in a process of their own, which records what they read
        arguments = {"settings": settings, "out": out}
        return cast(Findings, call_isolated("converters.caffe.export:export", arguments, depfile=depfile))
    if settings.source.converter == "caffe2onnx":
        return export_with_caffe2onnx(settings, out)
    conversion = convert(settings)
    network, imported = conversion.network, conversion.imported
    findings = imported.findings
    findings.facts = {"converter": "enginery", "opset": OPSET}
    if network.dropped:
        findings.facts["dropped_layers"] = [layer.name for layer in network.dropped]
    findings.warnings += filter(None, map(_lost_transform, network.feeds))
    adapt_inputs(imported.model, conversion.plan)
    graph = write_export(imported.model, conversion.plan, "caffe", imported.layers, out)
    if settings.source.python:
        _check_with_caffe(conversion, graph, settings.source.weights, settings.source.python)
    else:
        findings.checks.append(Check.not_run(PARITY, "it needs Caffe: name a pycaffe in source.python"))
    return findings


def describe_source(source: Source) -> Description:
    """Reads the prototxt alone, so the outputs come without shapes."""
    network = wire_network(read_definition(source.file), None, layer_types(source.layers))
    inputs = [
        as_input(tensor).model_copy(update={"preprocess": _preprocess(feed)})
        for tensor, feed in zip(declared_inputs(network), network.feeds, strict=True)
    ]
    return Description(inputs, [Tensor(name=name, dtype="float32", shape=()) for name in network.outputs])


def _preprocess(feed: Feed) -> Preprocess | None:
    """A data layer reads BGR, and computes `(pixel - mean) * scale`."""
    if (not feed.mean and feed.scale == 1) or len(feed.mean) not in (0, 1, 3) or feed.scale <= 0:
        return None
    color = "bgr" if len(feed.mean) == 3 or feed.shape[1:2] == (3,) else None
    return Preprocess.model_validate({"color": color, "mean": feed.mean or 0, "std": 1 / feed.scale})


def _lost_transform(feed: Feed) -> str:
    steps = [f"subtracted the mean picture {Path(feed.mean_file).name}"] if feed.mean_file else []
    steps += [f"subtracted {', '.join(f'{mean:g}' for mean in feed.mean)}"] if feed.mean else []
    steps += [f"multiplied by {feed.scale:g}"] if feed.scale != 1 else []
    if not steps:
        return ""
    return f"The data layer of '{feed.name}' {' and '.join(steps)}. Do that in `preprocess`, in BGR order."


def _check_with_caffe(conversion: Conversion, graph: Path, weights: Path | None, python: str) -> None:
    findings, plan = conversion.imported.findings, conversion.plan
    if findings.repairs:  # Caffe would take the Reshape's batch literally
        plan = plan.with_batch(conversion.network.batch)
    feeds = plan.probes()
    found = find_nms(conversion.imported.model)
    nms, native = found.nms if found else None, [plan.to_native(arrays) for arrays in feeds]
    try:
        results = caffe_results(conversion.network, weights, native, python, nms.max_detections if nms else 0)
    except Crashed:
        reason = "the Caffe in source.python aborted, as it does on another fork's layers and fields"
        findings.checks.append(Check.not_run(PARITY, reason))
        findings.warnings.append(f"Source parity was not run: {reason}.")
        return
    check_parity(graph, zip(feeds, results, strict=True), findings, nms=nms)
