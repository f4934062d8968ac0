"""This module writes the command line that runs a kit in a container."""

from targets.kit.script import files
from targets.kit.script.supervision import LOCKS
from targets.transports.job import Job

_KIT, _RESULT = "/enginery/kit", "/enginery/result"


def docker_command(job: Job, kit: str, result: str, silence: float) -> list[str]:
    """`kit` and `result` are absolute paths on the machine where Docker runs."""
    transport = job.transport
    assert transport.docker
    default = ("--runtime", "nvidia") if job.shared_memory else ("--gpus", "all")
    return [
        *("docker", "run", "--rm", "--init", "--name", f"enginery-{job.name}"),
        "--interactive",  # carries the lifeline, so the container stops when its caller has gone
        *(default if transport.docker_options is None else transport.docker_options),
        *("--mount", _bind(kit, _KIT) + ",readonly", "--mount", _bind(result, _RESULT)),
        *("--volume", f"{LOCKS}:{LOCKS}"),
        *("--entrypoint", transport.python or "python3", transport.docker),
        *(f"{_KIT}/{files.LAUNCHER}", *job.options(_RESULT, silence), "--locks", LOCKS),
    ]


def _bind(source: str, target: str) -> str:
    """Docker reads the option as a line of CSV, which is how a path can hold a comma or a colon."""
    field = f"source={source}".replace('"', '""')
    return f'type=bind,"{field}",target={target}'
