"""This module writes an export, and proves it against its source."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from converters.evaluate.compare import TOLERANCE, compare
from converters.evaluate.rounding import forgive_rounding
from converters.evaluate.runtime import CannotRun, Session
from converters.families.card import ModelCard
from converters.findings import Check, Findings
from converters.frontends.inputs import InputPlan
from converters.graph.files import describe, load_graph, save_graph
from converters.graph.interface import Interface
from converters.heads.nms.rules import Nms
from converters.predictor.runner import Arrays
from converters.progress import report

EXPORTED = "exported.onnx"
PARITY = "source parity"

Framework = Literal["caffe", "tensorflow", "pytorch", "onnx"]


def node_layers(model: ir.Model) -> dict[str, str]:
    """In a bare graph, a layer is a node. One with no name goes by its result's."""
    results = ((node, node.outputs[0].name) for node in model.graph if node.op_type != "Constant")
    return {node.name or tensor: tensor for node, tensor in results if tensor}


def write_export(
    model: ir.Model,
    plan: InputPlan,
    framework: Framework,
    layers: Mapping[str, str],
    out: Path,
    card: ModelCard | None = None,
) -> Path:
    """Writes exported.onnx and exported.json. The graph's inputs must be those of `plan.engine`."""
    report("writing the graph")
    graph = out / EXPORTED
    save_graph(model, graph)
    tensors = {value.name for node in model.graph for value in node.outputs}
    tensors |= {value.name for value in model.graph.inputs}
    Interface(
        framework=framework,
        inputs=plan.engine,
        outputs=tuple(describe(value) for value in model.graph.outputs),
        axes=plan.axes,
        layers={layer: tensor for layer, tensor in layers.items() if tensor in tensors},
        card=card,
    ).write_beside(graph)
    return graph


def check_parity(
    graph: Path,
    runs: Iterable[tuple[Arrays, Arrays]],
    findings: Findings,
    tolerance: float = TOLERANCE,
    nms: Nms | None = None,
) -> None:
    """Compares the graph with the source, given pairs of the graph's feeds and the source's outputs."""
    report("comparing with the source")
    try:
        session = Session(graph)
    except CannotRun as error:
        findings.checks.append(Check.not_run(PARITY, error.cause))
        return
    done: list[tuple[Arrays, Arrays, Arrays]] = []
    finished = False

    def pairs() -> Iterator[tuple[Arrays, Arrays]]:
        nonlocal finished
        for feeds, expected in runs:
            actual = session.run(feeds)
            done.append((feeds, actual, expected))
            yield expected, actual
        finished = True

    try:
        check = compare(PARITY, pairs(), tolerance, nms)
        if finished:
            check = forgive_rounding(check, partial(load_graph, graph), done, tolerance, nms)
    except CannotRun as error:
        check = Check(name=PARITY, status="failed", detail=f"the source runs, but {error.cause}")
    findings.require(
        check,
        "The export does not compute what the source does. Name earlier tensors in `outputs` to find the "
        "first layer that differs. Look for randomness, and for Python branches on sizes or values.",
    )
