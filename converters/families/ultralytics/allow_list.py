"""This module loads a checkpoint whose pickle names only layers, tensors and what training leaves behind.

PyTorch's own allow-list would let the file call a listed class, and the constructors of Ultralytics' networks
evaluate text. Here no constructor runs: a layer starts blank, and the file only fills its attributes.
It runs in PyTorch's process, and keeps to Python 3.8.
"""

from __future__ import annotations

import collections
import importlib
import pickle
import re
import types
from pathlib import Path
from typing import Any, cast

import torch

from converters.errors import EngineryError
from converters.families.ultralytics.checkpoint import inert_class

_LAYER_MODULES = re.compile(
    r"((torch|ultralytics)\.nn\.modules|torchvision\.(models|ops))(\.[a-z]\w*)*|ultralytics\.nn\.tasks"
)
_RENAMED = {
    ("ultralytics.nn.modules.block", "Silence"): ("torch.nn.modules.linear", "Identity"),
    ("ultralytics.nn.tasks", "YOLOv10DetectionModel"): ("ultralytics.nn.tasks", "DetectionModel"),
}
_CONTAINERS = {each.__name__: each for each in (set, frozenset, dict, list, tuple, collections.OrderedDict)}
_TENSOR_MAKERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_parameter")
_LEFT_BY_TRAINING = re.compile(
    r"""ultralytics(\.yolo)?\.utils\ IterableSimpleNamespace
    | ultralytics((\.yolo)?\.utils\.(loss|tal) | \.(models|vit)\.utils\.(loss|ops))\ (v\d+)?[A-Z]\w*
    | ultralytics(\.yolo)?\.data\.augment\ (CenterCrop|ToTensor)
    | torchvision\.transforms\.transforms\ (Compose|Resize|CenterCrop|ToTensor|Normalize)
    | torchvision\.transforms\.functional\ InterpolationMode
    | numpy\ (dtype|ndarray) | numpy\._?core\.multiarray\ (scalar|_reconstruct) | _codecs\ encode
    | pathlib(\._local)?\ (Posix|Windows)Path | argparse\ Namespace""",
    re.VERBOSE,
)
"""Options, losses, transforms and scores. The network runs without them, so they are not even imported."""


class _Refused(pickle.UnpicklingError):
    """The argument is the name."""


def load_layers(path: Path) -> Any:
    """What the checkpoint holds."""
    module = types.ModuleType("allow_list")
    vars(module)["Unpickler"] = _Unpickler
    try:
        return torch.load(str(path), map_location="cpu", pickle_module=module, weights_only=False)
    except _Refused as refused:
        raise EngineryError(
            f"'{path.name}' names {refused}, which is not a layer of PyTorch or Ultralytics, and loading "
            "that can run any code.",
            "If you trust the file, add `allow_pickle: true, framework: ultralytics` to its source.",
        ) from None
    except RuntimeError as error:
        raise EngineryError(
            f"PyTorch cannot read the tensors of '{path.name}': {str(error).splitlines()[0]}",
            "A damaged file must be copied again.",
        ) from error


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module, name = _RENAMED.get((module, name), (module, name))
        module = "builtins" if module == "__builtin__" else module
        if module in ("builtins", "collections") and name in _CONTAINERS:
            return _CONTAINERS[name]
        if module == "torch._utils" and name in _TENSOR_MAKERS:
            return getattr(torch._utils, name)
        if module == "torch" and (
            name in ("Size", "device") or isinstance(vars(torch).get(name), torch.dtype)
        ):
            return getattr(torch, name)
        if (module, name) == ("builtins", "getattr"):
            return _forward_of
        if (module, name) == (
            "dill._dill",
            "_load_type",
        ):  # some releases saved with dill, where they found it
            return _container
        if _LEFT_BY_TRAINING.fullmatch(f"{module} {name}"):
            return inert_class(module, name)
        if _LAYER_MODULES.fullmatch(module):
            return _blank_maker(_layer(module, name))
        raise _Refused(f"{module}.{name}")


def _layer(module: str, name: str) -> type:
    try:
        found = vars(importlib.import_module(module))[name]
    except (ImportError, KeyError):
        library = module.partition(".")[0]
        raise EngineryError(
            f"The checkpoint has the layer {module}.{name}, which the installed {library} lacks.",
            f"Run `pip install -U {library}`, or name the environment that trained it in source.python.",
        ) from None
    is_layer = isinstance(found, type) and issubclass(found, torch.nn.Module)
    if is_layer and _LAYER_MODULES.fullmatch(found.__module__):  # and not one that it has only imported
        return cast(type, found)
    raise _Refused(f"{module}.{name}")


class _BlankMaker:
    """The file gets a subclass of this for a layer's class. However it is called, it gives a blank layer."""

    layer: type

    def __new__(cls, *_: Any) -> Any:
        return object.__new__(cls.layer)


def _blank_maker(layer: type) -> type:
    return type(layer.__name__, (_BlankMaker,), {"layer": layer})


def _forward_of(owner: Any, name: str) -> Any:
    """A pickle spells a method with getattr. Fused layers and the heads of earlier releases hold one."""
    if name in ("forward", "forward_fuse", "forward_split"):
        if isinstance(owner, torch.nn.Module):
            return types.MethodType(getattr(type(owner), name), owner)
        if isinstance(owner, type) and issubclass(owner, _BlankMaker):
            return getattr(owner.layer, name)
    if getattr(owner, "name", None) == "InterpolationMode":  # as Python 3.11 spells an enum's member
        return None
    raise _Refused(f"builtins.getattr for '{name}'")


def _container(name: str) -> Any:
    if name not in _CONTAINERS:
        raise _Refused(f"dill._dill._load_type for '{name}'")
    return _CONTAINERS[name]
