"""This module notes what an exporter's code imports, opens, lists and asks for. It keeps to Python 3.7."""

from __future__ import annotations

import functools
import importlib.machinery
import os
import pathlib
import sys
import threading
from types import FrameType
from typing import Any, Callable

from converters.depfile import callers
from converters.depfile.callers import asker_of, owner_of
from converters.depfile.native import may_read, may_write
from converters.depfile.state import ON_PATH, Recording, state_of

_CHANGES = ("os.mkdir", "os.remove", "os.rmdir", "os.rename", "os.symlink", "os.link")


class Recorder:
    """A recorder, once started, stays for the life of the process."""

    def __init__(self) -> None:
        self._reads: dict[tuple[str, str], str | None] = {}
        self._written: set[str] = set()
        self._opened: set[str] = set()
        self._variables: set[str] = set()
        self._search_path = list(sys.path)
        self._on_path: dict[str, str] = {}
        self._at_start = set(sys.modules)
        self._left_cwd = False
        self._busy = threading.local()

    def start(self, sees_native_opens: bool) -> None:
        self._watch(os, "chdir", self._on_chdir)
        self._watch(os, "readlink", lambda frame, path: self._on_use("link", frame, path))
        for name in ("stat", "lstat", "access"):
            self._watch(os, name, self._on_stat)
        self._watch(type(os.environ), "__getitem__", self._on_variable)
        self._compile_from_source()
        sys.meta_path.insert(0, self)
        if hasattr(sys, "addaudithook"):
            sys.addaudithook(self._audit)
        else:
            for name in ("listdir", "scandir"):
                self._watch(os, name, self._on_listing)
        if not sees_native_opens:
            sys.setprofile(self._on_call)

    def finish(self) -> Recording:
        sys.setprofile(None)
        self._busy.now = True
        installed = []
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if isinstance(module, type(sys)) else None
            if not isinstance(file, str) or not os.path.isabs(file) or name in self._at_start:
                continue
            if owner_of(file) == "library":
                installed.append(file)
            elif owner_of(file) == "user":
                self._note_code(file)
        # Copies, since the user's threads may go on reading.
        return Recording(
            reads=dict(self._reads),
            written=set(self._written),
            opened=set(self._opened),
            variables=sorted(self._variables),
            installed=installed,
            on_path=dict(self._on_path),
            search_path=[os.path.abspath(entry) for entry in self._search_path],
            left_cwd=self._left_cwd,
        )

    def _guarded(self, handler: Callable[..., None], *arguments: Any) -> None:
        """A handler's own look at the disk is not noted."""
        if not getattr(self._busy, "now", False):
            self._busy.now = True
            try:
                handler(*arguments)
            finally:
                self._busy.now = False

    def _watch(self, owner: Any, name: str, handler: Callable[..., None]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            given = arguments[:2] if owner is not os else arguments[:1] or [keywords.get("path", ".")]
            if keywords.get("dir_fd") is None:
                self._guarded(handler, sys._getframe(1), *given)
            return original(*arguments, **keywords)

        setattr(owner, name, watched)
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if original in able:
                able.add(watched)
        accessor = getattr(pathlib, "_normal_accessor", None)  # up to Python 3.10, pathlib keeps its own
        if owner is os and hasattr(accessor, name):
            setattr(accessor, name, watched)

    def _note(self, kind: str, given: Any) -> None:
        path = os.fsdecode(given)
        if not os.path.isabs(path) and self._left_cwd:
            path = os.path.join(os.getcwd(), path)
        if (kind, path) not in self._reads:
            self._reads[kind, path] = state_of(kind, path)

    def _note_code(self, file: str) -> None:
        self._note("file", os.path.abspath(file))

    def _on_use(self, kind: str, frame: FrameType | None, path: Any) -> None:
        if isinstance(path, (str, bytes, os.PathLike)) and asker_of(frame)[0] == "user":
            self._note(kind, path)

    def _on_chdir(self, frame: FrameType, path: Any) -> None:
        self._left_cwd = True

    def _on_stat(self, frame: FrameType, path: Any) -> None:
        """Code that asks for a size or a date, to take the latest checkpoint, depends on the content."""
        if not callers.is_search_for_code(frame):
            is_file = isinstance(path, (str, os.PathLike)) and os.path.isfile(path)
            kind = "file" if is_file and not callers.asks_only_whether_it_exists(frame) else "path"
            self._on_use(kind, frame, path)

    def _on_listing(self, frame: FrameType | None, path: Any) -> None:
        if not isinstance(path, int) and not callers.is_search_for_code(frame):
            pattern = os.path.join(os.fsdecode(path or "."), callers.glob_pattern(frame))
            self._on_use("listing", frame, pattern)

    def _on_variable(self, frame: FrameType, environment: Any, name: Any) -> None:
        if isinstance(name, (str, bytes)) and callers.variable_counts(frame, os.fsdecode(name)):
            self._variables.add(os.fsdecode(name))

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open" or event in _CHANGES:
            self._guarded(self._on_event, sys._getframe().f_back, event, details)
        elif event in ("os.listdir", "os.scandir"):
            self._guarded(self._on_listing, sys._getframe().f_back, details[0])

    def _on_event(self, frame: FrameType | None, event: str, details: tuple[Any, ...]) -> None:
        named = details[:1] if event == "open" else details[:2]
        for path in (os.fsdecode(each) for each in named if isinstance(each, (str, bytes, os.PathLike))):
            if event != "open" or may_write(details[2]):
                self._written.add(os.path.abspath(path))
            if event == "open" and may_read(details[2]):
                self._opened.add(os.path.abspath(path))
                if "__pycache__" not in path and callers.open_counts(frame, path):
                    self._note("file", path)

    def _on_call(self, frame: FrameType, event: str, result: Any) -> None:
        """Where native opens are hidden, a file is read if the user's code holds or passes its name."""
        near = (each.f_code.co_filename for each in (frame, frame.f_back) if each)
        if event in ("call", "return") and "user" in map(owner_of, near):
            self._guarded(self._note_named, (*frame.f_locals.values(), *frame.f_code.co_consts, result))

    def _note_named(self, values: tuple[Any, ...]) -> None:
        for value in values:
            if issubclass(type(value), (str, pathlib.PurePath)) and state_of("file", value):
                self._note("file", value)

    def _compile_from_source(self) -> None:
        """Python trusts a .pyc whose source has the same size and the same date to the second."""
        loader: Any = importlib.machinery.SourceFileLoader
        cached = loader.get_code

        def get_code(own: Any, name: str) -> Any:
            self._guarded(self._on_code, sys._getframe(1), own.path)
            if owner_of(own.path) == "user":
                return own.source_to_code(own.get_data(own.path), own.path)
            return cached(own, name)

        loader.get_code = get_code

    def _on_code(self, frame: FrameType, file: str) -> None:
        is_library = owner_of(file) == "library" and callers.counts_as_library_file(file)
        if owner_of(file) == "user" or (is_library and asker_of(frame)[0] != "exporter"):
            self._note_code(file)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As the first finder on `sys.meta_path`, it hears of each import, and finds nothing itself."""
        self._guarded(self._on_import, sys._getframe(1), name, path)

    def _on_import(self, frame: FrameType, name: str, package: Any) -> None:
        """Notes where the module is not: one that appears there would be imported in its place."""
        if asker_of(frame)[0] == "exporter" or name in sys.builtin_module_names:
            return
        for entry in sys.path if package is None else package:
            stem = os.path.abspath(os.path.join(entry, name.rpartition(".")[2]))
            found = state_of("module", stem) == "module"
            if package is None and any(entry is given for given in self._search_path):
                if state_of("module", stem):
                    self._on_path[name] = os.path.dirname(stem)
            elif not found and owner_of(stem) == "user":
                self._note("module", stem)
            if found:
                return
        if package is None:
            self._reads.setdefault(("module", ON_PATH + name), None)
            self._note_editable_finders(name)

    def _note_editable_finders(self, name: str) -> None:
        """An editable install may map a package to its folder in a module of its own."""
        for module in [module for key, module in list(sys.modules.items()) if key.startswith("__editable__")]:
            if name in getattr(module, "MAPPING", ()):
                self._note_code(module.__file__ or "")
