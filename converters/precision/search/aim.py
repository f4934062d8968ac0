"""The aim is the share of the float model's metric that a plan tries to retain. Missing it is no failure."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

from converters.aims import HARDLY_FASTER, USUAL_AIM
from converters.precision.search.fallback import Choice, FallbackSearch, worth

# Before any labelled sample shows a need, the aim may cost this slowdown, and leaves this share of the
# multiply-adds.
_SLOWDOWN, _LEAST_SHARE = 1.1, 0.9
# The prediction can be off by this factor, so the search goes on until the loss is that far under the aim's.
# While it is that far over, the plan may get almost as slow as FP16.
_FAR_OFF = 2
# Since so few multiply-adds may leave, a share of them counts as this much latency when steps are compared.
_SHARE_PRICE = 0.3
# A step is worth taking if it removes this many percent of the loss for each percent of latency.
_WORTH = 1.5
# A rescaling that costs no time may still clip more on new data, so it must remove some of the loss.
_LEAST_SAVING = 0.002
_FURTHER_TRIES = 3
# These losses are about 19 dB, and the 15 dB under which a build fails.
_NEAR_COLLAPSE, _COLLAPSE = 8, 20


class Aim:
    """`retain` is the user's limit, if there is one. Without `can_keep`, no layer can be in float."""

    def __init__(
        self,
        search: FallbackSearch,
        prices: Mapping[str, float],
        retain: float | None,
        *,
        can_keep: bool = True,
    ) -> None:
        self._search, self._can_keep = search, can_keep
        self.retain = USUAL_AIM if retain is None else retain
        self._plain = plain = search.predict()
        free = (name for name, price in prices.items() if not price)
        useful = [name for name in free if search.predict((), [name]).loss < plain.loss - _LEAST_SAVING]
        self._start = search.predict((), useful)

    @property
    def is_out_of_reach(self) -> bool:
        """Whether the model is predicted to come near a collapse, for all that the aim may spend."""
        return self._predicted.loss > _NEAR_COLLAPSE

    @property
    def collapses(self) -> bool:
        """Whether it is predicted to, even with a third of the multiply-adds in float."""
        further = self._search.steps(self._predicted, math.inf, 2 / 3)
        return self._predicted.loss > _COLLAPSE and all(each.loss > _COLLAPSE for each in further)

    @cached_property
    def _predicted(self) -> Choice:
        now, enough = self._start, (1 - self.retain) / (1 - USUAL_AIM)
        slower = self._plain.latency * _SLOWDOWN
        slowest = slower if self._plain.latency > HARDLY_FASTER else HARDLY_FASTER
        tiers = ((_FAR_OFF * enough, slowest), (enough / _FAR_OFF, min(slower, slowest)))
        for most_loss, most_latency in tiers if self._can_keep else ():
            steps = self._search.steps(now, most_latency, _LEAST_SHARE, share_price=_SHARE_PRICE)
            for after in steps if now.loss > most_loss else ():
                if worth(now, after) < _WORTH or (now := after).loss <= most_loss:
                    break
        return self._search.without_slower(now, _LEAST_SHARE) if self._can_keep else now

    def choices(self) -> Iterator[Choice]:
        """The one that is predicted to reach the aim, or comes nearest. Then some with half the loss each.

        Those keep at least half of the time that the low precision saves.
        """
        now, fastest = self._predicted, self._plain.latency
        yield now
        for _ in range(_FURTHER_TRIES * self._can_keep):
            best = now
            for best in self._search.steps(now, (1 + fastest) / 2, 0.5):
                if best.loss <= now.loss / 2:
                    break
            if best is now:
                return
            yield (now := best)
