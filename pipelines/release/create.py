"""Makes a release from the store. out/ is not read, since users may have edited it."""

import re
from dataclasses import dataclass
from pathlib import Path

from converters.errors import EngineryError
from pipelines.config.names import NAME, NAME_RULE
from pipelines.plan.steps import Input, Plan
from pipelines.release import lock as locks
from pipelines.release.archive import SUMS, archive_name, read_sums, sums_text, verify_archive, write_archive
from pipelines.release.lock import Lock, LockedBuild, LockedFile, LockedStep, SampleSet, read_lock
from pipelines.release.privacy import is_data, public_manifest, public_outcome, remade_key
from pipelines.report.manifest import build_files, model_files
from pipelines.report.out_folder import holding
from pipelines.report.outcome import Outcome
from pipelines.report.report import Released, Report
from pipelines.session import Epilogue
from pipelines.stages.engine import TIMING_CACHE
from pipelines.store.atomic import json_bytes, replacing, write_bytes
from pipelines.store.hashing import copy_and_digest, digest_of, digest_of_file
from pipelines.store.store import Store
from pipelines.version import VERSION


@dataclass
class WriteRelease(Epilogue):
    version: str
    allow_incomplete: bool
    include_samples: bool

    def check(self, out: Path) -> None:
        if not re.fullmatch(NAME, self.version):
            raise EngineryError(f"{self.version!r} cannot be a version.", f"It names a file, so {NAME_RULE}.")
        _refuse_others_files(out / "release")

    def run(self, report: Report, plan: Plan, store: Store) -> None:
        _release(self.version, self.allow_incomplete, self.include_samples, report, plan, store)

    def is_done(self, report: Report, plan: Plan, store: Store) -> bool:
        """Whether out/ has this version, made of what the plan is made of."""
        lock, _ = verify_archive(archive := _destination(self.version, plan, report.out))
        report.release = _summary(lock, archive)
        drifted = any(change for build in plan.builds for change in lock.drift(build))
        return not (drifted or (lock.samples if self.include_samples else lock.includes_samples))


def _refuse_others_files(folder: Path) -> None:
    """Every release rewrites these two, and a SHA256SUMS of ours always lists the lock."""
    lock, sums = folder / locks.NAME, folder / SUMS
    try:
        if lock.exists():
            read_lock(lock)
    except EngineryError as error:
        raise EngineryError(error.cause, "A release would replace it: move it away.") from error
    if sums.exists() and locks.NAME not in read_sums(folder):
        raise EngineryError(f"{sums} is not Enginery's.", "A release would replace it: move it away.")


def _summary(lock: Lock, archive: Path) -> Released:
    return {"archive": str(archive), "never_ran": lock.never_ran, "left_out": list(lock.left_out)}


def _project(plan: Plan) -> str:
    return re.sub(r"[^\w.+-]", "_", plan.project)[:100]


def _destination(version: str, plan: Plan, out: Path) -> Path:
    return out / "release" / archive_name(_project(plan), version)


def _release(
    version: str, allow_incomplete: bool, include_samples: bool, report: Report, plan: Plan, store: Store
) -> None:
    if plan.error:
        raise EngineryError(f"Nothing was released, because a config is wrong.\n{plan.error}")
    whole = [outcome for outcome in report.builds if outcome.status not in ("failed", "partial")]
    unfinished = [outcome for outcome in report.builds if outcome.status not in ("built", "calibrated")]
    if not whole or (unfinished and not allow_incomplete):
        listed = ", ".join(
            f"{o.build.name} {'is still a kit' if o.status == 'kit' else 'failed'}" for o in unfinished
        )
        raise EngineryError(
            f"Nothing was released: {listed}.", "Finish those builds, or give --allow-incomplete."
        )
    project, destination = _project(plan), _destination(version, plan, report.out)
    scopes = sorted({build.config.scope for build in plan.builds})
    pin = f"pins/releases/{digest_of([scopes, project, version])}"
    with store.scratch() as scratch, store.backend.lock(digest_of(pin)), holding(destination.parent):
        lock = gather(whole, store, scratch / "files", include_samples).model_copy(
            update={
                "project": project,
                "version": version,
                "left_out": tuple(o.build.name for o in report.builds if o not in whole),
            }
        )
        _refuse_other_bytes(lock, destination, store.read(pin))
        with store.pause_gc():
            recipes = [step.key for outcome in whole for step in outcome.build.steps.values()]
            remade = [remade_key(o.done[kind]) for o in whole for kind in ("kit", "bundle") if kind in o.done]
            store.write(
                pin,
                {"recipes": recipes, "results": remade, "files": _digests(lock), "lock": _fingerprint(lock)},
            )
        for group, found in _inputs(whole, of_data=True).items():
            store.write(f"samples/{group}", found.files)
        lock.write(scratch / "files" / locks.NAME)
        if not destination.exists():
            write_archive(scratch / destination.name, lock, scratch / "files")
            with (scratch / destination.name).open("rb") as source, replacing(destination) as copy:
                copy_and_digest(source, copy)
        _describe(destination, (scratch / "files" / locks.NAME).read_bytes())
    report.release = _summary(lock, destination)


