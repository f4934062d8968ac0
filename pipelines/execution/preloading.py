"""This module imports the stages' libraries in the scheduler, for the stages' processes to inherit."""

import contextlib
import functools
from collections.abc import Iterable

from pipelines.plan.steps import Step
from pipelines.stages.stage import StageTask

_queued: list[type[StageTask]] = []


@functools.cache
def load(stage: type[StageTask]) -> None:
    with contextlib.suppress(Exception):  # the step that needs the library fails with the reason
        stage.preload()


def preload(steps: Iterable[Step], at_once: bool = True) -> None:
    """A scheduler that runs steps itself need not do it at once: it has time while it waits for them."""
    _queued[:] = dict.fromkeys([*_queued, *(step.stage for step in steps)])
    while at_once and load_next():
        pass


def load_next() -> bool:
    """Whether there was a stage left to load."""
    if not _queued:
        return False
    load(_queued.pop(0))
    return True
