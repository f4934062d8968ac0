"""Judges whether two models gave the same outputs."""

from collections.abc import Iterable

import numpy as np

from converters.findings import Check
from converters.graph.interface import DETECTION_OUTPUTS
from converters.heads.matching import Agreement, Outputs, holds_detections, match_exactly
from converters.heads.nms.rules import Nms
from converters.predictor.metrics import relative_error

TOLERANCE = 1e-4
"""The largest difference allowed between two float32 results, as a share of the output's largest value."""

# A wrongly decoded box looks just like one that lost a tie, so only a few may have that excuse.
_CONTESTED_SHARE = 0.1


def compare(
    name: str, runs: Iterable[tuple[Outputs, Outputs]], tolerance: float = TOLERANCE, nms: Nms | None = None
) -> Check:
    """Checks pairs of (expected, actual) outputs. Every expected output must be there and agree.

    The four detection outputs are matched as sets; `nms` tells which detections sit on a threshold.
    """
    worst, detections = 0.0, None
    compared: dict[str, bool] = {}
    for expected, actual in runs:
        as_sets = DETECTION_OUTPUTS if holds_detections(expected) else ()
        for output, wanted in expected.items():
            if problem := _unlike(wanted, actual.get(output), ordered=output not in as_sets):
                return Check(name=name, status="failed", detail=f"output '{output}' {problem}")
            if output in as_sets:
                continue
            error = relative_error(wanted, actual[output])
            if error > tolerance:
                detail = (
                    f"output '{output}' differs by {error:.3g} of its largest value; {tolerance:g} is allowed"
                )
                return Check(name=name, status="failed", detail=detail, figures={"relative_error": error})
            worst = max(worst, error)
            if wanted.size:
                compared[output] = compared.get(output, False) or bool(np.isfinite(wanted).any())
        if as_sets:
            detections = (detections or Agreement()) + match_exactly(expected, actual, tolerance, nms)
    if detections is not None:
        check = _judge_detections(name, detections, worst)
    elif compared:
        check = Check(name=name, status="passed", figures={"relative_error": worst})
    else:
        return Check.not_run(name, "the outputs held no finite value to compare")
    # NaN on both sides is no agreement, however well the other outputs do.
    if check.status == "passed" and (blank := [output for output, any_ in compared.items() if not any_]):
        return Check.not_run(name, f"output '{blank[0]}' held no finite value to compare")
    return check


def _judge_detections(name: str, found: Agreement, worst: float) -> Check:
    figures = {
        "relative_error": max(worst, found.error),
        "matched_detections": found.matched,
        "contested_detections": found.contested,
    }
    excusable = max(2, _CONTESTED_SHARE * found.matched) if found.matched else 0
    if found.missed or found.spurious or found.contested > excusable:
        detail = (
            f"{found.matched} detections match, but {found.missed} are missing, {found.spurious} are extra "
            f"and {found.contested} only overlap one of the other side"
        )
        return Check(name=name, status="failed", detail=detail, figures=figures)
    if not found.matched:
        return Check.not_run(name, "neither model detected anything in the inputs")
    return Check(name=name, status="passed", figures=figures)


def _unlike(expected: np.ndarray, actual: np.ndarray | None, ordered: bool) -> str:
    if actual is None:
        return "is missing"
    if actual.shape != expected.shape:
        return f"has shape {actual.shape}, not {expected.shape}"
    odd = ~np.isfinite(expected) | ~np.isfinite(actual)
    if ordered and not np.array_equal(expected[odd], actual[odd], equal_nan=expected.dtype.kind == "f"):
        return "has NaN or infinity in other places"
    return ""
