"""This module runs the command that starts a builder, and passes its log on as it comes."""

import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from subprocess import PIPE, STDOUT, Popen, TimeoutExpired

from converters.errors import EngineryError
from converters.progress import report
from targets.kit.script.causes import CHECKING, TIMING, TRYING, WAITING
from targets.kit.script.failure import TIMED_OUT
from targets.transports.job import Outcome

HEARTBEAT_SECONDS = 5


def stream(command: list[str], timeout: float, fix: str, on_timings: Callable[[], None]) -> Outcome:
    """The command's standard input is the builder's lifeline, which closes however this process ends.

    `on_timings` is called whenever the builder has written its timing cache.
    """
    try:
        process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT)
    except OSError as error:
        raise EngineryError(f"'{command[0]}' cannot be started: {error.strerror}.", fix) from error
    assert process.stdin and process.stdout
    lines: list[str] = []
    reader = threading.Thread(target=_pass_on, args=(process.stdout, lines, on_timings), daemon=True)
    reader.start()
    deadline = time.monotonic() + timeout
    try:
        # The output doesn't always end with the process: a shared ssh connection keeps it open.
        while reader.is_alive() and process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                process.stdin.write(b".")
                process.stdin.flush()
            reader.join(min(HEARTBEAT_SECONDS, timeout))
        status = process.wait(max(deadline - time.monotonic(), 0))
    except TimeoutExpired:
        status = TIMED_OUT
    finally:
        with suppress(OSError):
            process.stdin.close()
        with suppress(TimeoutExpired):
            process.wait(2)
        process.kill()
        process.wait()
    reader.join(1)
    return Outcome(status, "".join(lines))


def _pass_on(output: Iterable[bytes], lines: list[str], on_timings: Callable[[], None]) -> None:
    for raw in output:
        lines.append(raw.decode(errors="replace"))
        sys.stdout.write(lines[-1])
        sys.stdout.flush()
        if lines[-1].startswith(TIMING):
            with suppress(OSError, EngineryError):  # the next time may do better
                on_timings()
        if lines[-1].startswith((WAITING, TRYING, TIMING, CHECKING)):
            report(lines[-1].strip())
