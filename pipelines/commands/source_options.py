"""These are the options with which `init` and `build` take a model and no config."""

import argparse
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from converters.errors import EngineryError, suggest
from converters.families.names import is_published
from converters.frontends.choices import Choices
from converters.precision.formats.table import PRECISIONS
from pipelines.request import as_names

SOURCE = "a model's file or folder, or timm:NAME, hf:REPO, hf:REPO@REVISION or torchvision:NAME"
TARGET = "rtx (the default), BOARD, BOARD:RELEASE or tensorrt:VERSION, with commas between"
PRECISION = f"any of {', '.join(PRECISIONS)}, with commas between (default: fp16)"

OPTIONS = {
    "data": ("D", "a data set or a folder of pictures: its training part calibrates, and the rest judges"),
    "weights": ("F", "your own weights for that architecture"),
    "python": ("P", "the interpreter that has the model's library (default: this one)"),
    "batch": ("N", "the batch size, or MIN,MAX or MIN,OPT,MAX (default: 1)"),
    "size": ("S", "the picture's side, or HEIGHT,WIDTH (default: the model's own)"),
    "task": ("T", "the task, if the model does not state it; `raw` keeps the model's own outputs"),
    "bundle": ("B", "the servers to write a configuration for: deepstream, triton or ultralytics"),
    "ssh": ("HOST", "the board to build on, such as me@orin"),
}


def add_source_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options that go with SOURCE")
    for name, (metavar, text) in OPTIONS.items():
        action = "append" if name == "bundle" else "store"
        group.add_argument(f"--{name}", action=action, metavar=metavar, help=text)


def source_of(typed: str) -> Path | str:
    """A published model's name, or else a path."""
    if is_published(typed) and not os.path.exists(typed):
        return typed
    if typed.lower().endswith((".yaml", ".yml")):
        fix = f"To build a config, run `enginery build --config {typed}`. A data set goes in --data."
        raise EngineryError(f"'{typed}' is a YAML file, not a model.", fix)
    path = _absolute(typed)
    if not path.exists() and not any(path.parent.glob(f"{path.name}.*")):  # a TensorFlow checkpoint's prefix
        raise EngineryError(f"{typed} does not exist.", f"SOURCE is {SOURCE}.")
    return path


def choices_of(args: argparse.Namespace) -> Choices:
    precisions = tuple(dict.fromkeys(name.lower() for name in as_names(args.precision))) or Choices.precisions
    for name in precisions:
        if name not in PRECISIONS:
            raise EngineryError(f"--precision '{name}' is not allowed.", suggest(name, PRECISIONS))
    python = args.python
    return Choices(
        targets=_targets(as_names(args.target) or ("rtx",), as_names(args.bundle), args.ssh),
        precisions=precisions,
        data=_existing(args.data, "--data"),
        weights=_existing(args.weights, "--weights"),
        python=str(_absolute(python)) if python and "/" in python else python,
        batch=_batch(args.batch),
        size=_size(args.size),
        task=args.task and args.task.lower(),
    )


def _absolute(typed: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(typed)))


def _existing(typed: str | None, option: str) -> Path | None:
    if typed is not None and not (typed and _absolute(typed).exists()):
        raise EngineryError(f"{option} '{typed}' does not exist.", "Give its path from the current folder.")
    return _absolute(typed) if typed else None


def _numbers(typed: str, separators: str, most: int, option: str, example: str) -> list[int]:
    parts = re.split(separators, typed.strip().lower())
    if len(parts) > most or not all(re.fullmatch(r"\s*0*[1-9][0-9]{0,8}\s*", part) for part in parts):
        raise EngineryError(f"{option} cannot be '{typed}'.", f"Write it as {example}.")
    return list(map(int, parts))


def _batch(typed: str | None) -> int | dict[str, int] | None:
    if typed is None:
        return None
    sizes = _numbers(typed, r"\.\.|[,:-]", 3, "--batch", "8, or as a range: 1,8 or 1,4,8")
    if sizes != sorted(sizes):
        raise EngineryError(f"--batch '{typed}' does not rise.", "Give the smallest size first.")
    keys = ("min", "max") if len(sizes) == 2 else ("min", "opt", "max")
    return sizes[0] if len(sizes) == 1 else dict(zip(keys, sizes, strict=True))


def _size(typed: str | None) -> tuple[int, int] | None:
    if typed is None:
        return None
    sides = _numbers(typed, "[,x×]", 2, "--size", "640, or as height and width: 384,640")
    return sides[0], sides[-1]


def _targets(typed: tuple[str, ...], bundles: tuple[str, ...], ssh: str | None) -> dict[str, dict[str, Any]]:
    """A target is named after its board. Servers and the ssh host pass over `rtx`, unless it is alone."""
    parsed = [_target(text) for text in dict.fromkeys(text.lower() for text in typed)]
    boards = Counter(keys.get("board") for _, keys in parsed)
    targets = {
        f"{name}-{keys['release']}" if "release" in keys and boards[name] > 1 else name: keys
        for name, keys in parsed
    }
    served = [keys for name, keys in targets.items() if name != "rtx"] or list(targets.values())
    if ssh and len(served) > 1:
        fix = "Build for one at a time, or give each target its `ssh` in a config."
        raise EngineryError(f"--ssh names one machine, but there are {len(served)} targets.", fix)
    for keys in served:
        keys |= {key: value for key, value in (("ssh", ssh), ("bundles", list(bundles))) if value}
    if "ultralytics" in bundles and (others := [name for name in bundles if name != "ultralytics"]):
        for name, keys in [(name, keys) for name, keys in targets.items() if "bundles" in keys]:
            targets[f"{name}-ultralytics"] = keys | {"bundles": ["ultralytics"]}  # its engine has no head
            keys["bundles"] = others
    return targets


def _target(typed: str) -> tuple[str, dict[str, Any]]:
    first, colon, second = (re.sub(r"\s+", "-", part.strip()) for part in typed.partition(":"))
    if (
        not first
        or (colon and not second)
        or (first == "tensorrt") > bool(second)
        or (first == "rtx" and second)
    ):
        raise EngineryError(f"--target cannot be '{typed}'.", f"It takes {TARGET}.")
    if "rtx" in (first, second) and first in ("rtx", "tensorrt"):
        return "rtx", {"tensorrt": "rtx"}
    if first == "tensorrt":
        return f"tensorrt-{second}", {"tensorrt": second}
    return first, {"board": first} | ({"release": second} if second else {})
