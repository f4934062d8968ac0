"""Remembers what each stage was last made of, and says what has changed since."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from converters.depfile.state import ON_PATH
from pipelines.plan.step_status import StepStatus
from pipelines.plan.steps import READS, Build, Ingredients, Plan, Step
from pipelines.store.hashing import digest_of
from pipelines.store.store import Store

_NAMED_FILES = 5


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
    models: dict[tuple[str, str], list[Build]] = defaultdict(list)
    for build in plan.builds:
        models[build.config.path, build.model].append(build)
    for builds in models.values():
        done = {
            slot(build, step): step for build in builds for step in build.steps.values() if status.done(step)
        }
        name, version = _record_name(builds[0]), "".join(step.key[:16] for step in done.values())
        if store.memo.get(name, version) is None:
            store.write(
                name,
                last_made(store, builds[0]) | {place: step.ingredients() for place, step in done.items()},
            )
            store.memo.put(name, version, "")


def differences(before: Ingredients, now: Ingredients) -> list[str]:
    """In words, how two sets of a step's ingredients differ."""
    changes = [change for name in before["files"] | now["files"] for change in _files(name, before, now)]
    settings = dict(_flat(before["settings"])), dict(_flat(now["settings"]))
    for noun, (old, new) in (("setting", settings), ("tool", (before["tools"], now["tools"]))):
        for name in old | new:
            if old.get(name) != new.get(name):
                changes.append(
                    f"{noun} {name} changed from {_shown(old.get(name))} to {_shown(new.get(name))}"
                )
    if before["code"] != now["code"]:
        changes.append("Enginery's own code for this stage changed")
    return changes


def _files(setting: str, before: Ingredients, now: Ingredients) -> list[str]:
    old, new = before["files"].get(setting, {}), now["files"].get(setting, {})
    words = {(True, True): "changed", (False, True): "is new", (True, False): "is gone"}
    differing = (name for name in old | new if old.get(name) != new.get(name))
    if setting == READS:  # an upgrade of a library changes many of its files too
        changes = [
            f"{name} changed from {_shown(old.get(name))} to {_shown(new.get(name))}"
            if name.startswith("library ")
            else f"{name} (read by the {setting}) {words[name in old, name in new]}"
            for name in sorted(differing, key=lambda name: (not name.startswith("library "), ON_PATH in name))
        ]
    else:
        changes = [f"file {name} ({setting}) {words[name in old, name in new]}" for name in differing]
    more = len(changes) - _NAMED_FILES
    return changes[:_NAMED_FILES] + ([f"{more} more files of {setting} differ"] if more > 0 else [])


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
