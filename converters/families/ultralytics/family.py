"""This module has the family of Ultralytics' checkpoints."""

import zipfile
import zlib
from pathlib import Path

from converters.families.family import Family
from converters.frontends.frontend import StoredSource
from converters.pytorch.frontend import PyTorchFrontend

_NETWORKS = (b"cultralytics.nn.tasks\n", b"\x8c\x14ultralytics.nn.tasks", b"cmodels.yolo\n")
"""How a pickle names the module of Ultralytics' networks, in two protocols, and that of YOLOv5's."""
_SEARCHED = 1 << 16
"""A checkpoint has only a few numbers before its network."""


class Ultralytics(Family):
    name = "ultralytics"
    exporter = "converters.families.ultralytics.export"
    loader = "converters.families.loaders.ultralytics"
    keys = tuple(key for key in PyTorchFrontend.keys if key not in ("module", "factory"))
    libraries = ("ultralytics", *PyTorchFrontend.libraries)

    def claims(self, source: StoredSource) -> bool:
        framework, path = source.get("framework"), Path(source.get("path") or "")
        if framework == self.name:
            return True
        is_open = not framework or (framework == "pytorch" and not source.get("allow_pickle"))
        return is_open and path.suffix.lower() in (".pt", ".pth") and _names_a_network(path)

    def files_behind(self, named: Path) -> list[Path]:
        return PyTorchFrontend().files_behind(named)


def _names_a_network(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{folder}/data.pkl") as pickle:
                start = pickle.read(_SEARCHED)
    except (OSError, EOFError, LookupError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        return False  # PyTorch's front end says what is wrong with it
    return any(name in start for name in _NETWORKS)
