"""A worker is a machine that takes steps of other machines' runs, through `luigid` and a shared store."""

import sys
import time
from collections.abc import Callable

from converters.errors import EngineryError, TransientError
from pipelines.execution.execute import changed_inputs
from pipelines.execution.runs import alive, shared_steps
from pipelines.execution.scheduling import Scheduling
from pipelines.plan.code import code_digests
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import Step
from pipelines.plan.tools import Installed
from pipelines.stages import STAGES
from pipelines.store.store import Store

_POLL_SECONDS = 1
_OUTAGE_SECONDS = 10


def serve(store: Store, scheduling: Scheduling, wanted: Callable[[Step], bool], idle: float | None) -> None:
    """Returns once there has been no run for `idle` seconds; never, if that is None."""
    joined: dict[str, tuple[list[Step], set[Step], StepStatus]] = {}
    busy, loaded = time.monotonic(), _software(store)
    while idle is None or time.monotonic() - busy < idle:
        try:
            live = [name for name in store.names("plans") if alive(store, name)]
            if live and _software(store) != loaded:
                # It would store the old code's results under the new code's keys.
                raise EngineryError("Enginery or a tool was upgraded under this worker.", "Start it again.")
            joined = {name: joined.get(name) or _join(store, name, wanted) for name in live}
            for steps, mine, status in joined.values():
                scheduling.round(status.pending(steps), status, mine.__contains__)
                busy = time.monotonic()
        except TransientError as error:
            print(f"{error.cause} Trying again.", file=sys.stderr)
            time.sleep(_OUTAGE_SECONDS)
        store.sweep()
        time.sleep(_POLL_SECONDS)


def _software(store: Store) -> tuple[dict[str, str], dict[str, str]]:
    tools = {tool for stage in STAGES.values() for tool in stage.libraries}
    return code_digests(store.memo), Installed(sys.path, store.memo).versions(tools)


def _join(
    store: Store, name: str, wanted: Callable[[Step], bool]
) -> tuple[list[Step], set[Step], StepStatus]:
    steps = shared_steps(store.read(name) or [])
    installed, code = Installed(sys.path, store.memo), code_digests(store.memo)
    reasons = {s: _refusal(s, store, installed, code[s.kind]) for s in steps if wanted(s) and not s.problem}
    mine = {step for step, reason in reasons.items() if not reason}
    refusals = dict.fromkeys(f"Refusing {s.stage.__name__}: {why}." for s, why in reasons.items() if why)
    print(f"Joined a run: this machine can take {len(mine)} of its {len(steps)} steps.", file=sys.stderr)
    for refusal in list(refusals)[:20]:
        print(refusal, file=sys.stderr)
    return steps, mine, StepStatus(store)


def _refusal(step: Step, store: Store, installed: Installed, code: str) -> str | None:
    """A result must be what its key says, so a machine with other tools or files leaves the step alone."""
    if code != step.code:
        return "this machine has another version of Enginery than the plan"
    if path := next(changed_inputs(step, store), None):
        return f"{path} is missing or different here"
    tools = step.stage.tools(step.settings, installed)
    # The machine that planned a build need not have had TensorRT; the kit then checks its version.
    for tool in sorted(step.tools if step.stage.builds_engine else tools | step.tools):
        if (here := tools.get(tool, "absent")) != (planned := step.tools.get(tool, "absent")):
            return f"{tool} is {here} here and {planned} in the plan"
    return None
