"""Trials on the last calibration samples show which layers are sensitive, and which method is best."""

import math

from converters.evaluate.accuracy import Baseline
from converters.evaluate.figures import FEWEST_HELD_OUT
from converters.evaluate.simulation import Simulation
from converters.precision.quantization.placement import Placement
from converters.precision.record import Plan
from converters.precision.search.candidates import Candidates
from converters.precision.search.evaluator import RANKING_SAMPLES, PlanEvaluator
from converters.precision.search.latency import Latency
from converters.precision.sensitivity.gradients import Importances, Probe, measure_importances
from converters.precision.statistics.methods import Method, methods_for
from converters.precision.tuning.adjustments import takes_gains
from converters.settings.precision import Calibration

# The first method is the best on most networks, so another must beat it by more than chance.
_NOISE_DB = 3
# A large picture shows as much as many small ones, so trials take samples by their activations.
_VALUES_TRACED = 150_000_000


def importances_of(
    baseline: Baseline | str, plain: Plan, placement: Placement, evaluator: PlanEvaluator
) -> Importances:
    """`plain` is a plan that is not tuned, whose ranges serve for the trial."""
    if isinstance(baseline, str) or not baseline.watched or not placement.layers:
        return Importances()
    probe = Probe(placement, plain.ranges, plain.number_format, baseline.watched, baseline.error_weights)
    samples = baseline.samples[: _samples_to_trace(placement, evaluator)]
    return measure_importances(evaluator.model, evaluator.interface, samples, probe)


def _samples_to_trace(placement: Placement, evaluator: PlanEvaluator) -> int:
    values = sum(math.prod(evaluator.shapes.get(layer.name, ())) for layer in placement.layers)
    return max(_VALUES_TRACED // max(values, 1), RANKING_SAMPLES)


def best_method(
    candidates: Candidates, calibration: Calibration, latency: Latency, evaluator: PlanEvaluator
) -> tuple[Method, bool]:
    """The range method, and whether to tune the weights.

    Tuning flatters itself on the samples that it was fitted to, and the held-out ones must judge the
    choice. So the candidates are made without the last calibration samples, and tried on those.
    """
    assert evaluator.observed
    base, widest = candidates.base, candidates.widest
    methods, samples = methods_for(base.number_format, calibration.method), evaluator.observed.samples
    # A handful of samples says too little about single channels.
    by_default = calibration.method == "auto" and samples >= FEWEST_HELD_OUT
    asked = by_default if calibration.tune_weights is None else calibration.tune_weights
    tuned = asked and base.form != "nvdla" and any(map(takes_gains, widest.layers))
    if len(methods) == 1 or not isinstance(baseline := evaluator.tuning_baseline, Baseline):
        return methods[0], tuned
    rescalable = candidates.rescalable if tuned else {}
    free = [name for name, each in rescalable.items() if not latency.of_rescaling(each)]
    choices = [(method, tuned) for method in methods]
    if tuned and calibration.tune_weights is None:
        choices.append((methods[0], False))
    enough = max(_samples_to_trace(widest, evaluator) // 2, RANKING_SAMPLES)
    most = min(samples - candidates.statistics.samples or samples, enough)
    tried = {}
    for choice in choices:
        plan = candidates.plan(*choice, rescaled=free)
        variant = Simulation(baseline.model, plan, candidates.rounded_weights(plan))
        tried[choice] = baseline.figures(variant, f"trying {choice[0]}", most)
    evaluator.findings.measurements["methods"] = [
        {"method": method, "tuned": with_tuning} | figures.as_dict()
        for (method, with_tuning), figures in tried.items()
    ]

    return max(tried, key=lambda each: baseline.worst_sqnr(tried[each]) + _NOISE_DB * (each == choices[0]))
