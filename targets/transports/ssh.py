"""This transport runs a kit on another machine.

That machine keeps every file that it was sent under its hash, in `enginery/files`, so a second build
sends only what is new. Each build gets a folder of hard links to them, in `enginery/jobs`.
"""

import io
import secrets
import shlex
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from converters.errors import EngineryError, TransientError
from converters.progress import report
from targets.kit.script import files
from targets.kit.script.failure import ABANDONED
from targets.kit.script.supervision import LOCKS
from targets.settings.build import Transport
from targets.transports.docker import docker_command
from targets.transports.job import GRACE_SECONDS, Job, Outcome
from targets.transports.openssh import INSTALL, LINK_FAILED, Link
from targets.transports.process import HEARTBEAT_SECONDS, stream

T = TypeVar("T")

RETRY_PAUSES = (1, 5, 20)
"""Seconds to wait before each new try, once a link that was up has dropped."""

_SILENCE_SECONDS = 12 * HEARTBEAT_SECONDS
_KEPT_DAYS = 14
_RESULTS = (files.ENGINE, files.ENGINE_RECORD, files.CHECK_RECORD, files.FAILURE, files.TIMING_CACHE)

# Reads lines of a hash and a path. Links what is here and intact, and prints the number of every other line.
_LINK_KNOWN = (
    'n=0; while read -r hash path; do mkdir -p "${path%/*}"; rm -f "$path"; kept="../../files/$hash"; '
    'if [ -f "$kept" ] && [ "$(sha256sum <"$kept")" = "$hash  -" ] && ln "$kept" "$path"; '
    'then touch "$path"; else echo $n; fi; n=$((n+1)); done'
)
_UNPACK = 'tar -xmf -; while read -r hash path; do ln -f "$path" "../../files/$hash" || true; done <sent'


@dataclass(frozen=True)
class _File:
    source: Path
    path: str
    sha256: str


def run_over_ssh(job: Job) -> Outcome:
    assert job.transport.ssh
    link = Link(job.transport.ssh, job.transport.ssh_config, job.transport.timeout + GRACE_SECONDS)
    hashes = files.contents(job.kit) | {files.CONTENTS: files.sha256(job.kit / files.CONTENTS)}
    wanted = [_File(job.kit / name, f"kit/{name}", sha256) for name, sha256 in hashes.items()]
    wanted += [_File(path, f"result/{path.name}", files.sha256(path)) for path in job.result.iterdir()]
    with _folder_with(link, job.transport, job.name, wanted) as folder:
        outcome = _retried(lambda: _run(link, job, folder))
        _retried(lambda: _fetch(link, job, folder))
    return outcome


def sent(link: Link, transport: Transport, sources: dict[str, Path]) -> AbstractContextManager[str]:
    """Gives a folder on the host that has these files, by their paths in it, and then removes it."""
    wanted = [_File(source, path, files.sha256(source)) for path, source in sources.items()]
    return _folder_with(link, transport, secrets.token_hex(8), wanted)


@contextmanager
def _folder_with(link: Link, transport: Transport, name: str, wanted: list[_File]) -> Iterator[str]:
    # A host that doesn't answer this first call is not waited for.
    folder, missing = _open(link, transport, name, wanted)
    try:
        _retried(lambda: _send(link, folder, missing))
        yield folder
    except TransientError:
        raise  # nothing can be removed over a dead link; a later build sweeps the folder away
    except BaseException:
        _remove(link, folder)
        raise
    _remove(link, folder)


def _retried(step: Callable[[], T]) -> T:
    for pause in RETRY_PAUSES:
        try:
            return step()
        except TransientError as error:
            print(f"{error.cause} Trying again in {pause} s.", flush=True)
            time.sleep(pause)
    return step()


