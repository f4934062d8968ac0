"""The report of a quantized plan says what stays in float, how the error grows, and where ranges clip."""

from collections.abc import Iterable, Mapping
from typing import TypedDict

import numpy as np
import onnx_ir as ir

from converters.data.dataset import groups, read_batch
from converters.evaluate.accuracy import Baseline
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.graph.cutting import add_outputs
from converters.graph.names import name_of, tensors_of
from converters.precision.quantization.exclusions import AFTER_A_CLIP
from converters.precision.quantization.placement import place_plan
from converters.precision.record import FOR_THE_BUDGET, LayerTuning, Plan
from converters.precision.search.evaluator import PlanEvaluator
from converters.precision.simulation import rescaled, simulated
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import Layer, layers
from converters.predictor.metrics import sqnr_db
from converters.predictor.runner import Arrays

_SAMPLES = 2


class LayerError(TypedDict):
    layer: str
    sqnr_db: float
    precision: str


class InputRange(TypedDict):
    layer: str
    max: float
    clip: float


def report(plan: Plan, evaluator: PlanEvaluator) -> None:
    findings, title = evaluator.findings, plan.number_format.title
    placement = place_plan(evaluator.model.graph, plan)
    quantized = {layer.name: layer for layer in placement.layers}
    share = evaluator.share(placement.quantized)
    findings.facts |= {
        "method": plan.method,
        "tuned_weights": plan.tuned,
        "kept_in_float": evaluator.by_source_name(plan.in_float),
        f"{plan.precision}_share": round(share, 4),
    }

    def kept_for(reason: str) -> str:
        return ", ".join(evaluator.names[name] for name, why in plan.in_float.items() if why == reason)

    if clipped := kept_for(AFTER_A_CLIP):
        findings.warnings.append(
            f"These layers read a Clip with a negative minimum, and stay out of {title}: {clipped}. "
            "TensorRT 8.5 builds a wrong engine from Q/DQ nodes after such a Clip."
        )
    if kept := kept_for(FOR_THE_BUDGET):
        findings.warnings.append(
            f"To hold the accuracy budget, these layers stay out of {title}: {kept}. "
            f"{share:.0%} of the multiply-adds are left in {title}."
        )
    elif share < 0.5:
        findings.warnings.append(f"Only {share:.0%} of the multiply-adds can run in {title}.")
    if isinstance(evaluator.baseline, Baseline):
        findings.measurements["layers"] = _layer_errors(plan, quantized, evaluator)
    if observed := evaluator.observed:
        findings.measurements["ranges"] = _input_ranges(plan, quantized.values(), observed, evaluator.names)


def _layer_errors(plan: Plan, quantized: Mapping[str, Layer], evaluator: PlanEvaluator) -> list[LayerError]:
    """Each layer's SQNR with all the error before it. On the way, it proves that the gains change nothing."""
    exposed, interface = evaluator.model.clone(), evaluator.interface
    found = layers(exposed.graph)
    # Rescaling changes a tensor for all that read it, so the layer's own result stands in for it.
    results = {layer.name: name_of(layer.output) for layer in found}
    results |= {layer.name: layer.name for layer in found if results[layer.name] in plan.rescaled}
    add_outputs(exposed.graph, map(tensors_of(exposed).__getitem__, results.values()))
    samples = evaluator.splits.samples[:_SAMPLES]
    batches = [read_batch(group, interface) for group in groups(samples, interface)]

    def run(model: ir.Model) -> list[Arrays]:
        session = Session(model, optimize=False, threads=1)
        return [session.run(batch.feeds) for batch in batches]

    expected = run(rescaled(exposed, plan))
    if plan.tuned:
        check = compare("equalisation", zip(run(evaluator.model), expected, strict=True), tolerance=1e-3)
        evaluator.findings.require(check, "Set calibration.tune_weights to false, and report this as a bug.")
    pairs = list(zip(expected, run(simulated(exposed, plan, evaluator.rounded_weights(plan))), strict=True))
    precisions = dict.fromkeys(plan.fp32, "fp32") | dict.fromkeys(quantized, plan.precision)
    table = []
    for layer in found:
        result, name = results[layer.name], evaluator.names[layer.name]
        sqnr = round(sqnr_db((want[result], got[result]) for want, got in pairs), 2)
        table.append(LayerError(layer=name, sqnr_db=sqnr, precision=precisions.get(layer.name, "fp16")))
    return table


def _input_ranges(
    plan: Plan, quantized: Iterable[Layer], observed: Statistics, names: Mapping[str, str]
) -> list[InputRange]:
    """For the input of each quantized layer: its largest value, after any gains, and where it is clipped."""
    table = {}
    for layer in quantized:
        if seen := observed.tensors.get(name := name_of(layer.input)):
            change = plan.tuning.get(layer.name, LayerTuning())
            peak = float((seen.peaks * np.array(change.input_gains or (1,))).max())
            table[name] = InputRange(layer=names[name], max=peak, clip=plan.ranges[name] + change.input_shift)
    return list(table.values())
