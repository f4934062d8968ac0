"""This module has the store's records, and the sealed form in which they are kept."""

import hashlib
import json
from typing import Any, NamedTuple, TypedDict

FORMAT = 1


class File(NamedTuple):
    sha256: str
    size: int
    executable: bool = False


class StoredFindings(TypedDict, total=False):
    """This is a stage's `Findings` as JSON, which the scheduler can read without pydantic."""

    checks: list[dict[str, Any]]
    repairs: list[dict[str, Any]]
    warnings: list[str]
    facts: dict[str, Any]
    measurements: dict[str, Any]
    reads: dict[str, str | None]
    """For an export of the user's code, what that code read."""
    depfile: str
    """For such an export, the key under which the names of those reads are kept."""


class Result(NamedTuple):
    """A result is what a step made. It is kept under its content key and each recipe key that led to it."""

    files: dict[str, File]
    findings: StoredFindings
    outputs: str
    """One hash for all the files."""

    @property
    def facts(self) -> dict[str, Any]:
        return self.findings.get("facts", {})

    @classmethod
    def parse(cls, record: dict[str, Any]) -> "Result":
        files = {name: File(*file) for name, file in record["files"].items()}
        return cls(files, record["findings"], record["outputs"])


class Done(NamedTuple):
    """This records a finished step, under its recipe key."""

    content_key: str
    result: Result
    upstream: dict[str, str]
    """The `outputs` of the results that it was made from. It is stale if they are remade differently."""
    seconds: float
    reused: bool
    """Whether the result was found by its content key, so that the step's function did not run."""
    token: str
    """Random, to tell a record that was written during a run from one that was there before it."""
    awaited: bool = False
    """The result is empty: it is to come from a kit that a user runs by hand."""

    def record(self) -> dict[str, Any]:
        return self._asdict() | {"result": self.result._asdict()}

    @classmethod
    def parse(cls, record: dict[str, Any]) -> "Done":
        return cls(**record)._replace(result=Result.parse(record["result"]))


class Failure(NamedTuple):
    cause: str
    fix: str = ""
    seconds: float = 0.0
    findings: StoredFindings | None = None


def seal(record: Any) -> bytes:
    """Two lines of JSON: the format and the hash of the second, then the record."""
    body = json.dumps(record).encode()
    return _header(body) + b"\n" + body


def unseal(content: bytes | None) -> Any:
    """The record, or None if it is missing or damaged."""
    header, _, body = (content or b"").partition(b"\n")
    return json.loads(body) if header == _header(body) else None


def _header(body: bytes) -> bytes:
    return b'{"format": %d, "sha256": "%s"}' % (FORMAT, hashlib.sha256(body).hexdigest().encode())
