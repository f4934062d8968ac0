"""This backend keeps a store in a folder, which machines may share if its file system has working locks."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import IO

from pipelines.store.atomic import write_bytes
from pipelines.store.backend import Entry
from pipelines.store.hashing import copy_and_digest
from pipelines.store.memo import Memo


@contextlib.contextmanager
def file_lock(path: str, shared: bool = False) -> Iterator[None]:
    """The kernel drops the lock when its holder dies. An exclusive lock removes its file afterwards."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    while True:
        with open(path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink == 0:
                continue  # the holder before us removed this file
            try:
                yield
            finally:
                if not shared:
                    with contextlib.suppress(OSError):
                        os.unlink(path)
                fcntl.flock(file, fcntl.LOCK_UN)
            return


def is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


class Folder:
    def __init__(self, root: str, memo: Memo) -> None:
        self._root = root
        self._memo = memo

    def read(self, name: str) -> bytes | None:
        try:
            with open(f"{self._root}/{name}", "rb", buffering=0) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        write_bytes(f"{self._root}/{name}", content)

    def copy(self, name: str, digest: str, destination: IO[bytes]) -> bool:
        with contextlib.suppress(FileNotFoundError), open(f"{self._root}/{name}", "rb", buffering=0) as file:
            if copy_and_digest(file, destination) == digest:
                return True
        self.delete(name)
        return False

    def take(self, path: str, name: str, digest: str) -> None:
        destination = f"{self._root}/{name}"
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        # A stage's own files may be private; the store's follow the umask, as its folders do.
        os.chmod(path, os.stat(os.path.dirname(destination)).st_mode & 0o666)
        os.replace(path, destination)
        self._memo.wrote(destination, digest)

    def holds(self, name: str, digest: str) -> bool:
        return self._memo.has(f"{self._root}/{name}", digest)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._root}/{name}")

    def entries(self, folder: str) -> Iterator[Entry]:
        for parent, _, files in os.walk(f"{self._root}/{folder}"):
            for file in files:
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(f"{parent}/{file}")
                    yield Entry(f"{parent[len(self._root) + 1 :]}/{file}", status.st_size, status.st_mtime)

    def lock(self, name: str, shared: bool = False) -> contextlib.AbstractContextManager[None]:
        return file_lock(f"{self._root}/locks/{name}", shared)

    def locked(self, name: str) -> bool:
        return is_locked(f"{self._root}/locks/{name}")
