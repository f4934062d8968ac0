"""A lock lists all that went into a release and all that came out, and tells how a later run differs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, ValidationError

from converters.errors import EngineryError
from converters.records import Record
from pipelines.plan.history import Difference, differences
from pipelines.plan.inputs import is_data
from pipelines.plan.steps import Build, Ingredients, Input, Plan, Step
from pipelines.release.privacy import public_build
from pipelines.report.manifest import engine_digest, stored_files
from pipelines.report.report import Report
from pipelines.request import Request
from pipelines.stages import STAGES
from pipelines.store.hashing import digest_of
from pipelines.store.store import Store

NAME = "enginery.lock"
MAX_BYTES = 64 << 20


class LockedStep(Record):
    inputs: dict[str, str]
    """By setting, a key of the lock's `inputs` or `samples`."""
    settings: dict[str, Any]
    tools: dict[str, str]
    code: str


class LockedBuild(Record):
    status: Literal["built", "kit", "calibrated"]
    verified: bool
    """Whether the engine ran on a device and matched its graph."""
    within_budget: bool
    """Whether the accuracy check ran and passed."""
    steps: dict[str, LockedStep]
    metrics: dict[str, Any] = Field(default_factory=dict)
    """The task's metrics among its figures, with the float model's and the real engine's."""
    labels: str | None = None
    """The hash of the names that the config gave for the manifest."""


class LockedFile(Record):
    sha256: str
    size: NonNegativeInt


class SampleSet(Record):
    """This stands for a `data:` setting's files, and gives away none of their names or hashes."""

    files: int
    contents: str
    """One hash of all their bytes. The set's key also covers their names."""

    @classmethod
    def of(cls, found: Input) -> "SampleSet":
        return cls(files=len(found.files), contents=digest_of(sorted(found.files.values())))

    def difference(self, now: "SampleSet") -> str:
        if now.files != self.files:
            return f"it had {self.files} files, and there are {now.files}"
        if now.contents == self.contents:
            return "the same files have other names"
        return f"one or more of the {now.files} files has other content"


class Lock(Record):
    format: Literal[1, 2] = 2
    """Format 1 has no `samples` and no `rewritten`, and its release withholds nothing."""
    project: str
    version: str
    enginery: str
    builds: dict[str, LockedBuild]
    left_out: tuple[str, ...]
    """The builds that failed, in a release that was allowed to be incomplete."""
    inputs: dict[str, dict[str, str]]
    """The hash of each input file, in groups named by their joint hash."""
    samples: dict[str, SampleSet] = Field(default_factory=dict)
    """The groups that are samples, in a release that withholds them."""
    files: dict[str, LockedFile]
    """Every other file of the archive, timing caches included."""
    rewritten: tuple[str, ...] = ()
    """Those of them that are not as in out/, because they would hold samples or a password."""

    @property
    def includes_samples(self) -> bool:
        groups = (step.inputs for build in self.builds.values() for step in build.steps.values())
        return any(
            is_data(setting) and key not in self.samples for each in groups for setting, key in each.items()
        )

    @property
    def commits(self) -> dict[str, str]:
        """The commit of each model from a hub, by its `source.name`."""
        exports = (
            build.steps["export"].settings for build in self.builds.values() if "export" in build.steps
        )
        return {each["source"]["name"]: each["commit"] for each in exports if "commit" in each}

    @property
    def never_ran(self) -> list[str]:
        return [name for name, build in self.builds.items() if build.status == "built" and not build.verified]

    def drift(self, build: Build) -> Iterator[Difference]:
        """How a planned build differs from the locked one."""
        if build.name not in self.builds:
            yield Difference(f"{build.name} is not in the lock")
            return
        locked = self.builds[build.name].steps
        if self.builds[build.name].labels not in (None, build.labels_digest):
            yield Difference(f"{build.name}: its labels are not the release's", of_inputs=True)
        build = build if self.format == 1 else public_build(build)
        for kind in filter((locked | build.steps).__contains__, STAGES):
            step, family = build.steps.get(kind), STAGES[kind].__name__
            if step is None or kind not in locked:
                yield Difference(f"{build.name}: {family} is {'new' if step else 'gone'}")
                continue
            changes = [Difference(step.problem.cause)] if step.problem else self._changes(locked[kind], step)
            yield from (change._replace(text=f"{step.label}: {family}: {change.text}") for change in changes)

    def _changes(self, locked: LockedStep, step: Step) -> Iterator[Difference]:
        now, files = step.ingredients(), {}
        for setting, group in locked.inputs.items():
            if group in self.inputs or group not in self.samples:
                files[setting] = self.inputs.get(group, {})
            elif (found := step.inputs.get(setting)) and now["files"].pop(setting) and found.digest != group:
                how = self.samples[group].difference(SampleSet.of(found))
                yield Difference(f"the samples of {setting} are not the release's: {how}", of_inputs=True)
        then = Ingredients(files=files, settings=locked.settings, tools=locked.tools, code=locked.code)
        yield from differences(then, now)


def parse_lock(content: bytes, where: object) -> Lock:
    try:
        return Lock.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",):
            cause = f"{where} is of a later format than this Enginery reads."
            raise EngineryError(cause, "Upgrade it.") from error
        cause = f"{where} is not a lock file: {'.'.join(map(str, first['loc']))} {first['msg']}."
        raise EngineryError(cause, "Take enginery.lock from the release again.") from error


def read_lock(path: Path) -> Lock:
    if not path.is_file():
        raise EngineryError(
            f"There is no lock file at {path}.", "`enginery release` writes one; --lock names another."
        )
    with path.open("rb") as file:
        return parse_lock(file.read(MAX_BYTES), path)


def refuse_drift(path: Path, plan: Plan, request: Request, store: Store) -> None:
    lock = read_lock(path)
    # The store that made a release knows which files its samples were.
    known = {group: files for group in lock.samples if (files := store.read(f"samples/{group}"))}
    lock = lock.model_copy(update={"inputs": lock.inputs | known})
    drift = [change.text for build in plan.builds for change in lock.drift(build)]
    if not request.is_narrowed:
        dropped = (name for name in lock.builds if name not in plan.listed)
        drift += [f"{name} is in the lock, but not in the config" for name in dropped]
    _refuse(path, drift)


def refuse_other_outputs(path: Path, report: Report) -> None:
    """Engines are exempt: TensorRT does not promise the same bytes twice."""
    lock, drift = read_lock(path), []
    for outcome in report.builds:
        for name, file in stored_files(outcome).items():
            locked = None if name in lock.rewritten else lock.files.get(name)
            if locked and file.sha256 not in (locked.sha256, engine_digest(outcome)):
                drift.append(f"{name} came out with other bytes")
    _refuse(path, drift)


def _refuse(path: Path, drift: list[str]) -> None:
    if drift:
        listed = "".join(f"\n  {change}" for change in dict.fromkeys(drift))
        raise EngineryError(
            f"The build has drifted from {path}:{listed}", "Restore these, or make a new release."
        )
