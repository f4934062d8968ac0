"""This module records which files in out/ are Enginery's, and is the only code that changes them."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from converters.errors import EngineryError, first_few
from pipelines.store.atomic import remove_partial, write_bytes
from pipelines.store.hashing import digest_of_file
from pipelines.store.records import File
from pipelines.store.store import Store, blob_name

RECORD = ".enginery-files.json"
FORMAT = 1

Content = File | bytes


@contextlib.contextmanager
def holding(out: Path) -> Iterator[None]:
    """Two runs into one folder take turns, so that it never shows half of each."""
    out.mkdir(parents=True, exist_ok=True)
    folder = os.open(out, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(folder, fcntl.LOCK_EX)
        remove_partial(out)
        yield
    finally:
        os.close(folder)


@contextlib.contextmanager
def opened(out: Path, store: Store | None = None) -> Iterator["OutFolder"]:
    with holding(out):
        yield OutFolder(out, store)


class OutFolder:
    """This is out/ with the record of our files in it. Their names are paths below it, with slashes."""

    def __init__(self, path: Path, store: Store | None) -> None:
        self.path = os.path.abspath(path)
        self._store = store
        record = _json(f"{self.path}/{RECORD}")
        if record.get("format", FORMAT) > FORMAT:
            cause = f"{path} was written by a later Enginery."
            raise EngineryError(cause, "Upgrade Enginery, or give another --out.")
        self.files: dict[str, str] = record.get("files", {})
        """The hash of each file that we wrote. A folder of a build has a final slash and no hash."""
        self.configs: dict[str, str | None] = record.get("configs", {})
        """For each build, the path from out/ to the config that lists it, if that is known."""
        self.set_aside: list[str] = []
        """The paths to which edited copies were moved."""
        self._saved = (dict(self.files), dict(self.configs))

    def is_foreign(self, name: str) -> bool:
        """Whether something that we did not write has this name. An empty folder is nobody's."""
        path = f"{self.path}/{name}"
        if name.endswith("/"):
            taken = bool(os.listdir(path)) if os.path.isdir(path) else os.path.lexists(path[:-1])
            return taken and name not in self.files
        return os.path.isdir(path) if name in self.files else os.path.lexists(path)

    def refusal(self, names: list[str]) -> EngineryError:
        listed = first_few((f"{self.path}/{name}" for name in names), 5)
        return EngineryError(
            f"The run would write over something that Enginery did not write: {listed}.",
            "Move it, or give another --out.",
        )

    def update(self, wanted: Mapping[str, Content], outdated: Iterable[str] = ()) -> None:
        """Removes the outdated files, then writes the wanted ones in their order.

        A file is recorded before it is written and after it is removed, so a kill leaves none unrecorded.
        """
        digests = {name: _digest(content) for name, content in wanted.items()}
        missing = [name for name in wanted if not self._holds(name, digests[name])]
        if foreign := [name for name in missing if self.is_foreign(name)]:
            raise self.refusal(foreign)
        for name in (*(name for name in outdated if name not in wanted), *reversed(missing)):
            self._remove(name)
        self.files |= digests | {folder: "" for name in wanted if (folder := _folder_in_build(name))}
        self._save()
        for folder in {os.path.dirname(name) for name in missing}:
            remove_partial(f"{self.path}/{folder}")
        for name in missing:
            content, path = wanted[name], f"{self.path}/{name}"
            if isinstance(content, bytes):
                write_bytes(path, content)
            else:
                assert self._store
                self._store.copy_out(content, path)
                self._store.memo.wrote(path, content.sha256)

    def _holds(self, name: str, digest: str) -> bool:
        path = f"{self.path}/{name}"
        if self._store and "/" in name:
            return self._store.memo.has(path, digest)
        return os.path.isfile(path) and digest_of_file(path) == digest

    def _remove(self, name: str) -> None:
        """A copy that the user has edited is moved aside, since the store has no such bytes."""
        path = f"{self.path}/{name}"
        if not self.files.get(name) or ".." in name.split("/"):
            return
        if self._holds(name, self.files[name]):
            os.unlink(path)
        elif os.path.isfile(path):
            numbered = (f"{path}.edited{number if number > 1 else ''}" for number in itertools.count(1))
            self.set_aside.append(next(other for other in numbered if not os.path.lexists(other)))
            os.rename(path, self.set_aside[-1])
        del self.files[name]
        with contextlib.suppress(OSError):
            while name := os.path.dirname(name):
                os.rmdir(f"{self.path}/{name}")
                self.files.pop(f"{name}/", None)

    def _save(self) -> None:
        if (self.files, self.configs) != self._saved:
            record = {"format": FORMAT, "files": self.files, "configs": self.configs}
            write_bytes(f"{self.path}/{RECORD}", json.dumps(record).encode())
            self._saved = (dict(self.files), dict(self.configs))

    def manifest(self, build: str) -> dict[str, Any]:
        """What the build's folder says of itself; nothing, if Enginery did not write that."""
        manifest = _json(f"{self.path}/{build}/manifest.json")
        return manifest if {"enginery", "inputs", "files"} <= manifest.keys() else {}

    def recognise_reports(self) -> None:
        """For a folder with no record: one of Enginery 0.1, or a copy that left out hidden files."""
        if self.files:
            return
        if "enginery" in _json(f"{self.path}/report.json"):
            self._adopt("report.json")
        if re.search(rb'(?s)<p class="soft">\n.*Enginery \d', _bytes(f"{self.path}/report.html")):
            self._adopt("report.html")
        if self.files and re.match(rb"# .*: (passed|failed)\n\n", _bytes(f"{self.path}/summary.md")):
            self._adopt("summary.md", "junit.xml")

    def recognise_builds(self, model: str, graphs: Iterable[str]) -> None:
        """Likewise for a model's folder, by its builds' manifests."""
        prepared = False
        for path in Path(self.path, model).glob("*/manifest.json"):
            build = f"{model}/{path.parent.name}"
            if not (manifest := self.manifest(build)):
                continue
            engine = _json(f"{self.path}/{build}/measurements.json").get("engine_sha256") or "unknown"
            for name, digest in manifest["files"].items():
                self.files[f"{build}/{name}"] = digest or engine
                if folder := _folder_in_build(f"{build}/{name}"):
                    self.files[folder] = ""
            self._adopt(f"{build}/manifest.json", f"{build}/measurements.json")
            if manifest.get("status") == "failed":
                self._adopt(f"{build}/error.log")
            self.configs[build] = None
            prepared |= "model.onnx" in manifest["files"]
        for name in (f"{model}/{graph}" for graph in graphs):
            if os.path.isfile(f"{self.path}/{name}") and self._store:
                digest = self._store.memo.digest(f"{self.path}/{name}")
                built_here = any(build.startswith(f"{model}/") for build in self.configs)
                if built_here and self._store.backend.holds(blob_name(digest), digest):
                    self.files[name] = digest
                elif prepared:
                    self.files[name] = "unknown"

    def _adopt(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                self.files[name] = digest_of_file(f"{self.path}/{name}")


def _digest(content: Content) -> str:
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else content.sha256


def _folder_in_build(name: str) -> str | None:
    """`model/build/kit/` for `model/build/kit/script/main.py`."""
    parts = name.split("/")
    return "/".join(parts[:3]) + "/" if len(parts) > 3 else None


def _bytes(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def _json(path: str) -> dict[str, Any]:
    try:
        value = json.loads(_bytes(path))
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
