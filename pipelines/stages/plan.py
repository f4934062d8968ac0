"""This stage chooses the ranges and the layers in higher precision, and holds them to the accuracy budget."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipelines.stages.calibrate import Calibrate
from pipelines.stages.clean import CleanOnnx, OnSamples
from pipelines.stages.measure import MeasureSource
from pipelines.stages.stage import GRAPH_LIBRARIES, IMAGE_LIBRARIES, METRIC_LIBRARIES, StageTask

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job


class PlanPrecision(OnSamples):
    kind = "plan"
    libraries = (*GRAPH_LIBRARIES, *IMAGE_LIBRARIES, *METRIC_LIBRARIES)

    def requires(self) -> list[StageTask]:
        is_fp32 = self.settings["scheme"]["precision"] == "fp32"
        return self.upstream(CleanOnnx, *[Calibrate] * (not is_fp32), MeasureSource)

    @staticmethod
    def configure(build: BuildConfig) -> Slice | None:
        """FP32 has this stage only to be measured, where there is something to hold it to.

        Calibration data then stands in for validation data only for a limit, or if it is a list or an
        .npz file, whose labels count there too.
        """
        from converters.settings.precision import Calibration, PlanSettings, Scheme

        model = build.model
        if build.scheme:
            return build.slice(PlanSettings.of(model), scheme=build.scheme.model_dump())
        data = None if model.validation else model.calibration.data
        labelled = data and data.suffix.lower() not in ("", ".npy", ".yaml", ".yml", ".json")
        if build.problem or not (model.validation or model.accuracy.asked or labelled):
            return None
        calibration = Calibration.model_construct(data=data)
        checks = PlanSettings(calibration=calibration, validation=model.validation, accuracy=model.accuracy)
        return build.slice(checks, scheme=Scheme(precision="fp32").model_dump())

    @staticmethod
    def work(job: Job) -> Findings:
        from converters.precision.plan import plan_precision
        from converters.settings.precision import PlanSettings, Scheme

        settings = dict(job.settings)
        scheme = Scheme.model_validate(settings.pop("scheme"))
        clean = job.folder("clean") / "clean.onnx"
        statistics = job.folder("calibrate") if "calibrate" in job.upstream else None
        measured = job.folder("measure") if "measure" in job.upstream else None
        return plan_precision(
            clean, statistics, PlanSettings.model_validate(settings), scheme, job.out, measured
        )
