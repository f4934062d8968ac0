"""This stage gathers a model's activation statistics once, for all its targets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pipelines.stages.clean import CleanOnnx, OnSamples
from pipelines.stages.stage import GRAPH_LIBRARIES, IMAGE_LIBRARIES, StageTask

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job
    from pipelines.plan.tools import Installed


class Calibrate(OnSamples):
    kind = "calibrate"
    per_model = True
    libraries = (*GRAPH_LIBRARIES, *IMAGE_LIBRARIES)

    def requires(self) -> list[StageTask]:
        return self.upstream(CleanOnnx)

    @staticmethod
    def configure(build: BuildConfig) -> Slice | None:
        from converters.settings.precision import CalibrateSettings, Sampling

        calibration, validation = build.model.calibration, build.model.validation
        if not calibration.data:
            return None
        same = validation is not None and validation.data == calibration.data
        sampling, hold_out = Sampling.of(calibration), same or not validation
        return build.slice(CalibrateSettings(calibration=sampling, hold_out=hold_out, validation_part=same))

    @staticmethod
    def work(job: Job) -> Findings:
        from converters.precision.calibrate import calibrate
        from converters.settings.precision import CalibrateSettings

        settings = CalibrateSettings.model_validate(job.settings)
        return calibrate(job.folder("clean") / "clean.onnx", settings, job.out)

    @classmethod
    def tools(cls, settings: dict[str, Any], installed: Installed) -> dict[str, str]:
        on_gpu = settings["calibration"]["device"] == "cuda"
        return installed.versions((*cls.libraries, "onnxruntime-gpu") if on_gpu else cls.libraries)
