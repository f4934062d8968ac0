"""This module finds and hashes the user's files that a step reads."""

import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.errors import EngineryError, suggest
from converters.frontends.sources import source_files
from pipelines.plan.steps import Input
from pipelines.store.hashing import digest_of
from pipelines.store.memo import Memo, settled_by, stamp

if TYPE_CHECKING:
    from converters.data.entry import Part


class Inputs:
    """This hashes each file and folder once a run, however many steps read it."""

    def __init__(self, memo: Memo, code: str) -> None:
        """`code` is a hash of Enginery's own, since another version may find other files."""
        self._memo, self._code = memo, code
        self._found: dict[tuple[str, str | None], Input] = {}

    def source(self, source: dict[str, Any], named: list[str]) -> Input:
        """A model's own files, and those that they lead to: external weights and shards."""
        files = self._source_files(source, named)
        for path in named:
            # A TensorFlow checkpoint is named by its files' common prefix.
            if not os.path.exists(path) and not any(file.startswith(f"{path}.") for file in files):
                raise _missing(path)
        return self._hashed(files, named)

    def named(self, setting: str, path: str, part: "Part | None" = None) -> Input:
        """`part` is that of a data set, where the setting's name does not say it."""
        is_set = setting.rpartition(".")[2] == "data"
        part = (part or ("val" if setting.startswith("validation.") else "train")) if is_set else None
        if (key := (path, part)) not in self._found:
            if not os.path.exists(path):
                raise _missing(path)
            self._found[key] = self._hashed(self._data_files(path, part) if part else _files_of(path), [path])
        return self._found[key]

    def _data_files(self, path: str, part: "Part") -> list[str]:
        """A data set is listed again only if something that the listing looked at has changed."""
        name = f"data:{part}:{path}"
        if known := self._memo.get(name, self._code):
            files, looked_at, stamps = json.loads(known)
            # A link may break with no change to its folder.
            if stamps == digest_of(list(map(stamp, looked_at))) and all(map(os.path.exists, files)):
                return list(files)
        from converters.data.listing import listing

        started, found = time.time_ns(), listing(Path(path), part)
        files, looked_at = list(map(str, found.files)), [*map(str, found.read), *found.looked_at]
        stamps = digest_of(list(map(stamp, looked_at)))
        if found.form != "plain" and all(settled_by(each, started) for each in looked_at):
            self._memo.put(name, self._code, json.dumps([files, looked_at, stamps]))
        return files

    def _source_files(self, source: dict[str, Any], named: list[str]) -> list[str]:
        """The search reads the files, so it is repeated only when they or their folders have changed."""
        name = f"source:{digest_of(source)}"
        known = self._memo.get(name, "files")
        files = known.split("\0") if known else []
        if not files or self._memo.get(f"{name}:stamps", _stamps(files, named)) is None:
            files = list(map(str, source_files(source)))
            if all(file.isprintable() for file in files):
                self._memo.put(name, "files", "\0".join(files))
                self._memo.put(f"{name}:stamps", _stamps(files, named), "")
        return files

    def _hashed(self, paths: list[str], named: list[str]) -> Input:
        roots = _roots(named)
        files: dict[str, str] = {}
        for path in paths:
            name = _name(path, roots)
            files[f"{name}#{len(files)}" if name in files else name] = self._memo.digest(path)
        return Input(digest_of(files), files, paths, sum(map(os.path.getsize, paths)))


def _missing(path: str) -> EngineryError:
    folder, name = os.path.split(path)
    beside = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    hint = f" {suggest(name, beside, most=5).replace('valid names', 'names there')}" if beside else ""
    cause = f"{os.path.normpath(path)} does not exist."
    return EngineryError(cause, f"Paths are relative to the config.{hint}")


def is_data(setting: str) -> bool:
    """Whether the setting names samples, or their labels."""
    return setting.rpartition(".")[2] in ("data", "masks")


def roles(paths: dict[str, str]) -> dict[str, str]:
    """Which of an input's files each setting names. Two models may have the same files in other roles."""
    roots = _roots(list(paths.values()))
    return {setting: _name(path, roots) for setting, path in paths.items()}


def _roots(named: list[str]) -> list[str]:
    return [os.path.join(path if os.path.isdir(path) else os.path.dirname(path), "") for path in named]


def _name(path: str, roots: list[str]) -> str:
    """What a file is called on every machine: its place below the first named folder that holds it."""
    inside = (path[len(root) :] for root in roots if f"{path}/".startswith(root))
    return next(inside, os.path.basename(path))


def _stamps(files: list[str], named: list[str]) -> str:
    folders = {os.path.dirname(path) for path in (*files, *named)}
    for path in filter(os.path.isdir, named):
        folders.update(parent for parent, _, _ in os.walk(path))
    return digest_of([stamp(path) for path in (*files, *sorted(folders))])


def _files_of(path: str) -> list[str]:
    if os.path.isdir(path):
        return sorted(str(file) for file in Path(path).rglob("*") if file.is_file())
    return [path]
