"""This module joins what an export's processes read into one depfile, whose names hold on any machine."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from converters.depfile.callers import INSTALLED, counts_as_library_file
from converters.depfile.native import may_read, may_write
from converters.depfile.state import IN_CWD, ON_PATH, Recording, find_on_path, state_of

_NEVER = re.compile(
    r"/(proc|sys)(/|$)|/dev(?!/shm/)(/|$)|.*/lib(64)?/python[\d.]+(/(?!\w+-packages/.)|\.zip|$)"
)
# What the loader, the C library and programs such as git open for themselves.
_SYSTEM = re.compile(
    r"/(etc|lib\w*|s?bin|var/cache|usr/(local/)?(lib\w*|s?bin|cuda[^/]*)|usr/share/(locale|zoneinfo|fonts))/"
)
_NOT_DATA = re.compile(r"(\.so(\.[\d.]+)?|/pyvenv\.cfg|\._pth|/pybuilddir\.txt|/\.gitconfig|/openssl\.cnf)$")
_BYTECODE = re.compile(r"__pycache__/([^./]+)\.[^/]+\.pyc$")
_ABSOLUTE = re.compile(r"(?<![\w.})\]/])/[\w.@+-][^\s\"',;:{}\\]*")
_SEARCHED_BYTES = 1 << 20


class Depfile:
    """Its `entries` name each dependency, as in `file sizes.yaml`, with its state when it was read."""

    def __init__(self, home: str, args: Mapping[str, Any]) -> None:
        """`home` is the folder of the user's code, and `args` are those of its factory."""
        self.entries: dict[str, str | None] = {}
        self._home, self._args = home, args
        self._native: dict[tuple[str, str], str | None] = {}
        self._written: set[str] = set()

    def native_open(self, folder: str, path: str, flags: int) -> None:
        path = _BYTECODE.sub(r"\1.py", path)
        whole = os.path.join(folder, path)
        if may_write(flags):
            self._written.add(os.path.normpath(whole))
        is_own = counts_as_library_file(whole) if INSTALLED.match(whole) else not _SYSTEM.match(whole)
        if may_read(flags) and is_own and not (_NEVER.match(whole) or _NOT_DATA.search(whole)):
            self._native.setdefault((folder, path), state_of("file", whole))

    def add(self, noted: Recording) -> None:
        """Takes in what a process's `Recorder` noted, and the native opens of that process."""
        self._written.update(noted.written)
        reads = [(kind, path, state) for (kind, path), state in noted.reads.items()]
        judged = {_BYTECODE.sub(r"\1.py", path) for path in noted.opened}
        for (folder, path), state in self._native.items():
            whole = os.path.join(folder, path)
            if os.path.normpath(whole) not in judged:
                reads.append(("file", whole if noted.left_cwd or folder != os.getcwd() else path, state))
        self._native.clear()
        typed = self._typed_paths(noted.variables, [path for kind, path, _ in reads if kind == "file"])
        touched = {str(place) for path in self._written for place in (path, Path(path).parent)}
        for kind, path, state in reads:
            whole = os.path.abspath(path)
            # After the export's own doing, such as a download, what counts is what it left behind.
            is_own = (os.path.dirname(whole) if kind == "listing" else whole) in touched
            left = state_of(kind, path) if is_own else None
            for name in (f"{kind} {name}" for name in self._names(kind, path, noted, typed)):
                if not is_own:
                    self.entries.setdefault(name, state)
                elif left is not None and not path.endswith(".lock"):
                    self.entries[name] = left
        self.entries |= dict.fromkeys(f"variable {name}" for name in noted.variables)
        self.entries |= dict.fromkeys(f"library {name}" for name in _libraries(noted.installed))

    def _typed_paths(self, variables: list[str], files: list[str]) -> tuple[str, ...]:
        """The absolute paths that are spelt out somewhere. They stay behind when the project moves."""
        texts = [json.dumps(self._args, ensure_ascii=False)]
        texts += [os.environ.get(name, "") for name in variables]
        texts += map(_own_text, files)
        found = {os.path.normpath(path) for text in texts for path in _ABSOLUTE.findall(text)}
        # The last part of a longer one may be only the start of a name, as in f"/data/run{number}".
        return tuple(path if path.count("/") > 1 else f"{path}/" for path in found)

    def _names(self, kind: str, path: str, noted: Recording, typed: tuple[str, ...]) -> list[str]:
        if path.startswith(ON_PATH):
            return [path]
        if not os.path.isabs(path):
            return [IN_CWD + path]
        if ".." in Path(path).parts:
            path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        path, home = os.path.normpath(path), os.path.realpath(self._home)
        if path.startswith(f"{Path(__file__).parents[1]}/"):  # our own code is in the key already
            return []
        if inside := _on_path(path, noted):
            return [ON_PATH + inside]
        scratch = os.path.join(tempfile.gettempdir(), "enginery-")
        is_above = any(Path(folder).is_relative_to(path) for folder in (home, self._home))
        is_scratch = path.startswith(scratch) and not home.startswith(scratch)
        if _NEVER.match(path) or is_scratch or is_above:
            return []
        start = self._home if Path(path).is_relative_to(self._home) else home
        relative, shared = os.path.relpath(path, start), os.path.commonpath([path, start])
        if f"{path}/".startswith(typed):
            return [path, relative] if shared == start else [path]
        user = os.path.expanduser("~")
        if path.startswith(f"{user}/.") and not shared.startswith(f"{user}/"):
            return [f"~{path[len(user) :]}"]
        return [path if shared == "/" else relative if not relative.startswith("~") else f"./{relative}"]


def _own_text(file: str) -> str:
    """What a small text file of the user's holds."""
    if "/__editable__" in file or not (INSTALLED.match(file) or _NEVER.match(file)):
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(file) and os.path.getsize(file) < _SEARCHED_BYTES:
                data = Path(file).read_bytes()
                return "" if b"\0" in data else os.fsdecode(data)
    return ""


def _on_path(path: str, noted: Recording) -> str | None:
    """The file's name on the interpreter's own search path, if that is how it was found."""
    if installed := INSTALLED.match(path):
        names = [path[installed.end() :]]
    else:
        found = (entry for top, entry in noted.on_path.items() if path.startswith(f"{entry}/{top}"))
        names = [] if _NEVER.match(path) else [os.path.relpath(path, entry) for entry in found]
    return next((name for name in names if name and find_on_path(name, noted.search_path) == path), None)


def _libraries(files: list[str]) -> Iterator[str]:
    """The distributions that these modules belong to."""
    folders: dict[str, set[str]] = {}
    for file in files:
        if match := INSTALLED.match(file):
            folders.setdefault(match[0], set()).add(file[match.end() :])
    for folder, modules in folders.items():
        tops = {module.partition("/")[0].partition(".")[0] for module in modules}
        for distribution in distributions(path=[folder.rstrip("/")]):
            # `Distribution.files` would take seconds over a framework's tens of thousands.
            if record := distribution.read_text("RECORD"):
                is_used = not modules.isdisjoint(line.partition(",")[0] for line in record.split("\n"))
            else:
                is_used = not tops.isdisjoint((distribution.read_text("top_level.txt") or "").split())
            if is_used and distribution.name:
                yield re.sub(r"[-_.]+", "-", distribution.name).lower()
