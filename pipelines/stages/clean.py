"""This stage simplifies the exported graph, frees its batch, and tidies its inputs and outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipelines.stages.export import ExportOnnx
from pipelines.stages.stage import GRAPH_LIBRARIES, StageTask
from pipelines.store.hashing import digest_of

if TYPE_CHECKING:
    from pathlib import Path

    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job
    from pipelines.plan.steps import Step
    from pipelines.store.records import Result

_FOR_SAMPLES = "identity_for_samples"


class CleanOnnx(StageTask):
    kind = "clean"
    per_model = True
    libraries = (*GRAPH_LIBRARIES, "onnxscript", "onnxsim")

    def requires(self) -> list[StageTask]:
        return self.upstream(ExportOnnx)

    @staticmethod
    def configure(build: BuildConfig) -> Slice:
        from converters.settings.cleanup import CleanSettings

        model, more = build.model, dict[str, object]()
        # The user's own code or graph may do anything, so it is taken at its card's word only with a task.
        is_own = model.source.factory or (model.source.path and model.source.path.suffix.lower() == ".onnx")
        if model.preprocess and (model.task or not is_own):
            more["preprocess_keys"] = sorted(model.preprocess.model_fields_set)
        if build.feeds_nvinfer and (more or not model.preprocess):
            more["for_nvinfer"] = True
        return build.slice(CleanSettings.of(model), **more)

    @staticmethod
    def work(job: Job) -> Findings:
        from converters.cleanup.stage import clean_model
        from converters.settings.cleanup import CleanSettings

        exported = job.folder("export") / "exported.onnx"
        settings = dict(job.settings)
        for_nvinfer = settings.pop("for_nvinfer", False)
        if (keys := settings.pop("preprocess_keys", None)) is not None:  # the model may state the others
            settings["preprocess"] = {key: settings["preprocess"][key] for key in keys}
        findings = clean_model(exported, CleanSettings.model_validate(settings), job.out, for_nvinfer)
        findings.measurements[_FOR_SAMPLES] = _identity_for_samples(job.out)
        return findings

    @classmethod
    def preload(cls) -> None:
        from converters.cleanup.passes.simplify import load_onnxsim

        super().preload()
        load_onnxsim()


class OnSamples(StageTask):
    """Such a stage runs the clean graph on samples, and gives the same whatever the engine's batch is."""

    @staticmethod
    def content_key(step: Step, upstream: dict[str, Result]) -> str:
        clean = upstream["clean"]
        graph = {name: file for name, file in clean.files.items() if name != "clean.json"}
        outputs = digest_of([graph, clean.findings["measurements"][_FOR_SAMPLES]])
        return StageTask.content_key(step, upstream | {"clean": clean._replace(outputs=outputs)})


def _identity_for_samples(folder: Path) -> str:
    """It stands in for clean.json, which also holds the engine's batch."""
    from converters.data.dataset import group_size
    from converters.graph.interface import BATCH, Interface

    interface = Interface.beside(folder / "clean.onnx")
    described = interface.model_dump(mode="json", exclude={"axes": {BATCH}})
    return digest_of([described, group_size(interface)])
