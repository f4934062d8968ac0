"""An engine agrees with its graph if each output is within the limits of the engine's precision."""

from functools import partial
from typing import Callable, Iterator, Optional, Sequence

from .class_maps import without_ties
from .comparison import Verdict, by_shape, compare_outputs
from .detections import match_detections, with_empty_masks
from .matching import Matches
from .outputs import DETECTION_OUTPUTS, EXTRA_OUTPUTS, Limits, Rows
from .rows import match_rows, require_sound_rows
from .runner import Pairs
from .tensors import require_numbers, similar_tensors

# Which column of some rows decides is a guess, so one swap among a few proves nothing either way.
_ONE_SWAP = 2


def compare_engine(
    pairs: Pairs, limits: Limits, score_threshold: Optional[float], lists: Sequence[Rows] = ()
) -> Verdict:
    """`pairs` holds the graph's and the engine's outputs for each run."""

    def as_sets(match: Callable[[Pairs], Matches], what: str, doubtful: int = 0) -> Iterator[Verdict]:
        """A size with too few rows to judge is no gap, so long as all sizes together have enough."""
        groups = [*by_shape(pairs), pairs]
        *by_size, whole = (match(group).verdict(limits.matched_share, what, doubtful) for group in groups)
        yield from (verdict for verdict in by_size if verdict.status == "failed")
        yield whole

    def criterion(pairs: Pairs) -> Iterator[Verdict]:
        require_numbers(pairs)
        pairs = [(wanted, without_ties(wanted, got, limits.score)) for wanted, got in pairs]
        selected = {name for rows in lists for name in (rows.count, *rows.outputs)}
        selected.update(() if score_threshold is None else DETECTION_OUTPUTS + EXTRA_OUTPUTS)
        yield from similar_tensors(pairs, [name for name in pairs[0][0] if name not in selected], limits)
        if score_threshold is not None:
            match = partial(match_detections, limits=limits, threshold=score_threshold)
            further = "".join(f" with their '{name}'" for name in EXTRA_OUTPUTS if name in pairs[0][0])
            yield from as_sets(match, "detections" + further)
        for rows in lists:
            require_sound_rows(rows, pairs)
            what = "rows of " + ", ".join(f"'{name}'" for name in rows.outputs)
            yield from as_sets(partial(match_rows, rows, tolerance=limits.score), what, _ONE_SWAP)

    return compare_outputs([(with_empty_masks(wanted), got) for wanted, got in pairs], criterion)
