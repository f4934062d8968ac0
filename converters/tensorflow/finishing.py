"""Makes the export out of what TensorFlow's process has left, and proves it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from pydantic import JsonValue

from converters.errors import EngineryError
from converters.evaluate.runtime import Arrays
from converters.findings import Check, Findings, Repair
from converters.frontends.ends import adapt_inputs, refresh_shapes
from converters.frontends.inputs import InputPlan
from converters.frontends.result import PARITY, check_parity, write_export
from converters.graph import files as graphs
from converters.graph.interface import BATCH
from converters.records import Record
from converters.tensorflow.arrays import load_arrays
from converters.tensorflow.canonical import make_canonical
from converters.tensorflow.flatten import absorb_flatten_transposes
from converters.tensorflow.planning import Planner, as_converted
from converters.tensorflow.ssd.head import SsdFacts
from converters.tensorflow.ssd.repair import finish_ssd


class Pinned(Record):
    name: str
    value: JsonValue
    reason: str


class Conversion(Record):
    """What TensorFlow's process reports beside its files."""

    outputs: tuple[str, ...]
    layers: dict[str, str]
    pins: tuple[Pinned, ...]
    declined: str
    """Why a graph with an NMS was not repaired."""
    batch_statistics: tuple[str, ...]
    widened: tuple[str, ...]
    failures: tuple[str, ...] = ()
    """Why TensorFlow could not run some of the checks' inputs."""
    ssd: SsdFacts | None = None


def finish(reply: dict[str, Any], planner: Planner, folder: Path, out: Path) -> Findings:
    conversion, plan = Conversion.model_validate(reply), planner.plan
    model, layers = _finished_graph(folder, conversion, plan)
    findings = _findings(conversion, model)
    expected = [folder / f"expected{run}.npz" for run in range(len(planner.feeds))]
    runs = [
        (feeds, load_arrays(file))
        for feeds, file in zip(planner.feeds, expected, strict=True)
        if file.exists()
    ]
    _name_open_axes(model, plan, runs)
    if conversion.ssd:
        anchors, crowds = (load_arrays(folder / f"{name}.npz") for name in ("anchors", "crowds"))
        finish_ssd(model, conversion.ssd, anchors, crowds, runs, findings)
    graph = write_export(model, plan, "tensorflow", layers, out)
    if not runs:
        findings.checks.append(Check.not_run(PARITY, f"TensorFlow cannot run it: {conversion.failures[0]}"))
    elif not conversion.ssd:
        _check_parity(model, graph, runs, findings)
    if runs and conversion.failures:
        findings.warnings.append("The source runs at only one of the smallest and the largest shapes.")
    return findings


def _check_parity(
    model: ir.Model, graph: Path, runs: list[tuple[Arrays, Arrays]], findings: Findings
) -> None:
    try:
        check_parity(graph, runs, findings)
    except EngineryError as error:
        casts = (node.attributes.get_int("to") for node in model.graph if node.op_type == "Cast")
        if not {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}.intersection(casts):
            raise
        raise EngineryError(
            f"{error.cause}. The graph computes in 16 bits, whose rounding no two runtimes share.",
            "Give the model's .keras or .h5 file, or export it again with the float32 policy.",
        ) from error


def _finished_graph(folder: Path, conversion: Conversion, plan: InputPlan) -> tuple[ir.Model, dict[str, str]]:
    model = graphs.load_graph(folder / "model.onnx")
    graph = model.graph
    weights = list(graph.inputs)[len(plan.native) :]
    graph.inputs[:] = list(graph.inputs)[: len(plan.native)]
    for position, value in enumerate(weights):
        value.const_value = ir.tensor(
            np.load(folder / f"weight{position}.npy", mmap_mode="r"), name=value.name
        )
        graph.register_initializer(value)
    values = {value.name: value for node in graph for value in node.outputs}
    layers = {layer: values[tensor] for layer, tensor in conversion.layers.items() if tensor in values}

    converted = as_converted(plan)
    common.RemoveUnusedNodesPass()(model)
    make_canonical(model, [spec.name for spec in converted], conversion.outputs)
    refresh_shapes(model, converted)
    absorb_flatten_transposes(model)
    adapt_inputs(model, replace(plan, native=converted))
    return model, {layer: value.name or "" for layer, value in layers.items()}


def _name_open_axes(model: ir.Model, plan: InputPlan, runs: list[tuple[Arrays, Arrays]]) -> None:
    """Shape inference loses the batch at a Reshape with -1, but the source's own results show it."""
    batches = [plan.axes[BATCH].min, plan.axes[BATCH].max]
    for value in model.graph.outputs:
        shapes = [expected[value.name or ""].shape for _, expected in runs]
        if value.shape is None and shapes:
            value.shape = ir.Shape([None] * len(shapes[0]))
        dims = [dim if isinstance(dim, int) or dim.value in plan.axes else None for dim in value.shape or ()]
        if dims and dims[0] is None and [shape[0] for shape in shapes] == batches:
            dims[0] = ir.SymbolicDim(BATCH)
        value.shape = None if value.shape is None else ir.Shape(dims)


def _findings(conversion: Conversion, model: ir.Model) -> Findings:
    findings = Findings(facts={"opset": model.opset_imports[""]})
    for pin in conversion.pins:
        value = "its default" if pin.value is None else json.dumps(pin.value)
        detail = f"Fixed '{pin.name}' at {value}, {pin.reason}."
        findings.repairs.append(Repair(name="pin", detail=detail, nodes=(pin.name,)))
    if conversion.widened:
        detail = "Exported the layers of mixed precision in float32. `precision` sets the engine's own."
        findings.repairs.append(Repair(name="mixed_precision", detail=detail, nodes=conversion.widened))
    if conversion.declined:
        findings.warnings.append(f"{conversion.declined} It is exported as it is, which TensorRT may refuse.")
    if conversion.batch_statistics:
        findings.warnings.append(
            f"'{conversion.batch_statistics[0]}' normalises with its input's statistics, as in training. "
            "Unless that is meant, export the model for inference."
        )
    return findings
