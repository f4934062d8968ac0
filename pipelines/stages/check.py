"""This stage holds the engine to its graph, on the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from converters.errors import EngineryError
from pipelines.plan.tools import has_driver
from pipelines.stages.engine import BuildEngine
from pipelines.stages.kit import WriteKit
from pipelines.stages.stage import StageTask

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job

_NOT_RUN = "the imported engine has not been run with this build's samples; run the kit again and import it"


class CheckEngine(StageTask):
    kind = "check"
    part_of = "BuildEngine"
    on_device = needs_driver = True

    def requires(self) -> list[StageTask]:
        return self.upstream(WriteKit, BuildEngine)

    @staticmethod
    def configure(build: BuildConfig) -> Slice | None:
        return BuildEngine.configure(build)

    @staticmethod
    def work(job: Job) -> Findings:
        from converters.findings import Check, Findings
        from targets.build import judge, run_kit
        from targets.settings.build import Transport

        engine, transport = job.upstream["engine"], Transport.model_validate(job.settings["transport"])
        kit = job.upstream["kit"].facts
        checked_with = engine.findings["measurements"].get("checked_with", "") if engine.files else ""
        wanted = (kit["check_identity"], kit["runs_identity"])
        judged = "check.json" in engine.files and checked_with.startswith(wanted)
        if judged and not job.settings.get("recheck"):
            try:
                findings = judge(job.file("engine", "check.json"))
                passed = all(check.status == "passed" for check in findings.checks)
                if passed or not (transport.local and has_driver()):
                    return findings
            except EngineryError:
                if not job.reachable:
                    raise  # otherwise ask the device again: a verdict against an engine is never cached
        if not job.reachable:
            return Findings(checks=[Check.not_run("device", _NOT_RUN)] if engine.files else [])
        (result := job.scratch / "result").mkdir()
        run_kit(job.folder("kit"), transport, result, job.timing_cache, job.file("engine", "model.engine"))
        return judge(result / "check.json")
