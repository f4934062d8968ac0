"""Steps as Luigi tasks. A task's identity is its recipe key, so every machine gives a step the same name."""

import gc
import multiprocessing
from typing import Any

import luigi

from pipelines.errors import explained
from pipelines.execution.execute import device_of, execute
from pipelines.execution.lifetime import die_with_parent
from pipelines.plan.ledger import Ledger
from pipelines.plan.steps import KINDS, Step
from pipelines.store.hashing import digest_of

MEMORY = "enginery_memory_mib"
NAMESPACE = "enginery"

_known: dict[str, tuple[Step, Ledger, int | None]] = {}


def memory_of(step: Step) -> int:
    """A generous guess in MiB: the libraries, and several copies of the weights."""
    export = step
    while export.upstream:
        export = next(iter(export.upstream.values()))
    weights = sum(found.size for found in export.inputs.values()) >> 20
    return (1500 if step.kind == "export" else 600) + 5 * weights


class StepTask(luigi.Task):
    task_namespace = NAMESPACE
    key = luigi.Parameter()
    label = luigi.Parameter(significant=False)

    @property
    def step(self) -> Step:
        return _known[self.key][0]

    @property
    def priority(self) -> int:
        """A device gets its work early.

        Otherwise early stages go first, so no long chain is left to run alone.
        """
        return 1 if device_of(self.step) else -list(KINDS).index(self.step.kind)

    @property
    def resources(self) -> dict[str, int]:
        step, _, memory = _known[self.key]
        resources = {MEMORY: min(memory_of(step), memory)} if memory else {}
        if device := device_of(step):
            if not memory and not step.settings["transport"]["ssh"]:
                device = step.portable["declared"][
                    "target"
                ]  # under luigid, nobody knows yet who will take it
            resources[f"enginery_device_{digest_of(device)[:12]}"] = (
                1  # Luigi has one of any unlisted resource
            )
        return resources

    def requires(self) -> list["StepTask"]:
        step, ledger, memory = _known[self.key]
        return [task_for(above, ledger, memory) for above in step.upstream.values() if not ledger.done(above)]

    def complete(self) -> bool:
        step, ledger, _ = _known[self.key]
        return ledger.done(step) is not None

    def run(self) -> None:
        step, ledger, _ = _known[self.key]
        die_with_parent()
        if multiprocessing.parent_process():
            gc.freeze()  # or each collection in this fork would copy all the scheduler's pages
        execute(step, ledger.store)

    def on_failure(self, exception: BaseException) -> str:
        return str(explained(exception))


_FAMILIES: dict[str, Any] = {
    name: type(kind.family, (StepTask,), {"__module__": __name__}) for name, kind in KINDS.items()
}


def task_for(step: Step, ledger: Ledger, memory: int | None) -> StepTask:
    """`memory` is the scheduler's amount of `MEMORY`, if it keeps one."""
    _known[step.key] = (step, ledger, memory)
    task: StepTask = _FAMILIES[step.kind](key=step.key, label=step.label)
    return task


def forget_tasks() -> None:
    _known.clear()
