"""A store on S3, or in another object store that fsspec reaches."""

import contextlib
import os
import random
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

import fsspec

from converters.errors import EngineryError, TransientError
from pipelines.hashing import digest_of_stream
from pipelines.store.backend import Entry
from pipelines.store.memo import Memo


def _lease_seconds() -> float:
    return float(os.environ.get("ENGINERY_LEASE_SECONDS", 60))


class Bucket:
    """An object store has no locks, so a lock here is a lease: an object that its holder keeps rewriting."""

    def __init__(self, url: str, memo: Memo) -> None:
        self._url = url
        self._memo = memo
        self._connections: dict[int, Any] = {}
        try:
            self._root = self._fs._strip_protocol(url).rstrip("/")
        except ImportError as error:
            fix = "Run `pip install s3fs`." if url.startswith("s3") else str(error)
            raise EngineryError(f"The store {url} needs a package that is not installed.", fix) from error
        except ValueError as error:
            raise EngineryError(
                f"The store {url} is of an unknown kind.", "Give a folder or s3://."
            ) from error

    @property
    def _fs(self) -> Any:
        process = os.getpid()  # fsspec's connections do not survive a fork
        if process not in self._connections:
            self._connections[process], _ = fsspec.url_to_fs(self._url, use_listings_cache=False)
        return self._connections[process]

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:  # each kind of store raises its client's own errors
            fix = "Check its address and your credentials (for S3, AWS_ENDPOINT_URL and AWS_ACCESS_KEY_ID)."
            raise TransientError(f"The store {self._url} cannot be reached: {error}", fix) from error

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self._reaching():
            return bytes(self._fs.cat_file(f"{self._root}/{name}"))
        return None

    def write(self, name: str, content: bytes) -> None:
        try:
            with self._reaching():
                self._fs.pipe_file(f"{self._root}/{name}", content)
        except FileNotFoundError as error:
            raise EngineryError(f"The bucket of {self._url} does not exist.", "Create it first.") from error

    def open(self, name: str) -> IO[bytes]:
        with self._reaching():
            file: IO[bytes] = self._fs.open(f"{self._root}/{name}", "rb")
        return file

    def take(self, path: str, name: str, digest: str) -> None:
        with self._reaching():
            self._fs.put_file(path, f"{self._root}/{name}")
        self._memo.put(name, self._version(name), digest)

    def holds(self, name: str, digest: str) -> bool:
        def download() -> str:
            with self.open(name) as file:
                return digest_of_stream(file)

        try:
            version = self._version(name)
            found = self._memo.get(name, version) or download()
        except FileNotFoundError:
            return False
        self._memo.put(name, version, found)
        return found == digest

    def _version(self, name: str) -> str:
        with self._reaching():
            info = self._fs.info(f"{self._root}/{name}")
        return f"{info['size']}:{info.get('ETag') or self._modified(info)}"

    def _modified(self, info: dict[str, Any]) -> float:
        return float((info.get("LastModified") or self._fs.modified(info["name"])).timestamp())

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._reaching():
            self._fs.rm_file(f"{self._root}/{name}")

    def entries(self, folder: str) -> Iterator[Entry]:
        with contextlib.suppress(FileNotFoundError), self._reaching():
            found = self._fs.find(f"{self._root}/{folder}/", detail=True)
            return iter([self._entry(path, info) for path, info in found.items() if info["type"] == "file"])
        return iter(())

    def _entry(self, path: str, info: dict[str, Any]) -> Entry:
        return Entry(path[len(self._root) + 1 :], info["size"], self._modified(info))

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
            with contextlib.suppress(TransientError):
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
