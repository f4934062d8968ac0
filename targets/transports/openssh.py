"""This module calls the user's own OpenSSH client, and tells its failures apart."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from converters.errors import EngineryError, TransientError

LINK_FAILED = 255
INSTALL = "Install the OpenSSH client."

# The first value of an option wins, so the user's config cannot switch these off.
_OPTIONS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=4",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)
_MARK = b"enginery-reply\n"
_LASTING_FAULTS = (
    (
        r"Host key verification failed|HOST IDENTIFICATION HAS CHANGED",
        "The host key of '{host}' is unknown, or has changed.",
        "Run `ssh {host}` once, and accept the key if its fingerprint is the board's.",
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        "'{host}' accepted none of your keys, and a build cannot ask for a password.",
        "Run `ssh-copy-id {host}`, or add your key to ssh-agent.",
    ),
    (
        r"Bad configuration option|Can't open user config|Bad owner or permissions|invalid characters",
        "ssh refuses its settings for '{host}': {said}",
        "Correct them until `ssh {host} true` works.",
    ),
)


@dataclass(frozen=True)
class Link:
    host: str
    config: Path | None
    timeout: float

    def command(self, script: str) -> list[str]:
        """The script goes to `sh`, whatever the user's login shell is."""
        options = [word for option in _OPTIONS for word in ("-o", option)]
        config = ["-F", str(self.config)] if self.config else []
        return ["ssh", "-T", *config, *options, "--", self.host, f"sh -c {shlex.quote(script)}"]

    @contextmanager
    def call(self, script: str, stdin: IO[bytes] | None = None) -> Iterator[IO[bytes]]:
        """Runs a script to its end, and gives what it printed, less any greeting of the login shell."""
        command = self.command(f"set -e; echo {_MARK.decode().strip()}; {script}")
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            try:
                streams = {"stdin": stdin or subprocess.DEVNULL, "stdout": output, "stderr": errors}
                status = subprocess.call(command, timeout=self.timeout, **streams)  # type: ignore[arg-type]
            except subprocess.TimeoutExpired as error:
                raise self.failure(f"no answer within {self.timeout:g} s") from error
            except OSError as error:
                raise EngineryError(f"'ssh' cannot be started: {error.strerror}.", INSTALL) from error
            errors.seek(0)
            said = errors.read().decode(errors="replace").strip()
            if status == LINK_FAILED or status < 0:
                raise self.failure(said)
            output.seek(0)
            if status or not any(line.endswith(_MARK) for line in iter(output.readline, b"")):
                raise EngineryError(
                    f"A command on '{self.host}' failed: {said or f'status {status}'}",
                    "The host needs sh, tar and sha256sum, and room to write under 'remote_folder'.",
                )
            yield output

    def failure(self, said: str) -> EngineryError:
        last = (said.strip().splitlines() or ["the link dropped"])[-1]
        for pattern, cause, fix in _LASTING_FAULTS:
            if re.search(pattern, said):
                return EngineryError(cause.format(host=self.host, said=last), fix.format(host=self.host))
        return TransientError(
            f"'{self.host}' cannot be reached: {last}",
            f"Check that it is on, and that `ssh {self.host} true` works.",
        )
