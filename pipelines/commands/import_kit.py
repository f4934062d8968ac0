"""Take back a kit that was run on the board, and complete its build."""

import argparse
from dataclasses import replace
from pathlib import Path

from converters.errors import EngineryError
from pipelines import session
from pipelines.commands.options import add_selection, finish, request_of
from pipelines.execution.runs import announced
from pipelines.kits import fits_int8_kit, keep_imported, origin_of_kit
from pipelines.plan.planner import make_plan
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import Build, Plan
from pipelines.request import Request
from pipelines.stages.engine import TIMING_CACHE
from pipelines.store.store import Store
from targets.build import judge, read_finished_kit
from targets.kit import identity
from targets.kit.script import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kit", type=Path, help="the kit's folder, copied back from the board")
    add_selection(parser)


def run(args: argparse.Namespace) -> int:
    kit, store = args.kit, Store(args.store)
    identity.kit_contents(kit, verify=True)
    wanted = identity.source_identity(kit)
    if not args.config and (origin := origin_of_kit(identity.engine_identity(kit), store)):
        args.config, args.out = origin["config"], args.out or origin["out"]
    request, status = request_of(args), StepStatus(store)
    builds = [build for build in make_plan(request, store).builds if "kit" in build.steps]
    if not (fitting := _fitting(builds, kit, wanted, status)):
        # The store may have been trimmed, or a tool upgraded, while the kit was away.
        elsewhere = [build for build in builds if not build.steps["engine"].portable["local"]]
        _write_kits(elsewhere, request, status)
        fitting = _fitting(builds, kit, wanted, status)
    if not fitting:
        raise EngineryError(
            f"The kit {kit} belongs to no build of this config as it is now: its graph, its INT8 cache or "
            "its builder settings differ. The model or its settings may have changed, or an upgrade of "
            "Enginery may have changed how the graph is repaired or calibrated.",
            "Run `enginery build` for a new kit, and run that on the board. If this kit is another "
            "project's, give the --config and --store that made it.",
        )
    build = _choose(fitting, kit)
    _publish(kit, wanted, build, status)
    request = replace(request, models=(build.model,), targets=(build.target,), precisions=(build.precision,))
    return finish(session.run(request))


def _fitting(builds: list[Build], kit: Path, wanted: str, status: StepStatus) -> list[Build]:
    ours = [(build, done.result) for build in builds if (done := status.done(build.steps["kit"]))]
    same = [build for build, result in ours if result.facts["source_identity"] == wanted]
    return same or [build for build, result in ours if fits_int8_kit(kit, result, status.store)]


def _write_kits(builds: list[Build], request: Request, status: StepStatus) -> None:
    steps = [step for step in Plan("", builds).steps() if not step.stage.on_device and step.kind != "bundle"]
    with announced(status.store, steps) as run_id:
        for step in steps:
            status.store.delete(f"failures/{step.key}")
        session.run_steps(steps, status, request, run_id)


def _choose(builds: list[Build], kit: Path) -> Build:
    in_place = [build for build in builds if kit.resolve().parent.as_posix().endswith(f"/{build.name}")]
    if len(in_place or builds) > 1:
        names = ", ".join(build.name for build in builds)
        raise EngineryError(f"The kit fits several builds: {names}.", "Choose one with --model and --target.")
    return (in_place or builds)[0]


def _publish(kit: Path, source: str, build: Build, status: StepStatus) -> None:
    """Fills the record that a build over ssh would have filled, and pins it: it cannot be made again here."""
    store, step = status.store, build.steps["engine"]
    ours = status.done(build.steps["kit"])
    assert ours
    key, facts = step.stage.content_key(step, {"kit": ours.result}), ours.result.facts
    with store.backend.lock(key), store.scratch() as scratch:
        findings = read_finished_kit(kit, scratch)
        findings.measurements["checked_with"] = runs = identity.runs_identity(kit)
        if not runs.startswith(facts["runs_identity"]):
            # No later step reads a verdict on other inputs, such as a release's.
            judge(scratch / files.CHECK_RECORD)
        if (cache := kit / files.RESULT / files.TIMING_CACHE).is_file():
            (scratch / TIMING_CACHE).write_bytes(cache.read_bytes())
            store.keep_timing_cache(step.timing_cache_name, cache.read_bytes())
        with store.pause_gc():
            engine = store.publish(key, scratch, findings.as_json())
            keep_imported(step, {facts["source_identity"], source}, engine, key, store)
            store.delete(f"recipes/{step.key}")
