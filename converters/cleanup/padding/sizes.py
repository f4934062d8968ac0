"""This module holds sizes that depend on the image, and the arithmetic that graphs do with them.

A size is a table of its value for every possible count of selected rows. So `min(n, 300)` has a known bound,
two sizes are known to be equal, and `n + (300 - n)` is known to be 300.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from converters.errors import Unsupported


@dataclass(frozen=True, eq=False)
class Size:
    count: ir.Value
    """int64 [1]: how many rows a node selected."""
    table: np.ndarray

    def capped(self, most: int) -> "Size":
        return Size(self.count, np.minimum(self.table, most))

    def settled_from(self) -> int:
        """The count beyond which it no longer changes."""
        return int(np.flatnonzero(self.table != self.table[-1]).max(initial=-1)) + 1

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size):
            return False
        return self.count is other.count and np.array_equal(self.table, other.table)

    def __hash__(self) -> int:
        return hash(self.count)


Dim = int | Size


class Unrelated(Unsupported):
    def __init__(self) -> None:
        super().__init__("joins the rows of two different selections")


def bound(dim: Dim) -> int:
    """The largest that it can be."""
    return int(dim.table.max() if isinstance(dim, Size) else dim)


def combine(function: Callable[..., np.ndarray], *dims: Dim) -> Dim:
    """A function of sizes, element by element. It is a plain number if no count changes it."""
    counts = [dim.count for dim in dims if isinstance(dim, Size)]
    if len(set(counts)) > 1:
        raise Unrelated
    table = np.asarray(function(*(dim.table if isinstance(dim, Size) else dim for dim in dims)))
    return Size(counts[0], table) if (table != table.flat[0]).any() else table.flat[0].item()


def added(dims: Iterable[Dim]) -> Dim:
    return combine(lambda *terms: np.asarray(sum(terms)), *dims)


def product(dims: Iterable[Dim]) -> Dim:
    return combine(lambda *factors: reduce(np.multiply, factors, np.array(1)), *dims)


def common(dims: Iterable[Dim]) -> Dim:
    """The size of an axis on which several tensors must agree."""
    first, *others = dims
    if any(other != first for other in others):
        raise Unrelated
    return first


def broadcast(shapes: Iterable[Iterable[Dim]]) -> list[Dim]:
    axes = zip_longest(*(list(shape)[::-1] for shape in shapes), fillvalue=1)
    return [common([dim for dim in dims if dim != 1] or [1]) for dims in axes][::-1]
