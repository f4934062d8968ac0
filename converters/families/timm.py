"""This module has the family of timm's classifiers and backbones."""

import zipfile
from pathlib import Path

from converters.families.hub import HubFamily
from converters.families.saved_folder import is_timm, saved_config
from converters.frontends.frontend import StoredSource

_TRAINING_KEYS = (b"Namespace", b"state_dict", b"crop_pct", b"model_ema")
"""timm's train script keeps its options, which have these names, beside the weights."""


class Timm(HubFamily):
    name = "timm"
    prefix = "timm"
    loader = "converters.families.loaders.timm"

    def claims(self, source: StoredSource) -> bool:
        if source.get("name") or not source.get("path") or source.get("framework") not in (None, "pytorch"):
            return super().claims(source)
        path = Path(source["path"])
        return is_timm(saved_config(path)) or _is_training_checkpoint(path)

    def is_downloaded(self, source: StoredSource) -> bool:
        """The library itself has the architectures."""
        return super().is_downloaded(source) and not source.get("weights")


def _is_training_checkpoint(path: Path) -> bool:
    if not path.name.endswith((".pth.tar", ".pth", ".pt")):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as file:
                pickled = file.read(1 << 24)
    except (OSError, zipfile.BadZipFile, StopIteration):
        return False
    return all(key in pickled for key in _TRAINING_KEYS)
