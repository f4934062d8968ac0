"""One run from start to end: plan, run what is missing, then lay out out/ whatever happened."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from converters.errors import EngineryError
from pipelines.errors import explained
from pipelines.execution.quiet import quiet_luigi
from pipelines.execution.runs import announced, share_plan
from pipelines.kits import remember_kits
from pipelines.plan.depfiles import settle
from pipelines.plan.history import remember_run
from pipelines.plan.ledger import Ledger
from pipelines.plan.planner import make_plan
from pipelines.plan.steps import Plan, Step
from pipelines.report.layout import lay_out, refuse_obstacles
from pipelines.report.outcome import outcome_of, warn_of_slow_int8
from pipelines.report.publish import publish, publish_final
from pipelines.report.report import UNFINISHED, Report
from pipelines.request import Request
from pipelines.store.records import Done
from pipelines.store.store import Damaged, Store

Epilogue = Callable[[Report, Plan, Store], None]
"""Work on the finished builds, such as a release. `gc` spares them meanwhile, and the reports come after."""


def run(request: Request, epilogue: Epilogue | None = None, nightly: bool = False) -> Report:
    """Raises nothing that a user could cause: that is in the report."""
    report, store = Report(request.out, error=UNFINISHED, nightly=nightly, task=request.task), None
    try:
        publish(report)
        store = Store(request.store)
        plan = make_plan(request, store.memo)
        report.project, report.error = plan.project, plan.error
        refuse_obstacles(plan, request.out, store)
        exported = _settle_keys(request, plan, store)
        if request.lock:
            from pipelines.release.lock import refuse_drift

            refuse_drift(request.lock, plan, request)
        with announced(store, plan.steps()) as run_id:
            _build(request, plan, store, run_id, report, exported)
            if request.lock:
                from pipelines.release.lock import refuse_other_outputs

                refuse_other_outputs(request.lock, report)
            if epilogue:
                epilogue(report, plan, store)
    except (EngineryError, OSError) as error:
        report.error = str(explained(error))
    except BaseException as error:
        report.error = f"The run was cut short by {type(error).__name__}."
        raise
    finally:
        publish_final(report, store.memo if store else None)
        if store:
            store.memo.save()
    return report


def _settle_keys(request: Request, plan: Plan, store: Store) -> list[Step]:
    """Runs the exports whose keys depend on what they will read: here, where the next plan will look."""
    steps, ledger = [step for step in plan.steps() if step.provisional], Ledger(store)
    if not steps:
        return []
    with announced(store, steps) as run_id:
        run_steps(replace(request, scheduler=None, take="all"), steps, ledger, run_id)
        return settle(plan, ledger)


def _build(
    request: Request, plan: Plan, store: Store, run_id: str, report: Report, exported: list[Step]
) -> None:
    steps, ledger = plan.steps(request.until), Ledger(store)
    undone: dict[str, Done | None] = {step.key: None for step in exported}
    if request.recheck:
        _forget_checks(steps, store)
    for last_try in (False, False, True):
        if missing := [step for step in steps if not ledger.done(step)]:
            undone = {step.key: store.done(step.key) for step in missing} | undone
            run_steps(request, steps, ledger, run_id)
        report.builds = [
            outcome_of(build, ledger, undone, request.until, request.out) for build in plan.builds
        ]
        warn_of_slow_int8(report.builds)
        try:
            report.notes += lay_out(report.builds, plan, request.out, store)
            break
        except Damaged:
            if last_try:
                raise
            ledger.refresh(everything=True)
    with contextlib.suppress(OSError):
        remember_run(plan, ledger)
        remember_kits(report, store)


def _forget_checks(steps: list[Step], store: Store) -> None:
    for step in steps:
        if step.kind == "check" and step.reachable:
            step.settings = step.settings | {"recheck": True}
            if done := store.done(step.key):
                store.delete(f"results/{done.content_key}")
                store.delete(f"recipes/{step.key}")


def run_steps(request: Request, steps: list[Step], ledger: Ledger, run_id: str) -> None:
    """Runs those that are not done, whether or not they failed in an earlier run."""
    from pipelines.execution.runner import Runner, takes

    store = ledger.store
    store.sweep()
    for step in steps:
        if not ledger.done(step):
            store.delete(f"failures/{step.key}")
    if request.take != "all" and not request.scheduler:
        raise EngineryError("--take leaves steps to other machines.", "Name their luigid with --scheduler.")
    if ledger.pending(steps):
        with quiet_luigi():
            runner = Runner(request.workers, request.scheduler)
            if request.scheduler:
                share_plan(store, run_id, steps)
            runner.finish(steps, ledger, partial(takes, request.take, ()), request.wait)
