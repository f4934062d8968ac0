"""Chooses an INT8 plan: the ranges' source, whether to tune the weights, and the layers left in float."""

from collections.abc import Sequence
from pathlib import Path

from converters.data.dataset import FEWEST_HELD_OUT
from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline
from converters.evaluate.budget import shortfalls
from converters.evaluate.simulation import Simulation
from converters.precision.quantization.placement import AFTER_A_CLIP, float_by_rule, place_plan
from converters.precision.record import Plan
from converters.precision.search.candidates import Recipes
from converters.precision.search.diagnostics import layer_errors, range_table
from converters.precision.search.evaluator import Trial
from converters.precision.search.user_cache import adopt_cache, refuse_collapse
from converters.precision.statistics.methods import METHODS, Method
from converters.precision.statistics.tables import PARTIAL, Statistics
from converters.precision.structure import FLOAT, WEIGHTED, key, layers, name_of, op, source_names
from converters.settings.precision import Calibration

_FOR_THE_BUDGET = "needed for the accuracy budget"
# The first method is the best on most networks, so another must beat it by more than chance.
_NOISE_DB = 0.5


def plan_int8(
    base: Plan, statistics: Statistics | None, folder: Path | None, calibration: Calibration, trial: Trial
) -> Plan:
    """`statistics` were read from `folder`."""
    assert base.form
    graph = trial.model.graph
    _refuse_other_floats(trial)
    in_float = float_by_rule(graph, base.form, statistics.peaks if statistics else {}, trial.macs)
    for layer in layers(graph):
        if statistics and (seen := statistics.tensors.get(name_of(layer.input))) and seen.infinite:
            in_float[layer.name] = "its input holds infinity"
    base = base.model_copy(update={"in_float": in_float})
    recipes = Recipes(trial.model, statistics, base) if statistics else None
    if calibration.cache:
        measured = recipes.plan("minmax", tuned=False) if recipes else None
        first = adopt_cache(calibration.cache, trial.model, trial.interface, base, measured, trial.findings)

        def keeping(kept: Sequence[str]) -> Plan:
            return first.model_copy(
                update={"in_float": first.in_float | dict.fromkeys(kept, _FOR_THE_BUDGET)}
            )
    else:
        assert recipes and statistics and folder
        method, tuned = _choose(base, calibration, trial, folder, statistics.samples)
        if tuned:
            trial.rounded_weights = recipes.rounded_weights
            tuned = bool(trial.rounded_weights)

        def keeping(kept: Sequence[str]) -> Plan:
            return recipes.plan(method, tuned, dict.fromkeys(kept, _FOR_THE_BUDGET))

    candidates = [layer.name for layer in place_plan(graph, keeping(())).layers]
    plan = trial.hold(candidates, keeping, search=base.form != "nvdla")
    _report(plan, statistics, trial)
    if calibration.cache and not trial.evidence.samples:
        refuse_collapse(trial, plan)
    return plan


def _refuse_other_floats(trial: Trial) -> None:
    """Only float32 tensors get a range, so such a model would build with nothing in INT8."""
    weighted = [node for node in trial.model.graph if op(node) in WEIGHTED]
    dtypes = [node.outputs[0].dtype for node in weighted]
    if dtypes and dtypes[0] and dtypes[0].is_floating_point() and FLOAT not in dtypes:
        name = source_names(trial.interface, trial.model)[key(weighted[0])]
        raise EngineryError(
            f"INT8 is made from a float32 model, but layers such as '{name}' compute in {dtypes[0].numpy()}.",
            "Export the model in float32: in PyTorch, without .half() or .double().",
        )


def _choose(
    base: Plan, calibration: Calibration, trial: Trial, folder: Path, samples: int
) -> tuple[Method, bool]:
    """Tuning flatters itself on the samples that it was fitted to, and the held-out ones must judge the
    choice. So each candidate is made without the last calibration samples, and tried on those.
    """
    # A handful of samples says too little about single channels.
    by_default = calibration.method == "auto" and samples >= FEWEST_HELD_OUT
    asked = by_default if calibration.tune_weights is None else calibration.tune_weights
    tuned = asked and base.form != "nvdla"
    if calibration.method != "auto":
        return calibration.method, tuned
    if not isinstance(judge := trial.tuning_judge, Baseline):
        return METHODS[0], tuned
    partial = Statistics.read(folder, PARTIAL)
    recipes = Recipes(trial.model, partial, base)
    rounded = recipes.rounded_weights if tuned else {}
    choices = [(method, bool(rounded)) for method in METHODS]
    if rounded and calibration.tune_weights is None:
        choices.append((METHODS[0], False))
    tried = {
        choice: judge.figures(
            Simulation(judge.model, recipes.plan(*choice), rounded),
            f"trying {choice[0]}",
            samples - partial.samples or None,
        )
        for choice in choices
    }
    trial.findings.measurements["methods"] = [
        {"method": method, "tuned": with_tuning} | figures.as_dict()
        for (method, with_tuning), figures in tried.items()
    ]
    budget = trial.budget.model_copy(update={"top1": None})  # which is a figure of the held-out samples

    def merit(choice: tuple[Method, bool]) -> tuple[bool, float]:
        sqnr = (tried[choice].logit_sqnr_db or 0) + _NOISE_DB * (choice == choices[0])
        return not shortfalls(tried[choice], budget), sqnr

    return max(tried, key=merit)


def _report(plan: Plan, statistics: Statistics | None, trial: Trial) -> None:
    findings, names = trial.findings, source_names(trial.interface, trial.model)
    placement = place_plan(trial.model.graph, plan)
    share = trial.share([layer.name for layer in placement.layers])
    findings.facts |= {
        "method": plan.method,
        "tuned_weights": plan.tuned,
        "kept_in_float": {names[name]: reason for name, reason in plan.in_float.items()},
        "int8_share": round(share, 4),
    }
    if clipped := [names[name] for name, reason in plan.in_float.items() if reason == AFTER_A_CLIP]:
        findings.warnings.append(
            f"These layers read a Clip with a negative minimum, and stay out of INT8: {', '.join(clipped)}. "
            "TensorRT 8.5 builds a wrong engine from Q/DQ nodes after such a Clip."
        )
    if kept := [names[name] for name, reason in plan.in_float.items() if reason == _FOR_THE_BUDGET]:
        findings.warnings.append(
            f"To hold the accuracy budget, these layers stay out of INT8: {', '.join(kept)}. "
            f"{share:.0%} of the multiply-adds are left in INT8."
        )
    elif share < 0.5:
        findings.warnings.append(f"Only {share:.0%} of the multiply-adds can run in INT8.")
    if trial.evidence.samples and isinstance(trial.judge, Baseline):
        findings.measurements["layers"], gains = layer_errors(trial, plan)
        if gains:
            findings.require(gains, "Set calibration.tune_weights to false, and report this as a bug.")
    if statistics:
        findings.measurements["ranges"] = range_table(plan, placement, statistics, names)
