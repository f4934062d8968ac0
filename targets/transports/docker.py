"""This module writes the command line that runs a kit or a predictor in a container."""

from targets.kit.script import files
from targets.kit.script.supervision import LOCKS
from targets.settings.build import Transport
from targets.transports.job import Job

_KIT, _RESULT, _BUILD = "/enginery/kit", "/enginery/result", "/enginery/build"


def docker_command(job: Job, kit: str, result: str, silence: float) -> list[str]:
    """`kit` and `result` are absolute paths on the machine where Docker runs."""
    transport = job.transport
    assert transport.docker
    return [
        *("docker", "run", "--rm", "--init", "--name", f"enginery-{job.name}"),
        "--interactive",  # carries the lifeline, so the container stops when its caller has gone
        *_options(transport, job.shared_memory),
        *("--mount", _bind(kit, _KIT) + ",readonly", "--mount", _bind(result, _RESULT)),
        *("--volume", f"{LOCKS}:{LOCKS}"),
        *("--entrypoint", transport.python or "python3", transport.docker),
        *(f"{_KIT}/{files.LAUNCHER}", *job.options(_RESULT, silence), "--locks", LOCKS),
    ]


def docker_python(transport: Transport, shared_memory: bool, folder: str) -> list[str]:
    """The start of a command that runs the image's Python in a folder, which it can only read."""
    assert transport.docker
    return [
        *("docker", "run", "--rm", "--init", "--interactive", *_options(transport, shared_memory)),
        *("--mount", _bind(folder, _BUILD) + ",readonly", "--workdir", _BUILD),
        *("--entrypoint", transport.python or "python3", transport.docker),
    ]


def _options(transport: Transport, shared_memory: bool) -> tuple[str, ...]:
    default = ("--runtime", "nvidia") if shared_memory else ("--gpus", "all")
    return default if transport.docker_options is None else transport.docker_options


def _bind(source: str, target: str) -> str:
    """Docker reads the option as a line of CSV, which is how a path can hold a comma or a colon."""
    field = f"source={source}".replace('"', '""')
    return f'type=bind,"{field}",target={target}'
