"""This module hashes Enginery's own code, so that an upgrade redoes only the stages that it changed."""

import ast
import functools
import importlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipelines.stages import STAGES
from pipelines.stages.stage import StageTask
from pipelines.store.hashing import digest_of, digest_of_file
from pipelines.store.memo import Memo, stamp

ROOT = Path(__file__).parent.parent.parent
_PACKAGES = ("converters", "targets", "pipelines")
# Every result passes through these. What they import serves the scheduler, or one kind of step.
_AROUND_EVERY_STAGE = {
    f"pipelines/{name}.py"
    for name in ("stages/stage", "execution/job", "execution/child", "execution/execute")
}
_IMPORT = re.compile(r"from [\w.]+ import (?:\([^)]*\)|[^;\n]*)|import [^;\n]*")
_NAMED_MODULE = re.compile(r'"((?:converters|targets)(?:\.\w+)+)[:"]')
_NAMED_FILE = re.compile(r'"(\w+\.py)"')


def code_digests(memo: Memo) -> dict[str, str]:
    """One for each kind of step, and under `config` one for all that goes into compiling a config."""
    files = sorted(file for package in _PACKAGES for file in _files_in(f"{ROOT}/{package}"))
    return memo.remember(f"code:{ROOT}", digest_of(list(map(stamp, files))), lambda: _compute(files))


def _files_in(folder: str) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name in ("__pycache__", "example") or entry.name.startswith("."):
            continue
        yield from _files_in(entry.path) if entry.is_dir() else (entry.path,)


def _compute(files: list[str]) -> dict[str, str]:
    digests = {file.removeprefix(f"{ROOT}/"): digest_of_file(file) for file in files}
    sources = _Sources(digests)
    code = {"config": digest_of(digests)}
    for kind, stage in STAGES.items():
        own = stage.__module__.replace(".", "/") + ".py"
        reached = sources.reached_from(_modules_of(stage)) | _AROUND_EVERY_STAGE | {own}
        code[kind] = digest_of({file: digests[file] for file in reached})
    return code


def _modules_of(stage: type[StageTask]) -> list[str]:
    """What a stage's file imports from the packages that do the work."""
    source = (ROOT / f"{stage.__module__.replace('.', '/')}.py").read_text(encoding="utf-8")
    names = _imported(source, "pipelines/stages")
    return [name for name in names if name.startswith(("converters", "targets"))]


def import_modules_of(stage: type[StageTask]) -> None:
    for name in _modules_of(stage):
        if (ROOT / f"{name.replace('.', '/')}.py").exists():
            importlib.import_module(name)


class _Sources:
    def __init__(self, files: Iterable[str]) -> None:
        self._files = set(files)
        self._uses = functools.cache(lambda file: set(self._find_uses(file)))
        self._data = functools.cache(self._find_data)

    def reached_from(self, modules: Iterable[str]) -> set[str]:
        reached, todo = set(), self._files_of(modules)
        while todo:
            reached.add(file := todo.pop())
            todo |= self._uses(file) - reached
        return reached

    def _files_of(self, modules: Iterable[str]) -> set[str]:
        stems = (module.replace(".", "/") for module in modules)
        return {file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py")} & self._files

    def _find_uses(self, file: str) -> Iterator[str]:
        """A module's package, the modules that it imports or names in a string, and the data beside it."""
        if not file.endswith(".py"):
            return
        folder, source = file.rpartition("/")[0], (ROOT / file).read_text(encoding="utf-8")
        packages = (folder, folder.rpartition("/")[0])
        yield from self._files_of([*packages, *_imported(source, folder), *_NAMED_MODULE.findall(source)])
        yield from {f"{folder}/{name}" for name in _NAMED_FILE.findall(source)} & self._files
        yield from self._data(folder)

    def _find_data(self, folder: str) -> list[str]:
        """What is below a package and is no module. A kit copies its script whole."""
        copied = (f"{folder}/",) if folder.endswith("/script") else ()
        inside = [(file.rpartition("/")[0], file) for file in self._files if file.startswith(f"{folder}/")]
        return [file for file in self._files if file.startswith(copied)] + [
            file
            for parent, file in inside
            if (parent == folder and not file.endswith(".py")) or f"{parent}/__init__.py" not in self._files
        ]


def _imported(source: str, folder: str) -> list[str]:
    """Each name that may be a module. Parsing whole files would add half a second to a first run."""
    names: list[str] = []
    for node in map(_statement, _IMPORT.findall(source)):
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = folder.split("/")[: folder.count("/") + 2 - node.level] if node.level else []
            base = ".".join(filter(None, [*package, node.module]))
            names += (base, *(f"{base}.{alias.name}" for alias in node.names))
    return names


@functools.cache
def _statement(text: str) -> ast.stmt | None:
    try:
        return ast.parse(text).body[0]
    except SyntaxError:
        return None  # prose that has the word in it
