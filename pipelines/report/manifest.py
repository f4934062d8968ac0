"""This module says which stored files make up a build, and makes the two JSON files that describe it."""

import hashlib
import json
from typing import Any

from pipelines.plan.steps import Build
from pipelines.report.class_names import class_names
from pipelines.report.outcome import Outcome
from pipelines.report.predictor_package import predictor_files
from pipelines.store.records import File
from pipelines.store.store import Store, blob_name
from pipelines.version import VERSION

FORMAT = 1

SIMULATION = "simulation.onnx"
PREPARED = ("model.onnx", SIMULATION, "calibration.cache", "nvdla/")
_LISTED_FILES = 20
_ONLY_CHECKS = ("preflight", "check", "validate")
# These are for the report's pictures.
_OF_PHOTOS = ("pictures", "fed", "differences")


def model_files(outcome: Outcome) -> dict[str, File]:
    """The files of out/<model>/."""
    stored = (outcome.done[kind].result.files for kind in ("export", "clean") if kind in outcome.done)
    return {name: file for files in stored for name, file in files.items() if ".onnx" in name}


def build_files(outcome: Outcome) -> dict[str, File]:
    """The files of out/<model>/<target>-<precision>/. An engine that failed its check is not among them."""
    done = {kind: record.result.files for kind, record in outcome.done.items()}
    files = {name: file for name, file in done.get("prepare", {}).items() if name.startswith(PREPARED)}
    if outcome.status == "built":
        files["model.engine"] = done["engine"]["model.engine"]
        files |= {name: file for name, file in done["kit"].items() if name.startswith("plugins/")}
    elif outcome.status == "kit" or (outcome.failed and outcome.failed[0].stage.on_device):
        files |= {f"kit/{name}": file for name, file in done["kit"].items()}
    return files | done.get("bundle", {})


def program_files(outcome: Outcome) -> dict[str, bytes]:
    """The predictor, for a build that has an engine or will have one."""
    return predictor_files() if outcome.status in ("built", "kit") else {}


def stored_files(outcome: Outcome) -> dict[str, File]:
    """The files of the build and of its model, by their paths below out/."""
    files = {f"{outcome.model}/{name}": file for name, file in model_files(outcome).items()}
    return files | {f"{outcome.build.name}/{name}": file for name, file in build_files(outcome).items()}


def engine_digest(outcome: Outcome) -> str | None:
    return outcome.done["engine"].result.files["model.engine"].sha256 if outcome.status == "built" else None


def manifest(outcome: Outcome, store: Store) -> dict[str, Any]:
    """The same from any folder, user and day, so without the engine's hash, which TensorRT varies."""
    build, engine = outcome.build, engine_digest(outcome)
    steps, files = build.steps, sorted(build_files(outcome).items())
    not_run = [check for check in outcome.gathered("checks") if check["status"] == "not_run"]
    off_device = [kind for kind, step in steps.items() if not step.stage.on_device]
    interface, prepared = (_prepared(outcome, store, name) for name in ("model.json", "prepared.json"))
    program = {name: hashlib.sha256(source).hexdigest() for name, source in program_files(outcome).items()}
    return {
        "format": FORMAT,
        "enginery": VERSION,
        "model": build.model,
        "target": build.target,
        "precision": build.precision,
        "status": outcome.status,
        "inputs": _inputs(build),
        "tools": {tool: version for step in steps.values() for tool, version in step.tools.items()},
        "settings": {kind: steps[kind].portable for kind in steps if kind not in _ONLY_CHECKS},
        "interface": _interface(interface, prepared) if interface else None,
        **(class_names(build, interface, prepared) if interface else {"labels": []}),
        "repairs": outcome.gathered("repairs"),
        "not_run": [check for check in not_run if check["task"] != "BuildEngine"],
        "warnings": [text for kind in off_device for text in outcome.findings(kind, "warnings")],
        "facts": {kind: facts for kind in steps if (facts := outcome.findings(kind, "facts"))},
        "files": {name: None if file.sha256 == engine else file.sha256 for name, file in files} | program,
    }


def _inputs(build: Build) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for name, found in build.inputs():
        if all(found.digest != known["sha256"] for known in inputs.values()):
            listed = {"files": found.files} if len(found.files) <= _LISTED_FILES else {}
            inputs[name] = {"sha256": found.digest, "count": len(found.files)} | listed
    return inputs


def _prepared(outcome: Outcome, store: Store, name: str) -> dict[str, Any]:
    """One of the records of PrepareTarget. Empty if the build did not get that far."""
    file = outcome.done["prepare"].result.files.get(name) if "prepare" in outcome.done else None
    return json.loads((file and store.backend.read(blob_name(file.sha256))) or "{}")


def _interface(interface: dict[str, Any], prepared: dict[str, Any]) -> dict[str, Any]:
    """The engine's inputs, with their layout, colour order and normalisation, and its outputs."""
    cut = {"score_threshold": nms["score_threshold"]} if (nms := prepared.get("nms")) else {}
    return {key: interface[key] for key in ("inputs", "outputs", "axes", "task", "meanings")} | cut


def measurements(outcome: Outcome) -> dict[str, Any]:
    steps = outcome.build.steps
    return {
        "format": FORMAT,
        "verified": outcome.verified,
        "error": outcome.error,
        "engine_sha256": engine_digest(outcome),
        "figures": outcome.figures,
        "checks": outcome.gathered("checks"),
        "warnings": outcome.warnings,
        "steps": {
            kind: {key: value for key, value in measured.items() if key not in _OF_PHOTOS}
            for kind in steps
            if (measured := outcome.findings(kind, "measurements"))
        },
    }
