"""This module shows on standard error what the running stages are doing."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from pipelines.plan.steps import Step

_QUIET_SECONDS = 10
_pipes: list[int] = []


@contextlib.contextmanager
def live_display() -> Iterator[None]:
    """A terminal gets one line for each running stage. Luigi's workers send theirs through a pipe."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    texts = [TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[activity]}")]
    read, write = os.pipe()
    # A file of its own, so that no fork inherits sys.stderr while the drawing thread holds its lock.
    with open(os.dup(2), "w", errors="replace") as terminal, open(read) as lines:
        progress = Progress(
            SpinnerColumn(),
            TimeElapsedColumn(),
            *texts,
            console=Console(file=terminal),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        drawing = threading.Thread(target=_draw, args=(lines, progress), daemon=True)
        with progress:
            drawing.start()
            _pipes.append(write)
            try:
                yield
            finally:
                os.write(_pipes.pop(), b"\n")
                os.close(write)
                drawing.join()


def _draw(lines: Any, progress: Any) -> None:
    rows = {}
    for line in iter(lines.readline, "\n"):
        title, activity = json.loads(line)
        if title not in rows:
            rows[title] = progress.add_task(title, activity="")
        if activity is None:
            progress.remove_task(rows.pop(title))
        else:
            progress.update(rows[title], activity=activity)


class StageLine:
    """This is one stage on the live display. A log gets a line for it now and then, and at its end."""

    def __init__(self, step: Step, ends_quietly: bool = False) -> None:
        self._ends_quietly = ends_quietly
        self._title = f"{step.label}: {step.stage.__name__}"
        self._started = self._shown = time.monotonic()
        self.seconds = 0.0

    def __enter__(self) -> Self:
        self.update("")
        return self

    def update(self, activity: str, at_once: bool = False) -> None:
        now, activity = time.monotonic(), "".join(filter(str.isprintable, activity))[:200]
        due = at_once or now - self._shown >= _QUIET_SECONDS
        self._shown = now if due else self._shown
        self._show(activity, f"… {now - self._started:.0f} s  {activity}".rstrip() if due else None)

    def __exit__(self, failed: object, *_: object) -> None:
        self.seconds = time.monotonic() - self._started
        ending = f"{'failed after' if failed else 'done in'} {self.seconds:.1f} s"
        self._show(None, None if self._ends_quietly else ending)

    def _show(self, activity: str | None, logged: str | None) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or a full log must not fail the stage
            if _pipes:
                os.write(_pipes[-1], json.dumps([self._title, activity]).encode() + b"\n")
            elif logged:
                sys.stderr.write(f"  {self._title} {logged}\n")
                sys.stderr.flush()
