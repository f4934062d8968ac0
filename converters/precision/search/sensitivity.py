"""Given a sensitivity analysis, this finds the fewest layers to keep in a higher precision."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

# Each try to give a layer back costs one run over the samples.
_MOST_RETURNS = 8

Holds = Callable[[tuple[str, ...]], bool]


def candidates_to_keep(
    ranked: Sequence[str], costs: Mapping[str, int], allowance: float, holds: Holds
) -> Iterator[tuple[str, ...]]:
    """The fewest layers for which `holds`, then twice as many each time, up to the allowance.

    The order is fixed before any held-out sample is looked at, so those only accept or reject.
    """
    kept, affordable = fewest_kept(ranked, costs, allowance, holds), _affordable(ranked, costs, allowance)
    yield kept
    while more := [name for name in affordable if name not in kept]:
        kept += tuple(more[: len(kept) or 1])
        yield kept


def _affordable(ranked: Sequence[str], costs: Mapping[str, int], allowance: float) -> tuple[str, ...]:
    affordable: tuple[str, ...] = ()
    for name in ranked:
        if costs[name] <= allowance:
            affordable += (name,)
            allowance -= costs[name]
    return affordable


def fewest_kept(
    ranked: Sequence[str], costs: Mapping[str, int], allowance: float, holds: Holds
) -> tuple[str, ...]:
    """From layers ranked most sensitive first, whose costs may add up to `allowance`.

    If the budget cannot hold, gives the most that the allowance covers.
    """
    holds, affordable = cache(holds), _affordable(ranked, costs, allowance)
    # One or two layers are usually to blame, so start small and double.
    failing, count = 0, 1
    while not holds(affordable[:count]):
        if count >= len(affordable):
            return affordable
        failing, count = count, min(2 * count, len(affordable))
    count = (
        failing + 1 + bisect_left(range(failing + 1, count), True, key=lambda size: holds(affordable[:size]))
    )
    kept = affordable[:count]
    # The last one tipped the balance, and may have made an earlier one needless.
    for name in kept[-2::-1][:_MOST_RETURNS]:
        if holds(fewer := tuple(other for other in kept if other != name)):
            kept = fewer
    return kept
