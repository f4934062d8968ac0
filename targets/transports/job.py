"""A job is one run of a kit, as every transport sees it."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from targets.settings.build import Transport

GRACE_SECONDS = 30
"""How long after its own timeout a builder may take to stop before it is killed from outside."""


@dataclass(frozen=True)
class Job:
    kit: Path
    result: Path
    """Holds the timing cache, or the engine to check. The builder's files are there afterwards."""
    transport: Transport
    check_only: bool
    shared_memory: bool
    keep_timings: Callable[[bytes], None]
    """Takes the timing cache, as often as the builder writes it."""
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    """Unique, for the folder on the host and for the container."""

    def options(self, result: str, silence: float) -> list[str]:
        """The builder's command-line options, given where its machine sees the result folder."""
        words = ["--out", result, "--timeout", str(self.transport.timeout), "--lifeline", str(silence)]
        words += ["--gpu", str(self.transport.gpu)] * (self.transport.gpu is not None)
        return words + ["--check-only"] * self.check_only


@dataclass(frozen=True)
class Outcome:
    status: int
    log: str
