"""A supervisor keeps a build from outliving its caller or its time, and from sharing the device."""

import ctypes
import os
import re
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, Optional, Tuple

from .causes import WAITING
from .failure import ABANDONED, CRASHED, FAILED, TIMED_OUT

LOCKS = "/tmp/enginery-locks"

_PR_SET_PDEATHSIG = 1


def supervise(work: Callable[[], int], log: Path, timeout: Optional[float], silence: Optional[float]) -> int:
    """Runs `work` in a child, copies its output to `log`, and returns its status.

    Python cannot interrupt TensorRT, so only another process can stop a build. With `silence`, standard
    input is a lifeline: the build stops when it closes, or when nothing arrives on it for that many seconds.
    """
    if not hasattr(os, "fork"):
        return work()
    output, sink = os.pipe()
    child = os.fork()
    if not child:
        os.close(output)
        _be_child(work, sink)
    os.close(sink)
    status = None
    try:
        status, reason = _watch(output, log, timeout, silence)
    finally:
        if status != 0:
            os.kill(child, signal.SIGKILL)
        ending = os.waitpid(child, 0)[1]
    if not status and os.WIFSIGNALED(ending):
        status, reason = CRASHED, f"The builder was killed by {signal.Signals(os.WTERMSIG(ending)).name}."
    if status:
        with log.open("a") as file, suppress(OSError):
            file.write(reason + "\n")
            os.write(1, reason.encode() + b"\n")
    return status or os.WEXITSTATUS(ending)


def _be_child(work: Callable[[], int], sink: int) -> None:
    status = FAILED
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        os.dup2(sink, 1)
        os.dup2(sink, 2)
        status = work()
        sys.stdout.flush()
    finally:
        os._exit(status)  # TensorRT's objects can crash when they are freed in the wrong order


def _watch(output: int, log: Path, timeout: Optional[float], silence: Optional[float]) -> Tuple[int, str]:
    started = heard = time.monotonic()
    with log.open("wb", buffering=0) as file:
        while True:
            ready = select.select([output, 0] if silence else [output], [], [], 0.5)[0]
            if 0 in ready:
                if not os.read(0, 4096):
                    return ABANDONED, "The caller has gone, so the build was stopped."
                heard = time.monotonic()
            if output in ready:
                text = os.read(output, 1 << 16)
                if not text:
                    return 0, ""
                file.write(text)
                sys.stdout.buffer.write(text)
                sys.stdout.flush()
            if silence and time.monotonic() - heard > silence:
                return ABANDONED, "The caller has fallen silent, so the build was stopped."
            if timeout and time.monotonic() - started > timeout:
                return TIMED_OUT, f"The build was stopped after {timeout:g} s."


def hold_device(folder: Path, device: str) -> None:
    """Waits for other builds on this device, whoever started them. The lock ends with the process."""
    if sys.platform == "win32":
        return
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    with suppress(PermissionError):
        folder.chmod(0o1777)
    path = folder / (re.sub(r"\W", "-", device) + ".lock")
    # Linux refuses O_CREAT on another user's file in a sticky folder.
    lock = os.open(str(path), os.O_RDONLY | (0 if path.exists() else os.O_CREAT))
    with suppress(PermissionError):
        os.fchmod(lock, 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print(WAITING, flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX)
