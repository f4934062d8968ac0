"""This module runs a job in a process of its own, so that a crash or a hang is a failed step with a log."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from converters import progress
from converters.errors import EngineryError, TransientError
from converters.isolation.call import crash_fix, ending
from pipelines.errors import explained
from pipelines.execution.job import Job
from pipelines.execution.lifetime import guarding
from pipelines.execution.preloading import load_next
from pipelines.stages import STAGES
from pipelines.store.records import Failure, StoredFindings

# A fork inherits the libraries that the scheduler has loaded, which saves seconds a step.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


class _Ended(NamedTuple):
    """This is the child's last message. Those before it are strings that say how far it is."""

    findings: StoredFindings
    failure: Failure | None = None
    transient: bool = False


def run_in_child(job: Job, timeout: float, on_progress: Callable[[str], None]) -> StoredFindings:
    """The stage's findings. `on_progress` is called about once a second, with the latest word from it."""
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    child = _CONTEXT.Process(target=_main, args=(job, sender))
    child.start()
    sender.close()
    try:
        with guarding(child.pid):
            return _await(receiver, child, timeout, on_progress)
    finally:
        _end(child)
        receiver.close()


def _await(
    receiver: Connection, child: BaseProcess, timeout: float, on_progress: Callable[[str], None]
) -> StoredFindings:
    deadline, activity = time.monotonic() + timeout, ""
    while time.monotonic() < deadline:
        if not wait([receiver, child.sentinel], 0 if load_next() else 1):
            on_progress(activity)
            continue
        match _receive(receiver, child):
            case _Ended(findings, None):
                return findings
            case _Ended(findings, Failure(cause, fix), transient):
                raise (TransientError if transient else EngineryError)(cause, fix, findings or None)
            case str(activity):
                on_progress(activity)
    raise EngineryError(f"It was stopped after {timeout:.0f} s.", "Raise the model's `timeout`.")


def _receive(receiver: Connection, child: BaseProcess) -> str | _Ended:
    with contextlib.suppress(EOFError, OSError):
        if receiver.poll():
            return receiver.recv()
    child.join()
    status = child.exitcode or 0
    error = TransientError if status == -signal.SIGKILL else EngineryError
    raise error(f"The stage's process {ending(status)}.", crash_fix(status))


def _end(child: BaseProcess) -> None:
    """Leaves nothing running: the child leads a process group, which holds its exporters and builders."""
    with contextlib.suppress(OSError):
        os.killpg(child.pid or 0, signal.SIGKILL)
    child.kill()
    child.join()
    child.close()


def _main(job: Job, sender: Connection) -> None:
    os.setsid()
    gc.freeze()  # or each collection would copy all the pages that we share with the scheduler
    _write_to_log(job)
    if not STAGES[job.kind].on_device:  # ssh's control sockets need a short path
        (job.scratch / "tmp").mkdir()
        os.environ["TMPDIR"] = tempfile.tempdir = str(job.scratch / "tmp")
    progress.listen(_throttled(sender))
    try:
        message = _Ended(STAGES[job.kind].work(job).as_json())
    except BaseException as raised:  # a user's layer or factory may call sys.exit
        with contextlib.suppress(OSError):
            traceback.print_exc()
        error = explained(raised)
        findings: StoredFindings = error.findings.as_json() if error.findings else {}
        message = _Ended(findings, Failure(error.cause, error.fix), isinstance(error, TransientError))
    sender.send(message)
    os._exit(0)


def _write_to_log(job: Job) -> None:
    log = os.open(job.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1, errors="backslashreplace")
    faulthandler.enable(sys.stderr)


def _throttled(sender: Connection) -> Callable[[str], None]:
    lock, last = threading.Lock(), 0.0

    def send(activity: str) -> None:
        nonlocal last
        with lock:
            if time.monotonic() - last > 0.2 or not activity[-1:].isdigit():
                last = time.monotonic()
                sender.send(activity)

    return send
