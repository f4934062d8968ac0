"""Wires each kind of step to the stage function that does its work. These run in the step's own process."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from converters.findings import Check, Findings
from pipelines.execution.job import Job
from pipelines.plan.tools import has_driver

TIMING_CACHE = "timing.cache"


def _export(job: Job) -> Findings:
    from converters.export import export_model
    from converters.settings.source import ExportSettings

    return export_model(ExportSettings.model_validate(job.settings), job.out)


def _clean(job: Job) -> Findings:
    from converters.cleanup.stage import clean_model
    from converters.settings.cleanup import CleanSettings

    exported = job.folder("export") / "exported.onnx"
    return clean_model(exported, CleanSettings.model_validate(job.settings), job.out)


def _calibrate(job: Job) -> Findings:
    from converters.precision.calibrate import calibrate
    from converters.settings.precision import CalibrateSettings

    return calibrate(_clean_graph(job), CalibrateSettings.model_validate(job.settings), job.out)


def _plan(job: Job) -> Findings:
    from converters.precision.plan import plan_precision
    from converters.settings.precision import PlanSettings, Scheme

    settings = dict(job.settings)
    scheme = Scheme.model_validate(settings.pop("scheme"))
    statistics = job.folder("calibrate") if "calibrate" in job.upstream else None
    return plan_precision(
        _clean_graph(job), statistics, PlanSettings.model_validate(settings), scheme, job.out
    )


def _prepare(job: Job) -> Findings:
    from targets.prepare import prepare_target
    from targets.settings.graph import PrepareSettings

    plan = job.folder("plan") if job.settings["precision"] != "fp32" else None  # FP32's has only checks
    exported = job.folder("export") / "exported.onnx" if "export" in job.upstream else None
    settings = PrepareSettings.model_validate(job.settings)
    return prepare_target(_clean_graph(job), plan, settings, job.out, exported)


def _clean_graph(job: Job) -> Path:
    return job.folder("clean") / "clean.onnx"


def _preflight(job: Job) -> Findings:
    from targets.bundles.stage import check_bundles
    from targets.settings.bundles import BundleSettings

    check_bundles(job.folder("prepare"), BundleSettings.model_validate(job.settings))
    return Findings()


def _kit(job: Job) -> Findings:
    from targets.kit.identity import check_identity, engine_identity
    from targets.kit.write import write_kit
    from targets.settings.build import KitSettings

    findings = write_kit(job.folder("prepare"), KitSettings.model_validate(job.settings), job.out)
    findings.facts |= {"engine_identity": engine_identity(job.out), "check_identity": check_identity(job.out)}
    return findings


def _run_kit(job: Job, engine: Path | None = None) -> Findings:
    from targets.build import run_kit
    from targets.settings.build import Transport

    transport = Transport.model_validate(job.settings["transport"])
    return run_kit(job.folder("kit"), transport, job.out, job.timing_cache, engine)


def _engine(job: Job) -> Findings:
    """The kit checks the engine while it is on the device; the next step takes that verdict if it can."""
    findings = _run_kit(job)
    findings.measurements["checked_with"] = job.upstream["kit"].findings["facts"]["check_identity"]
    if job.timing_cache.exists() and job.timing_cache.stat().st_size:
        shutil.copyfile(job.timing_cache, job.out / TIMING_CACHE)  # as it was for this engine, for releases
    return findings


def _check(job: Job) -> Findings:
    from converters.errors import EngineryError
    from targets.build import judge

    engine = job.upstream["engine"]
    wanted = [job.upstream["kit"].findings["facts"][name] for name in ("check_identity", "runs_identity")]
    checked_with = engine.findings["measurements"].get("checked_with", "") if engine.files else ""
    judged = "check.json" in engine.files and checked_with.startswith(tuple(wanted))
    if judged and not job.settings.get("recheck"):
        try:
            findings = judge(job.file("engine", "check.json"))
            ran = all(check.status == "passed" for check in findings.checks)
            if ran or not (job.settings["transport"]["local"] and has_driver()):
                return findings
        except EngineryError:
            if not job.reachable:
                raise  # otherwise ask the device again: a verdict against an engine is never cached
    if not job.reachable:
        reason = (
            "the imported engine has not been run with this build's samples; run the kit again and import it"
        )
        return Findings(checks=[Check.not_run("device", reason)] if engine.files else [])
    _run_kit(job, job.file("engine", "model.engine"))
    findings = judge(job.out / "check.json")
    shutil.rmtree(job.out)
    job.out.mkdir()
    return findings


def _bundle(job: Job) -> Findings:
    from targets.bundles.stage import write_bundles
    from targets.settings.bundles import BundleSettings

    engine = job.file("engine", "model.engine") if job.upstream["engine"].files else None
    return write_bundles(job.folder("prepare"), engine, BundleSettings.model_validate(job.settings), job.out)


_STAGES: dict[str, Callable[[Job], Findings]] = {
    "export": _export,
    "clean": _clean,
    "calibrate": _calibrate,
    "plan": _plan,
    "prepare": _prepare,
    "preflight": _preflight,
    "kit": _kit,
    "engine": _engine,
    "check": _check,
    "bundle": _bundle,
}


def run_stage(job: Job) -> dict[str, Any]:
    return _STAGES[job.kind](job).model_dump(mode="json")
