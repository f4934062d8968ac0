"""This stage writes the kit: the graph, recorded runs of it, and the script that builds and checks it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipelines.stages.prepare import PrepareTarget
from pipelines.stages.stage import GRAPH_LIBRARIES, IMAGE_LIBRARIES, StageTask

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job


class WriteKit(StageTask):
    kind = "kit"
    part_of = "BuildEngine"
    libraries = (*GRAPH_LIBRARIES, *IMAGE_LIBRARIES)

    def requires(self) -> list[StageTask]:
        return self.upstream(PrepareTarget)

    @staticmethod
    def configure(build: BuildConfig) -> Slice | None:
        from targets.settings.build import BuilderOptions, KitSettings

        if not build.has_engine:
            return None
        model, builder = build.model, BuilderOptions.of(build.target)
        # An FP32 build doesn't depend on calibration, so its device check doesn't borrow those images.
        data = model.validation.data if model.validation else model.calibration.data if build.scheme else None
        settings = KitSettings(platform=build.platform, builder=builder, accuracy=model.accuracy, data=data)
        return build.slice(settings.model_copy(update={"part": "val"}) if model.validation else settings)

    @staticmethod
    def work(job: Job) -> Findings:
        from targets.kit.identity import check_identity, engine_identity
        from targets.kit.write import write_kit
        from targets.settings.build import KitSettings

        findings = write_kit(job.folder("prepare"), KitSettings.model_validate(job.settings), job.out)
        findings.facts |= {
            "engine_identity": engine_identity(job.out),
            "check_identity": check_identity(job.out),
        }
        return findings