def _open(link: Link, transport: Transport, name: str, wanted: list[_File]) -> tuple[str, list[_File]]:
    """Makes the job's folder. Returns its absolute path, and the files that the host lacks."""
    report(f"Reaching {link.host}")
    root = from_home(transport.remote_folder.rstrip("/") + "/enginery")
    script = (
        f"unset CDPATH; mkdir -p {root}; cd {root}; mkdir -p files jobs/{name}/result; "
        f"find files jobs -mindepth 1 -maxdepth 1 -mtime +{_KEPT_DAYS} -exec rm -rf {{}} + || true; "
        f"cd jobs/{name}; pwd; {_LINK_KNOWN}"
    )
    with tempfile.TemporaryFile() as listing:
        listing.write(_listing(wanted))
        listing.seek(0)
        with link.call(script, listing) as reply:
            folder, *lacking = reply.read().decode().splitlines()
    missing = [wanted[int(number)] for number in lacking]
    size = sum(file.source.stat().st_size for file in missing)
    print(f"Sending {len(missing)} of {len(wanted)} files ({size} bytes) to {link.host}", flush=True)
    return folder, missing


def _listing(entries: list[_File]) -> bytes:
    return "".join(f"{file.sha256} {file.path}\n" for file in entries).encode()


def _send(link: Link, folder: str, missing: list[_File]) -> None:
    if not missing:
        return
    report(f"Sending the kit to {link.host}")
    with tempfile.TemporaryFile() as packed:
        with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for file in missing:
                with file.source.open("rb") as content:
                    archive.addfile(_member(file.path, file.source.stat().st_size), content)
            archive.addfile(_member("sent", len(_listing(missing))), io.BytesIO(_listing(missing)))
        packed.seek(0)
        with link.call(f"cd {shlex.quote(folder)}; {_UNPACK}", packed):
            pass


def _member(name: str, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.size = size
    return member


def _run(link: Link, job: Job, folder: str) -> Outcome:
    kit, result = f"{folder}/kit", f"{folder}/result"

    def on_timings() -> None:
        with link.call(f"cat {shlex.quote(f'{result}/{files.TIMING_CACHE}')}") as reply:
            job.keep_timings(reply.read())

    if job.transport.docker:
        line = shlex.join(docker_command(job, kit, result, _SILENCE_SECONDS))
        # The container of a try whose link dropped still has the name.
        line = f"docker rm --force enginery-{job.name} >/dev/null 2>&1; {line}"
    else:
        options = [f"{kit}/{files.LAUNCHER}", *job.options(result, _SILENCE_SECONDS), "--locks", LOCKS]
        line = f"{from_home(job.transport.python or 'python3')} {shlex.join(options)}"
    # With the shell in between, a builder that is killed doesn't look like a dropped link.
    outcome = stream(link.command(f"{line}; exit $?"), link.timeout, INSTALL, on_timings)
    if outcome.status in (LINK_FAILED, ABANDONED) or outcome.status < 0:
        raise link.failure("\n".join(outcome.log.splitlines()[-3:]))
    return outcome


def _fetch(link: Link, job: Job, folder: str) -> None:
    report(f"Fetching the results from {link.host}")
    names = [name for name in _RESULTS if not (job.check_only and name == files.ENGINE)]
    script = (
        f"cd {shlex.quote(folder)}/result; touch {files.LOG}; "
        f"tar -cf - {files.LOG} $(ls {' '.join(names)} 2>/dev/null)"
    )
    with link.call(script) as reply, tarfile.open(fileobj=reply, mode="r|") as archive:
        for member in archive:
            if member.name in names and member.isfile() and (content := archive.extractfile(member)):
                with (job.result / member.name).open("wb") as file:
                    shutil.copyfileobj(content, file)


def _remove(link: Link, folder: str) -> None:
    with suppress(EngineryError), link.call(f"rm -rf {shlex.quote(folder)}"):
        pass


def from_home(path: str) -> str:
    """Quotes a path for the host's shell, but lets a leading `~/` mean the home folder there."""
    return '"$HOME"/' + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)
