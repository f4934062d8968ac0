"""This module gives our tasks sensible defaults under the `luigi` command and `luigi.build`.

Left to itself, Luigi waits 90 s for a `luigid`, logs at DEBUG, exits 0 after a failure, and does not run a
task that is complete or whose stages failed, so no report would be written. It has no public hook for these,
so its private `_schedule_and_run` is wrapped. Other people's tasks keep Luigi's defaults, and the user's own
settings win.
"""

import atexit
import contextlib
import gc
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import luigi.configuration
import luigi.interface
import luigi.retcodes
import luigi.scheduler
import luigi.worker
from luigi.cmdline_parser import CmdlineParser
from luigi.execution_summary import LuigiRunResult
from luigi.setup_logging import InterfaceLogging

from pipelines.errors import INTERRUPTED
from pipelines.execution.quiet import quiet_luigi
from pipelines.report import parts
from pipelines.report.report import UNFINISHED
from pipelines.report.terminal import show
from pipelines.tasks import Selection, sessions

_luigis_own = luigi.interface._schedule_and_run
_joined_late = contextlib.ExitStack()
"""A run that began before we were imported, as by a task's `requires()`. Nothing tells us of its end."""


def install() -> None:
    luigi.interface._schedule_and_run = _schedule_and_run
    os.register_at_fork(after_in_child=_free_fork_lock)
    if _is_luigi_running() and not multiprocessing.parent_process():
        _joined_late.enter_context(_ending_sessions())
        atexit.register(_joined_late.close)


def _is_luigi_running() -> bool:
    return any(frame.f_code is _luigis_own.__code__ for frame, _ in traceback.walk_stack(None))


def _free_fork_lock() -> None:
    """Luigi forks a task while holding this lock. If that task called `build`, it would wait for ever."""
    luigi.worker.fork_lock = threading.Lock()


def _schedule_and_run(tasks: Any, worker_scheduler_factory: Any = None, override_defaults: Any = None) -> Any:
    if not _is_luigi_running():
        _joined_late.close()
    tasks = list(tasks)
    ours = all(isinstance(task, Selection) and type(task).requires is Selection.requires for task in tasks)
    with _ending_sessions():
        if tasks and ours and not worker_scheduler_factory:
            return _run_ours(tasks, override_defaults or {})
        return _luigis_own(tasks, worker_scheduler_factory, override_defaults)


@contextlib.contextmanager
def _ending_sessions() -> Iterator[None]:
    """Luigi does not run a task after one that it requires has failed, so its reports are written here."""
    earlier = set(sessions)
    with parts.collecting() as folder:
        try:
            yield
            for task_id in sessions.keys() - earlier:
                session = sessions[task_id]
                part = parts.part_of(session.request.out, task_id)
                if part and part.error == UNFINISHED and session.has_failed:
                    show(session.finish())
        except KeyboardInterrupt:
            if not (CmdlineParser.get_instance() and any(folder.iterdir())):
                raise  # it is a Python caller's to handle, or the run was none of ours
            print(INTERRUPTED, file=sys.stderr)
            raise SystemExit(130) from None
        finally:
            for task_id in sessions.keys() - earlier:
                sessions.pop(task_id).close()


def _run_ours(tasks: list[Selection], overrides: dict[str, Any]) -> LuigiRunResult:
    """The stages go to the user's scheduler in slices. The named tasks lay out out/, so they stay here."""
    core, config = luigi.interface.core(**overrides), luigi.configuration.get_config()
    if _user_set(overrides, "log_level", "logging_conf_file") or config.has_option("logging", "version"):
        InterfaceLogging.setup(core)
    if not _user_set({}, "task_failed", section="retcode"):
        luigi.retcodes.retcode().task_failed = 1  # the instance that the `luigi` command holds
    if CmdlineParser.get_instance():
        gc.freeze()  # the process is ours alone, and collecting its modules is a tenth of a short run
    machines = {"workers": core.workers, "scheduler": _scheduler_url(core, overrides)}
    for session in [task.session(**machines) for task in tasks]:
        session.finish(schedule=True)
    scheduler = luigi.scheduler.Scheduler(record_task_history=False)
    with (
        quiet_luigi(),
        luigi.worker.Worker(scheduler, keep_alive=False, check_complete_on_run=False) as worker,
    ):
        added = [worker.add(task) for task in tasks]
        succeeded = worker.run()
    return LuigiRunResult(worker, all(added) and succeeded)


def _scheduler_url(core: Any, overrides: dict[str, Any]) -> str | None:
    named = _user_set(overrides, "scheduler_url", "scheduler_host", "scheduler_port", "local_scheduler")
    if core.local_scheduler or not named:
        return None
    return str(core.scheduler_url or f"http://{core.scheduler_host}:{core.scheduler_port}/")


def _user_set(overrides: dict[str, Any], *names: str, section: str = "core") -> bool:
    """Whether any of these was given in Python, on the command line or in Luigi's config."""
    parser, config = CmdlineParser.get_instance(), luigi.configuration.get_config()
    for name in names:
        dashed = name.replace("_", "-")
        typed = parser and getattr(parser.known_args, f"{section}_{name}", None)
        configured = any(config.has_option(section, key) for key in (name, dashed, f"default-{dashed}"))
        if name in overrides or typed or configured:
            return True
    return False
