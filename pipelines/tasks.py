"""These are the Luigi tasks that users name. Each selects builds, requires their stages and lays out out/."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import luigi

from converters.errors import EngineryError
from converters.precision.formats.table import PRECISIONS_IN_WORDS
from pipelines.api import select
from pipelines.plan.planner import make_plan
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import Build, last_of
from pipelines.report import parts
from pipelines.report.layout import STATISTICS
from pipelines.report.publish import publish
from pipelines.report.report import UNFINISHED
from pipelines.report.terminal import show
from pipelines.request import Request, lock_path
from pipelines.session import Epilogue, Session, finished_report
from pipelines.stages.stage import StageTask
from pipelines.store.store import Store

sessions: dict[str, Session] = {}
"""The runs that Luigi has begun and not ended, by their task's id."""


class _Text(luigi.OptionalParameter):
    """This parameter also takes a path, or a list of names, from Python."""

    def normalize(self, x: Any) -> str | None:
        return ",".join(map(str, x)) if isinstance(x, list | tuple) else str(x) if x else None


class Selection(luigi.Task):
    config = _Text(
        None, description="YAML configs, with commas between, or a folder of them. Default: the example"
    )
    model = _Text(None, description="Default: all that the config lists")
    target = _Text(None, description="Default: all that the config lists")
    precision = _Text(None, description=f"{PRECISIONS_IN_WORDS}. Default: all that the config lists")
    out = _Text("out", description="The folder for engines and reports")
    store = _Text(None, description="A folder or s3:// URL for the cache. Default: the user's cache folder")
    recheck = luigi.BoolParameter(description="Run the engines on their devices again")
    refresh = luigi.BoolParameter(description="Ask the hub again which commit a branch or tag stands for")
    locked = luigi.BoolParameter(description="Fail on any drift from the lock file")
    lock = _Text(None, description="The lock file. Default: <out>/release/enginery.lock")

    until: ClassVar[str] = "BuildEngine"
    model_file: ClassVar[str | None] = None
    """What the task leaves in each model's folder."""

    @property
    def _has_run(self) -> bool:
        """Whether Luigi was asked for this task itself, and `launch` has seen to its stages."""
        return self.task_id in sessions and sessions[self.task_id].is_finished

    def request(self, **machines: Any) -> Request:
        out = Path(self.out or "out")
        request = select(
            self.config,
            model=self.model,
            target=self.target,
            precision=self.precision,
            out=out,
            store=self.store,
            lock=lock_path(self.locked, self.lock, out),
            until=self.until,
            recheck=self.recheck,
            refresh=self.refresh,
            **machines,
        )
        return replace(request, task=self.task_id)

    def epilogue(self) -> Epilogue:
        return Epilogue()

    def session(self, **machines: Any) -> Session:
        if self.task_id not in sessions:
            sessions[self.task_id] = Session(self.request(**machines), self.epilogue())
        return sessions[self.task_id]

    def requires(self) -> list[StageTask]:
        """The last stage of each selected build. A wrong config has none, and `run` says why."""
        if session := sessions.get(self.task_id):
            return [step.task(session.status) for step in last_of(session.steps)]
        try:
            request = self.request()
            status = StepStatus(Store(request.store))
            steps = make_plan(request, status.store).steps(self.until)
        except (EngineryError, OSError):
            return []
        return [step.task(status) for step in last_of(steps)]

    def deps(self) -> list[luigi.Task]:
        """Luigi asks this once it has found the task incomplete, so the run starts here."""
        if self._has_run:
            return []
        if self.task_id not in sessions and (session := self.session()).steps:
            from pipelines.execution.preloading import preload

            preload(session.status.pending(session.steps))
        return list(super().deps())

    def output(self) -> dict[str, luigi.LocalTarget]:
        """Each build's folder and each model's file, by their paths below out/."""
        request = self.request()
        builds = make_plan(request, Store(request.store)).builds
        names = [f"{b.model}/{self.model_file}" for b in builds if self.model_file and self._makes_file(b)]
        return {name: luigi.LocalTarget(request.out / name) for name in (*names, *(b.name for b in builds))}

    def _makes_file(self, build: Build) -> bool:
        return any(step.stage.reported_as() == self.until for step in build.steps.values())

    def run(self) -> None:
        from pipelines.execution.lifetime import die_with_parent

        die_with_parent()
        with contextlib.closing(self.session()) as session:
            del sessions[self.task_id]
            report = session.finish()
        show(report)
        if not report.ok:
            regressions = (f"{change.build}: {change.text}" for change in report.regressions)
            raise EngineryError("\n".join([*report.errors, *regressions]))

    def complete(self) -> bool:
        """Whether every build is done and in out/. Asked for itself, the task always runs, to report."""
        report = None if self._has_run else finished_report(self.request(), self.epilogue())
        if report and parts.is_collecting():  # a task that need not run still has its part in the report
            if (part := parts.part_of(report.out, report.task)) and part.error != UNFINISHED:
                return part.ok
            try:
                publish(report)
            except (EngineryError, OSError):
                return False
        return report is not None


class ExportOnnx(Selection):
    """Exports each model to ONNX, with proof that it computes what its source does."""

    until, model_file = "ExportOnnx", "exported.onnx"


class CleanOnnx(Selection):
    """Simplifies each model's graph, frees its batch, and tidies its inputs and outputs."""

    until, model_file = "CleanOnnx", "clean.onnx"


class Calibrate(Selection):
    """Gathers each model's activation statistics once, for all its targets."""

    until, model_file = "Calibrate", STATISTICS


class PlanPrecision(Selection):
    """Chooses the ranges, and the layers that are kept in a higher precision."""

    until = "PlanPrecision"


class PrepareTarget(Selection):
    """Makes the graph and INT8 cache for each target and precision, checked against its TensorRT."""

    until = "PrepareTarget"


class BuildEngine(Selection):
    """Builds the engines, checks them on their devices, and writes the bundles that their targets ask for."""


class Nightly(Selection):
    """Builds the whole matrix past any failure, and compares it with the accepted figures."""

    accept = luigi.BoolParameter(description="Compare with this run's figures from now on")

    def epilogue(self) -> Epilogue:
        from pipelines.nightly.run import CompareWithHistory

        return CompareWithHistory(self.accept)


class Release(Selection):
    """Builds what is missing, then writes a locked, reproducible archive."""

    version = luigi.Parameter(description="The release's version, such as 1.4.0")
    allow_incomplete = luigi.BoolParameter(description="Leave out failed builds, and release kits as kits")
    include_samples = luigi.BoolParameter(description="Release the samples' names, and the samples in kits")

    def epilogue(self) -> Epilogue:
        from pipelines.release.create import WriteRelease

        return WriteRelease(self.version, self.allow_incomplete, self.include_samples)
