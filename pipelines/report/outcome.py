"""An outcome is what became of a build, read from the store once the steps have run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from converters.errors import EngineryError
from converters.precision.formats.table import FORMATS
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import Build, Plan, Step, kinds_until
from pipelines.request import Request
from pipelines.store.records import Done, Failure

VANISHED = Failure("Its result left the store during the run.", "Run again.")


class Stage(NamedTuple):
    task: str
    cached: bool
    seconds: float
    """Spent in this run."""


@dataclass(eq=False)
class Outcome:
    """This is one build's result. The attributes above `build` are public."""

    model: str
    target: str
    precision: str
    folder: Path
    status: str
    """`built`, `kit`, `calibrated` or `failed`; `partial` if the run was asked to stop at an earlier task."""
    verified: bool
    """Whether the engine ran on a device and matched its graph."""
    error: str | None
    stages: list[Stage]
    warnings: list[str]

    build: Build = field(repr=False)
    done: dict[str, Done] = field(repr=False)
    """By kind of step."""
    failed: tuple[Step, Failure] | None = field(repr=False)
    over_fp16: float | None = field(default=None, repr=False)
    """Its latency as a share of the FP16 build's, if a device has run both."""

    @property
    def engine(self) -> Path | None:
        return self.folder / "model.engine" if self.status == "built" else None

    @property
    def figures(self) -> dict[str, Any]:
        """Accuracy as planned, and latency and size of the engine, where they were measured.

        All are numbers, but for `source` and `engine`, which hold the float model's metrics and the real
        engine's.
        """
        figures = dict(self.findings("plan", "measurements").get("accuracy") or {})
        if latency := self.findings("check", "measurements").get("latency_ms"):
            figures["latency_ms"] = latency["median"]
        if self.status == "built":
            figures["engine_bytes"] = self.done["engine"].result.files["model.engine"].size
        figures = {name: value for name, value in figures.items() if isinstance(value, int | float)}
        if metric := self.metric:
            figures |= {key: metric[key] for key in ("source", "own_labels", "interval") if key in metric}
        elif "top1_fp32" in figures:
            figures["source"] = {"top1": figures["top1_fp32"]}
        engine = self.findings("validate", "measurements").get("accuracy")
        return figures | ({"engine": engine} if engine else {})

    @property
    def metric(self) -> dict[str, Any]:
        """The task's main metric: its `name`, the number of `photos`, and its value for each of `classes`."""
        return dict(self.findings("plan", "measurements").get("metric") or {})

    @property
    def plan_key(self) -> str:
        """Builds with the same one have the same simulated accuracy."""
        return self.build.steps["plan"].key if "plan" in self.build.steps else ""

    @property
    def differences(self) -> list[dict[str, Any]]:
        """The photos on which the build is furthest from the float model, each with both predictions."""
        photos, paths = self.findings("plan", "measurements").get("differences", ()), self._sample_paths()
        return [photo | {"path": paths.get(photo["sha256"])} for photo in photos]

    @property
    def calibration_pictures(self) -> list[str]:
        """The paths of the first pictures that were calibrated on."""
        digests, paths = self.findings("calibrate", "measurements").get("pictures", ()), self._sample_paths()
        return [paths[digest] for digest in digests if digest in paths]

    def _sample_paths(self) -> dict[str, str]:
        """By their hashes, since the store may have been filled on a machine that keeps them elsewhere."""
        pairs = (zip(found.files.values(), found.paths, strict=False) for _, found in self.build.inputs())
        return dict(pair for each in pairs for pair in each)

    @property
    def limits(self) -> dict[str, float]:
        """Those of the figures that the accuracy budget judged, each with the lowest value that passes."""
        return dict(self.findings("plan", "measurements").get("limits") or {})

    def findings(self, kind: str, part: str) -> Any:
        """One part of a step's findings, even of the step that failed. Empty if the step never ran."""
        if self.failed and self.failed[0].kind == kind:
            findings: Mapping[str, Any] = self.failed[1].findings or {}
        else:
            findings = self.done[kind].result.findings if kind in self.done else {}
        return findings.get(part) or ({} if part in ("facts", "measurements") else [])

    def gathered(self, part: str) -> list[dict[str, Any]]:
        """All the `checks` or `repairs`, each with the task that made it."""
        tasks = {kind: step.stage.reported_as() for kind, step in self.build.steps.items()}
        return [{"task": task} | item for kind, task in tasks.items() for item in self.findings(kind, part)]

    def check(self, kind: str, name: str) -> dict[str, Any]:
        """One of a step's checks. Empty if the step made none of that name."""
        return next((check for check in self.findings(kind, "checks") if check["name"] == name), {})

    @property
    def device_check(self) -> dict[str, Any]:
        return self.check("check", "device")

    def summary(self) -> dict[str, Any]:
        """The build's entry in report.json."""
        plain = ("model", "target", "precision", "status", "verified", "error")
        return {name: getattr(self, name) for name in plain} | {
            "stages": [stage._asdict() for stage in self.stages],
            "folder": self.build.name,
            "warnings": self.warnings,
            "figures": self.figures,
            "limits": self.limits,
        }


