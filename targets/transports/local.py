"""This transport runs a kit on this machine: in this interpreter, in another, or in a container."""

import math
import subprocess
import sys
from contextlib import suppress

from targets.kit.script import files
from targets.kit.script.failure import TIMED_OUT
from targets.transports.docker import docker_command
from targets.transports.job import GRACE_SECONDS, Job, Outcome
from targets.transports.process import stream


def run_here(job: Job) -> Outcome:
    def on_timings() -> None:
        job.keep_timings((job.result / files.TIMING_CACHE).read_bytes())

    # A pipe always tells when its other end has gone, so silence on the lifeline means nothing here.
    kit, result, timeout = job.kit.resolve(), str(job.result), job.transport.timeout + GRACE_SECONDS
    if not job.transport.docker:
        python = job.transport.python or sys.executable
        command = [python, str(kit / files.LAUNCHER), *job.options(result, math.inf)]
        fix = "Set the target's 'python' to an interpreter that has TensorRT."
        return stream(command, timeout, fix, on_timings)
    fix = "Install Docker, or give the target an 'ssh' host that has it."
    outcome = stream(docker_command(job, str(kit), result, math.inf), timeout, fix, on_timings)
    if outcome.status == TIMED_OUT:
        with suppress(subprocess.TimeoutExpired):
            remove = ["docker", "rm", "--force", f"enginery-{job.name}"]
            subprocess.run(remove, capture_output=True, timeout=GRACE_SECONDS, check=False)
    return outcome
