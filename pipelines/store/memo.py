"""The memo is what this machine has worked out already, so that a run with nothing to do reads few files.

Everything here is a hint. If the database is lost, damaged or unwritable, the work is simply done again.
"""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

from pipelines.store.hashing import StrPath, digest_of_file

T = TypeVar("T")

_SECOND = 1_000_000_000


def stamp(path: StrPath) -> str:
    """Changes whenever the file does. Unlike the modification time, the change time cannot be set back."""
    try:
        return _stamp(os.stat(path))
    except OSError:
        return "absent"


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def _settled(status: os.stat_result, moment: int) -> bool:
    """Whether a further write would be sure to change the file's stamp: clocks of file systems tick."""
    tick = 2 * _SECOND if status.st_ctime_ns % _SECOND == 0 else _SECOND // 50
    return moment - status.st_ctime_ns > tick


def settled_by(path: StrPath, moment: int) -> bool:
    """Whether the path's stamp tells of every change since that time, in nanoseconds."""
    try:
        return _settled(os.stat(path), moment)
    except OSError:
        return True


class Memo:
    def __init__(self, path: str) -> None:
        self._path = path
        self._unsaved: dict[str, tuple[str, str]] = {}
        # A connection must be neither used nor closed across a fork.
        self._connections: dict[int, sqlite3.Connection] = {}

    def get(self, name: str, version: str) -> str | None:
        """What was remembered under this name, if it was for this version."""
        row = self._unsaved.get(name)
        if row is None:
            try:
                query = "SELECT version, value FROM memo WHERE name = ?"
                row = self._database().execute(query, (os.fsencode(name),)).fetchone()
            except (sqlite3.Error, OSError) as error:
                self._recover(error)
        return row[1] if row and row[0] == version else None

    def put(self, name: str, version: str, value: str) -> None:
        self._unsaved[name] = (version, value)

    def remember(self, name: str, version: str, compute: Callable[[], T]) -> T:
        """The JSON value that `compute` gives, computed once for each version."""
        known = self.get(name, version)
        if known is None:
            known = json.dumps(compute())
            self.put(name, version, known)
        value: T = json.loads(known)
        return value

    def digest(self, path: str) -> str:
        """A file's hash. The file is read only if it has changed since it was last hashed."""
        status = os.stat(path)
        digest = self.get(path, _stamp(status))
        if digest is None:
            settled = _settled(status, time.time_ns())
            digest = digest_of_file(path)
            if settled:
                self.put(path, _stamp(status), digest)
        return digest

    def has(self, path: str, digest: str) -> bool:
        try:
            return self.digest(path) == digest
        except OSError:
            return False

    def wrote(self, path: str, digest: str) -> None:
        self.put(path, stamp(path), digest)

    def save(self) -> None:
        rows = [(os.fsencode(name), *row) for name, row in self._unsaved.items()]
        self._unsaved.clear()
        if not rows:
            return
        try:
            with self._database() as database:
                database.executemany("REPLACE INTO memo VALUES (?, ?, ?)", rows)
        except (sqlite3.Error, OSError) as error:
            self._recover(error)

    def _database(self) -> sqlite3.Connection:
        process = os.getpid()
        if process not in self._connections:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            database = sqlite3.connect(self._path, timeout=10, check_same_thread=False)
            database.execute("PRAGMA synchronous = OFF")
            database.execute(
                "CREATE TABLE IF NOT EXISTS memo (name PRIMARY KEY, version, value) WITHOUT ROWID"
            )
            self._connections[process] = database
        return self._connections[process]

    def _recover(self, error: Exception) -> None:
        if type(error) is sqlite3.DatabaseError:  # damage; its subclasses mean busy, full or read-only
            self._connections.pop(os.getpid(), None)
            with contextlib.suppress(OSError):
                os.unlink(self._path)
