"""This module ties a run's processes to its life. One that outlived the run would hold the store's locks."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

from luigi.worker import TaskProcess

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """In a worker that Luigi forked: end with the run, and leave it to the run to speak of a Ctrl-C."""
    parent = multiprocessing.parent_process()
    forked = sys.platform == "linux" and isinstance(multiprocessing.current_process(), TaskProcess)
    if not (parent and forked):
        return
    import ctypes

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent.pid:
        os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def guarding(leader: int) -> Iterator[None]:
    """Kills a process and its group if this process dies in the block.

    A shell waits for our end of a pipe to close. A thread in the stage would not do, since native code may
    hold the GIL.
    """
    script = 'read _; kill -s KILL -- "$0" "-$0" 2>/dev/null'
    guard = subprocess.Popen(
        ["/bin/sh", "-c", script, str(leader)], stdin=subprocess.PIPE, start_new_session=True
    )
    with guard:
        try:
            yield
        finally:
            guard.kill()
