"""This module seeds the random numbers, and finds the tensors that may have come from them."""

from __future__ import annotations

import hashlib
import numbers
import random
from typing import Any, Iterator

import numpy as np
import torch

_SEEDERS = ((random, "seed"), (np.random, "seed"), (torch, "manual_seed"), (torch.random, "manual_seed"))


def seed_everything(shift: int) -> None:
    """A seed that the user's code sets is shifted too: weights from a fixed seed are as untrained as any."""
    for module, name in _SEEDERS:
        seeder = getattr(module, name)
        seeder(shift)
        if shift:
            setattr(module, name, _shifted(seeder, shift))


def _shifted(seeder: Any, shift: int) -> Any:
    def seed(*given: Any, **named: Any) -> Any:
        first = next(iter((*given, *named.values())), None)
        return seeder(int(first) ^ shift) if isinstance(first, numbers.Integral) else seeder(*given, **named)

    return seed


def unloaded_digests(network: Any, has_weights: bool) -> dict[str, str]:
    """A hash of each tensor that source.weights has not filled. That fills the whole state dict."""
    loaded = {id(each) for each in network.state_dict(keep_vars=True).values()} if has_weights else set()
    digests: dict[str, str] = {}
    for name, tensor in _tensors(network):
        if id(tensor) not in loaded:
            digests[name] = digests.get(name, "") + _digest(tensor)
    return digests


def _tensors(network: Any) -> Iterator[tuple[str, Any]]:
    yield from network.named_parameters()
    yield from network.named_buffers()
    for path, module in network.named_modules():
        for name, value in vars(module).items():
            for item in value if isinstance(value, (list, tuple)) else (value,):
                # PyTorch does not save a layer that is kept in a plain list.
                held = item.parameters() if isinstance(item, torch.nn.Module) else [item]
                for tensor in filter(torch.is_tensor, held):
                    yield f"{path}.{name}".lstrip("."), tensor


def _digest(tensor: Any) -> str:
    if torch.nn.parameter.is_lazy(tensor):  # it gets its random values at the first call
        return str(torch.initial_seed())
    if tensor.is_meta:
        return ""
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense() if tensor.is_sparse else tensor
    return hashlib.sha256(dense.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()).hexdigest()
