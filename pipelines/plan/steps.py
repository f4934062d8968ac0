"""The plan's parts: the kinds of step, steps with their recipe keys, and builds made of steps."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipelines.store.hashing import digest_of
from pipelines.store.records import Failure

TASKS = ("ExportOnnx", "CleanOnnx", "Calibrate", "PlanPrecision", "PrepareTarget", "BuildEngine")

_GRAPHS = ("numpy", "onnx", "onnx-ir", "onnxruntime")
_IMAGES = ("pillow", "pillow-heif", "imagecodecs", "tifffile")


class Kind(NamedTuple):
    task: str
    """The task that the step is reported under."""
    family: str
    """Its name in Luigi's scheduler."""
    code: tuple[str, ...]
    """The modules that do its work. They and all that they import are part of its key."""
    tools: tuple[str, ...] = ()
    on_device: bool = False


KINDS = {
    "export": Kind("ExportOnnx", "ExportOnnx", ("converters.export",), (*_GRAPHS, "protobuf")),
    "clean": Kind(
        "CleanOnnx", "CleanOnnx", ("converters.cleanup.stage",), (*_GRAPHS, "onnxscript", "onnxsim")
    ),
    "calibrate": Kind("Calibrate", "Calibrate", ("converters.precision.calibrate",), (*_GRAPHS, *_IMAGES)),
    "plan": Kind("PlanPrecision", "PlanPrecision", ("converters.precision.plan",), (*_GRAPHS, *_IMAGES)),
    "prepare": Kind("PrepareTarget", "PrepareTarget", ("targets.prepare",), (*_GRAPHS, "onnxscript")),
    "preflight": Kind("BuildEngine", "CheckBundles", ("targets.bundles.stage",)),
    "kit": Kind("BuildEngine", "WriteKit", ("targets.kit.write",), (*_GRAPHS, *_IMAGES)),
    "engine": Kind("BuildEngine", "BuildEngine", ("targets.build",), on_device=True),
    "check": Kind("BuildEngine", "CheckEngine", ("targets.build",), on_device=True),
    "bundle": Kind("BuildEngine", "WriteBundles", ("targets.bundles.stage",)),
}

MODEL_STEPS = ("export", "clean", "calibrate")
"""The kinds that all of a model's builds share."""

FRAMEWORK_TOOLS = {
    "tensorflow": ("tensorflow", "tensorflow-cpu", "tf2onnx", "keras", "tf-keras", "h5py"),
    "pytorch": ("torch", "onnxscript", "safetensors", "torchvision", "timm", "transformers"),
    "caffe": ("caffe2onnx",),
}


READS = "source code"
"""Among an export's inputs, what the user's code read."""

Reads = dict[str, str | None]
"""A depfile's names, each with a hash or a version, or None for what is not there."""


class Input(NamedTuple):
    """The files that one setting names."""

    digest: str
    files: dict[str, str]
    """Hashes, by a name that is the same on every machine."""
    paths: list[str]
    """Where those files are on the machine that made the plan, in the same order."""
    size: int


@dataclass(eq=False, slots=True)
class Step:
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
            found = {
                name: value for name, value in self.reads.items() if value not in (None, named.get(name))
            }
            files = {name: str(value) for name, value in found.items()}
            self.inputs = self.inputs | {READS: Input(digest_of(files), files, [], 0)}
        self.key = digest_of([self.own_key, [step.key for step in self.upstream.values()]])

    @property
    def task(self) -> str:
        return KINDS[self.kind].task

    @property
    def reachable(self) -> bool:
        """Whether the step runs on a device that we can get to, with no kit for a user to carry."""
        ways = ("local", "python", "ssh", "docker")
        return KINDS[self.kind].on_device and any(self.settings["transport"][way] for way in ways)

    def ingredients(self) -> dict[str, Any]:
        """What `own_key` was made of, to tell later what has changed."""
        files = {name: found.files for name, found in self.inputs.items()}
        return {"files": files, "settings": self.portable, "tools": self.tools, "code": self.code}


class Origin(NamedTuple):
    """The config that a build comes from."""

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

    @property
    def name(self) -> str:
        """Also the build's folder in out/."""
        return f"{self.model}/{self.target}-{self.precision}"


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
        wanted = TASKS[: TASKS.index(until) + 1]
        steps = (step for build in self.builds for step in build.steps.values() if step.task in wanted)
        return list(dict.fromkeys(steps))
