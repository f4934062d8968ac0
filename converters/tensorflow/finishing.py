"""This module makes the export out of a graph that was converted from TensorFlow, and proves it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.findings import Check, Findings, Repair
from converters.frontends.ends import adapt_inputs, refresh_shapes
from converters.frontends.inputs import InputPlan
from converters.frontends.result import PARITY, Framework, check_parity, node_layers, write_export
from converters.graph.cutting import remove_unused
from converters.graph.files import load_graph
from converters.graph.initializers import add_initializer
from converters.graph.interface import BATCH, Input
from converters.graph.names import label, name_of, tensors_of
from converters.tensorflow.canonical import make_canonical
from converters.tensorflow.flatten import absorb_flatten_transposes
from converters.tensorflow.messages import Conversion
from converters.tensorflow.planning import Planner, as_converted
from converters.tensorflow.ssd.head import name_as_tensorflow, take_pixels
from converters.tensorflow.ssd.repair import Runs, finish_ssd


def load_converted(folder: Path, plan: InputPlan) -> ir.Model:
    """The graph that TensorFlow's process has left. Its inputs beyond the plan's stand for large weights."""
    model = load_graph(folder / "model.onnx")
    graph = model.graph
    weights = list(graph.inputs)[len(plan.native) :]
    graph.inputs[:] = list(graph.inputs)[: len(plan.native)]
    for position, value in enumerate(weights):
        array = np.load(folder / f"weight{position}.npy", mmap_mode="r")
        value.replace_all_uses_with(add_initializer(graph, name_of(value), array), replace_graph_outputs=True)
    return model


def finish(
    model: ir.Model, conversion: Conversion, planner: Planner, framework: Framework, out: Path
) -> Findings:
    """Writes the export into `out`."""
    plan, findings = planner.plan, _findings(conversion, model)
    layers = _settle(model, conversion, plan)
    runs = [(planner.feeds[run], expected) for run, expected in conversion.expected.items()]
    _name_open_axes(model, plan, runs)
    if conversion.ssd:
        finish_ssd(model, conversion.ssd, runs, findings)
    graph = write_export(model, plan, framework, layers, out)
    if not runs:
        findings.checks.append(Check.not_run(PARITY, f"TensorFlow cannot run it: {conversion.failures[0]}"))
    elif not conversion.ssd:
        _check_parity(model, graph, runs, findings)
    if runs and conversion.failures:
        findings.warnings.append("The source runs at only one of the smallest and the largest shapes.")
    return findings


def _check_parity(model: ir.Model, graph: Path, runs: Runs, findings: Findings) -> None:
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


def _settle(model: ir.Model, conversion: Conversion, plan: InputPlan) -> dict[str, str]:
    """Gives the graph its names, its shapes and the engine's inputs. Returns each layer's tensor."""
    values, inputs = tensors_of(model), as_converted(plan)
    found = {layer: values[tensor] for layer, tensor in (conversion.layers or {}).items() if tensor in values}
    if conversion.ssd:
        resizer = conversion.ssd.resizer
        added = take_pixels(model, resizer)
        if conversion.layers is not None:
            name_as_tensorflow(added)
            found = {label(node): node.outputs[0] for node in added} | found
        shape = (BATCH, len(resizer.gain), *resizer.size)
        inputs = (Input(name=inputs[0].name, dtype="float32", shape=shape, layout="nchw"),)
    remove_unused(model)
    make_canonical(model, [spec.name for spec in inputs], conversion.outputs)
    refresh_shapes(model, inputs)
    absorb_flatten_transposes(model)
    named = {layer: name_of(value) for layer, value in found.items()}
    layers = node_layers(model) if conversion.layers is None else named
    adapt_inputs(model, replace(plan, native=inputs))
    return layers


def _name_open_axes(model: ir.Model, plan: InputPlan, runs: Runs) -> None:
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
        detail = f"Fixed '{pin.tensor}' at {value}, {pin.reason}."
        findings.repairs.append(Repair(name="pin", detail=detail, nodes=(pin.tensor,)))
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
