"""This module makes out/ show what the store holds for this run, and takes out outdated builds."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator

from converters.errors import EngineryError
from pipelines.plan.inputs import is_data
from pipelines.plan.steps import Build, Plan
from pipelines.report.manifest import (
    SIMULATION,
    build_files,
    manifest,
    measurements,
    model_files,
    program_files,
)
from pipelines.report.out_folder import Content, OutFolder, opened
from pipelines.report.outcome import Outcome
from pipelines.report.predictor_package import PACKAGE
from pipelines.request import Request
from pipelines.store.atomic import json_bytes
from pipelines.store.hashing import digest_of
from pipelines.store.memo import Memo, stamp
from pipelines.store.records import File
from pipelines.store.store import Store
from pipelines.version import VERSION

LOG = "error.log"
STATISTICS = "statistics.npz"

_STATISTICS = (STATISTICS, "statistics.json")
_GRAPHS = ("exported.onnx", "exported.onnx.data", "clean.onnx", "clean.onnx.data")


def refuse_obstacles(plan: Plan, request: Request, store: Store) -> None:
    """Raises if the run would write over something of the user's, or over a file that it reads."""
    with opened(request.out, store) as folder:
        recorded = {build.partition("/")[0] for build in folder.configs}
        for model in {build.model for build in plan.builds} - recorded:
            folder.recognise_builds(model, _GRAPHS)
        names = dict.fromkeys(name for build in plan.builds for name in _names_of(build))
        if request.until == "Calibrate":
            names |= {f"{build.model}/{name}": None for build in plan.builds for name in _STATISTICS}
        _refuse_inputs(plan, folder, {*names, *folder.files})
        if foreign := [name for name in names if folder.is_foreign(name)]:
            raise folder.refusal(foreign)
        for name in (name for build in plan.builds for name in (build.model, build.name)):
            if os.path.lexists(path := f"{folder.path}/{name}") and not os.path.isdir(path):
                raise folder.refusal([name])
        folder.update({})


def _names_of(build: Build) -> Iterator[str]:
    """The files and folders that a build may write."""
    names = [
        "model.onnx",
        "model.onnx.data",
        SIMULATION,
        f"{SIMULATION}.data",
        "manifest.json",
        "measurements.json",
        LOG,
    ]
    names += ["calibration.cache"] * (build.precision == "int8")
    names += ["model.engine", "kit/", PACKAGE] if "kit" in build.steps else ["nvdla/"]
    if "bundle" in build.steps:
        names += [f"{server}/" for server in build.steps["bundle"].portable["target"]["bundles"]]
    yield from (f"{build.model}/{name}" for name in _GRAPHS)
    yield from (f"{build.name}/{name}" for name in names)


def _refuse_inputs(plan: Plan, folder: OutFolder, written: set[str]) -> None:
    """A model's folder may hold its source, but not under the name of one of its products."""
    read = {
        (build.model, path)
        for build in plan.builds
        for setting, found in build.inputs()
        if not is_data(setting)
        for path in found.paths
    }
    for model, path in sorted(read):
        name = os.path.relpath(os.path.realpath(path), os.path.realpath(f"{folder.path}/{model}"))
        if f"{model}/{name}" in written:
            raise EngineryError(
                f"{model} is built from {path}, and the run would write over that file.",
                "Move it out of that folder and name the new place in the config, or give another --out.",
            )


def lay_out(outcomes: list[Outcome], plan: Plan, request: Request, store: Store) -> list[str]:
    """Returns what the user should be told of it."""
    with opened(request.out, store) as folder:
        written = _by_folder(folder)
        of_models = _model_files(outcomes, request, folder)
        wanted: dict[str, Content] = dict(of_models)
        spared = _spared_statistics(plan, of_models, folder)
        models = {outcome.model for outcome in outcomes}
        outdated = [name for model in models for name in written[model] if name not in spared]
        changed = [o for o in outcomes if o.build.name not in written or not is_laid_out(o, store.memo)]
        gone = _outdated_builds(plan, request, folder)
        for build in (*gone, *(outcome.build.name for outcome in changed)):
            outdated += sorted(written[build], key=lambda name: not name.endswith("/manifest.json"))
        files = {outcome: _files_of(outcome, store) for outcome in changed}
        for outcome in changed:
            wanted |= {f"{outcome.build.name}/{name}": content for name, content in files[outcome].items()}
        lost = [name for name in outdated if name.endswith("/model.engine") and name not in wanted]
        folder.configs = {build: path for build, path in folder.configs.items() if build not in gone}
        folder.configs |= {o.build.name: _config_of(o.build, folder) for o in outcomes}
        folder.update(wanted, outdated)
    for outcome in changed:
        path = os.path.abspath(outcome.folder)
        stamps = {name: stamp(f"{path}/{name}") for name in files[outcome]}
        store.memo.put(f"build:{path}", version_of(outcome), json.dumps(stamps))
    notes = [f"You had edited a file of Enginery's. Your copy is now {path}." for path in folder.set_aside]
    problems = {o.model: json.loads(files[o]["manifest.json"]).get("labels_problem") for o in changed}  # type: ignore[arg-type]
    notes += [
        f"{model}'s predictions will have no labels. {text}" for model, text in problems.items() if text
    ]
    if builds := ", ".join(dict.fromkeys([*gone, *map(os.path.dirname, lost)])):
        notes.append(f"Outdated files were taken out of {builds}. The store still has them.")
    return notes


