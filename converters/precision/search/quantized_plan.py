"""A quantized plan chooses the ranges' source, whether to tune the weights, and the layers left in float."""

from collections.abc import Collection
from pathlib import Path

from converters.aims import HARDLY_FASTER
from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline
from converters.graph.names import key, name_of
from converters.graph.operators import WEIGHTED, op
from converters.precision.formats.number_format import NumberFormat
from converters.precision.quantization.exclusions import float_by_rule
from converters.precision.quantization.placement import place, place_plan, range_source
from converters.precision.record import FOR_THE_BUDGET, Plan
from converters.precision.search.candidates import Candidates
from converters.precision.search.diagnostics import report
from converters.precision.search.evaluator import PlanEvaluator
from converters.precision.search.fallback import FallbackSearch
from converters.precision.search.latency import Latency
from converters.precision.search.proposal import Proposal
from converters.precision.search.trials import importances_of
from converters.precision.search.user_cache import plan_from_cache, refuse_collapse
from converters.precision.sensitivity.gradients import Importances
from converters.precision.statistics.gather import gather
from converters.precision.statistics.tables import PARTIAL, Statistics, with_doubts
from converters.precision.structure import FLOAT, layers
from converters.settings.precision import Calibration, Scheme


def quantized_plan(
    fp16: Plan, scheme: Scheme, calibration: Calibration, folder: Path | None, evaluator: PlanEvaluator
) -> Plan:
    """`folder` has the Calibrate stage's files. The FP16 plan still holds for all that is not quantized."""
    graph = evaluator.model.graph
    form = "qdq" if any(node.op_type in scheme.qdq_for for node in graph.all_nodes()) else scheme.form
    base = _base_plan(fp16.replace(form=form, percentile=calibration.percentile), scheme, evaluator)
    if calibration.cache:
        plan = _cached_plan(calibration.cache, base, scheme, evaluator)
    else:
        assert folder and evaluator.observed
        statistics = with_doubts(Statistics.read(folder, PARTIAL), evaluator.observed)
        proposal = Proposal(base, scheme, calibration, statistics, evaluator)
        if form == "cache" and scheme.may_take_qdq and proposal.aim.is_out_of_reach:
            base = _base_plan(base.replace(form="qdq"), scheme, evaluator)
            # TensorRT 8.5 can make Q/DQ slower than FP16, which is no better than a cache that holds.
            is_slow = scheme.tensorrt_8 and _is_hardly_faster(base, scheme, evaluator)
            if not is_slow or proposal.aim.collapses:
                proposal = Proposal(base, scheme, calibration, statistics, evaluator)
                evaluator.findings.facts["form_reason"] = "from a cache, this model would lose too much"
        plan = proposal.judged()
    report(plan, evaluator)
    return plan


def _base_plan(fp16: Plan, scheme: Scheme, evaluator: PlanEvaluator) -> Plan:
    """All that holds in a form, whatever the ranges are."""
    graph, observed = evaluator.model.graph, evaluator.observed
    base = fp16.replace(precision=scheme.precision)
    assert base.form
    _refuse_other_floats(base.number_format, evaluator)
    peaks = observed.peaks if observed else {}
    in_float = float_by_rule(graph, base, scheme.tensorrt_8, peaks, evaluator.shapes, evaluator.macs)
    for layer in layers(graph):
        read = name_of(range_source(layer, base.form))
        if observed and (seen := observed.tensors.get(read)) and seen.infinite:
            in_float[layer.name] = "its input holds infinity"
    return base.replace(in_float=in_float)


def _is_hardly_faster(plan: Plan, scheme: Scheme, evaluator: PlanEvaluator) -> bool:
    assert plan.form
    graph = evaluator.model.graph
    latency = Latency(graph, plan.form, scheme, evaluator.shapes, evaluator.macs)
    return latency.of(latency.mask(place(graph, plan.form, plan.in_float).quantized)) > HARDLY_FASTER


def _cached_plan(cache: Path, base: Plan, scheme: Scheme, evaluator: PlanEvaluator) -> Plan:
    """The user's ranges hold for every layer, unless that breaks the budget."""
    graph, observed = evaluator.model.graph, evaluator.observed
    assert base.form
    widest = place(graph, base.form, base.in_float)
    unweighted = Candidates(graph, observed, base, widest, Importances()) if observed else None
    measured = unweighted.plan("minmax", tuned=False) if unweighted else None
    cached = plan_from_cache(cache, base, measured, evaluator)
    placement = place_plan(graph, cached)
    latency = Latency(graph, base.form, scheme, evaluator.shapes, evaluator.macs)

    def latency_of(kept: Collection[str]) -> float:
        return latency.of(latency.mask(set(placement.quantized).difference(kept)))

    def ranking(baseline: Baseline) -> list[str]:
        seen = observed or next(gather(evaluator.model, evaluator.interface, baseline.samples))
        importances = importances_of(baseline, cached, placement, evaluator)
        noises = Candidates(graph, seen, cached, placement, importances).noises(cached)
        search = FallbackSearch(noises, placement.quantized, {}, latency, evaluator.macs)
        evaluator.record_sensitivity(search.alone())
        return search.ranking(search.predict())

    plan = evaluator.meet_budget(
        placement.quantized * (base.form != "nvdla"),
        lambda kept: cached.replace(in_float=cached.in_float | dict.fromkeys(kept, FOR_THE_BUDGET)),
        ranking,
        latency_of,
    )
    evaluator.findings.facts["estimated_latency"] = round(latency_of(plan.in_float), 2)
    if not evaluator.splits.samples:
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
