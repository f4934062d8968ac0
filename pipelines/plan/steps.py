"""A plan is made of builds, and a build of steps with their recipe keys."""

import socket
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from pipelines.stages import STAGES, TASKS
from pipelines.stages.stage import StageTask
from pipelines.store.hashing import digest_of
from pipelines.store.records import Failure

if TYPE_CHECKING:
    from pipelines.plan.step_status import StepStatus

READS = "source code"
"""Among an export's inputs, what the user's code read."""

Reads = dict[str, str | None]
"""A depfile's names, each with a hash or a version, or None for what is not there."""


class Input(NamedTuple):
    """An input is the files that one setting names."""

    digest: str
    files: dict[str, str]
    """Hashes, by a name that is the same on every machine."""
    paths: list[str]
    """Where those files are on the machine that made the plan, in the same order."""
    size: int


class Ingredients(TypedDict):
    """This is what a step's result depends on, apart from the steps before it."""

    files: dict[str, dict[str, str]]
    """For each setting that names files, their hashes by name."""
    settings: dict[str, Any]
    tools: dict[str, str]
    code: str


@dataclass(eq=False, slots=True)
class Step:
    """A step is one stage with all that its result depends on, for one model or one build."""

    kind: str
    label: str
    settings: dict[str, Any]
    """What the stage's function is given, with this machine's paths."""
    portable: dict[str, Any]
    """The settings that shape the result, without paths."""
    inputs: dict[str, Input]
    tools: dict[str, str]
    code: str
    upstream: dict[str, "Step"]
    """By kind."""
    timeout: float
    problem: Failure | None = None
    """Why the step cannot run, if planning has shown that already."""
    with_gpu: bool = False
    """For a check on this machine: whether it has a driver, so that installing one redoes the check."""
    reads: Reads | None = None
    """For an export that runs the user's code."""
    provisional: str = ""
    """Random, while `reads` is a guess, so that no stored result has this key or a later step's."""
    named_key: str = field(init=False)
    """Like `own_key`, but only of what the config names."""
    own_key: str = field(init=False)
    """The hash of all that the result depends on, except what comes from upstream."""
    key: str = field(init=False)
    """The recipe key."""

    def __post_init__(self) -> None:
        self.make_keys()

    def make_keys(self) -> None:
        inputs = {name: found.digest for name, found in self.inputs.items() if name != READS}
        self.own_key = self.named_key = digest_of(
            [self.kind, self.portable, inputs, self.tools, self.code, self.problem, self.with_gpu]
        )
        if self.reads is not None:
            self.own_key = digest_of([self.named_key, self.provisional or self.reads])
            # Locks and manifests list these. What is absent differs between machines to no effect.
            named = {f"file {name}": digest for name, digest in self.inputs["source"].files.items()}
            reads = self.reads.items()
            files = {name: value for name, value in reads if value is not None and value != named.get(name)}
            self.inputs = self.inputs | {READS: Input(digest_of(files), files, [], 0)}
        self.key = digest_of([self.own_key, [step.key for step in self.upstream.values()]])

    @property
    def stage(self) -> type[StageTask]:
        return STAGES[self.kind]

    def task(self, status: "StepStatus", memory: int | None = None) -> StageTask:
        return self.stage(self, status, memory)

    @property
    def depth(self) -> int:
        return list(STAGES).index(self.kind)

    @property
    def memory(self) -> int:
        """A generous guess in MiB: the libraries, and several copies of the weights."""
        export = self
        while export.upstream:
            export = next(iter(export.upstream.values()))
        weights = sum(found.size for found in export.inputs.values()) >> 20
        return (1500 if export is self else 600) + 5 * weights

    @property
    def device(self) -> str | None:
        """The machine that the step occupies. TensorRT-RTX builds on the CPU, so here it occupies none."""
        if not self.reachable:
            return None
        if ssh := self.settings["transport"]["ssh"]:
            return str(ssh).rpartition("@")[2]
        return None if self.settings["builder"] == "rtx" else socket.gethostname()

    @property
    def reachable(self) -> bool:
        """Whether the step runs on a device that we can get to, with no kit for a user to carry."""
        ways = ("local", "python", "ssh", "docker")
        return self.stage.on_device and any(self.settings["transport"][way] for way in ways)

    @property
    def timing_cache_name(self) -> str:
        """The store keeps one timing cache for each device and TensorRT version."""
        platform = self.upstream["kit"].portable["platform"]
        device = [self.portable["declared"], platform["builder"], platform["tensorrt"], self.tools]
        return f"timing/{digest_of(device)}"

    def ingredients(self) -> Ingredients:
        """What `own_key` was made of, to tell later what has changed."""
        files = {name: found.files for name, found in self.inputs.items()}
        return {"files": files, "settings": self.portable, "tools": self.tools, "code": self.code}


class Origin(NamedTuple):
    """This is the config that a build comes from."""

    path: str
    scope: str
    """Keeps its nightly history and its versions apart from other projects' in the same store."""
    thresholds: dict[str, float]


@dataclass(eq=False, slots=True)
class Build:
    model: str
    target: str
    precision: str
    config: Origin
    steps: dict[str, Step]
    """By kind, in the order in which they run."""
    labels: str | list[str] | None = None
    """A file's path, or the names. They shape the manifest, and no step but the bundles'."""
    labels_digest: str | None = None
    code: str = ""
    """The hash of all of Enginery, a part of which is copied into the build's folder."""

    @property
    def name(self) -> str:
        """Also the build's folder in out/."""
        return f"{self.model}/{self.target}-{self.precision}"

    def inputs(self) -> list[tuple[str, Input]]:
        """What its steps read, each with the setting that names it."""
        return [pair for step in self.steps.values() for pair in step.inputs.items()]


@dataclass(eq=False)
class Plan:
    project: str
    builds: list[Build]
    error: str | None = None
    """What is wrong with those configs that were left out. The others are still built."""
    listed: frozenset[str] = frozenset()
    """The names of all the selected models' builds, whether or not they are selected themselves."""

    def steps(self, until: str = TASKS[-1]) -> list[Step]:
        """Each step once, after all that it depends on."""
        wanted = kinds_until(until)
        steps = (step for build in self.builds for step in build.steps.values() if step.kind in wanted)
        return list(dict.fromkeys(steps))


def kinds_until(task: str) -> set[str]:
    return {kind for kind, stage in STAGES.items() if TASKS.index(stage.reported_as()) <= TASKS.index(task)}


def last_of(steps: list[Step]) -> list[Step]:
    """Those of the steps that none of the others requires."""
    required = {above for step in steps for above in step.upstream.values()}
    return [step for step in steps if step not in required]
