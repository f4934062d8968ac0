"""This module announces a run in the store, so that `gc` spares its results and other machines can join."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from pipelines.plan.steps import Input, Step
from pipelines.store.hashing import digest_of
from pipelines.store.store import Store


@contextlib.contextmanager
def announced(store: Store, steps: list[Step]) -> Iterator[str]:
    """The run is alive for as long as it holds its lock. Its list of keys stays, to date their last use."""
    run, keys = os.urandom(8).hex(), [step.key for step in steps]
    uses = f"uses/{digest_of(keys)}"
    with store.backend.lock(f"run-{run}"):
        with store.pause_gc():
            store.write(uses, keys)
            store.write(f"runs/{run}", {"uses": uses})
        try:
            yield run
        finally:
            store.delete(f"plans/{run}")
            store.delete(f"runs/{run}")


def alive(store: Store, name: str) -> bool:
    """For a record under `runs` or `plans`."""
    return store.backend.locked(f"run-{name.rpartition('/')[2]}")


def share_plan(store: Store, run: str, steps: list[Step]) -> None:
    """The plan is resolved once, by the machine that was asked. Workers take it as it is."""
    records = []
    for step in steps:
        record = {field.name: getattr(step, field.name) for field in fields(step) if field.init}
        records.append(record | {"upstream": {kind: above.key for kind, above in step.upstream.items()}})
    store.write(f"plans/{run}", records)


def shared_steps(records: list[dict[str, Any]]) -> list[Step]:
    steps: dict[str, Step] = {}
    for record in records:
        record["inputs"] = {name: Input(*found) for name, found in record["inputs"].items()}
        record["upstream"] = {kind: steps[key] for kind, key in record["upstream"].items()}
        step = Step(**record)
        steps[step.key] = step
    return list(steps.values())
