"""This module removes old or least recently used results, and the files that no other result shares."""

import collections
import re
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from converters.errors import EngineryError
from pipelines.store.atomic import PARTIAL
from pipelines.store.backend import Entry
from pipelines.store.records import Done, Result
from pipelines.store.store import Store, blob_name

_ABANDONED_SECONDS = 86400
_FOLDERS = ("blobs", "results", "recipes", "uses", "runs", "plans", "failures", "logs", "depfiles")
# Somebody may keep files of their own in the store's folder, so only names of this form are ever deleted.
_OURS = re.compile(
    r"\w+/([0-9a-f]{2}/)?\.?([0-9a-f]{16}|[0-9a-f]{64})(\.json|\.log)?(\.[0-9a-f]{12}\.partial)?"
)


class Swept(NamedTuple):
    results: int
    freed: int
    kept: int
    pinned: int


@dataclass
class _Item:
    """An item is a result with the recipe records that lead to it. They stay or go together."""

    records: list[str] = field(default_factory=list)
    blobs: set[str] = field(default_factory=set)
    used: float = 0.0
    pinned: bool = False
    depfile: str | None = None


def collect(store: Store, older_than: float | None, max_size: int | None, dry_run: bool = False) -> Swept:
    """Runs wait while this holds the lock, so no file goes between being found and being recorded as used."""
    with store.backend.lock("gc"):
        listed = (entry for folder in _FOLDERS for entry in store.backend.entries(folder))
        entries = {entry.name: entry for entry in listed if _OURS.fullmatch(entry.name)}
        cutoff = time.time() - older_than if older_than is not None else 0.0
        live = {_key(name) for name in _records(entries, "runs") if store.backend.locked(f"run-{_key(name)}")}
        uses = {name: store.read(name) or [] for name in _records(entries, "uses")}
        runs = filter(None, (store.read(f"runs/{run}") for run in live))
        in_use = {key for run in runs for key in uses.get(run["uses"], ())}
        items = _items(store, entries, uses, in_use)
        doomed = _least_wanted(items, entries, cutoff, max_size)
        staying = [item for key, item in items.items() if key not in doomed]
        needed = {name for item in staying for name in (*item.records, *item.blobs)}
        recipes = in_use | {_key(name) for name in needed if name.startswith("recipes/")}

        def stays(entry: Entry) -> bool:
            folder, key = entry.name.partition("/")[0], _key(entry.name)
            if entry.name.endswith(PARTIAL):
                return entry.modified > time.time() - _ABANDONED_SECONDS
            if folder in ("runs", "plans"):
                return key in live
            if folder == "depfiles":
                return any(key == item.depfile for item in staying)
            if folder == "uses":
                return not recipes.isdisjoint(uses.get(f"uses/{key}", ()))
            if folder in ("failures", "logs"):
                return key in recipes or (entry.modified > cutoff and f"failures/{key}.json" in entries)
            return entry.name in needed

        garbage = [entry for entry in entries.values() if not stays(entry)]
        if not dry_run:
            for entry in sorted(garbage, key=lambda entry: entry.name.startswith("blobs/")):  # records first
                store.backend.delete(entry.name)
            store.sweep()
    freed = sum(entry.size for entry in garbage)
    pinned = _size({blob for item in staying if item.pinned for blob in item.blobs}, entries)
    return Swept(len(doomed), freed, sum(entry.size for entry in entries.values()) - freed, pinned)


def old_imports(store: Store) -> dict[str, str]:
    """The keys of the engines that 0.1.0 imported, each with the `engine_identity` of its kit."""
    keys = (name.rpartition("/")[2] for name in store.names("pins/imported"))
    old = (key for key in keys if (store.read(f"pins/imported/{key}") or {}).get("results") == [key])
    records = ((key, store.read(f"results/{key}")) for key in old)
    return {key: record["findings"]["facts"]["engine"]["identity"] for key, record in records if record}


def _key(name: str) -> str:
    return name.rpartition("/")[2].partition(".")[0]


def _records(entries: dict[str, Entry], folder: str) -> list[str]:
    inside = (name for name in entries if name.startswith(f"{folder}/"))
    return [name.removesuffix(".json") for name in inside if name.endswith(".json")]


def _size(names: set[str], entries: dict[str, Entry]) -> int:
    return sum(entries[name].size for name in names if name in entries)


def _items(
    store: Store, entries: dict[str, Entry], uses: dict[str, list[str]], in_use: set[str]
) -> dict[str, _Item]:
    used: dict[str, float] = collections.defaultdict(float)
    for name, keys in uses.items():
        for key in keys:
            used[key] = max(used[key], entries[f"{name}.json"].modified)
    pinned = in_use | _pinned(store)
    kits = set(old_imports(store).values())  # which alone tell what those engines were built from
    items: dict[str, _Item] = collections.defaultdict(_Item)
    for name in (*_records(entries, "results"), *_records(entries, "recipes")):
        if record := store.read(name):
            done = Done.parse(record) if name.startswith("recipes/") else None
            item = items[done.content_key if done else _key(name)]
            item.records.append(f"{name}.json")
            result = done.result if done else Result.parse(record)
            item.blobs.update(blob_name(file.sha256) for file in result.files.values())
            item.depfile = result.findings.get("depfile")
            item.used = max(item.used, entries[f"{name}.json"].modified, used[_key(name)])
            item.pinned |= _key(name) in pinned or result.facts.get("engine_identity") in kits
    return items


def _pinned(store: Store) -> set[str]:
    keys: set[str] = set()
    for name in store.names("pins"):
        pin = store.read(name)
        if pin is None:
            cause = f"{store.location}/{name}.json is damaged, so gc cannot tell what it protects."
            raise EngineryError(cause, "Delete that file to give up its protection.")
        keys.update(pin["recipes"], pin["results"])
    return keys


def _least_wanted(
    items: dict[str, _Item], entries: dict[str, Entry], cutoff: float, max_size: int | None
) -> set[str]:
    holders = collections.Counter(blob for item in items.values() for blob in item.blobs)
    size = _size({name for item in items.values() for name in (*item.records, *item.blobs)}, entries)
    doomed = set()
    for key, item in sorted(items.items(), key=lambda pair: pair[1].used):
        if not item.pinned and (item.used < cutoff or (max_size is not None and size > max_size)):
            doomed.add(key)
            holders.subtract(item.blobs)
            size -= _size({*item.records, *(blob for blob in item.blobs if not holders[blob])}, entries)
    return doomed
