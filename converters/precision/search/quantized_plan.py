"""A quantized plan chooses the ranges' source, whether to tune the weights, and the layers left in float."""

from collections.abc import Sequence
from pathlib import Path

from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline
from converters.evaluate.budget import shortfalls
from converters.evaluate.figures import FEWEST_HELD_OUT
from converters.evaluate.simulation import Simulation
from converters.graph.names import key, name_of
from converters.graph.operators import WEIGHTED, op
from converters.precision.formats.number_format import NumberFormat
from converters.precision.quantization.exclusions import float_by_rule
from converters.precision.quantization.placement import place_plan
from converters.precision.record import FOR_THE_BUDGET, Plan
from converters.precision.search.candidates import Candidates
from converters.precision.search.diagnostics import report
from converters.precision.search.evaluator import PlanEvaluator
from converters.precision.search.user_cache import plan_from_cache, refuse_collapse
from converters.precision.statistics.methods import Method, methods_for
from converters.precision.statistics.tables import PARTIAL, Statistics
from converters.precision.structure import FLOAT, layers
from converters.settings.precision import Calibration, Scheme

# The first method is the best on most networks, so another must beat it by more than chance.
_NOISE_DB = 0.5


def quantized_plan(
    fp16: Plan, scheme: Scheme, calibration: Calibration, folder: Path | None, evaluator: PlanEvaluator
) -> Plan:
    """`folder` has the Calibrate stage's files. The FP16 plan still holds for all that is not quantized."""
    graph, observed = evaluator.model.graph, evaluator.observed
    form = "qdq" if any(node.op_type in scheme.qdq_for for node in graph.all_nodes()) else scheme.form
    assert form
    base = fp16.replace(precision=scheme.precision, form=form, percentile=calibration.percentile)
    _refuse_other_floats(base.number_format, evaluator)
    peaks = observed.peaks if observed else {}
    in_float = float_by_rule(graph, form, base.number_format, peaks, evaluator.macs)
    for layer in layers(graph):
        if observed and (seen := observed.tensors.get(name_of(layer.input))) and seen.infinite:
            in_float[layer.name] = "its input holds infinity"
    base = base.replace(in_float=in_float)
    candidates = Candidates(evaluator.model, observed, base) if observed else None
    if calibration.cache:
        measured = candidates.plan("minmax", tuned=False) if candidates else None
        cached = plan_from_cache(calibration.cache, base, measured, evaluator)

        def fallback(kept: Sequence[str]) -> Plan:
            return cached.replace(in_float=cached.in_float | dict.fromkeys(kept, FOR_THE_BUDGET))
    else:
        assert candidates and observed and folder
        method, tuned = _best_method(base, calibration, evaluator, folder, observed.samples)
        evaluator.rounded_weights = candidates.rounded_weights if tuned else {}

        def fallback(kept: Sequence[str]) -> Plan:
            return candidates.plan(method, bool(evaluator.rounded_weights), kept)

    quantized = [layer.name for layer in place_plan(graph, fallback(())).layers]
    plan = evaluator.meet_budget(quantized, fallback, search=form != "nvdla")
    report(plan, evaluator)
    if calibration.cache and not evaluator.splits.samples:
        refuse_collapse(plan, evaluator)
    return plan


def trained_plan(fp16: Plan, scheme: Scheme, evaluator: PlanEvaluator) -> Plan:
    """A model that was trained with Q/DQ nodes keeps them, and gets no more."""
    if scheme.form == "nvdla":
        raise EngineryError(
            "The model was trained with Q/DQ nodes, which NVDLA's compiler cannot read.",
            "Give NVDLA the float Caffe model.",
        )
    plan = fp16.replace(precision=scheme.precision, form="qdq", method="trained")
    share = evaluator.share(
        key(node)
        for node in evaluator.model.graph
        if all(value and op(value.producer()) == "DequantizeLinear" for value in node.inputs[:2])
    )
    evaluator.findings.facts |= {"method": "trained", f"{plan.precision}_share": round(share, 4)}
    if share < 0.5:
        evaluator.findings.warnings.append(
            f"The model's own Q/DQ nodes put only {share:.0%} of the multiply-adds in "
            f"{plan.number_format.title}, and none are added. To calibrate the whole model, "
            "give its float version."
        )
    evaluator.check_without_plan(trained=True)
    return plan


def _refuse_other_floats(fmt: NumberFormat, evaluator: PlanEvaluator) -> None:
    """Only float32 tensors get a range, so such a model would build with nothing quantized."""
    weighted = [node for node in evaluator.model.graph if op(node) in WEIGHTED]
    dtypes = [node.outputs[0].dtype for node in weighted]
    if dtypes and dtypes[0] and dtypes[0].is_floating_point() and FLOAT not in dtypes:
        name, dtype = evaluator.names[key(weighted[0])], dtypes[0].numpy()
        raise EngineryError(
            f"{fmt.title} is made from a float32 model, but layers such as '{name}' compute in {dtype}.",
            "Export the model in float32: in PyTorch, without .half() or .double().",
        )


def _best_method(
    base: Plan, calibration: Calibration, evaluator: PlanEvaluator, folder: Path, samples: int
) -> tuple[Method, bool]:
    """The range method, and whether to tune the weights.

    Tuning flatters itself on the samples that it was fitted to, and the held-out ones must judge the
    choice. So each candidate is made without the last calibration samples, and tried on those.
    """
    methods = methods_for(base.number_format, calibration.method)
    # A handful of samples says too little about single channels.
    by_default = calibration.method == "auto" and samples >= FEWEST_HELD_OUT
    asked = by_default if calibration.tune_weights is None else calibration.tune_weights
    tuned = asked and base.form != "nvdla"
    if len(methods) == 1 or not isinstance(baseline := evaluator.tuning_baseline, Baseline):
        return methods[0], tuned
    partial = Statistics.read(folder, PARTIAL)
    candidates = Candidates(evaluator.model, partial, base)
    rounded = candidates.rounded_weights if tuned else {}
    choices = [(method, bool(rounded)) for method in methods]
    if rounded and calibration.tune_weights is None:
        choices.append((methods[0], False))
    tried = {
        choice: baseline.figures(
            Simulation(baseline.model, candidates.plan(*choice), rounded),
            f"trying {choice[0]}",
            samples - partial.samples or None,
        )
        for choice in choices
    }
    evaluator.findings.measurements["methods"] = [
        {"method": method, "tuned": with_tuning} | figures.as_dict()
        for (method, with_tuning), figures in tried.items()
    ]

    def merit(choice: tuple[Method, bool]) -> tuple[bool, float]:
        sqnr = (tried[choice].logit_sqnr_db or 0) + _NOISE_DB * (choice == choices[0])
        return not shortfalls(tried[choice], evaluator.tuning_budget), sqnr

    return max(tried, key=merit)
