"""A verdict says whether a build can be shipped. It is a yes only for what was shown."""

from typing import Literal, NamedTuple

from converters.aims import HARDLY_FASTER, USUAL_AIM
from pipelines.report.outcome import Outcome

ANSWERS = {"yes": "Yes", "review": "Your call", "unproven": "Not yet", "no": "No"}


class Verdict(NamedTuple):
    answer: Literal["yes", "review", "unproven", "no"]
    reasons: list[str]
    """Sentences. A yes has none."""

    @property
    def words(self) -> str:
        return ANSWERS[self.answer]

    @property
    def text(self) -> str:
        return " ".join([f"{self.words}.", *self.reasons])


def verdict_of(outcome: Outcome) -> Verdict:
    if outcome.failed:
        return Verdict("no", [f"{outcome.failed[0].stage.reported_as()} failed."])
    gaps, doubts = _gaps(outcome), _doubts(outcome)
    return Verdict("unproven" if gaps else "review" if doubts else "yes", gaps + doubts)


def _gaps(outcome: Outcome) -> list[str]:
    """What has not been shown."""
    if outcome.status == "partial":
        return ["The run stopped before the engine."]
    gaps = []
    if not outcome.verified:
        gaps.append("Its kit has not been run." if outcome.status == "kit" else "No device has run it.")
    accuracy = outcome.check("plan", "accuracy").get("status")
    if accuracy != "passed" and not outcome.metric:
        gaps.append("Its accuracy was not measured.")
    elif accuracy == "not_run":
        gaps.append(f"Its accuracy rests on too few samples ({outcome.metric['photos']}).")
    unrun = (check["name"] for check in outcome.gathered("checks") if check["status"] == "not_run")
    if names := [name for name in dict.fromkeys(unrun) if name not in ("device", "accuracy")]:
        gaps.append(f"Not checked: {', '.join(names)}.")
    return gaps


def _doubts(outcome: Outcome) -> list[str]:
    figures, name, doubts = outcome.figures, outcome.metric.get("name"), []
    engine = figures.get("engine", {})
    measured, simulated = figures | engine, engine.get("simulation", {})
    kept = measured.get("retained", measured.get("agreement"))
    is_limited = {"retained", name} & outcome.limits.keys()
    if kept is not None and kept < USUAL_AIM and not is_limited:
        of = "own predictions" if figures.get("own_labels") or "retained" not in measured else "accuracy"
        doubts.append(f"It keeps {kept:.1%} of the float model's {of}, and no limit says if that is enough.")
    if name and measured.get(name) == 0:
        doubts.append("It gets nothing of its validation data right.")
    elif kept is None and not is_limited and engine and engine[name] < USUAL_AIM * simulated[name]:
        # A model that came with Q/DQ nodes has no float model to be held against.
        doubts.append(f"Its engine keeps {engine[name] / simulated[name]:.1%} of the simulation's accuracy.")
    estimate = outcome.findings("plan", "facts").get("estimated_latency", 0)
    if (outcome.over_fp16 or 0) >= 1:
        doubts.append("On the device it is no faster than FP16.")
    elif outcome.over_fp16 is None and estimate > HARDLY_FASTER:
        doubts.append("By an estimate, it is no faster than FP16.")
    if count := len(outcome.warnings):
        doubts.append("It has a warning." if count == 1 else f"It has {count} warnings.")
    return doubts
