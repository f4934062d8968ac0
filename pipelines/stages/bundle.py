"""This stage writes the bundles that a target asks for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipelines.stages.check import CheckEngine
from pipelines.stages.engine import BuildEngine
from pipelines.stages.prepare import PrepareTarget
from pipelines.stages.stage import StageTask
from pipelines.stages.validate import MeasureEngine

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job


class WriteBundles(StageTask):
    kind = "bundle"
    part_of = "BuildEngine"

    def requires(self) -> list[StageTask]:
        return self.upstream(PrepareTarget, BuildEngine, CheckEngine, MeasureEngine)

    @staticmethod
    def configure(build: BuildConfig) -> Slice | None:
        return build.bundles()

    @staticmethod
    def work(job: Job) -> Findings:
        from targets.bundles.stage import write_bundles
        from targets.settings.bundles import BundleSettings

        engine = job.file("engine", "model.engine") if job.upstream["engine"].files else None
        settings = BundleSettings.model_validate(job.settings)
        return write_bundles(job.folder("prepare"), engine, settings, job.out)
