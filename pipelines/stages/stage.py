"""This module has the base of every stage's Luigi task.

A stage's file imports its libraries inside its methods, since a run with nothing to do must not load them.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import luigi
from luigi.task_register import Register

from pipelines.errors import explained
from pipelines.store.hashing import digest_of
from pipelines.store.records import Failure

if TYPE_CHECKING:
    from converters.findings import Findings
    from pipelines.config.compiled import Slice
    from pipelines.config.slices import BuildConfig
    from pipelines.execution.job import Job
    from pipelines.plan.commits import Commits
    from pipelines.plan.inputs import Inputs
    from pipelines.plan.step_status import StepStatus
    from pipelines.plan.steps import Input, Step
    from pipelines.plan.tools import Installed
    from pipelines.store.records import Result

NAMESPACE = "enginery"
MEMORY = "enginery_memory_mib"

GRAPH_LIBRARIES = ("numpy", "onnx", "onnx-ir", "onnxruntime")
IMAGE_LIBRARIES = ("pillow", "pillow-heif", "imagecodecs", "tifffile")
METRIC_LIBRARIES = ("pycocotools",)


@dataclass(frozen=True)
class StoredResult(luigi.Target):
    """This target is a step's files in the store, under its recipe key."""

    step: Step
    status: StepStatus

    def exists(self) -> bool:
        return self.status.done(self.step, look_again=True) is not None


class _Uncached(Register):
    """Luigi keeps one instance for each set of parameters, which would outlive the run that it belongs to."""

    __call__ = type.__call__


class StageTask(luigi.Task, metaclass=_Uncached):
    """This task runs one step of a plan. Its recipe key names it, so it has one name on every machine."""

    task_namespace = NAMESPACE
    _visible_in_registry = False  # only a plan can make one, so Luigi's command line gets no options for it
    key = luigi.Parameter()
    label = luigi.Parameter(significant=False)

    kind: ClassVar[str]
    """The stage's name in the store, in manifests and in locks."""
    part_of: ClassVar[str | None] = None
    """The task under which it is reported, if that is not itself."""
    per_model: ClassVar[bool] = False
    """Whether all of a model's builds share it."""
    on_device: ClassVar[bool] = False
    builds_engine: ClassVar[bool] = False
    """Whether it has a timing cache, and waits for an imported kit where its device is out of reach."""
    needs_driver: ClassVar[bool] = False
    """Whether installing NVIDIA's driver runs it again, for a target on this machine."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """The packages whose versions are part of its key."""
    late_imports: ClassVar[tuple[str, ...]] = ()
    """The modules that its work imports only when it needs them, which are worth preloading too."""

    def __init__(self, step: Step, status: StepStatus, memory: int | None = None) -> None:
        """`memory` is the scheduler's amount of `MEMORY`, if it keeps one."""
        self.step, self.settings, self._status, self._memory = step, step.settings, status, memory
        super().__init__(key=step.key, label=step.label)

    @classmethod
    @functools.cache
    def get_params(cls) -> list[tuple[str, luigi.Parameter]]:
        """Luigi asks several times for each task, and would search the whole class each time."""
        return list(super().get_params())

    @staticmethod
    def configure(build: BuildConfig) -> Slice | None:
        """The settings that the stage reads, or None if this build has no such stage."""
        raise NotImplementedError

    @staticmethod
    def work(job: Job) -> Findings:
        """Writes the stage's files into `job.out`. It runs in a process of its own."""
        raise NotImplementedError

    @staticmethod
    def pinned(piece: Slice, commits: Commits, scope: str) -> Slice:
        """The slice with a commit for whatever it names that can move."""
        return piece

    @staticmethod
    def inputs(piece: Slice, files: Inputs) -> dict[str, Input]:
        """The user's files that the result depends on, by the setting that names them."""
        part = piece["settings"].get("part")
        return {setting: files.named(setting, path, part) for setting, path in piece["paths"].items()}

    @staticmethod
    def portable(piece: Slice) -> dict[str, Any]:
        """The settings that go into the key."""
        return piece["portable"]

    @staticmethod
    def runs_user_code(settings: dict[str, Any]) -> bool:
        """If so, the step is also keyed on what that code reads."""
        return False

    @classmethod
    def tools(cls, settings: dict[str, Any], installed: Installed) -> dict[str, str]:
        """The versions, on this machine, of the packages that the result depends on."""
        return installed.versions(cls.libraries)

    @staticmethod
    def content_key(step: Step, upstream: dict[str, Result]) -> str:
        """A key of what upstream gave, not of how: a stage that gives the same bytes ends a rebuild."""
        return digest_of([step.own_key, {kind: result.outputs for kind, result in upstream.items()}])

    @classmethod
    def preload(cls) -> None:
        """Imports the stage's libraries once, for its processes to inherit. It never imports a framework."""
        from pipelines.plan.code import import_modules_of

        import_modules_of(cls)
        for module in cls.late_imports:
            importlib.import_module(module)
        if "pillow" in cls.libraries:
            import PIL.Image

            PIL.Image.init()

    @classmethod
    def reported_as(cls) -> str:
        return cls.part_of or cls.__name__

    def upstream(self, *stages: type[StageTask]) -> list[StageTask]:
        """The tasks of those stages that this build has."""
        steps = self.step.upstream
        return [each(steps[each.kind], self._status, self._memory) for each in stages if each.kind in steps]

    @classmethod
    def required_kinds(cls, settings: dict[str, Any], among: Collection[str]) -> list[str]:
        """Reads `requires()` with no task made: the planner needs its answer to work out the task's key."""
        outline = SimpleNamespace(settings=settings, upstream=lambda *stages: stages)
        return [stage.kind for stage in cls.requires(outline) if stage.kind in among]

    def output(self) -> StoredResult:
        return StoredResult(self.step, self._status)

    def run(self) -> None:
        from pipelines.execution.execute import execute
        from pipelines.execution.lifetime import die_with_parent

        die_with_parent()
        execute(self.step, self._status.store)

    def on_failure(self, exception: BaseException) -> str:
        return str(explained(exception))

    def on_lost_worker(self, message: str) -> None:
        """A worker that died, or that Luigi stopped, has recorded no failure in the store."""
        self._status.failures[self.key] = Failure(message, "Run again.")

    @property
    def priority(self) -> int:
        """A device gets its work early. Otherwise early stages go first, so no long chain is left over."""
        return 1 if self.step.device else -self.step.depth

    @property
    def resources(self) -> dict[str, int]:
        resources = {MEMORY: min(self.step.memory, self._memory)} if self._memory else {}
        if device := self.step.device:
            if not self._memory and not self.settings["transport"]["ssh"]:
                device = self.step.portable["declared"]["target"]  # nobody knows yet which machine takes it
            resources[f"enginery_device_{digest_of(device)[:12]}"] = 1  # Luigi has one of any new resource
        return resources


for _event in (luigi.Event.PROCESS_FAILURE, luigi.Event.TIMEOUT):
    StageTask.event_handler(_event)(StageTask.on_lost_worker)
