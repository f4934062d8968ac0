"""This stage refuses a bundle that its server could not load, before the engine is built."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipelines.stages.prepare import PrepareTarget
from pipelines.stages.stage import StageTask

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job


class CheckBundles(StageTask):
    kind = "preflight"
    part_of = "BuildEngine"

    def requires(self) -> list[StageTask]:
        return self.upstream(PrepareTarget)

    @staticmethod
    def configure(build: BuildConfig) -> Slice | None:
        return build.bundles()

    @staticmethod
    def work(job: Job) -> Findings:
        from converters.findings import Findings
        from targets.bundles.stage import check_bundles
        from targets.settings.bundles import BundleSettings

        check_bundles(job.folder("prepare"), BundleSettings.model_validate(job.settings))
        return Findings()
