"""These functions extend a plan to the tensors and layers that the clean graph did not have."""

from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from converters.data.dataset import open_samples
from converters.graph.interface import Interface
from converters.graph.names import name_of
from converters.graph.shapes import infer_shapes
from converters.precision.quantization.placement import place, whole_of
from converters.precision.quantization.shared_ranges import with_wholes_ranges
from converters.precision.record import Plan
from converters.precision.statistics.gather import gather
from converters.precision.statistics.methods import METHODS, Distribution, Method, choose_range
from converters.precision.structure import weighted_nodes
from converters.precision.tuning.apply import apply_tuning

_MOST_SAMPLES = 128


def without_new_layers(plan: Plan, lowered: ir.Graph, planned: Collection[str]) -> Plan:
    """What the accuracy budget never saw stays in float. `planned`: the clean graph's `weighted_nodes`."""
    made = sorted(weighted_nodes(lowered).difference(planned))
    return plan.replace(in_float=dict.fromkeys(made, "lowering made it") | plan.in_float)


def with_missing_ranges(plan: Plan, runnable: ir.Model, interface: Interface, data: Path | None) -> Plan:
    """The plan with ranges for the tensors that lowering made. Without data, those stay in float.

    So does one that a cache would have rounded between two layers, since the budget never saw that.
    """
    if plan.form is None or plan.method == "trained" or data is None:
        return plan
    model = infer_shapes(runnable.clone())
    placement = place(model.graph, plan.form, plan.in_float)
    scaled = set(placement.scaled)
    if plan.form == "cache":
        ends = {value for layer in placement.layers for value in (whole_of(layer.input), layer.output)}
        scaled -= placement.rounded - ends
    missing = set(map(name_of, scaled)) - set(plan.ranges)
    if not missing:
        return plan
    apply_tuning(model, plan)
    ranges = plan.ranges | measure_ranges(model, interface, data, missing, plan)
    return plan.replace(ranges=with_wholes_ranges(model.graph, ranges) if plan.form == "cache" else ranges)


def measure_ranges(
    model: ir.Model, interface: Interface, data: Path, tensors: Collection[str], plan: Plan
) -> dict[str, float]:
    """By the plan's own method."""
    if not tensors:
        return {}
    method: Method = next((method for method in METHODS if method == plan.method), "minmax")
    with open_samples(data, interface) as samples:
        (statistics,) = gather(model, interface, samples[-_MOST_SAMPLES:], only=tensors)
    return {
        name: choose_range(Distribution.of(tensor), method, plan.number_format, plan.percentile)
        for name, tensor in statistics.tensors.items()
    }
