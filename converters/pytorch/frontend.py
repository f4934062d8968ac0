"""This module has the front end for PyTorch."""

import json
import zipfile
from pathlib import Path

from converters.frontends.frontend import Companions, Frontend, StoredSource


class PyTorchFrontend(Frontend):
    name = "pytorch"
    exporter = "converters.pytorch.export"
    suffixes = (".py", ".pt", ".pth", ".pt2", ".ts", ".torchscript", ".jit", ".safetensors", ".bin")
    keys = (
        *("weights", "module", "factory", "args", "allow_pickle", "exporter"),
        *("weights_key", "ignore_weights", "random_weights"),
    )
    libraries = ("torch", "onnxscript", "safetensors", "torchvision", "timm", "transformers")

    def claims(self, source: StoredSource) -> bool:
        if source.get("factory") or source.get("module"):
            return True
        return source["path"].endswith(".ckpt") and zipfile.is_zipfile(source["path"])  # Lightning's

    def files_behind(self, named: Path) -> list[Path]:
        """An index such as model.safetensors.index.json spreads its weights over several."""
        if not named.name.endswith(".index.json"):
            return []
        try:
            shards = set(json.loads(named.read_bytes())["weight_map"].values())
            return [named.parent / name for name in sorted(shards)]
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return []

    def companions(self, file: Path) -> Companions:
        from converters.pytorch.companions import find_companions

        return find_companions(file)