def outcomes_of(plan: Plan, status: StepStatus, worked: set[Step], request: Request) -> list[Outcome]:
    """`worked` has the steps whose functions ran in this run."""
    asked = kinds_until(request.until)
    outcomes = [_outcome_of(build, status, worked, asked, request.out) for build in plan.builds]
    warn_of_no_speedup(outcomes)
    return outcomes


def _outcome_of(build: Build, status: StepStatus, worked: set[Step], asked: set[str], out: Path) -> Outcome:
    done = {kind: record for kind, step in build.steps.items() if (record := status.done(step))}
    left = [step for kind, step in build.steps.items() if kind not in done and kind in asked]
    failures = ((step, failure) for step in left if (failure := status.failure(step)))
    failed = next(failures, (left[0], VANISHED) if left else None)
    error = _message(build, *failed) if failed else None
    state, names = _status(build, done, failed is not None), (build.model, build.target, build.precision)
    outcome = Outcome(*names, out / build.name, state, False, error, [], [], build, done, failed)
    outcome.verified = state == "built" and outcome.device_check.get("status") == "passed"
    outcome.stages = _stages(outcome, worked, asked)
    warnings = (text for kind in build.steps for text in outcome.findings(kind, "warnings"))
    outcome.warnings = list(dict.fromkeys(warnings))
    return outcome


def _status(build: Build, done: dict[str, Done], failed: bool) -> str:
    if failed:
        return "failed"
    if len(done) < len(build.steps):
        return "partial"
    if "engine" not in done:
        return "calibrated"
    return "kit" if done["engine"].awaited else "built"


def _message(build: Build, step: Step, failure: Failure) -> str:
    subject = build.model if step.stage.per_model else build.name
    return str(EngineryError(f"{subject}: {step.stage.reported_as()} failed: {failure.cause}", failure.fix))


def _stages(outcome: Outcome, worked: set[Step], asked: set[str]) -> list[Stage]:
    """BuildEngine has several steps. It is cached if its engine is, or its kit while there is no engine."""
    done, failed = outcome.done, outcome.failed
    awaited = "engine" in done and done["engine"].awaited
    stages: dict[str, Stage] = {}
    for kind, step in outcome.build.steps.items():
        if failed and step is failed[0]:
            ran, seconds = True, failed[1].seconds
        elif kind in done and kind in asked:
            counts = kind == "kit" if awaited and kind in ("kit", "engine") else not step.stage.part_of
            ran, seconds = step in worked and counts, done[kind].seconds if step in worked else 0.0
        else:
            continue
        task = step.stage.reported_as()
        so_far = stages.get(task, Stage(task, True, 0.0))
        stages[task] = Stage(task, so_far.cached and not ran, round(so_far.seconds + seconds, 3))
    return list(stages.values())


def warn_of_no_speedup(outcomes: list[Outcome]) -> None:
    """Only here are two builds of one model seen side by side."""
    fp16 = {(o.model, o.target): o.figures for o in outcomes if o.precision == "fp16" and o.verified}
    for outcome in outcomes:
        other = fp16.get((outcome.model, outcome.target), {}).get("latency_ms")
        own = outcome.figures.get("latency_ms") if outcome.precision in FORMATS and other else None
        outcome.over_fp16 = own / other if own and other else None
        if own and own >= other:
            times = f"{own:.3g} ms against {other:.3g} ms"
            outcome.warnings.append(f"{outcome.precision.upper()} is no faster than FP16 here ({times}).")
