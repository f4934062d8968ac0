"""This module stands in for those of PyTorch's functions that its tracing exporter refuses or gets wrong."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Iterator
from unittest import mock

import torch


@contextlib.contextmanager
def traceable_functions() -> Iterator[None]:
    with _uneven_pooling(), _typed_linspace():
        yield


def _typed_linspace() -> Any:
    """The exporter ignores its `dtype`, so bounds made of sizes would turn all that follows to float64."""
    original = torch.linspace

    def linspace(*given: Any, **named: Any) -> Any:
        result = original(*given, **named)
        return result.to(result.dtype)

    return mock.patch.object(torch, "linspace", linspace)


def _uneven_pooling() -> Any:
    """ONNX's pooling has only even windows. Others, as in PSPNet and UperNet, are two matrix products."""
    original = torch.nn.functional.adaptive_avg_pool2d

    def pool(input: Any, output_size: Any) -> Any:
        asked = output_size if isinstance(output_size, (tuple, list)) else (output_size,) * 2
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_even = all(not count or side % count == 0 for side, count in zip(input.shape[-2:], asked))
        if is_even:
            return original(input, output_size)
        # Here int() warns, as it must: the products hold for this size alone.
        down, across = (
            _averages(int(side), int(count or side)) for side, count in zip(input.shape[-2:], asked)
        )
        return ((input @ across).transpose(-1, -2) @ down).transpose(-1, -2)

    return mock.patch.object(torch.nn.functional, "adaptive_avg_pool2d", pool)


def _averages(side: int, count: int) -> Any:
    """Each column averages one window."""
    windows = [range(at * side // count, -(-(at + 1) * side // count)) for at in range(count)]
    return torch.tensor([[(place in window) / len(window) for window in windows] for place in range(side)])
