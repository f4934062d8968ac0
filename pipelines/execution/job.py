"""A job is all that a step's process is given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines.store.records import Result
from pipelines.store.store import Store


@dataclass(frozen=True)
class Job:
    kind: str
    settings: dict[str, Any]
    upstream: dict[str, Result]
    reachable: bool
    scratch: Path
    store: Store

    @property
    def out(self) -> Path:
        return self.scratch / "out"

    @property
    def log(self) -> Path:
        return self.scratch / "log"

    @property
    def timing_cache(self) -> Path:
        return self.scratch / "timing.cache"

    def folder(self, kind: str) -> Path:
        """A copy of an upstream step's files."""
        return self.store.unpack(self.upstream[kind], self.scratch / kind)

    def file(self, kind: str, name: str) -> Path:
        """A copy of one of them."""
        self.store.copy_out(self.upstream[kind].files[name], str(self.scratch / kind / name))
        return self.scratch / kind / name
