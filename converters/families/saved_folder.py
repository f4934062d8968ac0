"""This module knows the folders in which timm and transformers save a model.

Both the scheduler and PyTorch's process read it, so it keeps to Python 3.8 and the standard library.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

CONFIG = "config.json"
PROCESSORS = ("processor_config.json", "preprocessor_config.json")
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In the order in which they are preferred."""
_SHARD = re.compile(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)")


def folder_of(named: Path) -> Path:
    return named if named.is_dir() else named.parent


def saved_config(named: Path) -> dict[str, Any]:
    """The config of the model that a folder, or one of its usual files, stands for. Empty if it is none."""
    if not (named.is_dir() or named.name in (CONFIG, *PROCESSORS, *WEIGHTS) or _SHARD.fullmatch(named.name)):
        return {}
    if (named / "saved_model.pb").exists():
        return {}
    try:
        config = json.loads((folder_of(named) / CONFIG).read_bytes())
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) and (is_timm(config) or "model_type" in config) else {}


def is_timm(config: dict[str, Any]) -> bool:
    """timm's first configs had the keys of `pretrained_cfg` at their top."""
    return "architecture" in config and ("pretrained_cfg" in config or "input_size" in config)


def model_files(named: Path) -> list[Path]:
    """Those that an export may read. A trainer leaves gigabytes of checkpoints in the same folder."""
    return [
        file
        for file in sorted(folder_of(named).iterdir())
        if file.name in (CONFIG, *PROCESSORS, *WEIGHTS) or _SHARD.fullmatch(file.name)
    ] + [shard for name in WEIGHTS for shard in _shards(folder_of(named) / name)]


def shard_names(index: Path) -> list[str]:
    """The files over which an index spreads the weights. Any other file has none."""
    if not index.name.endswith(".index.json"):
        return []
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _shards(index: Path) -> list[Path]:
    try:
        return [index.parent / name for name in shard_names(index)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []
