"""This module says why a builder ended without its result."""

from converters.errors import EngineryError
from converters.isolation.call import crash_fix
from targets.explain.diagnose import explain
from targets.kit.script import files
from targets.kit.script.causes import CHECKING
from targets.kit.script.failure import CRASHED, TIMED_OUT
from targets.transports.job import Job, Outcome

_CANNOT_START = (125, 126, 127)  # of Docker and of the shell


def why_it_failed(job: Job, outcome: Outcome) -> EngineryError:
    transport = job.transport
    where = f" on '{transport.ssh}'" if transport.ssh else ""
    lines = outcome.log.strip().splitlines()
    last = lines[-1] if lines else "it printed nothing"
    if (job.result / files.FAILURE).exists():
        failure = files.read_json(job.result / files.FAILURE)
        if failure["fix"]:
            return EngineryError(failure["cause"], failure["fix"])
        return _explained(failure["cause"], outcome.log, "The log holds all that TensorRT said.")
    if outcome.status == TIMED_OUT:
        return EngineryError(
            f"The build{where} took longer than {transport.timeout} s, and was stopped.",
            "Raise the target's 'timeout', or lower its 'optimization_level'.",
        )
    if outcome.status == CRASHED:
        return _explained(last, outcome.log, crash_fix(-9 if "SIGKILL" in last else outcome.status))
    if outcome.status in _CANNOT_START:
        keys = "'docker', 'docker_options' and 'python'" if transport.docker else "'python'"
        cause = f"The builder could not be started{where}: {' '.join(lines[-3:])}"
        return EngineryError(cause, f"Check the target's {keys}.")
    return EngineryError(
        f"The builder{where} ended with status {outcome.status}: {last}",
        "The log holds its output. It needs Python 3.6 or later.",
    )


def _explained(cause: str, log: str, otherwise: str) -> EngineryError:
    # What a build logged on its way to an engine is no cause of a failure in the check.
    diagnoses = explain(log.rpartition(CHECKING)[2])
    if not diagnoses:
        return EngineryError(cause, otherwise)
    return EngineryError(f"{cause}\n{diagnoses[0].cause}", diagnoses[0].fix)
