"""The evaluator measures plans against FP32, and keeps layers in a higher precision to meet the budget."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from converters.data.dataset import Sample
from converters.evaluate.accuracy import Baseline, Figures
from converters.evaluate.budget import limits, refuse_limits, refuse_unmeasurable, shortfalls
from converters.evaluate.chance import likely_cause, near_chance
from converters.evaluate.figures import FEWEST_HELD_OUT
from converters.evaluate.runtime import CannotRun
from converters.evaluate.simulation import Simulation
from converters.evaluate.splits import Splits
from converters.findings import Check, Findings
from converters.graph.interface import Interface
from converters.precision.record import Plan
from converters.precision.search.sensitivity import candidates_to_keep
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import multiply_adds, source_names
from converters.settings.precision import Accuracy

Fallback = Callable[[Sequence[str]], Plan]
"""Makes the plan that keeps these layers in a higher precision."""

_RANKING_SAMPLES = 8
_NO_DATA = "the model has no calibration or validation data"
_NO_TWIN = "the model's own Q/DQ nodes are kept as trained, so there is no float model to compare with"
_FP16_SIMULATION = (
    "simulated on the CPU: weights and tensors are rounded to FP16, but sums within a layer are FP32"
)


@dataclass
class PlanEvaluator:
    """An evaluator holds what all the plans of one search share: model, statistics, samples and budget."""

    model: ir.Model
    interface: Interface
    observed: Statistics | None
    splits: Splits
    budget: Accuracy
    findings: Findings
    rounded_weights: Mapping[str, np.ndarray] | None = None
    _figures: dict[tuple, Figures] = field(default_factory=dict)

    @cached_property
    def macs(self) -> dict[str, int]:
        return multiply_adds(self.model, self.interface)

    @cached_property
    def names(self) -> dict[str, str]:
        return source_names(self.interface, self.model)

    @property
    def tuning_budget(self) -> Accuracy:
        """The budget without `top1`, which is a figure of the held-out samples."""
        return self.budget.model_copy(update={"top1": None})

    def by_source_name(self, reasons: Mapping[str, str]) -> dict[str, str]:
        return {self.names[name]: reason for name, reason in reasons.items()}

    @cached_property
    def baseline(self) -> Baseline | str:
        """FP32's results on the samples that give the verdict, or why there can be none."""
        return self._baseline_on(self.splits.samples)

    @cached_property
    def tuning_baseline(self) -> Baseline | str:
        """The same on the samples by which choices are made."""
        return self._baseline_on(self.splits.tuning)

    def _baseline_on(self, samples: Sequence[Sample]) -> Baseline | str:
        try:
            return Baseline(self.model, self.interface, samples) if samples else _NO_DATA
        except CannotRun as error:
            return error.cause

    def measure(self, baseline: Baseline, plan: Plan, activity: str, most: int | None = None) -> Figures:
        identity = (baseline, plan.method, plan.tuned, frozenset(plan.in_float), frozenset(plan.fp32), most)
        if identity not in self._figures:
            variant = Simulation(baseline.model, plan, self.rounded_weights)
            self._figures[identity] = baseline.figures(variant, activity, most)
        return self._figures[identity]

    def check_without_plan(self, *, trained: bool) -> None:
        """For a graph that no plan changes: FP32, or one that was `trained` with Q/DQ nodes."""
        if trained:
            relative = [name for name in self.budget.asked if name != "top1"]
            refuse_limits(relative, _NO_TWIN, "Set accuracy.top1 in its place, or give the float model.")
        baseline = self._sound_baseline()
        own = baseline.own_figures() if baseline else None
        if own and own.top1 is not None:
            figures = Figures(own.samples, None, None, top1=own.top1, labelled=own.labelled)
            self._conclude(figures, "the model as it is, on the CPU", "")
        elif baseline and trained:
            self._not_run(f"{_NO_TWIN}, and no labelled classes")

    def meet_budget(self, candidates: Sequence[str], fallback: Fallback, *, search: bool = True) -> Plan:
        """The plan that holds the budget with the fewest `candidates` kept."""
        plan, kept = fallback(()), tuple[str, ...]()
        if plan.form and self.splits.samples and not self.splits.held_out:
            fix = "Samples that were calibrated on prove nothing, so add others, or remove the limit."
            refuse_limits(self.budget.asked, f"there are {self.splits.shortage}", fix)
        if not (baseline := self._sound_baseline()):
            return plan
        figures = at_first = self.measure(baseline, plan, f"simulating {plan.precision}")
        if figures.logit_sqnr_db is None and figures.agreement is None and not self.budget.asked:
            self._not_run("the model has no float32 result to compare")
            return plan
        if search and candidates and shortfalls(figures, self.budget):
            tuning, baseline = self._baselines_of_a_search(baseline)
            for kept in self._sensitivity_search(tuning, candidates, fallback):
                plan = fallback(kept)
                figures = self.measure(baseline, plan, f"judging with {len(kept)} layer(s) kept")
                if not shortfalls(figures, self.budget):
                    break
            refuse_unmeasurable(figures, self.budget)
        if shortfalls(figures, self.budget):
            higher = "fp16" if plan.form else "fp32"
            fix = f"Check `preprocess` and the data. Otherwise build in {higher}, or relax `accuracy`."
            self._conclude(figures, self._failure(plan, at_first, figures, candidates, kept), fix)
        elif self.splits.shortage and not self.budget.asked:
            self._not_run(self.splits.shortage)
        else:
            quantized = f"TensorRT's {plan.precision.upper()} simulated on the CPU"
            self._conclude(figures, quantized if plan.form else _FP16_SIMULATION, "")
        return plan

    def share(self, nodes: Iterable[str]) -> float:
        """The share of the multiply-adds that these nodes have."""
        return sum(self.macs.get(name, 0) for name in nodes) / max(sum(self.macs.values()), 1)

    def _sound_baseline(self) -> Baseline | None:
        """The baseline, once the model itself has proved sound and every limit measurable."""
        if isinstance(self.baseline, str):
            needs = "a `twin` for each of `plugin_ops`" if self.splits.samples else "validation.data"
            refuse_limits(self.budget.asked, self.baseline, f"Give {needs}, or remove the limit.")
            self._not_run(self.baseline)
            return None
        own = self.baseline.own_figures()
        self._refuse_poor_classifier(self.baseline, own)
        refuse_unmeasurable(own, self.budget)
        if own.labelled and own.labelled < own.samples:
            self.findings.warnings.append(
                f"Top-1 counts only the {own.labelled} of {own.samples} samples that have a label."
            )
        return self.baseline

    def _refuse_poor_classifier(self, baseline: Baseline, own: Figures) -> None:
        """No precision can mend a model that is at chance, or under `top1`, before any rounding."""
        if own.top1 is None or not (found := baseline.predictions()):
            return
        places = [index for index, sample in enumerate(baseline.samples) if sample.label is not None]
        samples = [baseline.samples[index] for index in places]
        predicted, classes = found[0][places], found[1]
        fix = "Check `preprocess`, and that the labels count from 0 in the order of the model's classes."
        if self.budget.top1 is None and near_chance(predicted, np.array([s.label for s in samples]), classes):
            fault = f"near chance for {classes} classes"
            fix += " If the labels are not this output's classes, set `accuracy.top1: 0`."
        elif self.budget.top1 and own.top1 < self.budget.top1 - 1e-9:
            fault = f"under {self.budget.top1:.3g}"
        else:
            return
        detail = f"the model's own top-1 is {own.top1:.3g}, {fault}, on {len(samples)} labelled samples. "
        detail += likely_cause(self.model, self.interface, samples, predicted)
        figures = Figures(own.samples, None, None, top1=own.top1, labelled=own.labelled)
        self._conclude(figures, detail.strip(), fix)

    def _baselines_of_a_search(self, baseline: Baseline) -> tuple[Baseline, Baseline]:
        """One to choose the layers, and one whose samples had no part in that."""
        samples = self.splits.samples
        if self.splits.tuning and (self.splits.held_out or not self.budget.asked):
            assert isinstance(self.tuning_baseline, Baseline)
            return self.tuning_baseline, baseline
        taken = samples[: min(_RANKING_SAMPLES, max(len(samples) - FEWEST_HELD_OUT, len(samples) // 4, 1))]
        digests = {sample.digest for sample in taken}
        rest = [sample for sample in samples if sample.digest not in digests]
        self.splits = replace(self.splits, held_out=len({sample.digest for sample in rest}))
        if not rest:
            refuse_limits(self.budget.asked, "choosing layers took the only sample", "Give more samples.")
        tuning = Baseline(self.model, self.interface, taken)
        return tuning, Baseline(self.model, self.interface, rest or taken)

    def _sensitivity_search(
        self, baseline: Baseline, candidates: Sequence[str], fallback: Fallback
    ) -> Iterator[tuple[str, ...]]:
        """Ranks the layers by the error that each gives alone. Then it proposes sets of them to keep."""
        alone = {}
        for number, name in enumerate(candidates, start=1):
            only = fallback([other for other in candidates if other != name])
            activity = f"ranking layer {number} of {len(candidates)}"
            alone[name] = self.measure(baseline, only, activity, _RANKING_SAMPLES).logit_sqnr_db or 0.0
        ranked = sorted(candidates, key=lambda name: alone[name])
        self.findings.measurements["sensitivity"] = [
            {"layer": self.names[name], "sqnr_db": round(alone[name], 2)} for name in ranked
        ]

        def holds(kept: Sequence[str]) -> bool:
            figures = self.measure(baseline, fallback(kept), f"keeping {len(kept)} layer(s)")
            return not shortfalls(figures, self.tuning_budget)

        costs = {name: self.macs.get(name, 0) for name in candidates}
        return candidates_to_keep(ranked, costs, sum(costs.values()) - sum(self.macs.values()) / 2, holds)

    def _failure(
        self, plan: Plan, at_first: Figures, figures: Figures, candidates: Sequence[str], kept: Sequence[str]
    ) -> str:
        precision, before = plan.precision.upper(), "; ".join(shortfalls(at_first, self.budget))
        detail = f"in {precision}, {before} on {at_first.samples} samples."
        if kept:
            left = self.share([name for name in candidates if name not in kept])
            detail += (
                f" With {len(kept)} layer(s) in a higher precision (the most sensitive: "
                f"{', '.join(self.names[name] for name in kept[:3])}) and only {left:.0%} of the "
                f"multiply-adds left in {precision}, still {'; '.join(shortfalls(figures, self.budget))}."
            )
        return detail

    def _not_run(self, reason: str) -> None:
        self.findings.checks.append(Check.not_run("accuracy", reason))

    def _conclude(self, figures: Figures, detail: str, fix: str) -> None:
        """Records the verdict. One that has a `fix` is a failure."""
        values = figures.as_dict()
        self.findings.measurements |= {"accuracy": values, "limits": limits(figures, self.budget)}
        check = Check(name="accuracy", status="failed" if fix else "passed", detail=detail, figures=values)
        self.findings.require(check, fix)
