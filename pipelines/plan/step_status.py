"""This module tells from the store which steps are done, and which have failed."""

from pipelines.plan.steps import Step
from pipelines.store.records import Done, Failure, File
from pipelines.store.store import Store


class StepStatus:
    """This view of the store keeps its answers until `refresh`, so one look serves all of a step's builds."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._done: dict[str, Done | None] = {}
        self._intact: set[File] = set()
        """The files found whole. Kits have most of theirs in common."""
        self.failures: dict[str, Failure] = {}
        """Those seen so far, which another run may clear from the store, and those that it never held."""

    def done(self, step: Step, look_again: bool = False) -> Done | None:
        """The step's record, if it and everything upstream of it is whole and belongs together."""
        if step.key not in self._done or (look_again and not self._done[step.key]):
            self._done[step.key] = self._look(step, look_again)
        return self._done[step.key]

    def _look(self, step: Step, look_again: bool) -> Done | None:
        upstream = {}
        for kind, above in step.upstream.items():
            if (done := self.done(above, look_again)) is None:
                return None
            upstream[kind] = done.result.outputs
        done = None if step.problem else self.store.done(step.key)
        if done is None or done.upstream != upstream:
            return None
        unseen = {name: file for name, file in done.result.files.items() if file not in self._intact}
        if not self.store.intact(done.result._replace(files=unseen)):
            return None
        self._intact.update(unseen.values())
        return None if done.awaited and self.store.result(done.content_key) else done

    def failure(self, step: Step) -> Failure | None:
        """A run clears its steps' old failures when it starts, so one that is there now is this run's."""
        if self.done(step):
            return None
        if failure := step.problem or self.failures.get(step.key) or self.store.failure(step.key):
            self.failures[step.key] = failure
        return failure

    def refresh(self, everything: bool = False) -> None:
        """Looks again at the steps that were not done."""
        self._intact.clear()
        self._done = {} if everything else {key: done for key, done in self._done.items() if done}

    def pending(self, steps: list[Step]) -> list[Step]:
        """Of steps in running order, those that are not done and can still be."""
        live: dict[Step, None] = {}
        for step in steps:
            ready = all(above in live or self.done(above) for above in step.upstream.values())
            if ready and not self.done(step) and not self.failure(step):
                live[step] = None
        return list(live)
