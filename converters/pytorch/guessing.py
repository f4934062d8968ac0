"""This module guesses the inputs that a network does not state, by its first layer and by trial."""

from __future__ import annotations

from typing import Any

import torch

from converters.frontends.declared import Declared
from converters.pytorch.calling import Flat, parameters_of

_COMMON_SIDES = (224, 32, 28, 64, 128, 256, 112, 96, 48, 299, 227, 160, 192, 320, 384, 416, 512, 640, 16, 8)


def guess_inputs(network: Any) -> list[Declared]:
    """Every required parameter is taken to be like the first. A size that can't be found is None."""
    parameters = parameters_of(network)
    names = [name for name, required in parameters.items() if required] or list(parameters)[:1] or ["input"]
    layers = (each for each in network.modules() if torch.is_tensor(getattr(each, "weight", None)))
    first = next((each for each in layers if each.weight.dim() > 1), None)
    dtype = "float32"
    shape: list[Any] = []
    if first is not None and getattr(first, "original_name", type(first).__name__) == "Embedding":
        dtype, shape = "int64", [None, None]
    elif first is not None:
        channels, sides = first.weight.shape[1] * getattr(first, "groups", 1), first.weight.dim() - 2
        tried = [[channels, *[side] * sides] for side in (_COMMON_SIDES if sides < 3 else (16, 32))]
        working = next((each for each in tried if _runs(network, names, each)), [channels, *[None] * sides])
        shape = [None, *working]
    return [Declared(name, dtype, shape) for name in names]


def _runs(network: Any, names: list[str], shape: list[int]) -> bool:
    try:
        with torch.no_grad():
            results = Flat(network, names, None).eval()(*(torch.zeros(2, *shape) for _ in names))
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
    # A view(-1, n) accepts too large a picture by making more samples of it.
    return bool(results[0].shape[:1] == (2,))
