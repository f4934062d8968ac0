"""This stage simplifies the exported graph, frees its batch, and tidies its inputs and outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipelines.stages.export import ExportOnnx
from pipelines.stages.stage import GRAPH_LIBRARIES, StageTask

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job


class CleanOnnx(StageTask):
    kind = "clean"
    per_model = True
    libraries = (*GRAPH_LIBRARIES, "onnxscript", "onnxsim")

    def requires(self) -> list[StageTask]:
        return self.upstream(ExportOnnx)

    @staticmethod
    def configure(build: BuildConfig) -> Slice:
        from converters.settings.cleanup import CleanSettings

        adapts = build.feeds_nvinfer and not build.model.preprocess
        return build.slice(CleanSettings.of(build.model), **({"for_nvinfer": True} if adapts else {}))

    @staticmethod
    def work(job: Job) -> Findings:
        from converters.cleanup.stage import clean_model
        from converters.settings.cleanup import CleanSettings

        exported = job.folder("export") / "exported.onnx"
        settings = dict(job.settings)
        for_nvinfer = settings.pop("for_nvinfer", False)
        return clean_model(exported, CleanSettings.model_validate(settings), job.out, for_nvinfer)

    @classmethod
    def preload(cls) -> None:
        from converters.cleanup.passes.simplify import load_onnxsim

        super().preload()
        load_onnxsim()
