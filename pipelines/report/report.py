"""A report is a whole run's result, from which report.json is written."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from pipelines.report.outcome import Outcome
from pipelines.report.verdict import verdict_of
from pipelines.version import VERSION

FORMAT = 1

UNFINISHED = "The run has not finished: it is still going, or it was killed."


class Change(NamedTuple):
    """This is one way in which a build differs from earlier nights."""

    build: str
    kind: str
    """`newly failing`, `fixed`, `accuracy`, `latency` or `size`."""
    text: str
    regression: bool


class Released(TypedDict):
    """This is what a release run wrote."""

    archive: str
    never_ran: list[str]
    """The builds whose engines never ran on a device."""
    left_out: list[str]


@dataclass
class Report:
    out: Path
    builds: list[Outcome] = field(default_factory=list)
    project: str = ""
    error: str | None = None
    """What went wrong outside any one build, such as a mistake in the config."""
    changes: list[Change] | None = None
    """For a nightly run, how it differs from the ones before it."""
    release: Released | None = None
    notes: list[str] = field(default_factory=list)
    """What the run took out of out/, or moved aside there."""
    nightly: bool = False
    task: str = ""
    """The Luigi task whose part of a larger run this is."""

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes or () if change.regression]

    @property
    def errors(self) -> list[str]:
        """The run's own and its builds', each once."""
        return list(dict.fromkeys(filter(None, [self.error, *(build.error for build in self.builds)])))

    @property
    def ok(self) -> bool:
        return not (self.errors or self.regressions)

    def summary(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "enginery": VERSION,
            "project": self.project,
            "ok": self.ok,
            "error": self.error,
            "builds": [build.summary() | {"verdict": verdict_of(build)._asdict()} for build in self.builds],
            "changes": None if self.changes is None else [change._asdict() for change in self.changes],
            "release": self.release,
        }
