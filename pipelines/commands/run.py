"""Run a build on pictures, folders and videos. Write a drawn copy of each, and predictions.json."""

import argparse
import functools
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.errors import EngineryError
from converters.predictor import command
from converters.predictor.folder import BuildFolder
from pipelines.prediction.predictor import Predictor
from pipelines.release.privacy import WITHHELD
from pipelines.report.out_folder import OutFolder

if TYPE_CHECKING:
    from targets.settings.build import Transport

_WAYS = ("ssh", "docker", "python")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="a build's folder, such as out/best/rtx-fp16"
    )
    command.add_arguments(parser)
    text = "run only this (default: the engine where it can run, else the simulation)"
    parser.add_argument("--on", choices=("engine", "simulation"), help=text)
    parser.add_argument("--ssh", metavar="HOST", help="run the engine on this host (default: the target's)")


def run(args: argparse.Namespace) -> int:
    transport = None if args.on == "simulation" else _transport(BuildFolder(args.folder), args.ssh)
    on: Any = args.on or ("engine" if args.ssh else None)
    return command.run(args, functools.partial(Predictor, on=on, transport=transport))


def _transport(folder: BuildFolder, host: str | None) -> "Transport | None":
    """The config says where to go. A manifest may be anyone's, so no host or program is taken from it."""
    declared = folder.setting("engine", "declared") or {}
    if not host and not any(declared.get(way) for way in _WAYS) and folder.manifest["status"] != "kit":
        return None
    from pydantic import ValidationError

    from targets.settings.build import Transport

    keys = _configured(folder)
    if host:
        try:
            return Transport.model_validate((keys if keys.get("ssh") else {}) | {"ssh": host})
        except ValidationError as error:
            raise EngineryError(f"--ssh: '{host}' is no host.", "Name it as you would to `ssh`.") from error
    if not keys and declared.get("ssh") not in (None, WITHHELD):
        note = f"The build's config is not at hand, so its host is used only with --ssh {declared['ssh']}."
        print(note, file=sys.stderr)
    return Transport.model_construct(**keys) if any(keys.get(way) for way in _WAYS) else None


def _configured(folder: BuildFolder) -> dict[str, Any]:
    """How the build's target is reached, by the config that out/ has on record for it."""
    from pipelines.config.document import read_document
    from pipelines.config.load import validate
    from targets.settings.build import Transport

    path = folder.path.resolve()
    out = OutFolder(path.parent.parent, None)
    if not (config := out.configs.get(f"{path.parent.name}/{path.name}")):
        return {}
    try:
        target = validate(read_document(Path(os.path.normpath(Path(out.path, config))))).targets.get(
            folder.manifest["target"]
        )
    except (EngineryError, OSError):
        return {}
    return dict(Transport.of(target)) if target else {}
