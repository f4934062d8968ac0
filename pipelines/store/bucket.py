"""This backend keeps a store on S3, or in another object store that fsspec reaches."""

import base64
import contextlib
import hashlib
import io
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, TypeVar

import fsspec

from converters.errors import EngineryError
from pipelines.config.names import without_passwords
from pipelines.store.backend import DOWNLOADS, Entry
from pipelines.store.memo import Memo
from pipelines.store.retrying import retried

T = TypeVar("T")

_PIECE_BYTES = 16 << 20


def _lease_seconds() -> float:
    return float(os.environ.get("ENGINERY_LEASE_SECONDS", 60))


class Bucket:
    """An object store has no locks, so a lock here is a lease: an object that its holder keeps rewriting."""

    def __init__(self, url: str, memo: Memo) -> None:
        self._url = url
        self._is_s3 = url.startswith(("s3://", "s3a://"))
        self._memo = memo
        self._connections: dict[int, Any] = {}
        shown = without_passwords(url)
        try:
            self._root = self._fs._strip_protocol(url).rstrip("/")
        except ImportError as error:
            fix = f"Run `{sys.executable} -m pip install s3fs`." if self._is_s3 else str(error)
            raise EngineryError(f"The store {shown} needs a package that is not installed.", fix) from error
        except ValueError as error:
            cause = f"The store {shown} is of an unknown kind."
            raise EngineryError(cause, "Give a folder or s3://.") from error

    @property
    def _fs(self) -> Any:
        process = os.getpid()  # fsspec's connections do not survive a fork
        if process not in self._connections:
            # botocore repeats a request, such as one part of an upload; `retried` repeats all else.
            retries = {"config_kwargs": {"retries": {"mode": "standard", "total_max_attempts": 3}}}
            fs, _ = fsspec.url_to_fs(self._url, use_listings_cache=False, **retries if self._is_s3 else {})
            if self._is_s3:
                fs.retries = 1  # or s3fs's own tries would multiply with both
            self._connections[process] = fs
        return self._connections[process]

    def _ask(self, request: Callable[..., T], name: str, **options: Any) -> T:
        return retried(self._url, partial(request, f"{self._root}/{name}", **options))

    def _put(self, request: Callable[..., object], name: str, content: Any) -> None:
        """Not every S3 server checks the checksum that botocore sends, but all check an MD5."""
        md5 = hashlib.file_digest(content, partial(hashlib.md5, usedforsecurity=False)).digest()
        try:
            self._ask(request, name, **{"ContentMD5": base64.b64encode(md5).decode()} if self._is_s3 else {})
        except FileNotFoundError as error:
            cause = f"The bucket of {without_passwords(self._url)} does not exist."
            raise EngineryError(cause, "Create it first.") from error

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return bytes(self._ask(self._fs.cat_file, name))
        return None

    def write(self, name: str, content: bytes) -> None:
        self._put(lambda path, **md5: self._fs.pipe_file(path, content, **md5), name, io.BytesIO(content))

    def take(self, path: str, name: str, digest: str) -> None:
        with open(path, "rb") as content:
            self._put(partial(self._fs.put_file, path), name, content)
        self._memo.put(name, self._version(self._ask(self._fs.info, name)), digest)

    def holds(self, name: str, digest: str) -> bool:
        try:
            version = self._version(self._ask(self._fs.info, name))
        except FileNotFoundError:
            return False
        return self._memo.get(name, version) == digest or self.copy(name, digest, None)

    def copy(self, name: str, digest: str, destination: IO[bytes] | None) -> bool:
        """A wrong hash may be the link's doing, so it is never remembered, and the object stays."""
        with contextlib.suppress(FileNotFoundError):
            for _ in range(DOWNLOADS):
                info = self._ask(self._fs.info, name)
                if self._download(name, info["size"], destination) == digest:
                    self._memo.put(name, self._version(info), digest)
                    return True
        self._memo.put(name, "", "")
        return False

    def _download(self, name: str, size: int, destination: IO[bytes] | None) -> str:
        """In pieces, so that a fault costs only the piece that it struck. Returns the hash."""
        if destination:
            destination.seek(0)
            destination.truncate()
        digest = hashlib.sha256()
        for start in range(0, size, _PIECE_BYTES):
            piece = self._ask(self._piece, name, start=start, end=min(start + _PIECE_BYTES, size))
            digest.update(piece)
            if destination:
                destination.write(piece)
        return digest.hexdigest()

    def _piece(self, path: str, start: int, end: int) -> bytes:
        piece: bytes = self._fs.cat_file(path, start=start, end=end)
        if len(piece) != end - start:
            raise ConnectionError(f"{len(piece)} of {end - start} bytes arrived")
        return piece

    def _version(self, info: dict[str, Any]) -> str:
        return f"{info['size']}:{info.get('ETag') or self._modified(info)}"

    def _modified(self, info: dict[str, Any]) -> float:
        moment = info.get("LastModified") or retried(self._url, partial(self._fs.modified, info["name"]))
        return float(moment.timestamp())

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._ask(self._fs.rm_file, name)

    def entries(self, folder: str) -> Iterator[Entry]:
        with contextlib.suppress(FileNotFoundError):
            for path, info in self._ask(self._fs.find, f"{folder}/", detail=True).items():
                if info["type"] == "file":
                    yield Entry(path[len(self._root) + 1 :], info["size"], self._modified(info))

    @contextlib.contextmanager
    def lock(self, name: str, shared: bool = False) -> Iterator[None]:
        """Announce, then look: of two who do so at once, at least one sees the other and steps back."""
        mine = f"locks/{name}/{os.urandom(8).hex()}.{'shared' if shared else 'sole'}"
        while True:
            self.write(mine, b"held")
            others = [lease for lease in self._leases(name, mine) if lease != mine]
            if not any(not shared or lease.endswith(".sole") for lease in others):
                break
            self.delete(mine)
            time.sleep(random.uniform(0.1, 1))
        released = threading.Event()
        renewal = threading.Thread(target=self._renew, args=(mine, released), daemon=True)
        renewal.start()
        try:
            yield
        finally:
            released.set()
            renewal.join()
            self.delete(mine)

    def _renew(self, lease: str, released: threading.Event) -> None:
        while not released.wait(_lease_seconds() / 5):
            with contextlib.suppress(EngineryError):
                self.write(lease, b"held")

    def _leases(self, name: str, fresh: str) -> list[str]:
        """The live leases, timed by the server's clock against one that was just written."""
        leases = {entry.name: entry.modified for entry in self.entries(f"locks/{name}")}
        now = leases.get(fresh, time.time())
        for lease in [lease for lease, renewed in leases.items() if now - renewed > _lease_seconds()]:
            self.delete(lease)
            del leases[lease]
        return list(leases)

    def locked(self, name: str) -> bool:
        clock = f"locks/{name}/{os.urandom(8).hex()}.clock"
        self.write(clock, b"now")
        try:
            return any(lease.endswith(".sole") for lease in self._leases(name, clock))
        finally:
            self.delete(clock)
