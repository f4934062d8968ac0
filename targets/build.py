"""This stage runs a kit wherever its target is, and reads what came of it."""

import shutil
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from converters.errors import EngineryError
from converters.findings import Check, Findings
from converters.precision.formats.table import FORMATS
from converters.records import Record
from targets.kit.identity import check_identity, engine_identity, kit_contents
from targets.kit.results import CheckRecord, EngineRecord
from targets.kit.script import files
from targets.kit.script.causes import CHECKING
from targets.kit.script.spec import read_build_spec
from targets.kit.script.workspace import in_mib
from targets.settings.build import Transport
from targets.transports.diagnosis import why_it_failed
from targets.transports.job import Job, Outcome
from targets.transports.local import run_here
from targets.transports.ssh import run_over_ssh

R = TypeVar("R", bound=Record)

_RUN_AGAIN = "Run `python3 build.py` in the kit again, and copy the whole folder back."


def run_kit(
    kit: Path, transport: Transport, out: Path, timing_cache: Path, engine: Path | None = None
) -> Findings:
    """Writes the engine, engine.json and check.json to `out`; or, given `engine`, only its check.json.

    Raises only if no engine came out. A failed check is data, which `judge` turns into an error.
    """
    with tempfile.TemporaryDirectory(prefix="enginery-") as folder:
        result = Path(folder)
        if engine:
            shutil.copyfile(engine, result / files.ENGINE)
            _copy_if_there(engine.with_name(files.ENGINE_RECORD), result / files.ENGINE_RECORD)
        else:
            _copy_if_there(timing_cache, result / files.TIMING_CACHE)
        keep_timings = partial(files.write_whole, timing_cache)
        job = Job(kit, result, transport, bool(engine), read_build_spec(kit).shared_memory, keep_timings)
        outcome = run_over_ssh(job) if transport.ssh else run_here(job)
        if (result / files.TIMING_CACHE).exists():
            keep_timings((result / files.TIMING_CACHE).read_bytes())
        if not engine and not (result / files.ENGINE_RECORD).exists():
            raise why_it_failed(job, outcome)
        if not (result / files.CHECK_RECORD).exists():
            _record_unfinished_check(job, outcome)
        if engine:
            shutil.copyfile(result / files.CHECK_RECORD, out / files.CHECK_RECORD)
            return Findings()
        return _take_results(kit, result, out)


def read_finished_kit(kit: Path, out: Path) -> Findings:
    """Takes the results of a kit that was run by hand, if they are this kit's. Writes what `run_kit` does."""
    result = kit / files.RESULT
    kit_contents(kit, verify=True)
    if not (result / files.ENGINE_RECORD).is_file() or not (result / files.ENGINE).is_file():
        failed = f" Its build failed; {result / files.LOG} says why." * (result / files.FAILURE).exists()
        raise EngineryError(f"The kit '{kit}' holds no engine in {files.RESULT}/.{failed}", _RUN_AGAIN)
    # The builder writes this file even where it cannot check, so its absence may mean a crashing engine.
    if not (result / files.CHECK_RECORD).is_file():
        raise EngineryError(
            f"The check of the engine in '{result}' did not finish; {files.LOG} there may say why.",
            "Run `python3 build.py --check-only` in the kit, and copy the whole folder back.",
        )
    return _take_results(kit, result, out)


def describe_engine(record: Path) -> Findings:
    """What an engine.json says, with the facts that repeat apart from the figures that don't."""
    engine = _read(EngineRecord, record)
    tried = engine.measured.workspaces
    built = engine.measured.model_dump(mode="json", exclude={"layers"})
    built |= engine.model_dump(mode="json", include={"tensorrt", "device"})
    if len(tried) > 1:
        built["note"] = f"The workspace was raised from {in_mib(tried[0])} to {in_mib(tried[-1])}."
    facts = engine.model_dump(mode="json", include={"identity", "tensorrt", "inputs", "outputs"})
    return Findings(warnings=list(engine.warnings), facts={"engine": facts}, measurements={"build": built})


def judge(check: Path) -> Findings:
    """Turns a check.json into findings. Raises if the check failed."""
    record = _read(CheckRecord, check)
    measured = {"device", "tensorrt", "batch", "latency_ms", "throughput", "memory"}
    findings = Findings(measurements=record.model_dump(mode="json", include=measured, exclude_none=True))
    if record.figures:
        findings.measurements["agreement"] = record.figures
    if record.layers:
        findings.measurements["layers"] = [layer.model_dump() for layer in record.layers]
        findings.measurements["layer_precisions"] = dict(Counter(layer.precision for layer in record.layers))
        # A layer that the compiler or the DLA took over doesn't show what is inside it.
        opaque = any(layer.type.lower() in ("myelin", "dla", "dlanative") for layer in record.layers)
        fmt = FORMATS.get(record.precision or "")
        if fmt and not opaque and fmt.name not in findings.measurements["layer_precisions"]:
            findings.warnings.append(
                f"No layer of this {fmt.title} engine runs in {fmt.title}: TensorRT found float faster."
            )
    if record.off_dla:
        shown = ", ".join(record.off_dla[:5]) + ", ..." * (len(record.off_dla) > 5)
        findings.warnings.append(f"{len(record.off_dla)} layer(s) left the DLA and run on the GPU: {shown}")
    findings.require(
        Check(name="device", status=record.status, detail=record.detail, figures=record.figures),
        "Don't deploy this engine. Try a higher precision, tf32: false or other tactic_sources; "
        "if the difference is acceptable, set its limit under 'accuracy'.",
    )
    return findings


def _take_results(kit: Path, result: Path, out: Path) -> Findings:
    engine = _read(EngineRecord, result / files.ENGINE_RECORD)
    if engine.identity != engine_identity(kit):
        raise EngineryError(f"The engine in '{result}' was built by another kit.", _RUN_AGAIN)
    if engine.sha256 != files.sha256(result / files.ENGINE):
        raise EngineryError(f"'{result / files.ENGINE}' is not the file that the builder wrote.", _RUN_AGAIN)
    check = _read(CheckRecord, result / files.CHECK_RECORD)
    if (check.identity, check.engine) != (check_identity(kit), engine.sha256):
        raise EngineryError(f"The check in '{result}' is of another engine or another kit.", _RUN_AGAIN)
    for name in (files.ENGINE, files.ENGINE_RECORD, files.CHECK_RECORD):
        shutil.copyfile(result / name, out / name)
    return describe_engine(out / files.ENGINE_RECORD)


def _record_unfinished_check(job: Job, outcome: Outcome) -> None:
    """An engine that crashes the builder has failed. A builder that never got to it has judged nothing."""
    error = why_it_failed(job, outcome)
    if job.check_only and CHECKING not in outcome.log:
        raise error
    engine = files.sha256(job.result / files.ENGINE)
    record = CheckRecord(identity=check_identity(job.kit), engine=engine, status="failed", detail=error.cause)
    record.write(job.result / files.CHECK_RECORD)


def _read(kind: type[R], path: Path) -> R:
    try:
        return kind.read(path)
    except ValidationError as error:
        raise EngineryError(f"'{path}' is damaged: {error.errors()[0]['msg']}.", _RUN_AGAIN) from error


def _copy_if_there(source: Path, destination: Path) -> None:
    if source.exists():
        shutil.copyfile(source, destination)