def is_laid_out(outcome: Outcome, memo: Memo) -> bool:
    path = os.path.abspath(outcome.folder)
    stamps = memo.get(f"build:{path}", version_of(outcome))
    return stamps is not None and all(stamp(f"{path}/{n}") == then for n, then in json.loads(stamps).items())


def needs_laying_out(outcomes: list[Outcome], plan: Plan, request: Request, memo: Memo) -> bool:
    folder = OutFolder(request.out, None)
    files = _model_files(outcomes, request, folder)
    return bool(
        not all(memo.has(f"{folder.path}/{name}", file.sha256) for name, file in files.items())
        or not all(is_laid_out(outcome, memo) for outcome in outcomes)
        or _outdated_builds(plan, request, folder)
    )


def _model_files(outcomes: list[Outcome], request: Request, folder: OutFolder) -> dict[str, File]:
    """Statistics are laid out when they are asked for, and from then on kept up to date."""
    files: dict[str, File] = {}
    for outcome in outcomes:
        found = model_files(outcome)
        asked = request.until == "Calibrate" or f"{outcome.model}/{STATISTICS}" in folder.files
        if asked and "calibrate" in outcome.done:
            found |= outcome.done["calibrate"].result.files
        files |= {f"{outcome.model}/{name}": file for name, file in found.items()}
    return files


def _spared_statistics(plan: Plan, files: dict[str, File], folder: OutFolder) -> set[str]:
    """A run that does not calibrate a model leaves its statistics, as long as its graphs are the same."""
    models = {build.model for build in plan.builds if f"{build.model}/clean.onnx" in files}
    models -= {build.model for build in plan.builds if "calibrate" in build.steps}
    models -= {os.path.dirname(name) for name, file in files.items() if folder.files.get(name) != file.sha256}
    return {f"{model}/{name}" for model in models for name in _STATISTICS}


def version_of(outcome: Outcome) -> str:
    steps = [step.key for step in outcome.build.steps.values()]
    made = [(done.result.outputs, done.seconds) for done in outcome.done.values()]
    program = [VERSION, outcome.build.code, outcome.build.labels, outcome.build.labels_digest]
    return digest_of([program, steps, made, outcome.warnings, outcome.failed and outcome.failed[1]])


def _by_folder(folder: OutFolder) -> dict[str, list[str]]:
    """The recorded files of each model, and of each build."""
    names = defaultdict(list)
    for name in folder.files:
        names["/".join(name.split("/")[:-1][:2])].append(name)
    return names


def _config_of(build: Build, folder: OutFolder) -> str:
    return os.path.relpath(build.config.path, folder.path)


def _outdated_builds(plan: Plan, request: Request, folder: OutFolder) -> list[str]:
    """The other builds of the run's models that their config has dropped, or that have other weights."""
    selected, models = {b.name for b in plan.builds}, {b.model: b for b in plan.builds}
    outdated = []
    for name, config in folder.configs.items():
        if name in selected or not (build := models.get(name.partition("/")[0])):
            continue
        dropped = name not in plan.listed and config == _config_of(build, folder) and not request.keeps_others
        then = folder.manifest(name).get("inputs", {})
        now = build.steps["export"].inputs
        if dropped or any(then[key]["sha256"] != now[key].digest for key in then.keys() & now.keys()):
            outdated.append(name)
    return outdated


def _files_of(outcome: Outcome, store: Store) -> dict[str, Content]:
    """The manifest is last, so that it never stands beside files that it does not describe."""
    files: dict[str, Content] = {**build_files(outcome), **program_files(outcome)}
    if outcome.failed:
        log = store.backend.read(f"logs/{outcome.failed[0].key}.log") or b""
        files[LOG] = log + f"\n{outcome.error}\n".encode(errors="backslashreplace")
    files["measurements.json"] = json_bytes(measurements(outcome))
    files["manifest.json"] = json_bytes(manifest(outcome, store))
    return files
