"""This module opens PyTorch's files without letting their pickles run code, unless the config opts in."""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import pathlib
import pickle
import re
import sys
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import torch

from converters.errors import EngineryError
from converters.frontends.extras import require_extra
from converters.frontends.files import check_file, truncated


def load_file(path: Path, key: str, allow_pickle: bool) -> Any:
    """What a checkpoint, a safetensors file or an index of shards holds."""
    check_file(path, key)
    if path.name.endswith(".index.json"):
        merged = {}
        for shard in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
            merged.update(load_file(path.parent / shard, key, allow_pickle))
        return merged
    with path.open("rb") as file:
        head = file.read(9)
    if head[8:] == b"{" and not head.startswith(b"PK"):
        return _safetensors(path, int.from_bytes(head[:8], "little"))
    if not head.startswith((b"PK", b"\x80")):
        raise EngineryError(
            f"{key}: '{path.name}' is neither a PyTorch checkpoint nor a safetensors file.",
            "Name a file that torch.save or safetensors wrote.",
        )
    return _checkpoint(path, allow_pickle)


@contextlib.contextmanager
def guarded(path: Path, allow_pickle: bool) -> Iterator[None]:
    """Stops any pickle that names more than tensors, for loaders that have no `weights_only` switch."""
    allowed = set(torch._weights_only_unpickler._get_allowed_globals())
    refused: list[str] = []
    watching = not allow_pickle

    def audit(event: str, details: tuple[Any, ...]) -> None:
        if watching and event == "pickle.find_class" and ".".join(details) not in allowed:
            refused.append(".".join(details))
            raise pickle.UnpicklingError(refused[-1])

    sys.addaudithook(audit)
    try:
        yield
    finally:
        watching = False
        if refused:  # the loader may have hidden the refusal behind an error of its own
            raise _needs_pickle(path, refused[0])


def _needs_pickle(path: Path, name: str) -> EngineryError:
    return EngineryError(
        f"'{path.name}' holds pickled Python objects ({name}), and loading those can run any code.",
        "Save the weights alone, with torch.save(model.state_dict(), ...). Or, if you trust the file, set "
        "source.allow_pickle: true.",
    )


def _checkpoint(path: Path, allow_pickle: bool) -> Any:
    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals(_plain_data_types())
    elif not allow_pickle and "weights_only" not in torch.load.__code__.co_varnames:
        raise _needs_pickle(path, "this release of PyTorch cannot tell which")
    try:
        return torch.load(str(path), map_location="cpu", weights_only=not allow_pickle)
    except ModuleNotFoundError as error:
        raise EngineryError(
            f"'{path.name}' holds objects of the module '{error.name}', which cannot be imported.",
            "Put that code beside the file, or name an environment that has it in source.python.",
        ) from error
    except (pickle.UnpicklingError, EOFError, RuntimeError, IndexError, ValueError) as error:
        if name := re.search(r"(?:GLOBAL|got <class) '?([\w.]+)", str(error)):
            raise _needs_pickle(path, name.group(1)) from error
        if isinstance(error, (EOFError, IndexError)) or re.search("unexpected EOF|truncated", str(error)):
            raise truncated(path, "it ends in the middle of its data") from error
        raise EngineryError(
            f"PyTorch cannot read '{path.name}' as a checkpoint: {str(error).splitlines()[0]}",
            "A TorchScript or .pt2 file goes in source.path. A damaged one must be copied again.",
        ) from error


def _plain_data_types() -> list[Any]:
    """What training scripts keep beside the weights: their options, and NumPy's scores. None runs code."""
    makers = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    known: list[Any] = [argparse.Namespace, pathlib.PosixPath, collections.defaultdict, np.ndarray, np.dtype]
    if torch.__version__ >= "2.6":  # files from NumPy 1 name its functions by their old module
        known += [(maker, f"numpy.core.multiarray.{getattr(maker, '__name__', '')}") for maker in makers]
    return known + makers + dtypes


def _safetensors(path: Path, header_size: int) -> Any:
    require_extra("torch", "safetensors")
    from safetensors.torch import load_file as load_safetensors

    size = path.stat().st_size
    if size < 8 + header_size:
        raise truncated(path, "it ends inside its header")
    with path.open("rb") as file:
        header = json.loads(file.read(8 + header_size)[8:])
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    if size < (whole := 8 + header_size + max(ends, default=0)):
        raise truncated(path, f"its header describes {whole:,}")
    return load_safetensors(str(path))
