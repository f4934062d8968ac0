"""This backend runs an engine where its target's TensorRT is: over ssh, in Docker or in another Python."""

import shlex
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from converters.errors import EngineryError
from converters.predictor.backend import Backend
from converters.predictor.folder import ENGINE, BuildFolder, Engine, Feed
from converters.predictor.runner import Arrays
from converters.predictor.serving import MARK, Message, receive, send
from pipelines.report.predictor_package import predictor_files
from targets.settings.build import Transport
from targets.transports.docker import docker_python
from targets.transports.openssh import LINK_FAILED, Link
from targets.transports.ssh import from_home, sent

_STOP_SECONDS = 10


class ElsewhereBackend(Backend):
    """Photos are resized and decoded here. The other side gets the input's pixels, and keeps none."""

    ran_on = "engine"

    def __init__(
        self, folder: BuildFolder, feed: Feed, file: Engine, plugins: list[str], transport: Transport
    ) -> None:
        size = feed.shape[1:] if feed.channels_first else feed.shape[:2]
        plain = feed.preprocessing._replace(color=None, mean=(0.0,), std=(1.0,))
        feed = feed._replace(channels_first=False, shape=(*size, feed.channels), preprocessing=plain)
        self._stack = ExitStack()
        super().__init__(feed, np.zeros((feed.batch, *feed.shape), np.uint8))
        self._place = transport.ssh or transport.docker or transport.python
        self._link = Link(transport.ssh, transport.ssh_config, transport.timeout) if transport.ssh else None
        try:
            self._start(self._command(folder, file, transport))
            engine = [ENGINE, file.tensorrt, file.device]
            self._send({"batch": feed.batch, "size": size, "engine": engine, "plugins": plugins})
            any(line.endswith(MARK) for line in self._replies)
            self.where = f"{self._reply()[0]['where']}, at {self._place}"
        except BaseException:
            self.close()
            raise

    def submit(self, count: int, score: float) -> None:
        self._send({"score": score}, [{"pixels": sample} for sample in self.samples[:count]])

    def collect(self) -> list[Arrays]:
        return self._reply()[1]

    def close(self) -> None:
        self._stack.close()

    def __del__(self) -> None:
        self.close()

    def _command(self, folder: BuildFolder, file: Engine, transport: Transport) -> list[str]:
        """The other side gets this Enginery's predictor, so that the two speak alike."""
        copy = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="enginery-"))) / "build"
        files = {name: folder.path / name for name in ("manifest.json", *folder.plugin_files)} | {
            ENGINE: file.path
        }
        for name, source in predictor_files().items():
            files[name] = copy / name
            files[name].parent.mkdir(parents=True, exist_ok=True)
            files[name].write_bytes(source)
        if self._link:
            named = {f"build/{name}": path for name, path in files.items()}
            there = self._stack.enter_context(sent(self._link, transport, named)) + "/build"
        else:
            there = str(copy)
            for name, path in files.items():
                if not (copy / name).exists():
                    (copy / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy / name)
        gpu = [] if transport.gpu is None else ["--gpu", str(transport.gpu)]
        if transport.docker:
            shared_memory = bool(folder.setting("prepare", "platform", "shared_memory"))
            words = [*docker_python(transport, shared_memory, there), "-Bm", "predictor.serving", *gpu]
            line = shlex.join(words)
        else:
            python = from_home(transport.python or "python3")
            line = f'python={python}; case $python in /*) ;; */*) python="$PWD/$python";; esac; '
            line += f'cd {shlex.quote(there)} && "$python" -Bm predictor.serving {shlex.join(gpu)}'
        return self._link.command(f"{line}; exit $?") if self._link else ["sh", "-c", line]

    def _start(self, command: list[str]) -> None:
        self._log = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._stack.callback(self._stop)

    def _stop(self) -> int:
        """The other side ends when its input does."""
        for stream in (self._requests, self._replies):
            with suppress(OSError):
                stream.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        return self._process.wait()

    def _send(self, header: dict[str, Any], photos: list[Arrays] | None = None) -> None:
        with suppress(BrokenPipeError):  # the reply says why
            send(self._requests, header, photos or ())

    def _reply(self) -> Message:
        reply = receive(self._replies)
        if reply and "cause" not in reply[0]:
            return reply
        status = self._stop()
        self._log.seek(0)
        said = "\n".join(self._log.read().decode(errors="replace").strip().splitlines()[-5:])
        if reply:
            raise EngineryError(f"{said}\nAt {self._place}: {reply[0]['cause']}".lstrip(), reply[0]["fix"])
        if self._link and status == LINK_FAILED:
            raise self._link.failure(said)
        raise EngineryError(
            f"The predictor at {self._place} ended with status {status}: {said or 'it printed nothing'}",
            "The target's `python` needs NumPy, Pillow and TensorRT.",
        )
