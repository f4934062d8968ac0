"""This module hands pending steps to Luigi, slice by slice, until each is done, failed or has no taker."""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import luigi.rpc
import luigi.scheduler
import luigi.worker
import psutil

import pipelines.execution.child  # noqa: F401  (for Luigi's workers to inherit)
from converters.errors import EngineryError, TransientError
from pipelines.execution.preloading import preload
from pipelines.execution.quiet import quiet_luigi
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import Step, last_of
from pipelines.stages.stage import MEMORY, NAMESPACE
from pipelines.store.records import Failure

# Luigi's scheduler looks at every task each time it hands one out, so a large matrix goes in slices.
SLICE = 120
_POLL_SECONDS = 0.5
_UNTAKEN = Failure(
    "No worker took this step.", "Start `enginery worker` on a machine that can, or raise --wait."
)
_NOT_KEPT = Failure("The store does not keep this step's result.", "Check its disk, or give another --store.")


def takes(share: str, targets: tuple[str, ...], step: Step) -> bool:
    """`builds` are the steps on a device, of these targets if any are named; `graphs` are all the others."""
    if not step.reachable:
        return share != "builds"
    return share != "graphs" and (not targets or step.portable["declared"]["target"] in targets)


class Scheduling:
    def __init__(self, workers: int, scheduler_url: str | None) -> None:
        # Luigi's workers must be forks, to inherit the plan.
        self._workers = workers if sys.platform == "linux" else 1
        self._url = scheduler_url
        self._central = _connect(scheduler_url) if scheduler_url else None
        self._id = f"Enginery(host={socket.gethostname()}, pid={os.getpid()}, salt={os.urandom(4).hex()})"
        self._memory = psutil.virtual_memory().available >> 20

    def finish(
        self, steps: list[Step], status: StepStatus, can_take: Callable[[Step], bool], wait: float
    ) -> None:
        """Returns when nothing more can be done, here or by another worker."""
        last_progress, before, stalled = time.monotonic(), None, 0
        while pending := status.pending(steps):
            stalled = stalled + 1 if pending == before else 0
            if not stalled or self._ids("RUNNING") & {step.task(status).task_id for step in pending}:
                last_progress = time.monotonic()
            elif time.monotonic() - last_progress > wait or (not self._central and stalled > 1):
                ready = (step for step in pending if all(map(status.done, step.upstream.values())))
                status.failures |= {step.key: _UNTAKEN if self._central else _NOT_KEPT for step in ready}
            if stalled:
                time.sleep(_POLL_SECONDS)
            self.round(pending, status, can_take)
            status.refresh(everything=stalled == 1)  # a step may have found a result before it damaged
            before = pending

    def round(self, pending: list[Step], status: StepStatus, can_take: Callable[[Step], bool]) -> None:
        """Runs those of the pending steps that this machine can take and that no other is running."""
        for start in range(0, len(pending), SLICE):
            if mine := status.pending(list(filter(can_take, pending[start : start + SLICE]))):
                preload(mine, at_once=self._workers > 1)
                status.store.memo.save()  # before the forks, each of which would save it again
                with self._calling_luigi():
                    self._run(mine, status)
        status.refresh()

    def _run(self, steps: list[Step], status: StepStatus) -> None:
        scheduler, workers, memory = self._central, self._workers, None
        if scheduler:
            # A resource of luigid's is one pool for all machines, so each limits its own workers instead.
            workers = max(1, min(workers, self._memory // max(step.memory for step in steps)))
            # The store has no failure of these, so luigid's is last night's or a dead worker's.
            for task_id in self._ids("FAILED") & {step.task(status).task_id for step in steps}:
                scheduler.forgive_failures(task_id)
        else:
            memory = self._memory
            scheduler = luigi.scheduler.Scheduler(resources={MEMORY: memory}, record_task_history=False)
        settings = {"keep_alive": False, "check_unfulfilled_deps": False, "check_complete_on_run": False}
        with luigi.worker.Worker(
            scheduler, self._id, workers, no_install_shutdown_handler=True, **settings
        ) as worker:
            for step in last_of(steps):
                worker.add(step.task(status, memory))
            worker.run()
        status.refresh()
        for task, state, _ in worker._add_task_history:
            if state == "FAILED" and not status.failure(task.step):  # its worker died, or the disk is full
                said = scheduler.fetch_error(task.task_id)["error"] or "Its worker died."
                with contextlib.suppress(ValueError):
                    said = json.loads(said)
                cause, _, fix = str(said).partition("\nFix: ")
                status.failures[task.key] = Failure(cause, fix or "Run again.")

    def _ids(self, state: str) -> set[str]:
        if not self._central:
            return set()
        with self._calling_luigi():
            return set(self._central.task_list(state, "", limit=False, search=NAMESPACE))

    @contextlib.contextmanager
    def _calling_luigi(self) -> Iterator[None]:
        try:
            with quiet_luigi():
                yield
        except luigi.rpc.RPCError as error:
            raise _unreachable(self._url) from error


def _unreachable(url: str | None) -> EngineryError:
    fix = "Start it, or name no scheduler to run on this machine."
    return TransientError(f"No luigid answers at {url}.", fix)


def _connect(url: str) -> luigi.rpc.RemoteScheduler:
    """Luigi would retry a wrong address for a minute, so we knock first."""
    address = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(address)
        if parts.scheme in ("http", "https"):
            port = parts.port or (443 if parts.scheme == "https" else 80)
            socket.create_connection((parts.hostname, port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise _unreachable(url) from error
    return luigi.rpc.RemoteScheduler(address)
