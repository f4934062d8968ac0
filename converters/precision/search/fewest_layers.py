"""Given a sensitivity analysis, this finds the fewest layers to keep in a higher precision."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

# Each try to give a layer back costs one run over the samples.
_MOST_RETURNS = 8

Holds = Callable[[tuple[str, ...]], bool]
LatencyOf = Callable[[Sequence[str]], float]


def candidates_to_keep(
    ranked: Sequence[str],
    costs: Mapping[str, int],
    allowance: float,
    holds: Holds,
    latency_of: LatencyOf = lambda kept: 0,
) -> Iterator[tuple[str, ...]]:
    """The fewest layers for which `holds`, then twice as many each time, up to the allowance.

    `ranked` has the most sensitive first, and the costs of those kept may add up to `allowance`.
    The order is fixed before any held-out sample is looked at, so those only accept or reject.
    """
    affordable: tuple[str, ...] = ()
    for name in ranked:
        if costs[name] <= allowance:
            affordable += (name,)
            allowance -= costs[name]
    kept = _fewest(affordable, cache(holds), latency_of)
    yield kept
    while more := [name for name in affordable if name not in kept]:
        kept += tuple(more[: len(kept) or 1])
        yield kept


def _fewest(affordable: tuple[str, ...], holds: Holds, latency_of: LatencyOf) -> tuple[str, ...]:
    """If the budget cannot hold, this gives them all."""
    # One or two layers are usually to blame, so start small and double.
    failing, count = 0, 1
    while not holds(affordable[:count]):
        if count >= len(affordable):
            return affordable
        failing, count = count, min(2 * count, len(affordable))
    count = bisect_left(range(count), True, lo=failing + 1, key=lambda size: holds(affordable[:size]))
    kept = affordable[:count]
    # The last one tipped the balance, and may have made an earlier one needless. But one that is quantized
    # between layers in float costs more in conversions than it saves.
    for name in kept[-2::-1][:_MOST_RETURNS]:
        fewer = tuple(other for other in kept if other != name)
        if latency_of(fewer) <= latency_of(kept) and holds(fewer):
            kept = fewer
    return kept
