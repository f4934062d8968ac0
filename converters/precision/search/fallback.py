"""The search spends latency where it removes the most predicted loss, one step at a time.

A step keeps some layers in float, or rescales a tensor at the price of a pointwise kernel.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from converters.precision.search.latency import Latency

# No step is quite free, and the estimate is too rough to prefer those that it says would save time.
_LEAST_LATENCY = 1e-3


class Noise(NamedTuple):
    """This is one rounding's part of the loss."""

    loss: float
    layers: frozenset[str]
    """It is gone once all of these are in float."""
    tensor: str = ""
    """The tensor whose rescaling would leave `rescaled` of it."""
    rescaled: float = 0


@dataclass(frozen=True)
class Choice:
    """A choice is the steps taken so far, and what they are predicted to lead to."""

    kept: tuple[str, ...] = ()
    rescaled: tuple[str, ...] = ()
    loss: float = 0
    latency: float = 1
    """As a share of FP16's."""
    share: float = 1
    """Of the multiply-adds, in the low precision."""


class FallbackSearch:
    """`prices` has the latency that rescaling each tensor adds."""

    def __init__(
        self,
        noises: Sequence[Noise],
        quantized: Sequence[str],
        prices: Mapping[str, float],
        latency: Latency,
        macs: Mapping[str, int],
    ) -> None:
        self._latency, self._quantized = latency, latency.mask(quantized)
        self._prices = np.array(list(prices.values()))
        self._places = {name: place for place, name in enumerate(macs)}
        self._shares = np.array(list(macs.values())) / max(sum(macs.values()), 1)
        self._needs = np.array([latency.mask(noise.layers) for noise in noises], bool).reshape(
            len(noises), len(macs)
        )
        self._losses = np.array([[noise.loss, noise.rescaled] for noise in noises]).reshape(-1, 2)
        self._tensors = {name: place for place, name in enumerate(prices)}
        self._of_tensor = np.array([self._tensors.get(noise.tensor, -1) for noise in noises], int)
        self._groups = [sorted(group) for group in dict.fromkeys(noise.layers for noise in noises)]

    def predict(self, kept: Sequence[str] = (), rescaled: Sequence[str] = ()) -> Choice:
        quantized = self._quantized.copy()
        quantized[[self._places[name] for name in kept]] = False
        # The last place stands for every tensor that cannot be rescaled.
        left, chosen = self._needs @ quantized, np.zeros(len(self._tensors) + 1, bool)
        chosen[[self._tensors[name] for name in rescaled]] = True
        changed = chosen[self._of_tensor]
        loss = float(np.where(changed, self._losses[:, 1], self._losses[:, 0]) @ left)
        latency = self._latency.of(quantized) + self._prices[np.unique(self._of_tensor[changed & left])].sum()
        return Choice(tuple(kept), tuple(rescaled), loss, float(latency), float(self._shares @ quantized))

    def alone(self) -> dict[str, float]:
        """Each layer's part of the loss, with nothing in float."""
        parts = (self._losses[:, 0] / np.maximum(self._needs.sum(1), 1)) @ self._needs
        return {name: float(parts[place]) for name, place in self._places.items() if self._quantized[place]}

    def ranking(self, start: Choice) -> list[str]:
        """The layers that `start` quantizes, in the order in which a limit takes them out."""
        last = [start, *self.steps(start, math.inf, 0, rescale=False)][-1]
        rest = (name for name in self.alone() if name not in last.kept)
        return [*last.kept[len(start.kept) :], *rest]

    def without_slower(self, start: Choice, least_share: float) -> Choice:
        """Also keeps in float the layers that are faster there, the most sensitive first."""
        now, losses = start, self.alone()
        for name in sorted(losses, key=lambda name: -losses[name]):
            after = self.predict((*now.kept, name), now.rescaled)
            if after.latency < now.latency - _LEAST_LATENCY and after.share >= least_share:
                now = after
        return now

    def steps(
        self,
        start: Choice,
        most_latency: float,
        least_share: float,
        *,
        rescale: bool = True,
        share_price: float = 0,
    ) -> Iterator[Choice]:
        """Each is the last with the step added that removes the most loss for its latency."""
        now = start
        while True:
            options = [
                self.predict((*now.kept, *more), now.rescaled)
                for group in self._groups
                if (more := [name for name in group if name not in now.kept])
            ]
            fresh = (name for name in self._tensors if rescale and name not in now.rescaled)
            options += [self.predict(now.kept, (*now.rescaled, name)) for name in fresh]
            fitting = [
                each
                for each in options
                if each.loss < now.loss and each.latency <= most_latency
                if each.share >= min(least_share, now.share)
            ]
            if not fitting:
                return
            now = max(fitting, key=partial(worth, now, share_price=share_price))
            yield now


def worth(before: Choice, after: Choice, share_price: float = 0) -> float:
    """The share of the loss that a step removes, for each share of FP16's latency that it adds."""
    latency = max(after.latency - before.latency, _LEAST_LATENCY)
    return (1 - after.loss / before.loss) / (latency + share_price * (before.share - after.share))
