"""This module lets a trace through adaptive pooling whose windows are uneven, as in PSPNet and UperNet."""

from __future__ import annotations

import warnings
from typing import Any
from unittest import mock

import torch


def traceable_pooling() -> Any:
    """Within this context such pooling is two matrix products. ONNX's AveragePool has only even windows."""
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
