"""The evaluator measures plans against FP32, and keeps layers in a higher precision to meet the budget."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from converters.data.dataset import Sample
from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline, Figures
from converters.evaluate.budget import limits, refuse_limits, refuse_unmeasurable, shortfalls, words_for
from converters.evaluate.chance import likely_cause, near_chance
from converters.evaluate.figures import FEWEST_HELD_OUT
from converters.evaluate.measurement import Measurement
from converters.evaluate.near_nothing import near_nothing, what_it_finds
from converters.evaluate.reference import JUDGED, Reference
from converters.evaluate.runtime import CannotRun
from converters.evaluate.simulation import Simulation
from converters.evaluate.splits import Splits
from converters.findings import Check, Findings
from converters.graph.interface import Interface
from converters.precision.record import Plan
from converters.precision.search.fewest_layers import LatencyOf, candidates_to_keep
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import multiply_adds, sizes, source_names
from converters.settings.precision import ABSOLUTE_LIMITS, Accuracy

Fallback = Callable[[Sequence[str]], Plan]
"""Makes the plan that keeps these layers in a higher precision."""
Ranking = Callable[[Baseline], Sequence[str]]
"""Gives the layers in the order in which to keep them, going by the baseline's samples."""
T = TypeVar("T")

RANKING_SAMPLES = 8
_NO_DATA = "the model has no calibration or validation data"
_NO_TWIN = "the model's own Q/DQ nodes are kept as trained, so there is no float model to compare with"
_NOTHING_FOUND = "the float model finds nothing clear in these samples, so check them and `preprocess`"
_NOTHING_LABELLED = "nothing is labelled in the samples that judge it"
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
    reference: Reference | None = None
    rounded_weights: Callable[[Plan], Mapping[str, np.ndarray]] = lambda plan: {}
    _figures: dict[tuple, tuple[Figures, Measurement | None]] = field(default_factory=dict)
    _latest: Measurement | None = None
    """That of the plan that was judged last, which the verdict is about."""

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return sizes(self.model, self.interface)

    @cached_property
    def macs(self) -> dict[str, int]:
        return multiply_adds(self.model, self.shapes)

    @cached_property
    def names(self) -> dict[str, str]:
        return source_names(self.interface, self.model)

    @property
    def tuning_budget(self) -> Accuracy:
        """The budget without the limits that only the held-out samples can be held to."""
        return self.budget.model_copy(update=dict.fromkeys((*ABSOLUTE_LIMITS, "retain")))

    def by_source_name(self, reasons: Mapping[str, str]) -> dict[str, str]:
        return {self.names[name]: reason for name, reason in reasons.items()}

    @cached_property
    def baseline(self) -> Baseline | str:
        """FP32's results on the samples that give the verdict, or why there can be none."""
        return self._baseline_on(self.splits.samples, judging=True)

    @cached_property
    def tuning_baseline(self) -> Baseline | str:
        """The same on the samples by which choices are made."""
        return self._baseline_on(self.splits.tuning)

    def _baseline_on(self, samples: Sequence[Sample], judging: bool = False) -> Baseline | str:
        if not samples:
            return _NO_DATA
        try:
            return (
                self._judging_baseline(samples) if judging else Baseline(self.model, self.interface, samples)
            )
        except CannotRun as error:
            return error.cause

    def _judging_baseline(self, samples: Sequence[Sample]) -> Baseline:
        known = self.reference.outputs if self.reference else None
        return Baseline(self.model, self.interface, samples, known=known, low_cut=True)

    def measure(self, baseline: Baseline, plan: Plan, activity: str, most: int | None = None) -> Figures:
        """The samples that give the verdict also give the task's metric, from the same pass."""
        decisions = frozenset(plan.in_float), frozenset(plan.fp32), frozenset(plan.rescaled)
        identity = (baseline, plan.method, plan.tuned, *decisions, most)
        if identity not in self._figures:
            variant, reference = Simulation(baseline.model, plan, self.rounded_weights(plan)), self.reference
            metric = Measurement(reference) if baseline.low_cut and reference and reference.scorer else None
            figures = baseline.figures(variant, activity, most, metric)
            self._figures[identity] = replace(figures, **metric.figures() if metric else {}), metric
        figures, metric = self._figures[identity]
        self._latest = metric or self._latest
        return figures

    def _own_figures(self, baseline: Baseline) -> Figures:
        if not (self.reference and self.reference.scorer):
            return baseline.own_figures()
        self._latest = self._latest or Measurement.of_source(self.reference, baseline.samples)
        return replace(baseline.own_figures(), **self._latest.figures())

    def check_without_plan(self, *, trained: bool) -> None:
        """For a graph that no plan changes: FP32, or one that was `trained` with Q/DQ nodes."""
        if trained:
            relative = [name for name in self.budget.asked if name not in ABSOLUTE_LIMITS]
            fix = "Set accuracy.top1, map or miou in its place, or give the float model."
            refuse_limits(relative, _NO_TWIN, fix)
        if not (baseline := self._sound_baseline):
            return
        own = _without_comparison(self._own_figures(baseline))
        if own.labelled:
            own = replace(own, retained=None) if trained else own
            self._conclude(own, "the model as it is, on the CPU", "", has_source=not trained)
        elif trained:
            self._not_run(f"{_NO_TWIN}, and no labelled classes")
        elif own.retained:  # the model is held to itself, which is no check
            self._record(own)

    def save_judged(self, out: Path) -> None:
        """An engine is measured on the very samples that judged its plan."""
        if self._latest and "metric" in self.findings.measurements:
            (out / JUDGED).write_text("\n".join(sorted(set(self._latest.photos))))

    def reach_aim(self, choices: Iterator[T], plan_of: Callable[[T], Plan], aim: float) -> T:
        """The first choice that held-out labels do not show to miss the aim beyond chance, or the last."""
        for choice in choices:
            if not (baseline := self._sound_baseline) or self.splits.shortage:
                break
            figures = self.measure(baseline, plan := plan_of(choice), f"simulating {plan.precision}")
            if not (figures.labelled and self._is_surely_under(figures, aim)):
                break
        return choice

    def _is_surely_under(self, figures: Figures, aim: float) -> bool:
        if figures.top1 is None or figures.top1_fp32 is None:
            return bool(self._latest and self._latest.is_surely_under(aim))
        # Only the samples on which the two disagree can move the difference.
        error = math.sqrt((1 - (figures.agreement or 0)) / figures.samples)
        return figures.top1 + 2 * error < aim * figures.top1_fp32

    def meet_budget(
        self,
        candidates: Sequence[str],
        fallback: Fallback,
        ranking: Ranking,
        latency_of: LatencyOf = lambda kept: 0,
    ) -> Plan:
        """The plan that holds the budget with the fewest `candidates` kept."""
        plan, kept = fallback(()), tuple[str, ...]()
        if plan.form and self.splits.samples and not self.splits.held_out:
            fix = "Samples that were calibrated on prove nothing, so add others, or remove the limit."
            refuse_limits(self.budget.asked, f"there are {self.splits.shortage}", fix)
        if not (baseline := self._sound_baseline):
            return plan
        figures = at_first = self.measure(baseline, plan, f"simulating {plan.precision}")
        if figures.logit_sqnr_db is None and figures.agreement is None and not self.budget.asked:
            self._not_run("the model has no float32 result to compare")
            return plan
        if candidates and shortfalls(figures, self.budget):
            tuning, baseline = self._baselines_of_a_search(baseline)
            for kept in self._search(tuning, ranking(tuning), candidates, fallback, latency_of):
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
            if self.splits.held_out:  # too few for a verdict, but the user may still want to see it
                self._record(_without_comparison(figures))
            self._not_run(self.splits.shortage)
        else:
            quantized = f"TensorRT's {plan.precision.upper()} simulated on the CPU"
            self._conclude(figures, quantized if plan.form else _FP16_SIMULATION, "")
        return plan

    def share(self, nodes: Iterable[str]) -> float:
        """The share of the multiply-adds that these nodes have."""
        return sum(self.macs.get(name, 0) for name in nodes) / max(sum(self.macs.values()), 1)

    @cached_property
    def _sound_baseline(self) -> Baseline | None:
        """The baseline, once the model itself has proved sound and every limit measurable."""
        if isinstance(self.baseline, str):
            needs = "a `twin` for each of `plugin_ops`" if self.splits.samples else "validation.data"
            refuse_limits(self.budget.asked, self.baseline, f"Give {needs}, or remove the limit.")
            self._not_run(self.baseline)
            return None
        own = self._own_figures(self.baseline)
        self._refuse_poor_classifier(self.baseline, own)
        self._refuse_poor_metric(own)
        refuse_unmeasurable(own, self.budget)
        if own.top1 is not None and own.labelled and own.labelled < own.samples:
            self.findings.warnings.append(
                f"Top-1 counts only the {own.labelled} of {own.samples} samples that have a label."
            )
        return self.baseline

    def _refuse_poor_classifier(self, baseline: Baseline, own: Figures) -> None:
        """No precision can mend a model that is at chance, or under `top1`, before any rounding."""
        if self.reference and self.reference.summary.misfit and self.budget.top1 != 0:
            fix = "Name each folder for its class, or set `labels`."
            fix += " If they are not this model's classes, set `accuracy.top1: 0`."
            raise EngineryError(self.reference.summary.misfit, fix)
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
        self._conclude(replace(_without_comparison(own), retained=None), detail.strip(), fix)

    def _refuse_poor_metric(self, own: Figures) -> None:
        """The same for mAP and mIoU."""
        if not (self.reference and self._latest and own.labelled) or self.interface.task == "classify":
            return
        main, figures = self._latest.scorer.main, _without_comparison(own)
        fix = "Check `preprocess`, and that the data's classes are the model's."
        if broken := shortfalls(figures, self.budget.model_copy(update={"retain": None})):
            detail = f"the model's own {'; '.join(broken)}, on {own.labelled} labelled photos."
        elif getattr(self.budget, main) is None and near_nothing(main, self._latest.tally("source", main)):
            detail = (
                f"the model's own {words_for(main)} is {getattr(own, main):.3g}, which is next to nothing,"
            )
            detail += (
                f" on {own.labelled} labelled photos. {what_it_finds(self.reference, self.splits.samples)}"
            )
            fix += f" To build it all the same, set `accuracy.{main}: 0`."
        else:
            return
        self._conclude(replace(figures, retained=None), detail.strip(), fix)

    def _baselines_of_a_search(self, baseline: Baseline) -> tuple[Baseline, Baseline]:
        """One to choose the layers, and one whose samples had no part in that."""
        samples = self.splits.samples
        if self.splits.tuning and (self.splits.held_out or not self.budget.asked):
            assert isinstance(self.tuning_baseline, Baseline)
            return self.tuning_baseline, baseline
        taken = samples[: min(RANKING_SAMPLES, max(len(samples) - FEWEST_HELD_OUT, len(samples) // 4, 1))]
        digests = {sample.digest for sample in taken}
        rest = [sample for sample in samples if sample.digest not in digests]
        self.splits = replace(self.splits, held_out=len({sample.digest for sample in rest}))
        if not rest:
            refuse_limits(self.budget.asked, "choosing layers took the only sample", "Give more samples.")
        tuning = Baseline(self.model, self.interface, taken)
        return tuning, self._judging_baseline(rest or taken)

    def record_sensitivity(self, losses: Mapping[str, float]) -> None:
        """`losses` has each layer's part of the error, in any unit."""
        total = sum(losses.values()) or 1
        self.findings.measurements["sensitivity"] = [
            {"layer": self.names[name], "share": round(losses[name] / total, 4)}
            for name in sorted(losses, key=lambda name: -losses[name])
        ]

    def _search(
        self,
        baseline: Baseline,
        ranked: Sequence[str],
        candidates: Sequence[str],
        fallback: Fallback,
        latency_of: LatencyOf,
    ) -> Iterator[tuple[str, ...]]:
        """Proposes sets of layers to keep, with which half of the multiply-adds are left."""

        def holds(kept: Sequence[str]) -> bool:
            figures = self.measure(baseline, fallback(kept), f"keeping {len(kept)} layer(s)")
            return not shortfalls(figures, self.tuning_budget)

        costs = {name: self.macs.get(name, 0) for name in candidates}
        return candidates_to_keep(
            ranked, costs, sum(costs.values()) - sum(self.macs.values()) / 2, holds, latency_of
        )

    def _failure(
        self, plan: Plan, at_first: Figures, figures: Figures, candidates: Sequence[str], kept: Sequence[str]
    ) -> str:
        precision, before = plan.precision.upper(), "; ".join(shortfalls(at_first, self.budget))
        detail = f"in {precision}, {before} on {at_first.samples} samples"
        counted = len(self._latest.photos) if self._latest else 0
        detail += f" (the task's metric on {counted})." if counted > at_first.samples else "."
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

    def _record(self, figures: Figures, has_source: bool = True) -> None:
        measurements = self.findings.measurements
        measurements |= {"accuracy": figures.as_dict(), "limits": limits(figures, self.budget)}
        if self._latest and (details := self._latest.details(has_source)):
            measurements |= {"metric": details, "differences": self._latest.differences()}
        elif self._latest and self.interface.task != "classify":  # finding nothing always agrees with FP32
            scorer = self._latest.scorer
            reason = _NOTHING_FOUND if scorer.scoring.own_labels else _NOTHING_LABELLED
            self.findings.checks.append(Check.not_run(words_for(scorer.main), reason))

    def _conclude(self, figures: Figures, detail: str, fix: str, has_source: bool = True) -> None:
        """Records the verdict. One that has a `fix` is a failure."""
        self._record(figures, has_source)
        values = figures.as_dict()
        check = Check(name="accuracy", status="failed" if fix else "passed", detail=detail, figures=values)
        self.findings.require(check, fix)


def _without_comparison(figures: Figures) -> Figures:
    """Only the task's own metrics."""
    kept = {name: getattr(figures, name) for name in (*ABSOLUTE_LIMITS, "labelled", "retained")}
    return Figures(figures.samples, None, None, **kept)
