"""This module makes a plan from the statistics, in one form, and takes it to the held-out samples."""

from collections.abc import Sequence
from functools import partial

from converters.precision.quantization.placement import place
from converters.precision.record import FOR_THE_AIM, FOR_THE_BUDGET, Plan
from converters.precision.search.aim import Aim
from converters.precision.search.candidates import Candidates
from converters.precision.search.evaluator import PlanEvaluator
from converters.precision.search.fallback import Choice, FallbackSearch
from converters.precision.search.latency import Latency
from converters.precision.search.trials import best_method, importances_of
from converters.precision.sensitivity.gradients import Importances
from converters.precision.statistics.methods import methods_for
from converters.precision.statistics.tables import Statistics
from converters.settings.precision import Calibration, Scheme


class Proposal:
    """A proposal is all that the calibration samples say about one form, before any is held out."""

    def __init__(
        self,
        base: Plan,
        scheme: Scheme,
        calibration: Calibration,
        statistics: tuple[Statistics, Statistics],
        evaluator: PlanEvaluator,
    ) -> None:
        """The first of the `statistics` lacks the last samples, and the second has them all."""
        assert base.form
        graph, whole = evaluator.model.graph, statistics[1]
        latency = Latency(graph, base.form, scheme, evaluator.shapes, evaluator.macs)
        widest = place(graph, base.form, base.in_float)
        first = methods_for(base.number_format, "auto")[0]
        plain = Candidates(graph, whole, base, widest, Importances()).plan(first, tuned=False)
        importances = importances_of(evaluator.tuning_baseline, plain, widest, evaluator)
        # RTX makes no kernel of its own for a Pad in front of a QuantizeLinear.
        on_trial, candidates = (
            Candidates(graph, each, base, widest, importances, may_pad=scheme.rtx) for each in statistics
        )
        self._candidates = candidates
        self._method, self._tuned = best_method(on_trial, calibration, latency, evaluator)
        rescalable = candidates.rescalable if self._tuned else {}
        prices = {name: latency.of_rescaling(each) for name, each in rescalable.items()}
        noises = candidates.noises(self._plan_of(Choice()), self._method if self._tuned else None)
        self._search = FallbackSearch(noises, widest.quantized, prices, latency, evaluator.macs)
        self._evaluator, self._keepable = evaluator, widest.quantized * (base.form != "nvdla")
        self.aim = Aim(self._search, prices, evaluator.budget.retain, can_keep=bool(self._keepable))

    def judged(self) -> Plan:
        evaluator = self._evaluator
        evaluator.rounded_weights = self._candidates.rounded_weights
        evaluator.record_sensitivity(self._search.alone())
        chosen = evaluator.reach_aim(self.aim.choices(), self._plan_of, self.aim.retain)
        plan = evaluator.meet_budget(
            [name for name in self._keepable if name not in chosen.kept],
            partial(self._plan_of, chosen),
            lambda baseline: self._search.ranking(chosen),
            lambda more: self._search.predict((*chosen.kept, *more), chosen.rescaled).latency,
        )
        final = self._search.predict(
            [name for name in self._keepable if name in plan.in_float], [*plan.rescaled]
        )
        evaluator.findings.facts["estimated_latency"] = round(final.latency, 2)
        evaluator.findings.measurements["predicted_loss"] = round(final.loss, 3)
        return plan

    def _plan_of(self, choice: Choice, more: Sequence[str] = ()) -> Plan:
        kept = dict.fromkeys(choice.kept, FOR_THE_AIM) | dict.fromkeys(more, FOR_THE_BUDGET)
        return self._candidates.plan(self._method, self._tuned, kept, choice.rescaled)
