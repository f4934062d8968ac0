"""This module runs one step against the store: it finds the result by content, or makes and publishes it."""

import contextlib
import gc
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from converters.errors import EngineryError, TransientError
from pipelines.errors import explained
from pipelines.execution import preloading
from pipelines.execution.display import StageLine
from pipelines.execution.job import Job
from pipelines.kits import imported_key
from pipelines.plan.depfiles import changed_meanwhile, checked_reads, keep_depfile, resolved
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import Step
from pipelines.store.hashing import digest_of
from pipelines.store.records import Done, Failure, Result, StoredFindings
from pipelines.store.store import Store

_ATTEMPTS = 2
_LOG_TAIL = 1 << 20
_NOTHING = Result({}, {}, digest_of({}))


def execute(step: Step, store: Store) -> None:
    """Tries again after a passing fault, which nothing above does. Raises a failure, having recorded it."""
    started = time.monotonic()
    if multiprocessing.parent_process():
        gc.freeze()  # or each collection in this fork would copy all the scheduler's pages
    try:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return _attempt(step, store)
            except TransientError:
                if attempt == _ATTEMPTS:
                    raise
                time.sleep(1)
    except Exception as raised:
        error = explained(raised)
        failure = Failure(error.cause, error.fix, time.monotonic() - started, error.findings)
        with contextlib.suppress(OSError, TransientError):  # then the scheduler carries the message
            for key in (step.key, step.named_key) if step.provisional else (step.key,):
                store.write(f"failures/{key}", failure._asdict())
        raise error from raised
    finally:
        store.memo.save()


def _attempt(step: Step, store: Store) -> None:
    if step.problem:
        raise EngineryError(step.problem.cause, step.problem.fix)
    status = StepStatus(store)
    upstream = {kind: done.result for kind, above in step.upstream.items() if (done := status.done(above))}
    if len(upstream) < len(step.upstream):
        return  # something upstream was damaged meanwhile: the next round redoes it, and then this step
    if step.reads is not None:
        return _export_with_depfile(step, store)
    key = step.stage.content_key(step, upstream)
    by_hand = step.stage.builds_engine and not step.reachable
    if by_hand and not store.result(key):
        key = imported_key(step, upstream["kit"], store) or key
    outputs = {kind: result.outputs for kind, result in upstream.items()}

    def record(result: Result, seconds: float, reused: bool, awaited: bool = False) -> None:
        done = Done(key, result, outputs, seconds, reused, os.urandom(8).hex(), awaited)
        store.write(f"recipes/{step.key}", done.record())

    with _turn(key, step, store):
        if status.done(step):
            return  # another run got there first
        with store.pause_gc():
            if result := store.result(key):
                return record(result, result.findings["measurements"].get("seconds", 0.0), reused=True)
            if by_hand:
                return record(_NOTHING, 0.0, reused=False, awaited=True)
        with store.scratch() as scratch:
            out, findings = _run(step, upstream, scratch, store)
            with store.pause_gc():
                record(store.publish(key, out, findings), findings["measurements"]["seconds"], reused=False)


@contextlib.contextmanager
def _turn(lock: str, step: Step, store: Store) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        if store.backend.locked(lock):
            what = "its device" if lock.startswith("device") else "the same work"
            with StageLine(step, ends_quietly=True) as line:
                line.update(f"waits for another process, which has {what}", at_once=True)
                held.enter_context(store.backend.lock(lock))
        else:
            held.enter_context(store.backend.lock(lock))
        yield


def _export_with_depfile(step: Step, store: Store) -> None:
    """The result's key is known only afterwards. It is recorded under that, and under the step's own."""
    with _turn(step.named_key, step, store):
        with store.pause_gc():
            if (known := resolved(step, store)) and (done := store.done(known.key)):
                if step.provisional:  # another run got there first
                    store.write(f"recipes/{step.key}", done._replace(reused=True).record())
                if step.provisional or known.key == step.key:
                    return
        with store.scratch() as scratch:
            out, findings = _run(step, {}, scratch, store)
            reads = checked_reads(step, findings["measurements"].pop("depfile"), str(scratch), store.memo)
            known = replace(step, reads=reads, provisional="")
            if not step.provisional and known.key != step.key:
                raise changed_meanwhile("Something that the model's code reads")
            key, seconds = step.stage.content_key(known, {}), findings["measurements"]["seconds"]
            with store.pause_gc():
                result = store.publish(key, out, findings | {"reads": reads, "depfile": step.named_key})
                keep_depfile(step, reads, store)
                done = Done(key, result, {}, seconds, False, os.urandom(8).hex())
                for name in dict.fromkeys((known.key, step.key)):
                    store.write(f"recipes/{name}", done.record())
                store.delete(f"failures/{step.named_key}")


def _run(step: Step, upstream: dict[str, Result], scratch: Path, store: Store) -> tuple[Path, StoredFindings]:
    """The folder that the stage has filled, and its findings."""
    from pipelines.execution.child import run_in_child

    job = Job(step.kind, step.settings, upstream, step.reachable, scratch, store)
    preloading.load(step.stage)
    job.out.mkdir()
    try:
        with _on_device(step, job, store) as keep_timings, StageLine(step) as line:

            def on_progress(activity: str) -> None:
                keep_timings()
                line.update(activity)

            findings = run_in_child(job, step.timeout, on_progress)
    finally:
        with contextlib.suppress(OSError), job.log.open("rb") as log:
            log.seek(max(0, job.log.stat().st_size - _LOG_TAIL))
            if text := log.read():
                store.backend.write(f"logs/{step.key}.log", text)
    if path := next(changed_inputs(step, store), None):
        raise changed_meanwhile(path)  # or the result of the new file would be kept under the key of the old
    findings["measurements"]["seconds"] = round(line.seconds, 3)
    return job.out, findings


@contextlib.contextmanager
def _on_device(step: Step, job: Job, store: Store) -> Iterator[Callable[[], None]]:
    """One build at a time on a device, with its timing cache, which is kept even if the build fails.

    Gives the function that stores the latest timings, so that a run that is killed loses few.
    """
    device = step.device
    with _turn(f"device-{digest_of(device)}", step, store) if device else contextlib.nullcontext():
        if not step.stage.builds_engine:
            yield lambda: None
            return
        if stored := store.timing_cache(step.timing_cache_name):
            job.timing_cache.write_bytes(stored)
        seen = None

        def keep_timings() -> None:
            nonlocal stored, seen
            with contextlib.suppress(OSError, TransientError):
                status = job.timing_cache.stat()
                if (written := (status.st_mtime_ns, status.st_size)) == seen:
                    return
                if (latest := job.timing_cache.read_bytes()) != stored:
                    store.keep_timing_cache(step.timing_cache_name, latest)
                stored, seen = latest, written

        try:
            yield keep_timings
        finally:
            keep_timings()


def changed_inputs(step: Step, store: Store) -> Iterator[str]:
    """The step's files that are not, on this machine, what they were when the plan was made."""
    for found in step.inputs.values():
        # What a depfile names has no paths here, and `checked_reads` sees to it.
        pairs = zip(found.paths, found.files.values(), strict=False)
        yield from (path for path, digest in pairs if not store.memo.has(path, digest))
