"""A plan is applied here to a target's graph, which may have been lowered if its tensors kept their names."""

from typing import Literal

import onnx_ir as ir

from converters.data.generated import as_fed
from converters.data.recorded import generated_samples
from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline
from converters.evaluate.runtime import CannotRun, Session
from converters.findings import Check
from converters.graph.editing import names_in, unique_name
from converters.graph.interface import Interface
from converters.graph.names import key
from converters.graph.shapes import infer_shapes
from converters.heads.nms.suppression import is_nms_loop
from converters.precision.fp16.casts import computing_nodes, fp32_nodes, to_half
from converters.precision.quantization.placement import Placement, place_plan, whole_of
from converters.precision.quantization.qdq import fused_with_qdq, insert_qdq
from converters.precision.record import Plan
from converters.precision.simulation import rescaled, simulated
from converters.precision.structure import FLOAT, Layer, layers, swish_of
from converters.precision.tuning.apply import apply_tuning
from converters.precision.tuning.centring import drop_clips

LayerPrecisions = dict[str, Literal["fp32", "fp16"]]

# Rounding falls differently in the two graphs, which moves the figure by a few decibels.
_SLACK_DB = 10
_AS_GOOD_AS_EXACT_DB = 50


def apply_plan(model: ir.Model, plan: Plan, *, typed: bool) -> LayerPrecisions:
    """Tunes the weights and adds Q/DQ, in place.

    Where the graph's types carry the precision, this sets them. Otherwise it returns the constraints for
    the builder, by node name.
    """
    graph = infer_shapes(model).graph
    full = fp32_nodes(graph, plan)
    kept: list[ir.Node] = []
    quantized: set[ir.Node] = set()
    if plan.form and plan.method != "trained":
        apply_tuning(model, plan)
        drop_clips(graph, plan.tuning)
        placement = place_plan(graph, plan)
        quantized = {node for layer in placement.layers for node in (layer.node, *layer.tail)}
        if plan.form == "qdq":
            insert_qdq(model, placement, plan.ranges, plan.number_format)
        else:
            kept = _could_be_quantized(graph, placement)
    quantized |= fused_with_qdq(graph)
    floating = [node for node in computing_nodes(model) if node not in quantized]
    if typed:
        to_half(model, [node for node in floating if node not in full])
        return {}
    _name_uniquely(graph)
    # The builder would otherwise be free to compare boxes in FP16.
    loops = (node.attributes["body"].as_graph() for node in graph if is_nms_loop(node))
    in_nms = [node for body in loops for node in body if node.op_type not in ("Cast", "Constant")]
    full.update(in_nms)
    # A constraint sets the type of every output too.
    return {
        node.name or "": "fp32" if node in full else "fp16"
        for node in (*floating, *in_nms)
        if (node in full or node in kept) and all(value.dtype == FLOAT for value in node.outputs)
    }


def check_applied(runnable: ir.Model, plan: Plan, interface: Interface, *, typed: bool) -> Check:
    """Whether the plan, applied to this float graph, loses no more than its simulation predicts."""
    name = f"{plan.precision} graph"
    samples = generated_samples(as_fed(interface) if plan.raw_pixels else interface, 2)
    try:
        baseline = Baseline(infer_shapes(runnable.clone()), interface, samples)
    except EngineryError as error:  # a plugin, or a NaN that real inputs may never give
        return Check.not_run(name, error.cause)

    def sqnr_of(model: ir.Model, activity: str) -> float | None:
        return baseline.figures(Session(model, optimize=False, threads=1), activity).logit_sqnr_db

    try:
        # The simulation would share a fault that came from tuning a graph which lowering has changed.
        same = sqnr_of(rescaled(baseline.model, plan), "checking the gains") if plan.tuned else None
        if same is not None and same < _AS_GOOD_AS_EXACT_DB:
            detail = f"rescaling its channels should change nothing, but leaves an SQNR of {same:.1f} dB"
            return Check(name=name, status="failed", detail=detail)
        expected = sqnr_of(simulated(baseline.model, plan), "simulating")
        applied = baseline.model.clone()
        apply_plan(applied, plan, typed=typed)
        actual = sqnr_of(applied, f"checking the {plan.precision} graph")
    except CannotRun as error:
        return Check.not_run(name, error.cause)
    if expected is None or actual is None:
        return Check.not_run(name, "the model has no float32 result to compare")
    return Check(
        name=name,
        status="passed" if actual >= min(expected, _AS_GOOD_AS_EXACT_DB) - _SLACK_DB else "failed",
        detail=f"its SQNR on generated inputs is {actual:.1f} dB; the simulation gives {expected:.1f} dB",
        figures={"sqnr_db": actual, "simulated_sqnr_db": expected},
    )


def _could_be_quantized(graph: ir.Graph, placement: Placement) -> list[ir.Node]:
    """The float layers that TensorRT would quantize, going by their neighbours' scales.

    Unless it is told otherwise, 8.5 also gives every convolution with a SiLU a form that has only INT8
    kernels, and then fails where there is no scale.
    """
    scaled, quantized = set(placement.scaled), set(placement.quantized)

    def has_scales(layer: Layer) -> bool:
        reads_one = whole_of(layer.input) in scaled
        return reads_one and (layer.output in scaled or layer.output.is_graph_output())

    floating = (layer for layer in layers(graph) if layer.name not in quantized)
    return [layer.node for layer in floating if has_scales(layer) or swish_of(layer.output)]


def _name_uniquely(graph: ir.Graph) -> None:
    taken, seen = names_in(graph), set()
    for node in graph:
        if not node.name or node.name in seen:
            node.name = unique_name(f"{key(node)}/{node.op_type}", taken)
        seen.add(node.name)
