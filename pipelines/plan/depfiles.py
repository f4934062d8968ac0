"""This module keys an export of the user's code on what that code read, as ccache's direct mode does.

Under the key of all that the config names, the store keeps the depfiles of earlier exports: names alone.
The planner looks at what each name holds here and now, and takes the depfile for which that gives a stored
result. If none does, the export has a provisional key until it has run, and `settle` gives it its own.
"""

import os
import sys
from dataclasses import replace

from converters.depfile.state import IN_CWD, ON_PATH, find_on_path, state_of
from converters.errors import EngineryError
from converters.frontends.sources import frontend_of, home_folder
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import READS, Ingredients, Plan, Reads, Step
from pipelines.plan.tools import Installed
from pipelines.store.hashing import digest_of
from pipelines.store.memo import Memo
from pipelines.store.store import Store

_KEPT = 32


class Reader:
    """This reader tells what a depfile's names hold on this machine, for one model."""

    def __init__(self, step: Step, memo: Memo) -> None:
        source = step.settings["source"]
        self._home = os.path.realpath(home_folder(source))
        python = frontend_of(source).name != "caffe" and source["python"]  # Caffe's layer files run in ours
        self._installed = Installed.of(python or sys.executable, memo)
        self._memo = memo
        self._values: dict[str, str | None] = {}

    def read(self, names: list[str]) -> Reads:
        for name in names:
            if name not in self._values:
                self._values[name] = self._value(*name.split(" ", 1))
        return {name: self._values[name] for name in names}

    def locate(self, place: str) -> str:
        if not place.startswith(ON_PATH):
            start = os.getcwd() if place.startswith(IN_CWD) else self._home
            place = os.path.expanduser(place) if place.startswith("~/") else place.removeprefix(IN_CWD)
            return os.path.join(start, place)
        return find_on_path(place.removeprefix(ON_PATH), self._installed.search_path)

    def _value(self, kind: str, place: str) -> str | None:
        if kind == "library":
            return self._installed.version(place)
        if kind == "variable":
            return digest_of(os.environ[place]) if place in os.environ else None
        if kind == "file":
            try:
                return self._memo.digest(path) if os.path.isfile(path := self.locate(place)) else None
            except OSError:
                return None
        state = state_of(kind, self.locate(place))
        return None if state is None else digest_of(state)


def resolved(step: Step, store: Store) -> Step | None:
    """The step with the reads of a stored export, if those are the same here and now."""
    reader = Reader(step, store.memo)
    for names in _depfiles(step, store):
        candidate = replace(step, reads=reader.read(names), provisional="")
        if (done := store.done(candidate.key)) and store.intact(done.result):
            return candidate
    return None


def provisional(step: Step, store: Store, token: str) -> Step:
    """Its reads are a guess, from the last export, so that `why` can name what has changed."""
    names = next(iter(_depfiles(step, store)), [])
    return replace(step, reads=Reader(step, store.memo).read(names), provisional=token)


def with_last_reads(step: Step, before: Ingredients, store: Store) -> Step:
    """Once a file that the config names has changed, only the model's history knows what it read."""
    names = sorted({*before["files"].get(READS, ()), *(step.reads or ())})
    return replace(step, reads=Reader(step, store.memo).read(names))


def _depfiles(step: Step, store: Store) -> list[list[str]]:
    return store.read(f"depfiles/{step.named_key}") or []


def settle(plan: Plan, steps: list[Step], status: StepStatus) -> None:
    """Once the provisional exports have run, gives every step its lasting key."""
    failed = {step: failure for step in steps if (failure := status.failure(step))}
    for step in plan.steps():
        if step in failed:
            step.problem = failed[step]
            continue  # its log is kept under the key that it ran with
        if step.provisional and (done := status.done(step)):
            step.reads, step.provisional = done.result.findings["reads"], ""
        step.make_keys()
    status.refresh()


def checked_reads(step: Step, seen: Reads, scratch: str, memo: Memo) -> Reads:
    """What an export's depfile holds now, which must be what the export saw."""
    reader = Reader(step, memo)
    on_disk = (name for name in seen if not name.startswith(("library ", "variable ")))
    paths = {name: reader.locate(name.partition(" ")[2]) for name in on_disk}
    scratch = os.path.realpath(scratch)
    temporary = {name for name, path in paths.items() if os.path.realpath(path).startswith(scratch)}
    reads = reader.read(sorted(seen.keys() - temporary))
    for name in paths.keys() - temporary:  # only after hashing, so that no write falls between the two
        kind = name.partition(" ")[0]
        now = state_of(kind, paths[name])
        if now != seen[name] and (kind != "module" or now == "module"):
            raise changed_meanwhile(os.path.normpath(paths[name]))
    return reads


def changed_meanwhile(path: str) -> EngineryError:
    return EngineryError(f"{path} changed while the run was reading it.", "Run again.")


def keep_depfile(step: Step, reads: Reads, store: Store) -> None:
    """Hold the lock of the step's `named_key`."""
    names = sorted(reads)
    others = [other for other in _depfiles(step, store) if other != names]
    store.write(f"depfiles/{step.named_key}", [names, *others][:_KEPT])
