"""This module makes one report for all of our tasks that a Luigi run has in one out/.

Luigi may run each task in a process of its own, so their parts meet in a temporary folder.
"""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pipelines.report.outcome import Outcome
from pipelines.report.report import Report
from pipelines.store.atomic import write_bytes
from pipelines.store.hashing import digest_of

_folders: list[Path] = []


@contextlib.contextmanager
def collecting() -> Iterator[Path]:
    """Lasts for one Luigi run. The folder stays empty unless one of our tasks takes part."""
    with tempfile.TemporaryDirectory(prefix="enginery-") as folder:
        _folders.append(Path(folder))
        try:
            yield Path(folder)
        finally:
            _folders.pop()


def is_collecting() -> bool:
    return bool(_folders)


def part_of(out: Path, task: str) -> Report | None:
    path = _path(out, task)
    return pickle.loads(path.read_bytes()) if path.exists() else None


def merged(report: Report) -> Report:
    """Keeps the report as its task's part, and returns all the parts as one."""
    if not (_folders and report.task):
        return report
    path = _path(report.out, report.task)
    write_bytes(path, pickle.dumps(report))
    reports: list[Report] = [
        report if part == path else pickle.loads(part.read_bytes())
        for part in sorted(path.parent.glob("*.pickle"))
    ]
    builds: dict[str, Outcome] = {}
    for outcome in (outcome for part in reports for outcome in part.builds):
        builds[outcome.build.name] = max(builds.get(outcome.build.name, outcome), outcome, key=_progress)
    compared = [part.changes for part in reports if part.changes is not None]
    return Report(
        report.out,
        list(builds.values()),
        "+".join(dict.fromkeys(part.project for part in reports if part.project)),
        "\n".join(dict.fromkeys(part.error for part in reports if part.error)) or None,
        [change for changes in compared for change in changes] if compared else None,
        next((part.release for part in reports if part.release), None),
        nightly=any(part.nightly for part in reports),
    )


def _path(out: Path, task: str) -> Path:
    return _folders[-1] / digest_of(os.path.realpath(out)) / f"{task}.pickle"


def _progress(outcome: Outcome) -> tuple[bool, int, int]:
    """Of two tasks' accounts of one build, a failure stands, and then the one that did more."""
    return bool(outcome.error), len(outcome.stages), sum(not stage.cached for stage in outcome.stages)
