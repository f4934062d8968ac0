"""Detections and other selected rows are matched as sets, since rounding alone can reorder them."""

from typing import Dict, Iterable, List, NamedTuple, Optional, Set, Tuple

import numpy as np

from .comparison import Verdict


class Matches(NamedTuple):
    """These are the counts of rows that found a partner on the other side, and of those that found none."""

    matched: int = 0
    """Pairs."""
    missed: int = 0
    """Expected, without a partner or an excuse."""
    spurious: int = 0
    """Not expected, and without an excuse."""
    contested: int = 0
    """Without a partner, on either side, but a tie or a threshold would explain it."""
    error: float = 0.0
    """The largest difference within a pair."""

    @classmethod
    def total(cls, parts: Iterable["Matches"]) -> "Matches":
        matched, missed, spurious, contested, errors = zip(cls(), *parts)
        return cls(sum(matched), sum(missed), sum(spurious), sum(contested), max(errors))

    @property
    def share(self) -> Optional[float]:
        """The share of both sides' rows that have a partner (F1). None if there was none to judge."""
        total = 2 * self.matched + self.missed + self.spurious
        return 2 * self.matched / total if total else None

    def verdict(self, needed: float, what: str, doubtful: int = 0) -> Verdict:
        """An engine's. So few as `doubtful` rows without a partner are too few to fail it."""
        share, lone = self.share, self.missed + self.spurious
        figures = {} if share is None else {"matched_share": round(share, 4), "detections": self.matched}
        short = lone and (share or 0) < needed
        if short and lone > doubtful:
            detail = f"{share:.1%} of the engine's and the graph's {what} match; {needed:.0%} must"
            return Verdict("failed", detail, figures)
        if short or 2 * self.matched <= self.contested:
            detail = f"the engine ran, but the recorded inputs gave too few clear {what} to compare; "
            return Verdict("not_run", detail + "give the model validation data that has some", figures)
        return Verdict("passed", "", figures)


def pair_up(cost: np.ndarray, allowed: np.ndarray) -> Tuple[List[int], List[int]]:
    """Pairs rows with columns, cheapest first."""
    partner: Dict[int, int] = {}
    used: Set[int] = set()
    for row, column in np.argwhere(allowed)[np.argsort(cost[allowed], kind="mergesort")].tolist():
        if row not in partner and column not in used:
            partner[row] = column
            used.add(column)
    return list(partner), list(partner.values())
