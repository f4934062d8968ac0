"""This stage makes the graph and INT8 cache for one target and precision, checked against its TensorRT."""

from __future__ import annotations

from typing import TYPE_CHECKING

from converters.precision.formats.table import FORMATS
from pipelines.stages.clean import CleanOnnx
from pipelines.stages.export import ExportOnnx
from pipelines.stages.plan import PlanPrecision
from pipelines.stages.stage import GRAPH_LIBRARIES, StageTask

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job


class PrepareTarget(StageTask):
    kind = "prepare"
    libraries = (*GRAPH_LIBRARIES, "onnxscript")
    late_imports = ("converters.precision.apply", "targets.lowering.proof")

    def requires(self) -> list[StageTask]:
        if self.settings["platform"]["builder"] == "nvdla":  # its table has layers that cleanup fuses away
            return self.upstream(CleanOnnx, PlanPrecision, ExportOnnx)
        return self.upstream(CleanOnnx, PlanPrecision)

    @staticmethod
    def configure(build: BuildConfig) -> Slice:
        from targets.settings.graph import GraphOptions, PrepareSettings

        settings = PrepareSettings(
            platform=build.platform,
            options=GraphOptions.of(build.target),
            precision=build.precision,
            plugin_ops=build.model.plugin_ops,
            data=build.model.calibration.data if build.precision in FORMATS else None,
            deepstream="deepstream" in build.target.bundles,
            raw_outputs="ultralytics" in build.target.bundles,
        )
        return build.slice(settings) | {"problem": build.problem}

    @staticmethod
    def work(job: Job) -> Findings:
        from targets.prepare import prepare_target
        from targets.settings.graph import PrepareSettings

        settings = PrepareSettings.model_validate(job.settings)
        plan = job.folder("plan") if settings.precision != "fp32" else None  # FP32's has only checks
        exported = job.folder("export") / "exported.onnx" if "export" in job.upstream else None
        return prepare_target(job.folder("clean") / "clean.onnx", plan, settings, job.out, exported)