def gather(outcomes: list[Outcome], store: Store, folder: Path, include_samples: bool) -> Lock:
    """Copies the builds' files into a folder, and returns a lock for them that has no name or version yet."""
    files: dict[str, LockedFile] = {}
    rewritten: list[str] = []
    public = [public_outcome(outcome, store, include_samples) for outcome in outcomes]
    for outcome, as_built in zip(public, map(build_files, outcomes), strict=True):
        name = outcome.build.name
        rewritten += [
            f"{name}/{path}" for path, file in build_files(outcome).items() if file != as_built.get(path)
        ]
        stored = {f"{outcome.model}/{path}": file for path, file in model_files(outcome).items()}
        stored |= {f"{name}/{path}": file for path, file in build_files(outcome).items()}
        if "engine" in outcome.done and (cache := outcome.done["engine"].result.files.get(TIMING_CACHE)):
            stored[f"{name}/{TIMING_CACHE}"] = cache
        for path in stored.keys() - files.keys():
            store.copy_out(stored[path], str(folder / path))
            files[path] = LockedFile(sha256=stored[path].sha256, size=stored[path].size)
        description = folder / name / "manifest.json"
        write_bytes(description, json_bytes(public_manifest(outcome, store, include_samples)))
        files[f"{name}/manifest.json"] = LockedFile(
            sha256=digest_of_file(description), size=description.stat().st_size
        )
    data = _inputs(public, of_data=True)
    listed, withheld = (data, {}) if include_samples else ({}, data)
    return Lock(
        project="",
        version="",
        enginery=VERSION,
        builds={outcome.build.name: _locked(outcome) for outcome in public},
        left_out=(),
        inputs={group: found.files for group, found in (_inputs(public, of_data=False) | listed).items()},
        samples={group: SampleSet.of(found) for group, found in withheld.items()},
        files=dict(sorted(files.items())),
        rewritten=tuple(sorted(rewritten)),
    )


def _inputs(outcomes: list[Outcome], of_data: bool) -> dict[str, Input]:
    steps = (step for outcome in outcomes for step in outcome.build.steps.values())
    return {
        found.digest: found
        for step in steps
        for name, found in step.inputs.items()
        if is_data(name) == of_data
    }


def _locked(outcome: Outcome) -> LockedBuild:
    steps = {
        kind: LockedStep(
            inputs={setting: found.digest for setting, found in step.inputs.items()},
            settings=step.portable,
            tools=step.tools,
            code=step.code,
        )
        for kind, step in outcome.build.steps.items()
    }
    passed = any(
        (check["name"], check["status"]) == ("accuracy", "passed")
        for check in outcome.findings("plan", "checks")
    )
    return LockedBuild(status=outcome.status, verified=outcome.verified, within_budget=passed, steps=steps)


def _digests(lock: Lock) -> dict[str, str]:
    return {name: file.sha256 for name, file in lock.files.items()}


def _fingerprint(lock: Lock) -> str:
    return digest_of(lock.model_dump(mode="json"))


def _refuse_other_bytes(lock: Lock, archive: Path, pin: dict | None) -> None:
    """The store remembers a version too, so that deleting out/ does not free its number."""
    earlier = [(pin["lock"], pin["files"])] if pin else []
    if archive.exists():
        existing, _ = verify_archive(archive)
        earlier.append((_fingerprint(existing), _digests(existing)))
    now = _digests(lock)
    for fingerprint, files in earlier:
        if fingerprint != _fingerprint(lock):
            changed = [name for name in files | now if files.get(name) != now.get(name)] or [locks.NAME]
            listed = ", ".join(changed[:5]) + (f" and {len(changed) - 5} more" if len(changed) > 5 else "")
            raise EngineryError(
                f"Version {lock.version} was released already, with other bytes in {listed}.",
                "Choose a new version.",
            )


def _describe(archive: Path, lock: bytes) -> None:
    """SHA256SUMS keeps the lines of earlier versions; enginery.lock is the latest one's."""
    folder = archive.parent
    write_bytes(folder / locks.NAME, lock)
    sums = {name: digest for name, digest in read_sums(folder).items() if (folder / name).exists()}
    write_bytes(
        folder / SUMS,
        sums_text(sums | {name: digest_of_file(folder / name) for name in (archive.name, locks.NAME)}),
    )
