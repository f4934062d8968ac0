"""This module gives the state of one dependency. Exporters use it too, so it keeps to Python 3.7."""

from __future__ import annotations

import fnmatch
import os
from typing import NamedTuple

ON_PATH, IN_CWD = "<sys.path>/", "<cwd>/"
"""Prefixes of names that are found through the interpreter's search path, and from the working folder."""


class Recording(NamedTuple):
    """This is what the `Recorder` of one process noted."""

    reads: dict[tuple[str, str], str | None]
    """The state of each dependency, by its kind and its path."""
    written: set[str]
    opened: set[str]
    """The files that Python opened, whether they count or not."""
    variables: list[str]
    installed: list[str]
    """The files of the libraries' modules that were imported."""
    on_path: dict[str, str]
    """The entry of the search path in which each top-level module was found."""
    search_path: list[str]
    left_cwd: bool


def state_of(kind: str, path: str) -> str | None:
    """None for what is not there. A file's state is a stamp that any write changes."""
    try:
        if kind == "file":
            status = os.stat(path)
            stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"
            return stamp if os.path.isfile(path) else None
        if kind == "listing":
            folder, pattern = os.path.split(path)
            return "/".join(sorted(set(fnmatch.filter(os.listdir(folder), pattern)) - {"__pycache__"}))
        if kind == "link":
            return os.readlink(path)
    except (OSError, ValueError):
        return None
    if kind == "module" and is_module(path):
        return "module"
    return "folder" if os.path.isdir(path) else "file" if kind == "path" and os.path.exists(path) else None


def is_module(stem: str) -> bool:
    return os.path.exists(f"{stem}.py") or os.path.exists(f"{stem}/__init__.py")


def find_on_path(inside: str, search_path: list[str]) -> str:
    """Where an import would find this file. Only a namespace package is spread over several entries."""
    top = inside.partition("/")[0]
    top = top[:-3] if top.endswith(".py") else top
    regular = next((entry for entry in search_path if is_module(f"{entry}/{top}")), None)
    paths = [f"{entry}/{inside}" for entry in ([regular] if regular else search_path)]
    return next(filter(os.path.lexists, paths), "".join(paths[:1]))
