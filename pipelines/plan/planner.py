"""This module resolves a request into builds and steps, each with a sound key before anything runs."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from converters.errors import EngineryError, suggest
from converters.precision.formats.table import PRECISIONS
from pipelines.config.compiled import CompiledBuild, CompiledConfig, CompiledModel, Slice
from pipelines.plan.code import code_digests
from pipelines.plan.commits import Commits
from pipelines.plan.depfiles import provisional, resolved
from pipelines.plan.inputs import Inputs
from pipelines.plan.steps import Build, Input, Origin, Plan, Step
from pipelines.plan.tools import Installed, has_driver
from pipelines.request import Request
from pipelines.stages import STAGES
from pipelines.store.hashing import digest_of
from pipelines.store.records import Failure
from pipelines.store.store import Store


def make_plan(request: Request, store: Store) -> Plan:
    planner = _Planner(request, store)
    configs, errors = {}, []
    for path in request.configs:
        try:
            configs[path] = planner.compiled(path)
        except EngineryError as error:
            errors.append(error)
    if errors and (not configs or request.models or request.targets):  # the selection may be in that config
        raise errors[0]
    _refuse_shared_names(configs)
    precisions = tuple(precision.lower() for precision in request.precisions)
    _known("model", request.models, [name for config in configs.values() for name in config["models"]])
    _known("target", request.targets, [name for config in configs.values() for name in config["targets"]])
    _known("precision", precisions, list(PRECISIONS))
    listed = [
        (path, name, build)
        for path, config in configs.items()
        for name, model in config["models"].items()
        if name in (request.models or (name,))
        for build in model["builds"]
    ]
    builds = [
        planner.build(path, configs[path], name, build, request.until)
        for path, name, build in listed
        if build["target"] in (request.targets or (build["target"],))
        and build["precision"] in (precisions or (build["precision"],))
    ]
    names = [f"{name}/{build['target']}-{build['precision']}" for _, name, build in listed]
    if not builds:
        raise EngineryError(
            "The config lists no build with that model, target and precision.",
            f"Add it to the model's `precision` or `targets`, or choose among: {', '.join(names[:20])}.",
        )
    project = "+".join(dict.fromkeys(config["name"] for config in configs.values()))
    return Plan(project, builds, "\n".join(map(str, errors)) or None, frozenset(names))


def _known(option: str, asked: tuple[str, ...], valid: list[str]) -> None:
    for name in asked:
        if name not in valid:
            cause = f"--{option}: there is no {option} '{name}'."
            raise EngineryError(cause, suggest(name, dict.fromkeys(valid)))


def _refuse_shared_names(configs: dict[Path, CompiledConfig]) -> None:
    homes: dict[str, Path] = {}
    for path, config in configs.items():
        for name in config["models"]:
            if homes.setdefault(name.lower(), path) != path:
                cause = f"{homes[name.lower()]} and {path} both have a model named '{name}'."
                raise EngineryError(cause, "They would share one folder in out/: rename one.")


class _Planner:
    def __init__(self, request: Request, store: Store) -> None:
        self._store = store
        self._token = os.urandom(8).hex()
        self._installed = Installed(sys.path, store.memo)
        self._code = code_digests(store.memo)
        self._inputs = Inputs(store.memo, self._code["config"])
        self._commits = Commits(request, store, self._installed)
        self._steps: dict[tuple[Any, ...], Step] = {}
        self._by_key: dict[str, Step] = {}

    def compiled(self, path: Path) -> CompiledConfig:
        builders = (self._installed.tensorrt(), bool(self._installed.version("tensorrt-rtx")))

        def compile_now() -> CompiledConfig:
            from pipelines.config.compile import compile_config

            return compile_config(path, *builders)

        if path.is_dir():
            raise EngineryError(f"{path} is a folder with no .yaml file in it.", "Give --config a YAML file.")
        if not path.is_file():
            cause = f"The config {path} does not exist."
            raise EngineryError(cause, "`enginery init MODEL_FILE` writes one.")
        if path.stat().st_size > 1 << 24:
            return compile_now()  # which refuses it, sooner than it could be hashed
        # What a config means can depend on which files are beside it, but not on our own output there.
        beside = sorted(name for name in os.listdir(path.parent) if name.endswith(".py"))
        memo, home = self._store.memo, os.path.expanduser("~")
        version = [memo.digest(str(path)), self._code["config"], builders, home, beside]
        return memo.remember(f"config:{path}", digest_of(version), compile_now)

    def build(
        self, path: Path, config: CompiledConfig, name: str, listed: CompiledBuild, until: str
    ) -> Build:
        model = config["models"][name]
        slices = {kind: config["slices"][number] for kind, number in listed["slices"].items()}
        origin = Origin(str(path), config["scope"], config["thresholds"])
        build = Build(name, listed["target"], listed["precision"], origin, {}, code=self._code["config"])
        if labels := model["labels"]:
            build.labels = labels
            with contextlib.suppress(OSError):  # the manifest says what is wrong with the file
                build.labels_digest = (
                    self._store.memo.digest(labels) if isinstance(labels, str) else digest_of(labels)
                )
        for kind, above in self._required(slices, until).items():
            upstream = {each: build.steps[each] for each in above}
            identity = (path, name, kind, listed["slices"][kind], *upstream.values())
            if identity not in self._steps:
                label = name if STAGES[kind].per_model else build.name
                step = self._step(kind, label, slices[kind], upstream, model, origin.scope)
                self._steps[identity] = self._by_key.setdefault(step.key, step)
            build.steps[kind] = self._steps[identity]
        return build

    def _required(self, slices: dict[str, Slice], until: str) -> dict[str, list[str]]:
        """What each stage of a build requires. A model's stage is left out unless needed or asked for."""
        required = {kind: STAGES[kind].required_kinds(slices[kind]["settings"], slices) for kind in slices}
        needed = {kind for above in required.values() for kind in above}
        return {
            kind: above
            for kind, above in required.items()
            if kind in needed or not STAGES[kind].per_model or STAGES[kind].__name__ == until
        }

    def _step(
        self, kind: str, label: str, piece: Slice, upstream: dict[str, Step], model: CompiledModel, scope: str
    ) -> Step:
        stage, settings, timeout, where = STAGES[kind], piece["settings"], model["timeout"], model["where"]
        problem = Failure(*known_problem) if (known_problem := piece.get("problem")) else None
        inputs: dict[str, Input] = {}
        tools: dict[str, str] = {}
        try:
            piece = stage.pinned(piece, self._commits, scope)
            settings = piece["settings"]
            inputs = stage.inputs(piece, self._inputs)
            tools = stage.tools(settings, self._installed)
        except EngineryError as error:
            typed = (path for path in piece["paths"].values() if path in where)
            named = [path for path in typed if path in error.cause or os.path.normpath(path) in error.cause]
            line = f"{where[max(named, key=len)]}: " if named else ""
            problem = Failure(line + error.cause, error.fix)
        except OSError as error:
            problem = Failure(f"{error.filename} cannot be read: {error.strerror}.", "Check its permissions.")
        if stage.on_device:  # the transport's limit is for the build, the model's for waiting and copying
            timeout += settings["transport"]["timeout"]
        with_gpu = stage.needs_driver and piece["portable"]["local"] and has_driver()
        recipe = (stage.portable(piece), inputs, tools, self._code[kind], upstream)
        step = Step(kind, label, settings, *recipe, timeout, problem, with_gpu)
        if problem or not stage.runs_user_code(settings):
            return step
        # Two folders may hold the same named files, and differ in the rest.
        token = digest_of([self._token, settings["source"]])
        return resolved(step, self._store) or provisional(step, self._store, token)
