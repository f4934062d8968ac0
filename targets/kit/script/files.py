"""These are the files of a kit and of its result, and the hashes that tie the two together."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, Dict, Iterable

from .failure import Failure

FORMAT = 1
CONTENTS = "kit.json"
BUILD_SPEC = "build_spec.json"
CHECK_SPEC = "check_spec.json"
MODEL = "model.onnx"
CALIBRATION = "calibration.cache"
README = "README.md"
RECORDED = "recorded"
SCRIPT = "builder"
LAUNCHER = "build.py"

RESULT = "result"
ENGINE = "model.engine"
ENGINE_RECORD = "engine.json"
CHECK_RECORD = "check.json"
FAILURE = "failure.json"
TIMING_CACHE = "timing.cache"
LOG = "build.log"

# For a kit.json that names no `checker`. Such kits are on users' boards, so this list never changes.
FIRST_CHECKER = tuple(f"builder/{name}.py" for name in ("agreement", "check", "execution", "rows"))

Hashes = Dict[str, str]


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes().decode())


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(_plain(value), indent=1).encode() + b"\n")


def write_whole(path: Path, content: Any) -> None:
    """A reader finds the old file or the new one, never a part."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value


def contents(kit: Path) -> Hashes:
    """Every file that the kit was written with, and its hash."""
    try:
        listed = dict(read_json(kit / CONTENTS))
        if listed.get("format", 1) > FORMAT:
            raise Failure(
                f"The kit '{kit}' has format {listed['format']}; this Enginery reads up to {FORMAT}.",
                "Upgrade Enginery.",
            )
        return dict(listed["files"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = f"'{kit}' is not a kit: its {CONTENTS} is missing or damaged."
        raise Failure(cause, "Name the whole folder that Enginery wrote as kit/.") from error


def checker(kit: Path) -> Iterable[str]:
    """The files of the kit's own builder that only its check runs."""
    return tuple(read_json(kit / CONTENTS).get("checker", FIRST_CHECKER))


def verify(kit: Path, hashes: Hashes) -> None:
    for name, expected in hashes.items():
        if name != README and not ((kit / name).is_file() and sha256(kit / name) == expected):
            raise Failure(
                f"The kit's file '{name}' is missing or has changed since the kit was written.",
                "Copy the whole kit again. To build something else, change the config and make a new kit.",
            )


def engine_identity(hashes: Hashes, checker: Iterable[str]) -> str:
    """Leaves out what only the check reads, so that other recorded inputs keep the engine."""
    of_check = (README, CHECK_SPEC, RECORDED + "/", *checker)
    return _digest(hashes, (name for name in hashes if not name.startswith(of_check)))


def check_identity(hashes: Hashes) -> str:
    of_check = (CHECK_SPEC, RECORDED + "/", SCRIPT + "/")
    return _digest(hashes, (name for name in hashes if name.startswith(of_check)))


def _digest(hashes: Hashes, names: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps([[name, hashes[name]] for name in sorted(names)]).encode()).hexdigest()
