"""This module remembers what each stage was last made of, and says what has changed since."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from converters.depfile.state import ON_PATH
from pipelines.plan.added_settings import without_added
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import READS, Build, Ingredients, Plan, Step
from pipelines.store.hashing import digest_of
from pipelines.store.store import Store

_NAMED_FILES = 5


class Difference(NamedTuple):
    """This is one way in which a step is not what it was."""

    text: str
    of_inputs: bool = False
    """Whether it lies in the user's files or settings, and not in a tool or in Enginery."""


def slot(build: Build, step: Step) -> str:
    """A step's place in its model, which stays the same when its key changes."""
    return step.kind if step.stage.per_model else f"{build.target}-{build.precision}/{step.kind}"


def _record_name(build: Build) -> str:
    return f"history/{digest_of([build.config.path, build.model])}"


def last_made(store: Store, build: Build) -> dict[str, Ingredients]:
    """The ingredients of the model's steps when each was last done, by slot."""
    return dict(store.read(_record_name(build)) or {})


def remember_run(plan: Plan, status: StepStatus) -> None:
    store = status.store
    records: dict[str, dict[str, Step]] = defaultdict(dict)
    for build in plan.builds:
        records[_record_name(build)] |= {slot(build, s): s for s in build.steps.values() if status.done(s)}
    for name, done in records.items():
        version = "".join(step.key[:16] for step in done.values())
        if store.memo.get(name, version) is None:
            made = {place: step.ingredients() for place, step in done.items()}
            store.write(name, (store.read(name) or {}) | made)
            store.memo.put(name, version, "")


def differences(before: Ingredients, now: Ingredients) -> Iterator[Difference]:
    for setting in before["files"] | now["files"]:
        files = list(_files(setting, before["files"].get(setting, {}), now["files"].get(setting, {})))
        yield from files[:_NAMED_FILES]
        if rest := files[_NAMED_FILES:]:
            yield Difference(f"{len(rest)} more files of {setting} differ", any(d.of_inputs for d in rest))
    is_upgrade = before["code"] != now["code"]
    current = without_added(before["settings"], now["settings"]) if is_upgrade else now["settings"]
    settings = dict(_flat(before["settings"])), dict(_flat(current))
    for noun, (old, new) in (("setting", settings), ("tool", (before["tools"], now["tools"]))):
        for name in _differing(old, new):
            yield Difference(f"{noun} {_changed(name, old, new)}", noun == "setting")
    if is_upgrade:
        yield Difference("Enginery's own code for this stage changed")


def _files(setting: str, old: dict[str, str], new: dict[str, str]) -> Iterator[Difference]:
    names = _differing(old, new)
    if setting == READS:  # an upgrade of a library changes many of its files too
        names.sort(key=lambda name: (not name.startswith("library "), ON_PATH in name))
    for name in names:
        how = "is new" if name not in old else "changed" if name in new else "is gone"
        if setting != READS:
            yield Difference(f"file {name} ({setting}) {how}", True)
        elif name.startswith("library "):
            yield Difference(_changed(name, old, new))
        else:
            yield Difference(f"{name} (read by the {setting}) {how}", True)


def _differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def _changed(name: str, old: dict[str, Any], new: dict[str, Any]) -> str:
    return f"{name} changed from {_shown(old.get(name))} to {_shown(new.get(name))}"


def _flat(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(item, f"{prefix}.{key}" if prefix else key)
    else:
        yield prefix, value


def _shown(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return "nothing" if value is None else str(value)[:80]
