"""This module compares a padded graph's end before and after lowering, on inputs that select rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.tail import ENOUGH_SAMPLES, NOTHING_SELECTED, Part, cut_at, noisy
from converters.evaluate.compare import compare
from converters.evaluate.runtime import CannotRun
from converters.findings import Check
from converters.graph.interface import Padding
from converters.predictor.runner import Arrays

_NAME = "lowered selection"


def prove_selection(
    source: ir.Model,
    lowered: ir.Model,
    padding: Padding,
    cut: list[str],
    feeds: Sequence[Arrays],
    tolerance: float,
) -> Check:
    try:
        seen = list(map(cut_at(source, {}, cut), feeds))
        runs = _selecting(cut_at(source, seen[0], padding.outputs), noisy(feeds, seen), padding)
    except CannotRun as error:
        return Check.not_run(_NAME, error.cause)
    try:
        tail = cut_at(lowered, seen[0], padding.outputs)
        pairs = [(wanted, tail(sample)) for sample, wanted in runs]
    except CannotRun as error:
        return Check(name=_NAME, status="failed", detail=error.cause)
    check = compare(_NAME, pairs, tolerance)
    if check.status != "failed" and not _differ([wanted for _, wanted in runs], padding):
        return Check.not_run(_NAME, NOTHING_SELECTED)
    return check


def _selecting(tail: Part, samples: Iterator[Arrays], padding: Padding) -> list[tuple[Arrays, Arrays]]:
    """Inputs and their results, up to a few beyond the first that selects rows."""
    runs, telling = [], 0
    for sample in samples:
        results = tail(sample)
        if all(np.isfinite(array).all() for array in results.values()):
            runs.append((sample, results))
            telling += _differ([wanted for _, wanted in runs], padding)
        if telling == ENOUGH_SAMPLES:
            break
    return runs


def _differ(results: Sequence[Arrays], padding: Padding) -> bool:
    """Whether every list of rows differs between two images, which padding alone never does."""

    def varies(name: str, shape: Sequence[int]) -> bool:
        return len({image.tobytes() for each in results for image in each[name].reshape(-1, *shape)}) > 1

    whole = {name: array.shape[1:] for first in results[:1] for name, array in first.items()}
    lists = [rows.outputs for rows in padding.rows] or [whole]
    return all(any(varies(*output) for output in shapes.items()) for shapes in lists)
