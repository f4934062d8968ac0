"""Say for each stage of a model whether it would run again, and what changed."""

import argparse

from converters.errors import EngineryError
from pipelines.commands.options import add_selection, request_of
from pipelines.plan.depfiles import with_last_reads
from pipelines.plan.history import differences, last_made, slot
from pipelines.plan.planner import make_plan
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import Build, Step
from pipelines.report.terminal import table
from pipelines.store.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: all")
    add_selection(parser)


def run(args: argparse.Namespace) -> int:
    args.model = [*args.models, *(args.model or ())]
    status = StepStatus(Store(args.store))
    rows: dict[Step, list[tuple[str, str, str, str]]] = {}
    plan = make_plan(request_of(args), status.store)
    if plan.error:
        raise EngineryError(plan.error)
    for build in plan.builds:
        for step in build.steps.values():
            if step not in rows:
                verdict, (first, *others) = _verdict(build, step, status)
                rows[step] = [(step.label, step.stage.__name__, verdict, first)]
                rows[step] += [("", "", "", reason) for reason in others]
    print("\n".join(table([row for group in rows.values() for row in group])))
    status.store.memo.save()
    return 0


def _blocked(step: Step) -> bool:
    return any(above.problem or _blocked(above) for above in step.upstream.values())


def _verdict(build: Build, step: Step, status: StepStatus) -> tuple[str, list[str]]:
    """Whether the step would run, then the reasons."""
    store = status.store
    if status.done(step):
        engine = status.done(build.steps["engine"]) if step.stage.on_device else None
        if engine and engine.awaited:
            return "waiting", ["for its kit to be imported"]
        return "up to date", [""]
    if _blocked(step):
        return "blocked", ["by the failure above"]
    if step.problem:
        return "would fail", step.problem.cause.splitlines()[:1]
    before = last_made(store, build).get(slot(build, step))
    stored, failure = store.done(step.key), store.failure(step.named_key if step.provisional else step.key)
    reasons = [f"it failed last time: {failure.cause.splitlines()[0]}"] if failure else []
    if stored and not store.intact(stored.result):
        reasons.append("its stored result is damaged")
    if before and step.provisional:
        step = with_last_reads(step, before, store)
    if before:
        reasons += [change.text for change in differences(before, step.ingredients())]
    waiting = [above.stage.__name__ for above in step.upstream.values() if not status.done(above)]
    if reasons or not before:
        return "would run", reasons or ["it has not run before"]
    if waiting:
        return "may run", [f"if {' or '.join(waiting)} gives other bytes than before"]
    return "may run", ["the stage before it has a new result, or its own has left the store"]
