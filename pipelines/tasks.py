"""The Luigi tasks that users name. Each stands for a selection of builds, and runs their steps."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import luigi

from converters.errors import EngineryError
from pipelines.api import build, run_nightly, run_release, select
from pipelines.plan.ledger import Ledger
from pipelines.plan.planner import make_plan
from pipelines.plan.steps import Plan
from pipelines.report import parts
from pipelines.report.layout import has_outdated_builds, is_laid_out
from pipelines.report.outcome import outcome_of, warn_of_slow_int8
from pipelines.report.publish import publish
from pipelines.report.report import UNFINISHED, Report
from pipelines.report.terminal import show
from pipelines.request import Request, lock_path
from pipelines.store.store import Store


class _Text(luigi.OptionalParameter):
    """Also takes a path, or a list of names, from Python."""

    def normalize(self, x: Any) -> str | None:
        return ",".join(map(str, x)) if isinstance(x, list | tuple) else str(x) if x else None


class Selection(luigi.Task):
    config = _Text(
        None, description="YAML configs, with commas between, or a folder of them. Default: the example"
    )
    model = _Text(None, description="Default: all that the config lists")
    target = _Text(None, description="Default: all that the config lists")
    precision = _Text(None, description="fp32, fp16 or int8. Default: all that the config lists")
    out = _Text("out", description="The folder for engines and reports")
    store = _Text(None, description="A folder or s3:// URL for the cache. Default: the user's cache folder")
    recheck = luigi.BoolParameter(description="Run the engines on their devices again")
    locked = luigi.BoolParameter(description="Fail on any drift from the lock file")
    lock = _Text(None, description="The lock file. Default: <out>/release/enginery.lock")

    until: ClassVar[str] = "BuildEngine"

    invocation: dict[str, Any] | None = None
    """Set while this task is what Luigi was asked for: Luigi's own `workers` and `scheduler`."""

    def request(self) -> Request:
        out = Path(self.out or "out")
        names = {"model": self.model, "target": self.target, "precision": self.precision}
        lock = lock_path(self.locked, self.lock, out)
        request = select(
            self.config,
            **names,
            out=out,
            store=self.store,
            lock=lock,
            until=self.until,
            recheck=self.recheck,
            **self.invocation or {},
        )
        return replace(request, task=self.task_id)

    def work(self, request: Request) -> Report:
        return build(request)

    def deps(self) -> list[luigi.Task]:
        """Luigi asks this once it has found the task incomplete, which may be long before it runs it."""
        request = self.request()
        if parts.is_collecting() and not parts.part_of(request.out, request.task):
            with contextlib.suppress(EngineryError, OSError):  # `run` says why
                publish(Report(request.out, error=UNFINISHED, task=request.task))
        return list(super().deps())

    def run(self) -> None:
        from pipelines.execution.lifetime import die_with_parent

        die_with_parent()
        report = self.work(self.request())
        show(report)
        if not report.ok:
            errors = [
                report.error,
                *(build.error for build in report.builds),
                *(f"{c.build}: {c.text}" for c in report.regressions),
            ]
            raise EngineryError("\n".join(dict.fromkeys(filter(None, errors))))

    def complete(self) -> bool:
        """As somebody's dependency: whether every build is done and in out/.

        Asked for itself, it always reports.
        """
        if self.invocation is not None:
            return False
        request = self.request()
        try:
            store = Store(request.store)
            plan, ledger = make_plan(request, store.memo), Ledger(store)
            if request.lock:
                from pipelines.release.lock import refuse_drift

                refuse_drift(request.lock, plan, request)
        except (EngineryError, OSError):
            return False  # `run` says why
        outcomes = [outcome_of(build, ledger, {}, self.until, request.out) for build in plan.builds]
        warn_of_slow_int8(outcomes)
        report = Report(request.out, outcomes, plan.project, task=request.task)
        return (
            not plan.error
            and self.is_finished(report, plan, store)
            and all(map(ledger.done, plan.steps(self.until)))
            and all(is_laid_out(o, store.memo) for o in outcomes)
            and not has_outdated_builds(plan, request.out)
            and self._reported(report, store)
        )

    def _reported(self, report: Report, store: Store) -> bool:
        """A task that need not run still has its part in the run's report."""
        if not parts.is_collecting():
            return True
        if (part := parts.part_of(report.out, report.task)) and part.error != UNFINISHED:
            return part.ok
        try:
            publish(report, store.memo)
        except (EngineryError, OSError):
            return False
        return True

    def is_finished(self, report: Report, plan: Plan, store: Store) -> bool:
        """Whether what the task does beyond building has been done for this plan. Adds that to the report."""
        return True

    def output(self) -> dict[str, luigi.LocalTarget]:
        """Each build's folder, by `<model>/<target>-<precision>`."""
        request = self.request()
        builds = make_plan(request, Store(request.store).memo).builds
        return {build.name: luigi.LocalTarget(request.out / build.name) for build in builds}


class ExportOnnx(Selection):
    """The model as ONNX, with proof that it computes what the source does."""

    until = "ExportOnnx"


class CleanOnnx(Selection):
    """The same function: simplified, batchable, with tidy inputs and outputs."""

    until = "CleanOnnx"


class Calibrate(Selection):
    """Activation statistics, gathered once a model, for every target."""

    until = "Calibrate"


class PlanPrecision(Selection):
    """The ranges, and the layers kept in higher precision."""

    until = "PlanPrecision"


class PrepareTarget(Selection):
    """The graph and INT8 cache for each target and precision, checked against that target's TensorRT."""

    until = "PrepareTarget"


class BuildEngine(Selection):
    """The engines, their checks on the device, and the bundles that their targets ask for."""


class Nightly(Selection):
    """The whole matrix, going on past failures, compared with the accepted figures."""

    accept = luigi.BoolParameter(
        description="Take this run's figures as the ones to compare with from now on"
    )

    def work(self, request: Request) -> Report:
        return run_nightly(request, accept=self.accept)

    def is_finished(self, report: Report, plan: Plan, store: Store) -> bool:
        from pipelines.nightly.run import is_compared

        report.changes, report.nightly = [], True
        return is_compared(report, store)


class Release(Selection):
    """Builds what is missing, then writes a locked, reproducible archive."""

    version = luigi.Parameter(description="The release's version, such as 1.4.0")
    allow_incomplete = luigi.BoolParameter(
        description="Release without the builds that failed or are still kits"
    )
    include_samples = luigi.BoolParameter(description="Release the samples' names, and the samples in kits")

    def work(self, request: Request) -> Report:
        return run_release(
            self.version,
            request,
            allow_incomplete=self.allow_incomplete,
            include_samples=self.include_samples,
        )

    def is_finished(self, report: Report, plan: Plan, store: Store) -> bool:
        from pipelines.release.create import released

        report.release = released(self.version, plan, report.out, self.include_samples)
        return report.release is not None
