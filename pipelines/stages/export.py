"""This stage exports a model to ONNX, with proof that it computes what its source does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from converters.frontends.sources import frontend_of, runs_user_code
from pipelines.stages.stage import GRAPH_LIBRARIES, StageTask

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job
    from pipelines.plan.commits import Commits
    from pipelines.plan.inputs import Inputs
    from pipelines.plan.steps import Input
    from pipelines.plan.tools import Installed


class ExportOnnx(StageTask):
    kind = "export"
    per_model = True
    libraries = (*GRAPH_LIBRARIES, "protobuf")
    late_imports = ("converters.onnx.export",)

    def requires(self) -> list[StageTask]:
        return []

    @staticmethod
    def configure(build: BuildConfig) -> Slice:
        from converters.settings.source import ExportSettings

        piece = build.slice(ExportSettings.of(build.model))
        piece["portable"]["source"]["python"] = bool(build.model.source.python)  # its packages are in the key
        return piece

    @staticmethod
    def work(job: Job) -> Findings:
        from converters.export import export_model
        from converters.settings.source import ExportSettings

        return export_model(ExportSettings.model_validate(job.settings), job.out)

    @staticmethod
    def pinned(piece: Slice, commits: Commits, scope: str) -> Slice:
        return commits.pinned(piece, scope)

    @staticmethod
    def inputs(piece: Slice, files: Inputs) -> dict[str, Input]:
        return {"source": files.source(piece["settings"]["source"], list(piece["paths"].values()))}

    @staticmethod
    def portable(piece: Slice) -> dict[str, Any]:
        from pipelines.plan.inputs import roles

        return piece["portable"] | {"files": roles(piece["paths"])}

    @staticmethod
    def runs_user_code(settings: dict[str, Any]) -> bool:
        return runs_user_code(settings["source"])

    @classmethod
    def tools(cls, settings: dict[str, Any], installed: Installed) -> dict[str, str]:
        source = settings["source"]
        framework = frontend_of(source).libraries
        if not source["python"]:
            return installed.versions((*cls.libraries, *framework))
        theirs = installed.for_python(source["python"]).versions((*framework, "numpy", "onnx", "protobuf"))
        return installed.versions(cls.libraries) | {f"source.python/{name}": theirs[name] for name in theirs}
