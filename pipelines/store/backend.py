"""A backend is the place that holds a store."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

DOWNLOADS = 3
"""How often an entry is read before a wrong hash is taken for damage, and not for a fault of the link."""


class Entry(NamedTuple):
    name: str
    size: int
    modified: float


class Backend(Protocol):
    """A backend keeps bytes by name. Names are relative, with forward slashes. Every write is atomic."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...

    def copy(self, name: str, digest: str, destination: IO[bytes]) -> bool:
        """Fills an empty file with the entry. False if that is missing or has another hash."""

    def take(self, path: str, name: str, digest: str) -> None:
        """Puts a local file in. The file may be gone afterwards."""

    def holds(self, name: str, digest: str) -> bool:
        """Whether the entry exists and has this hash."""

    def delete(self, name: str) -> None: ...

    def entries(self, folder: str) -> Iterator[Entry]: ...

    def lock(self, name: str, shared: bool = False) -> AbstractContextManager[None]:
        """Waits for a lock that ends with its holder, however that dies."""

    def locked(self, name: str) -> bool: ...
