"""Applies a plan to a target's graph. The graph may have been lowered, if its tensors kept their names."""

from pathlib import Path
from typing import Literal

import onnx_ir as ir

from converters.data.generated import as_fed
from converters.data.recorded import generated_samples
from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline
from converters.evaluate.runtime import CannotRun, Session
from converters.evaluate.simulation import Simulation
from converters.findings import Check
from converters.graph.editing import names_in, unique_name
from converters.graph.interface import Interface
from converters.heads.nms.suppression import is_nms_loop
from converters.precision.formats.nvdla import nvdla_table
from converters.precision.fp16.casts import computing_nodes, fp32_nodes, to_half
from converters.precision.quantization.cache import write_cache
from converters.precision.quantization.placement import Placement, place_plan
from converters.precision.quantization.qdq import fused_with_qdq, insert_qdq
from converters.precision.record import PLAN_FILE, Plan
from converters.precision.statistics.missing_ranges import top_up, weighted_nodes, without_new_layers
from converters.precision.structure import FLOAT, activations, infer_types, key, layers, name_of
from converters.precision.tuning.adjustments import apply_tuning
from converters.precision.tuning.centring import drop_clips

__all__ = [
    "Plan",
    "apply_plan",
    "cache_text",
    "check_applied",
    "load_plan",
    "nvdla_table",
    "top_up",
    "weighted_nodes",
    "without_new_layers",
]

LayerPrecisions = dict[str, Literal["fp32", "fp16"]]

# Rounding falls differently in the two graphs, which moves the figure by a few decibels.
_SLACK_DB = 10
_AS_GOOD_AS_EXACT_DB = 50


def load_plan(folder: Path) -> Plan:
    return Plan.read(folder / PLAN_FILE)


def apply_plan(model: ir.Model, plan: Plan, *, typed: bool) -> LayerPrecisions:
    """Tunes the weights and adds Q/DQ, in place.

    Where the graph's types carry the precision, this sets them. Otherwise it returns the constraints for
    the builder, by node name.
    """
    graph = infer_types(model).graph
    full = fp32_nodes(graph, plan)
    kept: list[ir.Node] = []
    in_int8: set[ir.Node] = set()
    if plan.form and plan.method != "trained":
        apply_tuning(model, plan.tuning)
        drop_clips(graph, plan.tuning)
        placement = place_plan(graph, plan)
        in_int8 = {node for layer in placement.layers for node in (layer.node, *layer.tail)}
        if plan.form == "qdq":
            insert_qdq(model, placement, plan.ranges)
        else:
            kept = _could_become_int8(graph, plan, placement)
    in_int8 |= fused_with_qdq(graph)
    floating = [node for node in computing_nodes(model) if node not in in_int8]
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


def cache_text(model: ir.Model, plan: Plan, version: tuple[int, ...]) -> str:
    """A tensor that the cache leaves out stays in float. NVDLA has no float, so its cache has them all."""
    graph = infer_types(model).graph
    scaled = activations(graph).values() if plan.form == "nvdla" else place_plan(graph, plan).scaled
    return write_cache(
        {name: plan.ranges[name] for name in map(name_of, scaled) if name in plan.ranges}, version
    )


def check_applied(runnable: ir.Model, plan: Plan, interface: Interface, *, typed: bool) -> Check:
    """Whether the plan, applied to this float graph, loses no more than its simulation predicts."""
    name = f"{plan.precision} graph"
    if not typed and not plan.tuned and plan.form != "qdq":
        return Check.not_run(name, "the plan leaves this target's graph as it is")
    samples = generated_samples(as_fed(interface) if plan.raw_pixels else interface, 2)
    try:
        judge = Baseline(infer_types(runnable.clone()), interface, samples)
    except EngineryError as error:  # a plugin, or a NaN that real inputs may never give
        return Check.not_run(name, error.cause)
    try:
        if plan.tuned:
            # The simulation would share a fault that came from tuning a graph which lowering has changed.
            rescaled = judge.model.clone()
            apply_tuning(rescaled, {layer: change.lossless() for layer, change in plan.tuning.items()})
            same = judge.figures(
                Session(rescaled, optimize=False, threads=1), "checking the gains"
            ).logit_sqnr_db
            if same is not None and same < _AS_GOOD_AS_EXACT_DB:
                detail = f"rescaling its channels should change nothing, but leaves an SQNR of {same:.1f} dB"
                return Check(name=name, status="failed", detail=detail)
        expected = judge.figures(Simulation(judge.model, plan), "simulating").logit_sqnr_db
        applied = judge.model.clone()
        apply_plan(applied, plan, typed=typed)
        actual = judge.figures(
            Session(applied, optimize=False, threads=1), f"checking the {plan.precision} graph"
        ).logit_sqnr_db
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


def _could_become_int8(graph: ir.Graph, plan: Plan, placement: Placement) -> list[ir.Node]:
    """The float layers whose neighbours' scales would let TensorRT choose INT8 for them."""
    scaled = set(placement.scaled)
    return [
        layer.node
        for layer in layers(graph)
        if layer.name in plan.in_float
        and layer.input in scaled
        and (layer.output in scaled or layer.output.is_graph_output())
    ]


def _name_uniquely(graph: ir.Graph) -> None:
    taken, seen = names_in(graph), set()
    for node in graph:
        if not node.name or node.name in seen:
            node.name = unique_name(f"{key(node)}/{node.op_type}", taken)
        seen.add(node.name)
