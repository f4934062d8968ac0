"""This module is the Python API, which docs/api.md describes."""

import os
from pathlib import Path

from converters.errors import EngineryError, suggest
from pipelines import session
from pipelines.report.report import Report
from pipelines.request import Names, Paths, Request, as_configs, as_names
from pipelines.stages import TASKS
from pipelines.store.hashing import StrPath


def select(
    config: Paths = None,
    *,
    model: Names = None,
    target: Names = None,
    precision: Names = None,
    out: StrPath = "out",
    store: StrPath | None = None,
    workers: int = 1,
    scheduler: str | None = None,
    lock: StrPath | None = None,
    until: str = "BuildEngine",
    take: str = "all",
    wait: float = 600,
    recheck: bool = False,
    refresh: bool = False,
) -> Request:
    """The options of the command line, as one value."""
    if until not in TASKS:
        raise EngineryError(f"There is no task '{until}'.", suggest(until, TASKS))
    return Request(
        configs=as_configs(config),
        models=as_names(model),
        targets=as_names(target),
        precisions=as_names(precision),
        out=Path(os.path.expanduser(out)),
        store=os.fspath(store) if store else None,
        until=until,
        workers=max(1, workers),
        scheduler=scheduler,
        take=take,
        wait=wait,
        recheck=recheck,
        refresh=refresh,
        lock=Path(lock) if lock else None,
    )


def build(request: Request | None = None) -> Report:
    """Builds what is missing and lays out `out`. Failures are in the report; they are not raised."""
    return session.run(request or Request())


def run_nightly(request: Request | None = None, *, accept: bool = False) -> Report:
    """Like `build`, and compares the run with the ones before it."""
    from pipelines.nightly.run import CompareWithHistory

    return session.run(request or Request(), CompareWithHistory(accept))


def run_release(
    version: str,
    request: Request | None = None,
    *,
    allow_incomplete: bool = False,
    include_samples: bool = False,
) -> Report:
    """Like `build`, and then writes `<out>/release/`."""
    from pipelines.release.create import WriteRelease

    return session.run(request or Request(), WriteRelease(version, allow_incomplete, include_samples))
