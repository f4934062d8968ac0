"""This module builds a network by calling the user's own code."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, Mapping, Sequence

import torch

from converters.errors import EngineryError, suggest

_SEE_THE_LOG = "It runs in its file's folder, on the CPU. The log holds the traceback."


def build_network(
    path: str | None, module: str, roots: Sequence[str], factory: str, args: Mapping[str, Any]
) -> Any:
    """Imports `module` from the roots given, and calls its factory."""
    if path:
        os.chdir(Path(path).parent)
    sys.path[:0] = roots[:1]
    sys.path += roots[1:]
    maker = _attribute(_imported(module, path), factory)
    if isinstance(maker, torch.nn.Module):
        return maker
    try:
        inspect.signature(maker).bind(**args)
    except TypeError as error:
        takes = f"It takes {inspect.signature(maker)}." if callable(maker) else "Name a function or a class."
        raise EngineryError(f"source.args does not suit '{factory}': {error}.", takes) from error
    try:
        network = maker(**args)
    except Exception as error:
        raise EngineryError(f"The factory '{factory}' failed: {explained(error)}", _SEE_THE_LOG) from error
    if not isinstance(network, torch.nn.Module):
        raise EngineryError(
            f"The factory '{factory}' returned a {type(network).__name__}, not a torch.nn.Module.",
            "Name a function or class that gives the network alone.",
        )
    return network


def _imported(name: str, path: str | None) -> ModuleType:
    try:
        if path and ("." in Path(path).stem or _taken(name, path)):
            return _from_file(path)
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise EngineryError(
            f"Importing '{name}' failed: there is no module '{error.name}' in {sys.executable}.",
            "Install it there, or name an environment that has it in source.python.",
        ) from error
    except (Exception, SystemExit) as error:  # a training script may parse its arguments on import
        raise EngineryError(f"Importing '{name}' failed: {explained(error)}", _SEE_THE_LOG) from error


def explained(error: BaseException) -> str:
    """An error of the user's code, with the last of their own lines that led to it."""
    ours = (str(Path(__file__).parent), str(Path(os.__file__).parent), "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not each.filename.startswith(ours) and "-packages" not in each.filename]
    where = f" (at {Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: " + "".join(str(error).strip().splitlines()[-1:]) + where


def _taken(name: str, path: str) -> bool:
    """Whether a loaded module has the file's name already, as it would for code.py or random.py."""
    return name in sys.modules and getattr(sys.modules[name], "__file__", None) != path


def _from_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("enginery_factory", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _attribute(owner: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        if not hasattr(owner, name):
            public = [key for key, value in vars(owner).items() if callable(value) and key[:1] != "_"]
            raise EngineryError(f"source.factory: '{owner.__name__}' has no '{name}'.", suggest(name, public))
        owner = getattr(owner, name)
    return owner
