"""The store has files by their hash, and records that point at them. See docs/reference/store.md."""

import contextlib
import hashlib
import json
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from converters.errors import EngineryError, TransientError
from pipelines.store.atomic import replacing
from pipelines.store.backend import DOWNLOADS, Backend
from pipelines.store.folder import Folder, file_lock, is_locked
from pipelines.store.hashing import digest_of, digest_of_file
from pipelines.store.memo import Memo
from pipelines.store.records import FORMAT, Done, Failure, File, Result, StoredFindings, seal, unseal


class Damaged(TransientError):
    """A stored file turned out to be missing or changed. The step that made it must run again."""


def cache_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "enginery")


def blob_name(digest: str) -> str:
    return f"blobs/{digest[:2]}/{digest}"


class Store:
    def __init__(self, location: str | None = None) -> None:
        """`location` is a folder or an fsspec URL. Default: $ENGINERY_STORE, or the user's cache folder."""
        location = location or os.environ.get("ENGINERY_STORE") or os.path.join(cache_folder(), "store")
        location = location.removeprefix("file://")
        self.backend: Backend
        if "://" in location:
            from pipelines.store.bucket import Bucket

            self.location = location.rstrip("/")
            self._local = os.path.join(cache_folder(), "remote", digest_of(self.location)[:16])
            self.memo = Memo(f"{self._local}/memo.sqlite")
            self.backend = Bucket(self.location, self.memo)
        else:
            self.location = os.path.abspath(os.path.expanduser(location))
            self._local = f"{self.location}/machines/{socket.gethostname()}-{os.getuid()}"
            self.memo = Memo(f"{self._local}/memo.sqlite")
            self.backend = Folder(self.location, self.memo)
        self._check_format()

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        """Luigi's parallel scheduling copies tasks between processes, and each needs its own connections."""
        return Store, (self.location,)

    def _check_format(self) -> None:
        marker = self.backend.read("enginery-store.json")
        try:
            found = int(json.loads(marker or b"")["format"])
        except (ValueError, KeyError, TypeError):
            self.backend.write("enginery-store.json", b'{"format": %d}\n' % FORMAT)
            return
        if found > FORMAT:
            cause = f"The store {self.location} has format {found}; this Enginery reads up to {FORMAT}."
            raise EngineryError(cause, "Upgrade Enginery, or give another --store.")

    def read(self, name: str) -> Any:
        """A record, or None if it is missing or damaged."""
        for _ in range(DOWNLOADS):
            content = self.backend.read(f"{name}.json")
            if (record := unseal(content)) is not None or content is None:
                return record
        return None

    def write(self, name: str, record: Any) -> None:
        self.backend.write(f"{name}.json", seal(record))

    def delete(self, name: str) -> None:
        self.backend.delete(f"{name}.json")

    def names(self, folder: str) -> list[str]:
        """The names of the records in a folder."""
        names = (entry.name for entry in self.backend.entries(folder))
        return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))

    def done(self, recipe_key: str) -> Done | None:
        record = self.read(f"recipes/{recipe_key}")
        return Done.parse(record) if record else None

    def result(self, content_key: str) -> Result | None:
        """The result, if all its files are there and unharmed."""
        record = self.read(f"results/{content_key}")
        result = Result.parse(record) if record else None
        return result if result and self.intact(result) else None

    def failure(self, recipe_key: str) -> Failure | None:
        record = self.read(f"failures/{recipe_key}")
        return Failure(**record) if record else None

    def intact(self, result: Result) -> bool:
        return all(self.backend.holds(blob_name(file.sha256), file.sha256) for file in result.files.values())

    def publish(self, content_key: str, folder: Path, findings: StoredFindings) -> Result:
        """Moves a folder's files in, and only then writes the record that names them. Hold `pause_gc`."""
        files = {}
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            status, digest = path.stat(), digest_of_file(path)
            executable = bool(status.st_mode & 0o100)
            files[path.relative_to(folder).as_posix()] = File(digest, status.st_size, executable)
            if not self.backend.holds(blob_name(digest), digest):
                self.backend.take(str(path), blob_name(digest), digest)
        result = Result(files, findings, digest_of(files))
        self.write(f"results/{content_key}", result._asdict())
        return result

    def copy_out(self, file: File, destination: str) -> None:
        """A copy, never a link, so that nothing done to it can harm the store."""
        with replacing(destination) as copy:
            if not self.backend.copy(blob_name(file.sha256), file.sha256, copy):
                raise Damaged(f"The stored copy of {os.path.basename(destination)} is damaged.", "Run again.")
            if file.executable:
                mode = os.fstat(copy.fileno()).st_mode
                os.fchmod(copy.fileno(), mode | (mode & 0o444) >> 2)

    def unpack(self, result: Result, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        for name, file in result.files.items():
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                cause = f"The store names a file outside its result: {name}"
                raise EngineryError(cause, "Use another store.")
            self.copy_out(file, str(folder / name))
        return folder

    def timing_cache(self, name: str) -> bytes | None:
        """TensorRT may crash on a damaged cache, so each is kept behind its hash."""
        digest, _, cache = (self.backend.read(name) or b"").partition(b"\n")
        return cache if digest.decode(errors="replace") == hashlib.sha256(cache).hexdigest() else None

    def keep_timing_cache(self, name: str, cache: bytes) -> None:
        self.backend.write(name, hashlib.sha256(cache).hexdigest().encode() + b"\n" + cache)

    def pause_gc(self) -> contextlib.AbstractContextManager[None]:
        """Held for the short time between finding or adding a file and recording that it is in use."""
        return self.backend.lock("gc", shared=True)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A local folder for one step. If the process is killed, a later `sweep` removes it."""
        folder = f"{self._local}/scratch/{os.urandom(6).hex()}"
        with file_lock(f"{folder}.lock"):
            os.mkdir(folder)
            try:
                yield Path(folder)
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def sweep(self) -> None:
        for folder in Path(self._local, "scratch").glob("*/"):
            if folder.is_dir() and not is_locked(f"{folder}.lock"):
                shutil.rmtree(folder, ignore_errors=True)
                Path(f"{folder}.lock").unlink(missing_ok=True)
