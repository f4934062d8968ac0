"""Say for each stage of a model whether it would run again, and what changed."""

import argparse
from collections.abc import Iterator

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
    plan = make_plan(request_of(args), status.store.memo)
    if plan.error:
        raise EngineryError(plan.error)
    for build in plan.builds:
        for step in build.steps.values():
            if step not in rows:
                verdict, *reasons = _verdict(build, step, status)
                rows[step] = [(step.label, step.stage.__name__, verdict, reasons[0] if reasons else "")]
                rows[step] += [("", "", "", reason) for reason in reasons[1:]]
    print("\n".join(table([row for group in rows.values() for row in group])))
    status.store.memo.save()
    return 0


def _blocked(step: Step) -> bool:
    return any(above.problem or _blocked(above) for above in step.upstream.values())


def _verdict(build: Build, step: Step, status: StepStatus) -> Iterator[str]:
    """Whether the step would run, then the reasons."""
    store = status.store
    if status.done(step):
        engine = status.done(build.steps["engine"]) if step.stage.on_device else None
        yield from ("waiting", "for its kit to be imported") if engine and engine.awaited else ("up to date",)
        return
    if _blocked(step):
        yield from ("blocked", "by the failure above")
        return
    if step.problem:
        yield from ("would fail", step.problem.cause.splitlines()[0])
        return
    before = last_made(store, build).get(slot(build, step))
    stored, failure = store.done(step.key), store.failure(step.named_key if step.provisional else step.key)
    reasons = [f"it failed last time: {failure.cause.splitlines()[0]}"] if failure else []
    if stored and not store.intact(stored.result):
        reasons.append("its stored result is damaged")
    if before and step.provisional:
        step = with_last_reads(step, before, store)
    reasons += (
        differences(before, step.ingredients()) if before else [] if reasons else ["it has not run before"]
    )
    waiting = [above.stage.__name__ for above in step.upstream.values() if not status.done(above)]
    if reasons:
        yield from ("would run", *reasons)
    elif waiting:
        yield from ("may run", f"if {' or '.join(waiting)} gives other bytes than before")
    else:
        yield from ("may run", "the stage before it has a new result, or its own has left the store")
