"""This module finds the versions of installed packages without importing them."""

import contextlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator

from pipelines.store.hashing import digest_of
from pipelines.store.memo import Memo, stamp

_METADATA = {".dist-info": "/METADATA", ".egg-info": "/PKG-INFO", ".pth": "", ".egg-link": "", ".egg": ""}


def has_driver() -> bool:
    """NVIDIA's, on a desktop, on a Jetson or under WSL."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/nvmap", "/dev/dxg")))


class Installed:
    def __init__(self, search_path: Iterable[str], memo: Memo) -> None:
        """`importlib.metadata` is asked only after an install, since a rerun would feel it."""
        self.search_path = list(search_path)
        self._memo = memo
        self.digest = digest_of(list(_installs(self.search_path)))
        """It changes with every install."""
        self._versions: dict[str, str | None] = {}

    @classmethod
    def of(cls, python: str, memo: Memo) -> "Installed":
        """The packages that a fresh interpreter finds. If it doesn't run, the stage that needs it says so."""
        executable = shutil.which(python)
        if executable is None:
            return cls((), memo)
        settings = {key: value for key, value in os.environ.items() if key.startswith("PYTHON")}
        name, version = f"sys.path:{executable}", digest_of([stamp(executable), settings, os.getcwd()])
        if known := memo.get(name, version):
            search_path, installs = json.loads(known)
            if (installed := cls(search_path, memo)).digest == installs:  # a .pth file extends the path
                return installed
        installed = cls(_search_path(executable), memo)
        memo.put(name, version, json.dumps([installed.search_path, installed.digest]))
        return installed

    def for_python(self, python: str) -> "Installed":
        return self.of(python, self._memo)

    def version(self, name: str) -> str | None:
        def look_up() -> str | None:
            from importlib.metadata import distributions

            found = distributions(name=name, path=self.search_path)
            return next(filter(None, (each.version for each in found)), None)

        if name not in self._versions:
            key = f"version:{name}:{digest_of(self.search_path)}"
            self._versions[name] = self._memo.remember(key, self.digest, look_up)
        return self._versions[name]

    def versions(self, names: Iterable[str]) -> dict[str, str]:
        """Of those that are installed."""
        return {name: version for name in sorted(names) if (version := self.version(name))}

    def tensorrt(self) -> str | None:
        """NVIDIA ships classic TensorRT under several names."""
        return next(filter(None, map(self.version, ("tensorrt", "tensorrt-cu13", "tensorrt-cu12"))), None)


def _search_path(executable: str) -> list[str]:
    script = "import json, os, sys; print(json.dumps([os.path.abspath(p) for p in sys.path if p]))"
    command = [executable, "-c", script]
    try:
        printed = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
        return list(json.loads(printed.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.TimeoutExpired):
        return []


def _installs(search_path: list[str]) -> Iterator[str]:
    """Stamps that change with any install."""
    for folder in search_path:
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                if (inside := _METADATA.get(entry[entry.rfind(".") :])) is not None:
                    path = os.path.join(folder, entry)
                    found = stamp(path + inside)
                    yield entry + (stamp(path) if found == "absent" else found)  # an .egg-info may be a file
