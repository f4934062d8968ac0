"""This stage runs the float model over the validation data, once for all of the model's builds."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipelines.stages.clean import CleanOnnx, OnSamples
from pipelines.stages.stage import GRAPH_LIBRARIES, IMAGE_LIBRARIES, METRIC_LIBRARIES, StageTask

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job


class MeasureSource(OnSamples):
    kind = "measure"
    part_of = "PlanPrecision"
    per_model = True
    libraries = (*GRAPH_LIBRARIES, *IMAGE_LIBRARIES, *METRIC_LIBRARIES)

    def requires(self) -> list[StageTask]:
        return self.upstream(CleanOnnx)

    @staticmethod
    def configure(build: BuildConfig) -> Slice | None:
        """The class names count only where there may be labels to match them with."""
        from converters.settings.precision import MeasureSettings

        model = build.model
        if not (model.validation or model.calibration.data):
            return None
        settings = MeasureSettings.for_plans(model)
        return build.slice(
            settings.model_copy(update={"labels": model.labels}) if model.validation else settings
        )

    @staticmethod
    def work(job: Job) -> Findings:
        from converters.evaluate.source import measure_source
        from converters.settings.precision import MeasureSettings
        from targets.bundles.labels import read_labels

        settings = MeasureSettings.model_validate(job.settings)
        labels = read_labels(settings.labels) if settings.labels else ()
        return measure_source(job.folder("clean") / "clean.onnx", settings, job.out, labels)
