"""This check says whether two models gave the same outputs."""

from collections.abc import Iterable
from functools import partial

from converters.errors import EngineryError
from converters.findings import Check
from converters.heads.nms.proposals import in_same_order
from converters.heads.nms.rules import Nms
from converters.heads.table import head_of
from converters.predictor.comparison import compare_outputs
from converters.predictor.runner import Outputs

TOLERANCE = 1e-4
"""The largest difference allowed between two float32 results, as a share of the output's largest value."""


def compare(
    name: str, runs: Iterable[tuple[Outputs, Outputs]], tolerance: float = TOLERANCE, nms: Nms | None = None
) -> Check:
    """Checks pairs of (expected, actual) outputs by their head's criterion. `nms` is the graph's."""
    pairs: list[tuple[Outputs, Outputs]] = []
    try:
        pairs.extend((expected, in_same_order(expected, actual, tolerance)) for expected, actual in runs)
    except EngineryError:
        # A run that cannot be made must not excuse an earlier one that differs.
        if compare(name, pairs, tolerance, nms).status != "failed":
            raise
    head = head_of(pairs[0][0] if pairs else (), nms)
    status, detail, figures = compare_outputs(pairs, partial(head.compare, tolerance=tolerance))
    return Check(name=name, status=status, detail=detail, figures={} if status == "not_run" else figures)
