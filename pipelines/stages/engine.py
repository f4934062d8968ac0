"""This stage builds the engine by running its kit on the target. An imported kit fills the same record."""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING, Any

from pipelines.stages.kit import WriteKit
from pipelines.stages.preflight import CheckBundles
from pipelines.stages.stage import StageTask
from pipelines.store.hashing import digest_of

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job
    from pipelines.plan.steps import Step
    from pipelines.plan.tools import Installed
    from pipelines.store.records import Result

TIMING_CACHE = "timing.cache"


class BuildEngine(StageTask):
    kind = "engine"
    on_device = builds_engine = True

    def requires(self) -> list[StageTask]:
        return self.upstream(CheckBundles, WriteKit)

    @staticmethod
    def configure(build: BuildConfig) -> Slice | None:
        return build.device if build.has_engine else None

    @staticmethod
    def work(job: Job) -> Findings:
        """The kit checks the engine while it is on the device, and the next stage takes that verdict."""
        from targets.build import run_kit
        from targets.settings.build import Transport

        transport = Transport.model_validate(job.settings["transport"])
        findings = run_kit(job.folder("kit"), transport, job.out, job.timing_cache, None)
        findings.measurements["checked_with"] = job.upstream["kit"].facts["check_identity"]
        if job.timing_cache.exists() and job.timing_cache.stat().st_size:
            shutil.copyfile(job.timing_cache, job.out / TIMING_CACHE)  # as it is now, for releases
        return findings

    @classmethod
    def tools(cls, settings: dict[str, Any], installed: Installed) -> dict[str, str]:
        """Only a TensorRT on this machine counts. Another machine's is taken as its target declares it."""
        transport = settings["transport"]
        if transport["ssh"] or transport["docker"] or not (transport["python"] or transport["local"]):
            return {}
        there = installed.for_python(transport["python"]) if transport["python"] else installed
        if settings["builder"] == "rtx":
            return there.versions(["tensorrt-rtx"])
        return {"tensorrt": version} if (version := there.tensorrt()) else {}

    @staticmethod
    def content_key(step: Step, upstream: dict[str, Result]) -> str:
        """The kit's samples are no part of it, nor is the way in which we got to the device."""
        identity = upstream["kit"].facts["engine_identity"]
        return digest_of(["engine", step.portable["declared"], step.tools, identity])
