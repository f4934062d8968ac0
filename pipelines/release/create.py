"""This module makes a release from the store. out/ is not read, since users may have edited it."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from converters.errors import EngineryError, first_few
from pipelines.config.names import NAME, NAME_RULE
from pipelines.plan.inputs import is_data
from pipelines.plan.steps import Input, Plan
from pipelines.release import lock as locks
from pipelines.release.archive import SUMS, archive_name, read_sums, sums_text, verify_archive, write_archive
from pipelines.release.lock import Lock, LockedBuild, LockedFile, LockedStep, SampleSet, read_lock
from pipelines.release.privacy import public_manifest, public_outcome, remade_key
from pipelines.report.manifest import program_files, stored_files
from pipelines.report.out_folder import holding
from pipelines.report.outcome import Outcome
from pipelines.report.report import Released, Report
from pipelines.report.terminal import METRICS
from pipelines.session import Epilogue
from pipelines.stages.engine import TIMING_CACHE
from pipelines.store.atomic import json_bytes, replacing, write_bytes
from pipelines.store.hashing import digest_of, digest_of_file
from pipelines.store.store import Store
from pipelines.version import VERSION

_METRICS = (*METRICS, "retained", "interval", "own_labels", "source", "engine")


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
        whole = self._releasable(report, plan)
        project, destination = _project(plan), self._destination(plan, report.out)
        scopes = sorted({build.config.scope for build in plan.builds})
        pin = f"pins/releases/{digest_of([scopes, project, self.version])}"
        left_out = tuple(outcome.build.name for outcome in report.builds if outcome not in whole)
        with store.scratch() as scratch, store.backend.lock(digest_of(pin)), holding(destination.parent):
            lock = gather(whole, store, scratch / "files", self.include_samples)
            lock = lock.model_copy(update={"project": project, "version": self.version, "left_out": left_out})
            _refuse_other_bytes(lock, destination, store.read(pin))
            _pin(pin, lock, whole, store)
            lock.write(scratch / "files" / locks.NAME)
            if not destination.exists():
                write_archive(scratch / destination.name, lock, scratch / "files")
                with (scratch / destination.name).open("rb") as source, replacing(destination) as copy:
                    shutil.copyfileobj(source, copy)
            _describe(destination, (scratch / "files" / locks.NAME).read_bytes())
        report.release = _summary(lock, destination)

    def is_done(self, report: Report, plan: Plan, store: Store) -> bool:
        """Whether out/ has this version, made of what the plan is made of."""
        lock, _ = verify_archive(archive := self._destination(plan, report.out))
        report.release = _summary(lock, archive)
        drifted = any(change for build in plan.builds for change in lock.drift(build))
        return not (drifted or (lock.samples if self.include_samples else lock.includes_samples))

    def _destination(self, plan: Plan, out: Path) -> Path:
        return out / "release" / archive_name(_project(plan), self.version)

    def _releasable(self, report: Report, plan: Plan) -> list[Outcome]:
        if plan.error:
            raise EngineryError(f"Nothing was released, because a config is wrong.\n{plan.error}")
        whole = [outcome for outcome in report.builds if outcome.status not in ("failed", "partial")]
        unfinished = ", ".join(
            f"{outcome.build.name} {'is still a kit' if outcome.status == 'kit' else 'failed'}"
            for outcome in report.builds
            if outcome.status not in ("built", "calibrated")
        )
        if not whole or (unfinished and not self.allow_incomplete):
            fix = "Finish those builds, or give --allow-incomplete."
            raise EngineryError(f"Nothing was released: {unfinished}.", fix)
        return whole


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


def _pin(name: str, lock: Lock, outcomes: list[Outcome], store: Store) -> None:
    """Keeps the release's results from `gc`, and its samples' names for a later `--locked` run."""
    recipes = [step.key for outcome in outcomes for step in outcome.build.steps.values()]
    remade = [remade_key(o.done[kind]) for o in outcomes for kind in ("kit", "bundle") if kind in o.done]
    record = {"recipes": recipes, "results": remade, "files": _digests(lock), "lock": _fingerprint(lock)}
    with store.pause_gc():
        store.write(name, record)
    for group, found in _inputs(outcomes, of_data=True).items():
        store.write(f"samples/{group}", found.files)


def gather(outcomes: list[Outcome], store: Store, folder: Path, include_samples: bool) -> Lock:
    """Copies the builds' files into a folder, and returns a lock for them that has no name or version yet."""
    files: dict[str, LockedFile] = {}
    rewritten: list[str] = []
    public = [public_outcome(outcome, store, include_samples) for outcome in outcomes]
    for outcome, as_built in zip(public, map(stored_files, outcomes), strict=True):
        name, stored = outcome.build.name, stored_files(outcome)
        rewritten += [path for path, file in stored.items() if file != as_built.get(path)]
        if "engine" in outcome.done and (cache := outcome.done["engine"].result.files.get(TIMING_CACHE)):
            stored[f"{name}/{TIMING_CACHE}"] = cache
        for path in stored.keys() - files.keys():
            store.copy_out(stored[path], str(folder / path))
            files[path] = LockedFile(sha256=stored[path].sha256, size=stored[path].size)
        described = json_bytes(public_manifest(outcome, store, include_samples))
        for path, content in (program_files(outcome) | {"manifest.json": described}).items():
            write_bytes(folder / name / path, content)
            files[f"{name}/{path}"] = LockedFile(
                sha256=digest_of_file(folder / name / path), size=len(content)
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
    inputs = (pair for outcome in outcomes for pair in outcome.build.inputs())
    return {found.digest: found for setting, found in inputs if is_data(setting) == of_data}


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
    passed = outcome.check("plan", "accuracy").get("status") == "passed"
    return LockedBuild(
        status=outcome.status,
        verified=outcome.verified,
        within_budget=passed,
        metrics={name: value for name, value in outcome.figures.items() if name in _METRICS},
        steps=steps,
        labels=outcome.build.labels_digest,
    )


def _digests(lock: Lock) -> dict[str, str]:
    return {name: file.sha256 for name, file in lock.files.items()}


def _fingerprint(lock: Lock) -> str:
    """Without the metrics, whose last digits may differ on another CPU where every file is the same."""
    return digest_of(lock.model_dump(mode="json", exclude={"builds": {"__all__": {"metrics"}}}))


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
            raise EngineryError(
                f"Version {lock.version} was released already, with other bytes in {first_few(changed, 5)}.",
                "Choose a new version.",
            )


def _describe(archive: Path, lock: bytes) -> None:
    """SHA256SUMS keeps the lines of earlier versions; enginery.lock is the latest one's."""
    folder = archive.parent
    write_bytes(folder / locks.NAME, lock)
    sums = {name: digest for name, digest in read_sums(folder).items() if (folder / name).exists()}
    sums |= {name: digest_of_file(folder / name) for name in (archive.name, locks.NAME)}
    write_bytes(folder / SUMS, sums_text(sums))
