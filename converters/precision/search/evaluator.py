"""Puts plans to the accuracy budget, and keeps layers in a higher precision until it holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from converters.data.dataset import FEWEST_HELD_OUT, Sample
from converters.evaluate.accuracy import Baseline, Figures
from converters.evaluate.budget import limits, refuse_limits, refuse_unmeasurable, shortfalls
from converters.evaluate.chance import likely_cause, near_chance
from converters.evaluate.runtime import CannotRun
from converters.evaluate.simulation import Simulation
from converters.evaluate.splits import Splits
from converters.findings import Check, Findings
from converters.graph.interface import Interface
from converters.precision.record import Plan
from converters.precision.search.sensitivity import candidates_to_keep
from converters.precision.structure import multiply_adds, source_names
from converters.settings.precision import Accuracy

Keeping = Callable[[Sequence[str]], Plan]
"""Makes the plan that keeps these layers in a higher precision."""

_RANKING_SAMPLES = 8
_NO_DATA = "the model has no calibration or validation data"
_NO_TWIN = "the model's own Q/DQ nodes are kept as trained, so there is no float model to compare with"
_SIMULATIONS = {
    "int8": "TensorRT's INT8 simulated on the CPU",
    "fp16": "simulated on the CPU: weights and tensors are rounded to FP16, but sums within a layer are FP32",
}


@dataclass
class Trial:
    model: ir.Model
    interface: Interface
    evidence: Splits
    budget: Accuracy
    findings: Findings
    rounded_weights: Mapping[str, np.ndarray] | None = None
    _figures: dict[tuple, Figures] = field(default_factory=dict)

    @cached_property
    def macs(self) -> dict[str, int]:
        return multiply_adds(self.model, self.interface)

    @cached_property
    def judge(self) -> Baseline | str:
        """On the samples that give the verdict. Or why there can be none."""
        return self._judge_on(self.evidence.samples)

    @cached_property
    def tuning_judge(self) -> Baseline | str:
        """On the samples by which choices are made."""
        return self._judge_on(self.evidence.tuning)

    def _judge_on(self, samples: Sequence[Sample]) -> Baseline | str:
        try:
            return Baseline(self.model, self.interface, samples) if samples else _NO_DATA
        except CannotRun as error:
            return error.cause

    def measure(self, judge: Baseline, plan: Plan, activity: str, most: int | None = None) -> Figures:
        identity = (judge, plan.method, plan.tuned, frozenset(plan.in_float), frozenset(plan.fp32), most)
        if identity not in self._figures:
            variant = Simulation(judge.model, plan, self.rounded_weights)
            self._figures[identity] = judge.figures(variant, activity, most)
        return self._figures[identity]

    def hold_as_it_is(self, precision: str) -> None:
        """For a graph that no plan changes: FP32, or INT8 by the model's own Q/DQ nodes."""
        if precision == "int8":
            relative = [name for name in self.budget.asked if name != "top1"]
            refuse_limits(relative, _NO_TWIN, "Set accuracy.top1 in its place, or give the float model.")
        judge = self._sound_judge()
        own = judge.own_figures() if judge else None
        if own and own.top1 is not None:
            figures = Figures(own.samples, None, None, top1=own.top1, labelled=own.labelled)
            self._conclude(figures, "the model as it is, on the CPU", "")
        elif judge and precision == "int8":
            self.findings.checks.append(Check.not_run("accuracy", f"{_NO_TWIN}, and no labelled classes"))

    def hold(self, candidates: Sequence[str], keeping: Keeping, *, search: bool = True) -> Plan:
        """The plan that holds the budget with the fewest `candidates` kept."""
        plan, kept = keeping(()), tuple[str, ...]()
        if plan.form and self.evidence.samples and not self.evidence.held_out:
            fix = "Samples that were calibrated on prove nothing, so add others, or remove the limit."
            refuse_limits(self.budget.asked, f"there are {self.evidence.shortage}", fix)
        if not (judge := self._sound_judge()):
            return plan
        figures = at_first = self.measure(judge, plan, f"simulating {plan.precision}")
        if figures.logit_sqnr_db is None and figures.agreement is None and not self.budget.asked:
            self.findings.checks.append(
                Check.not_run("accuracy", "the model has no float32 result to compare")
            )
            return plan
        if search and candidates and shortfalls(figures, self.budget):
            tuning, judge = self._judges_of_a_search(judge)
            for kept in self._search(tuning, candidates, keeping):
                plan = keeping(kept)
                figures = self.measure(judge, plan, f"judging with {len(kept)} layer(s) kept")
                if not shortfalls(figures, self.budget):
                    break
            refuse_unmeasurable(figures, self.budget)
        if shortfalls(figures, self.budget):
            higher = "fp16" if plan.form else "fp32"
            fix = f"Check `preprocess` and the data. Otherwise build in {higher}, or relax `accuracy`."
            self._conclude(figures, self._failure(plan, at_first, figures, candidates, kept), fix)
        elif self.evidence.shortage and not self.budget.asked:
            self.findings.checks.append(Check.not_run("accuracy", self.evidence.shortage))
        else:
            self._conclude(figures, _SIMULATIONS[plan.precision], "")
        return plan

    def share(self, names: Sequence[str]) -> float:
        """Of the multiply-adds."""
        return sum(self.macs.get(name, 0) for name in names) / max(sum(self.macs.values()), 1)

    def _sound_judge(self) -> Baseline | None:
        """The judge, once the model itself has proved sound and every limit measurable."""
        if isinstance(self.judge, str):
            needs = "a `twin` for each of `plugin_ops`" if self.evidence.samples else "validation.data"
            refuse_limits(self.budget.asked, self.judge, f"Give {needs}, or remove the limit.")
            self.findings.checks.append(Check.not_run("accuracy", self.judge))
            return None
        own = self.judge.own_figures()
        self._refuse_poor_classifier(self.judge, own)
        refuse_unmeasurable(own, self.budget)
        if own.labelled and own.labelled < own.samples:
            self.findings.warnings.append(
                f"Top-1 counts only the {own.labelled} of {own.samples} samples that have a label."
            )
        return self.judge

    def _refuse_poor_classifier(self, judge: Baseline, own: Figures) -> None:
        """No precision can mend a model that is at chance, or under `top1`, before any rounding."""
        if own.top1 is None or not (found := judge.predictions()):
            return
        places = [index for index, sample in enumerate(judge.samples) if sample.label is not None]
        samples, predicted, classes = [judge.samples[index] for index in places], found[0][places], found[1]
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

    def _judges_of_a_search(self, judge: Baseline) -> tuple[Baseline, Baseline]:
        """One to choose the layers, and one whose samples had no part in that."""
        samples = self.evidence.samples
        if self.evidence.tuning and (self.evidence.held_out or not self.budget.asked):
            assert isinstance(self.tuning_judge, Baseline)
            return self.tuning_judge, judge
        taken = samples[: min(_RANKING_SAMPLES, max(len(samples) - FEWEST_HELD_OUT, len(samples) // 4, 1))]
        digests = {sample.digest for sample in taken}
        rest = [sample for sample in samples if sample.digest not in digests]
        self.evidence = replace(self.evidence, held_out=len({sample.digest for sample in rest}))
        if not rest:
            refuse_limits(self.budget.asked, "choosing layers took the only sample", "Give more samples.")
        return Baseline(self.model, self.interface, taken), Baseline(
            self.model, self.interface, rest or taken
        )

    def _search(
        self, judge: Baseline, candidates: Sequence[str], keeping: Keeping
    ) -> Iterator[tuple[str, ...]]:
        alone = {}
        for number, name in enumerate(candidates, start=1):
            only = keeping([other for other in candidates if other != name])
            activity = f"ranking layer {number} of {len(candidates)}"
            alone[name] = self.measure(judge, only, activity, _RANKING_SAMPLES).logit_sqnr_db or 0.0
        ranked = sorted(candidates, key=lambda name: alone[name])
        names = source_names(self.interface, self.model)
        self.findings.measurements["sensitivity"] = [
            {"layer": names[name], "sqnr_db": round(alone[name], 2)} for name in ranked
        ]

        def holds(kept: Sequence[str]) -> bool:
            figures = self.measure(judge, keeping(kept), f"keeping {len(kept)} layer(s)")
            return not shortfalls(figures, self.budget.model_copy(update={"top1": None}))

        costs = {name: self.macs.get(name, 0) for name in candidates}
        return candidates_to_keep(ranked, costs, sum(costs.values()) - sum(self.macs.values()) / 2, holds)

    def _failure(
        self, plan: Plan, at_first: Figures, figures: Figures, candidates: Sequence[str], kept: Sequence[str]
    ) -> str:
        precision, before = plan.precision.upper(), "; ".join(shortfalls(at_first, self.budget))
        detail = f"in {precision}, {before} on {at_first.samples} samples."
        if kept:
            names = source_names(self.interface, self.model)
            left = self.share([name for name in candidates if name not in kept])
            detail += (
                f" With {len(kept)} layer(s) in a higher precision (the most sensitive: "
                f"{', '.join(names[name] for name in kept[:3])}) and only {left:.0%} of the "
                f"multiply-adds left in {precision}, still {'; '.join(shortfalls(figures, self.budget))}."
            )
        return detail

    def _conclude(self, figures: Figures, detail: str, fix: str) -> None:
        """Records the verdict. One that has a `fix` is a failure."""
        self.findings.measurements |= {"accuracy": figures.as_dict(), "limits": limits(figures, self.budget)}
        check = Check(
            name="accuracy", status="failed" if fix else "passed", detail=detail, figures=figures.as_dict()
        )
        self.findings.require(check, fix)
