"""A session is one run: it plans, lets Luigi run what is missing, and lays out out/ whatever happened."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from converters.errors import EngineryError
from pipelines.errors import explained
from pipelines.execution.preloading import preload
from pipelines.execution.runs import announced, share_plan
from pipelines.kits import remember_kits
from pipelines.plan.depfiles import settle
from pipelines.plan.history import remember_run
from pipelines.plan.planner import make_plan
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import Plan, Step
from pipelines.report.layout import lay_out, needs_laying_out, refuse_obstacles
from pipelines.report.outcome import VANISHED, outcomes_of
from pipelines.report.publish import publish, publish_final
from pipelines.report.report import UNFINISHED, Report
from pipelines.request import Request
from pipelines.store.records import Done, Failure
from pipelines.store.store import Damaged, Store


class Epilogue:
    """An epilogue, such as a release, works on finished builds while `gc` spares them. This one is empty."""

    nightly = False

    def check(self, out: Path) -> None:
        """Raises if the work could never be done."""

    def run(self, report: Report, plan: Plan, store: Store) -> None:
        pass

    def is_done(self, report: Report, plan: Plan, store: Store) -> bool:
        """Whether an earlier run has done the work for this plan. If so, the report gets its result."""
        return True


def run(request: Request, epilogue: Epilogue | None = None) -> Report:
    """Raises nothing that a user could cause: that is in the report."""
    with contextlib.closing(Session(request, epilogue or Epilogue())) as session:
        return session.finish(schedule=True)


def finished_report(request: Request, epilogue: Epilogue) -> Report | None:
    """The report of a run that would find nothing to do, in the store or in out/."""
    try:
        store = Store(request.store)
        plan, status = make_plan(request, store), StepStatus(store)
        if plan.error or not all(map(status.done, plan.steps(request.until))):
            return None
        _refuse_drift(request, plan, store)
        builds = outcomes_of(plan, status, set(), request)
        report = Report(request.out, builds, plan.project, nightly=epilogue.nightly, task=request.task)
        finished = not needs_laying_out(builds, plan, request, store.memo)
        return report if finished and epilogue.is_done(report, plan, store) else None
    except (EngineryError, OSError):
        return None  # the run says why


class Session:
    """Making one starts the run. Its stages run under a user's own Luigi task, or else in `finish`."""

    def __init__(self, request: Request, epilogue: Epilogue) -> None:
        self.request, self._epilogue = request, epilogue
        self.report = Report(request.out, error=UNFINISHED, nightly=epilogue.nightly, task=request.task)
        self.steps: list[Step] = []
        self._store: Store | None = None
        self._stopped = self.is_finished = False
        self._before: dict[Step, Done | None] = {}
        """The steps that were found undone, each with any stale record that it had."""
        self._worked: set[Step] = set()
        self._held, self._process = contextlib.ExitStack(), os.getpid()
        with self._reporting():
            publish(self.report)
            epilogue.check(request.out)
            self._store = Store(request.store)
            self.plan, self.status = make_plan(request, self._store), StepStatus(self._store)
            self.report.project = self.plan.project
            refuse_obstacles(self.plan, request, self._store)
            self._begin()

    def _begin(self) -> None:
        """Each time that the steps have new keys."""
        store, steps = self.status.store, self.plan.steps(self.request.until)
        if not any(step.provisional and not step.problem for step in steps):
            _refuse_drift(self.request, self.plan, store)
        self._run_id = self._held.enter_context(announced(store, self.plan.steps()))
        if self.request.recheck:
            _forget_checks(steps, store)
        self._note(steps)
        self.steps = steps

    def _note(self, steps: list[Step]) -> None:
        """A step that is not done is run, whether or not it failed in an earlier run."""
        store = self.status.store
        for step in steps:
            if not self.status.done(step) and step not in self._before:
                self._before[step] = store.done(step.key)
                store.delete(f"failures/{step.key}")

    @property
    def has_failed(self) -> bool:
        if self._stopped:
            return True
        self.status.refresh()
        return any(map(self.status.failure, self.steps))

    def finish(self, schedule: bool = False) -> Report:
        """Lays out out/ and writes the reports. With `schedule`, Luigi first runs the missing stages."""
        if self.is_finished:
            return self.report
        self.is_finished = True
        if not self._stopped:
            with self._reporting():
                self.status.refresh()
                # An export that runs the user's code gets its key by running, which it must do here.
                if exports := [step for step in self.steps if step.provisional]:
                    preload(self.steps, at_once=False)
                    self._complete(exports, Request(workers=self.request.workers) if schedule else None)
                    self._settle()
                self._lay_out(self.request if schedule else None)
                self.report.error = self.plan.error
                with contextlib.suppress(OSError):
                    remember_run(self.plan, self.status)
                    remember_kits(self.report, self.status.store)
                if self.request.lock:
                    from pipelines.release.lock import refuse_other_outputs

                    refuse_other_outputs(self.request.lock, self.report)
                self._epilogue.run(self.report, self.plan, self.status.store)
        self._publish()
        return self.report

    def close(self) -> None:
        """A fork leaves the run's lock to the process that took it."""
        if os.getpid() == self._process:
            with contextlib.suppress(EngineryError, OSError):
                self._held.close()

    def _settle(self) -> None:
        self._count_work()
        settle(self.plan, self.steps, self.status)
        self._before = {step: None for step in self.steps if step.problem}
        self._begin()

    def _count_work(self) -> None:
        for step, before in self._before.items():
            if (done := self.status.done(step)) and done != before and not done.reused:
                self._worked.add(step)

    def _complete(self, steps: list[Step], machines: Request | None) -> None:
        """Under a user's task, a step that is still missing has a new key or was damaged. It is made here."""
        self._note(steps)
        if machines:
            run_steps(steps, self.status, machines, self._run_id)
        while pending := self.status.pending(steps):
            self._execute(pending[0])

    def _lay_out(self, machines: Request | None) -> None:
        for last_try in (False, False, True):
            self._complete(self.steps, machines)
            self._count_work()
            self.report.builds = outcomes_of(self.plan, self.status, self._worked, self.request)
            try:
                self.report.notes += lay_out(self.report.builds, self.plan, self.request, self.status.store)
                return
            except Damaged:
                if last_try:
                    raise
                self.status.refresh(everything=True)

    def _execute(self, step: Step) -> None:
        from pipelines.execution.execute import execute

        failure = VANISHED
        try:
            execute(step, self.status.store)
        except EngineryError as error:
            failure = Failure(error.cause, error.fix, findings=error.findings)
        self.status.refresh()
        if not self.status.done(step):
            self.status.failures[step.key] = failure

    def _publish(self) -> None:
        publish_final(self.report, self._store.memo if self._store else None)
        if self._store:
            self._store.memo.save()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (EngineryError, OSError) as error:
            self.report.error, self._stopped, self.steps = str(explained(error)), True, []
        except BaseException as error:
            self.report.error = f"The run was cut short by {type(error).__name__}."
            self._publish()
            self.close()
            raise


def _refuse_drift(request: Request, plan: Plan, store: Store) -> None:
    if request.lock:
        from pipelines.release.lock import refuse_drift

        refuse_drift(request.lock, plan, request, store)


def _forget_checks(steps: list[Step], store: Store) -> None:
    for step in steps:
        if step.kind in ("check", "validate") and step.reachable:
            step.settings = step.settings | {"recheck": True}
            if done := store.done(step.key):
                store.delete(f"results/{done.content_key}")
                store.delete(f"recipes/{step.key}")


def run_steps(steps: list[Step], status: StepStatus, request: Request, run_id: str) -> None:
    if all(map(status.done, steps)):
        return
    from pipelines.execution.display import live_display
    from pipelines.execution.scheduling import Scheduling, takes

    status.store.sweep()
    if request.take != "all" and not request.scheduler:
        raise EngineryError("--take leaves steps to other machines.", "Name their luigid with --scheduler.")
    if status.pending(steps):
        with live_display():
            scheduling = Scheduling(request.workers, request.scheduler)
            if request.scheduler:
                share_plan(status.store, run_id, steps)
            scheduling.finish(steps, status, partial(takes, request.take, ()), request.wait)
