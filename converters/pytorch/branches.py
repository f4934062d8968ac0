"""This module finds where the network's Python code may go another way than it did for the export."""

from __future__ import annotations

import contextlib
import math
import random
import sys
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence
from unittest import mock

import torch

from converters.pytorch.messages import Sizes

_MOST_SIZES, _MOST_RUNS = 4096, 24


def lines_that_read_values(network: Any, example: Sequence[Any]) -> set[str]:
    """Where Python takes a value out of a tensor. Outside a trace a size is an int, so sizes do not show."""
    lines = set()

    def noting(method: Any) -> Any:
        def read(tensor: Any) -> Any:
            caller = sys._getframe(1)
            lines.add(f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}")
            return method(tensor)

        return read

    with contextlib.ExitStack() as patches:
        for name in ("__bool__", "__int__", "__float__", "__index__", "item", "tolist"):
            patches.enter_context(mock.patch.object(torch.Tensor, name, noting(getattr(torch.Tensor, name))))
        network(*example)
    return lines


def conditions_of(symbols: Sequence[tuple[str, Any]]) -> tuple[dict[str, str], list[str]] | None:
    """Each symbol's axis, and what torch.export took for true of them. The graph checks none of that."""
    try:
        from torch.utils._sympy.printers import PythonPrinter
    except ImportError:  # before PyTorch 2.6
        return None

    guards = symbols[0][1].node.shape_env.guards if symbols else []
    axes = {str(size.node._expr): axis for axis, size in symbols}
    known = (guard.expr for guard in guards if {str(each) for each in guard.expr.free_symbols} <= set(axes))
    return axes, list(dict.fromkeys(map(PythonPrinter().doprint, known)))


def sizes_to_check(
    example: Sizes, spans: Mapping[str, Sequence[int]], conditions: tuple[dict[str, str], list[str]] | None
) -> list[Sizes]:
    """For each condition, a few sizes that break it. Where they are not known, a spread of sizes."""
    candidates = list(_candidates(example, spans))
    if conditions is None:
        return _spread(candidates, _MOST_RUNS)
    axes, texts = conditions
    values = [{symbol: sizes[axis] for symbol, axis in axes.items()} for sizes in candidates]
    chosen: list[Sizes] = []
    for text in texts:
        code = compile(text, "<guard>", "eval")
        breaking = [sizes for sizes, named in zip(candidates, values) if not _holds(code, named)]
        # The network may take only multiples of its stride, so the roundest are tried too.
        roundest = sorted(breaking, key=lambda sizes: -sum((n & -n).bit_length() for n in sizes.values()))
        if len([sizes for sizes in breaking if sizes in chosen]) < min(len(breaking), 3):
            chosen += [sizes for sizes in (*_spread(breaking, 2), *roundest[:1]) if sizes not in chosen]
    return chosen


def _holds(code: Any, sizes: Sizes) -> bool:
    try:
        return bool(eval(code, {"math": math, "torch": torch}, sizes))
    except (ArithmeticError, NameError):
        return False


def _candidates(example: Sizes, spans: Mapping[str, Sequence[int]]) -> Iterator[Sizes]:
    """Every size of each axis alone, and then mixtures."""
    for axis, (low, high) in spans.items():
        yield from ({**example, axis: size} for size in _spread(range(low, high + 1), _MOST_SIZES))
    draw = random.Random(0).randint
    for _ in range(256 if len(spans) > 1 else 0):
        yield {axis: draw(*span) for axis, span in spans.items()}


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    count = min(len(items), most)
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]
