"""This module keeps the samples, their names, and its maker's paths, hosts and passwords out of a release."""

import copy
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipelines.config.names import SECRET, without_passwords
from pipelines.plan.inputs import is_data
from pipelines.plan.steps import Build, Input, Step
from pipelines.report.manifest import manifest
from pipelines.report.outcome import Outcome
from pipelines.store.hashing import digest_of
from pipelines.store.records import Done, StoredFindings
from pipelines.store.store import Store

WITHHELD = "(withheld)"

# Also those that the data readers skip, since a warning may name one.
_PICTURE = r"\.(?:avif|bmp|gif|hei[cf]|jfif|jpe?g|p[gnp]m|png|tiff?|webp)\b"
_FOLDERS = re.compile(r"(?<!\S)(?:~|(?:\.\./)*\.\.)?/(?:.*/)?")


def public_build(build: Build) -> Build:
    """The build with the settings and file names that a lock records, which hold on any machine."""
    return replace(build, steps={kind: _public_step(step) for kind, step in build.steps.items()})


def _public_step(step: Step) -> Step:
    public = copy.copy(step)  # which keeps its keys
    public.inputs = {
        name: found if is_data(name) else _public_files(found) for name, found in step.inputs.items()
    }
    settings = public.portable = _strings(step.portable, lambda _, text: without_passwords(text))
    if declared := settings.get("declared"):
        declared |= {key: WITHHELD for key in ("ssh", "python") if declared[key]}
        declared["docker"] = declared["docker"] and declared["docker"].rpartition("/")[2]
    if source := settings.get("source"):
        source["args"] = _strings(source["args"], _public_argument)
    return public


def _public_argument(key: str, text: str) -> str:
    return WITHHELD if re.search(SECRET, key) else _FOLDERS.sub(".../", text)


def _public_files(found: Input) -> Input:
    """A model's code may read files anywhere, variables, and even pictures."""
    files: dict[str, str] = {}
    pictures = {name: digest for name, digest in found.files.items() if re.search(_PICTURE, name, re.I)}
    for name, digest in found.files.items():
        if name not in pictures:
            shown = _FOLDERS.sub(".../", name)
            digest = WITHHELD if name.startswith("variable ") and re.search(SECRET, name) else digest
            files[f"{shown}#{len(files)}" if shown in files else shown] = digest
    files |= {"(pictures)": digest_of(sorted(pictures.values()))} if pictures else {}
    return Input(digest_of(files), files, [], found.size)


def public_outcome(outcome: Outcome, store: Store, include_samples: bool) -> Outcome:
    """The outcome with the kit and the bundles that go into a release. Adds to its warnings."""
    done, steps = dict(outcome.done), outcome.build.steps
    if outcome.status == "kit" and not include_samples:
        done["kit"] = _remade(outcome, "kit", store, _write_kit)
        warnings = done["kit"].result.findings["warnings"]
        outcome.warnings += [text for text in warnings if text not in outcome.warnings]
    if "bundle" in done and _public_step(steps["bundle"]).portable != steps["bundle"].portable:
        done["bundle"] = _remade(outcome, "bundle", store, _write_bundles)
        outcome.warnings.append("The release's bundle has its URLs without their passwords.")
    return replace(outcome, build=public_build(outcome.build), done=done)


def remade_key(done: Done) -> str:
    """The content key of a release's own form of a step's result."""
    return digest_of(["released", done.content_key])


def _remade(
    outcome: Outcome, kind: str, store: Store, write: Callable[[Outcome, Store, Path], StoredFindings]
) -> Done:
    """Kept in the store, so that a version that is released twice has the same bytes on any CPU."""
    done = outcome.done[kind]
    key = remade_key(done)
    if not (result := store.result(key)):
        with store.scratch() as scratch:
            findings = write(outcome, store, scratch)
            with store.pause_gc():
                result = store.publish(key, scratch / "out", findings)
    return done._replace(content_key=key, result=result)


def _write_kit(outcome: Outcome, store: Store, scratch: Path) -> StoredFindings:
    from targets.kit.identity import check_identity
    from targets.kit.write import write_kit
    from targets.settings.build import KitSettings

    prepared, out = store.unpack(outcome.done["prepare"].result, scratch / "prepared"), scratch / "out"
    out.mkdir()
    settings = KitSettings.model_validate(outcome.build.steps["kit"].settings)
    findings = write_kit(prepared, settings, out, for_release=True)
    facts = outcome.findings("kit", "facts") | findings.facts
    findings.facts = facts | {"check_identity": check_identity(out)}
    return findings.as_json()


def _write_bundles(outcome: Outcome, store: Store, scratch: Path) -> StoredFindings:
    result = outcome.done["bundle"].result
    for path in store.unpack(result, scratch / "out").rglob("*"):
        if path.suffix in (".txt", ".md"):
            path.write_bytes(without_passwords(path.read_bytes().decode()).encode())
    return result.findings


def public_manifest(outcome: Outcome, store: Store, include_samples: bool) -> dict[str, Any]:
    """`outcome` is a public one. What the stages said is free text, so names are looked for in it."""
    described = manifest(outcome, store)
    said = {part: described[part] for part in ("repairs", "not_run", "warnings", "facts")}
    own = (os.path.dirname(outcome.build.config.path), os.path.expanduser("~"), store.location)
    # A folder just below the root, such as /model, could as well begin a node's name.
    folders = sorted((folder for folder in own if folder.count("/") > 1 or folder == "/root"), reverse=True)
    patterns = dict.fromkeys((f"{re.escape(folder)}(?![\\w.-])" for folder in folders), "...")
    if not include_samples:
        inputs = outcome.build.inputs()
        names = {name for setting, found in inputs if is_data(setting) for name in found.files}
        whole = repr(said)
        suffixes = tuple(set(re.findall(r"\.[^\W\d]\w*", whole)))  # which spares most searches
        names = {name for name in names if name.endswith(suffixes)}
        named = {form for name in names for form in (name, os.path.basename(name)) if form in whole}
        forms = [rf"(?<=')[^'\n]*{_PICTURE}(?=')", *map(re.escape, sorted(named, key=len, reverse=True))]
        patterns |= {rf"(?i)[^\s'\"(]*(?:{'|'.join([*forms, _PICTURE])})": WITHHELD}
        for setting in filter(is_data, described["inputs"]):
            described["inputs"][setting].pop("files", None)

    def public(_: str, text: str) -> str:
        for pattern, replacement in patterns.items():
            text = re.sub(pattern, replacement, text)
        return without_passwords(text)

    return described | dict(_strings(said, public))


def _strings(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A copy of a JSON value with each string changed. `change` is also given the key that it is under."""
    if isinstance(value, dict):
        return {name: _strings(item, change, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_strings(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value
