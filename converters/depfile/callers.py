"""This module tells from the stack on whose behalf something is read, and why. It keeps to Python 3.7."""

from __future__ import annotations

import functools
import os
import re
import threading
from types import FrameType
from typing import Iterator

_STANDARD, _OURS = os.path.dirname(os.__file__) + "/", os.path.dirname(os.path.dirname(__file__)) + "/"
_CALLS_FACTORY = f"{_OURS}pytorch/factory.py"
INSTALLED = re.compile(r".*/(?:site|dist)-packages/(?:[^/]+\.egg/)?")
# Python's own searches for code. The import itself is noted, and not each folder that it looked through.
_SEARCHES = re.compile(
    r"<frozen (importlib|zipimport)|.*/(importlib/metadata|importlib_metadata|linecache|inspect\.py)"
)
_EXISTENCE = re.compile(r"l?exists|is_?(file|dir|link|symlink)|_?(join)?realpath|resolve|_iterdir|walk")
# Libraries ask these about the machine and the terminal, and not about the model.
_OF_THE_MACHINE = re.compile(
    r"(?i)_|HOME|PATH|USER(NAME)?|LOGNAME|TE?MP(DIR)?|(OLD)?PWD|SHELL|SHLVL|HOSTNAME|CI|DISPLAY"
    r"|.*(TELEMETRY|_CONFIG_DIR|_TIMEOUT|VERBOSITY)|DO_NOT_TRACK|HF_HUB_(DIS|EN)ABLE_.*"
    r"|LANG.*|.*TERM|COLUMNS|LINES|.*COLOR.*|VIRTUAL_ENV|PYTHON.*|(GITHUB|JUPYTER|VSCODE|AWS)_.*"
    r"|.*(PROXY|TOKEN|SECRET|_CA_BUNDLE|_THREADS|_OFFLINE|_ENDPOINT).*|(LC|SS[LH]|CUDA|LD|PYTEST|CONDA|XDG)_.*"
)
# Their versions stand for their thousands of files.
_FRAMEWORKS = re.compile(
    r"(torch|tensorflow|keras|tf_keras|numpy|scipy|sympy|mpmath|onnx\w*)/|[^/]+-info/|.*__pycache__"
)
_SETTINGS_OF_THE_MACHINE = re.compile(r"/(etc|usr|lib\w*|var|run)/|.*/\.")
_GETTERS = ("get", "getenv", "__contains__", "setdefault", "pop", "expandvars")


@functools.lru_cache(maxsize=None)
def owner_of(file: str) -> str:
    if file.startswith(_OURS):
        return "ours"
    if INSTALLED.match(file):
        return "library"
    return "python" if file.startswith((_STANDARD, "<")) else "user"


def counts_as_library_file(path: str) -> bool:
    """A library may be patched, or installed again under the same version."""
    return bool(INSTALLED.match(path)) and not _FRAMEWORKS.match(INSTALLED.sub("", path))


def open_counts(frame: FrameType | None, path: str) -> bool:
    asker = asker_of(frame)[0]
    if asker != "import":
        return asker == "user"
    return counts_as_library_file(path) or not (INSTALLED.match(path) or _SETTINGS_OF_THE_MACHINE.match(path))


def asker_of(frame: FrameType | None) -> tuple[str, str]:
    """Who wants this, and the library that asks on their behalf.

    That is the `user`'s code, the `import` of a library that it uses, or else the `exporter`.
    """
    library, importing = "", False
    while frame:
        file = frame.f_code.co_filename
        owner = owner_of(file)
        if owner == "user" or file == _CALLS_FACTORY:
            return "import" if importing else "user", library
        if owner == "library":
            library = library or INSTALLED.sub("", file).partition("/")[0]
            importing = importing or frame.f_code.co_name == "<module>"
        frame = frame.f_back
    is_pool = threading.current_thread() is not threading.main_thread() and not importing
    return "user" if is_pool else "exporter", library


def glob_pattern(frame: FrameType | None) -> str:
    """Only a file that matches changes a glob's result."""
    while frame and owner_of(frame.f_code.co_filename) == "python":
        pattern = frame.f_locals.get("pattern") if frame.f_code.co_name in ("_glob1", "glob") else None
        if isinstance(pattern, str):
            return "*" if "/" in pattern else pattern
        frame = frame.f_back
    return "*"


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def is_search_for_code(frame: FrameType | None) -> bool:
    while frame:
        file = frame.f_code.co_filename
        if _searches(file) or owner_of(file) != "python":
            return _searches(file)
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=None)
def _searches(file: str) -> bool:
    return bool(_SEARCHES.match(file))


def asks_only_whether_it_exists(frame: FrameType) -> bool:
    names = (each.f_code.co_name for each, _ in zip(_frames(frame), range(3)))
    return any(map(_EXISTENCE.fullmatch, names))


def variable_counts(frame: FrameType, name: str) -> bool:
    """Any that the user's code asks for by name does. Libraries ask for many that shape no model."""
    asker, library = asker_of(frame)
    caller = next(each.f_code for each in _frames(frame) if each.f_code.co_name not in _GETTERS)
    if owner_of(caller.co_filename) == "user":
        return name != "HOME"  # a file below it is named by `~`
    if _OF_THE_MACHINE.fullmatch(name) or (library and caller.co_name in ("copy", "__iter__", "__or__")):
        return False
    return asker == "user" or (asker == "import" and not _FRAMEWORKS.match(f"{library}/"))
