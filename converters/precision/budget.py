"""Holds measured figures against the accuracy budget."""

from converters.errors import EngineryError
from converters.precision.accuracy import Figures
from converters.settings.precision import Accuracy

DEFAULT_SQNR_DB = 15.0
DEFAULT_AGREEMENT = 0.85
DEFAULT_MATCHED = 0.8
# With fewer, one borderline box would decide the default rule.
_FEWEST_DETECTIONS = 10

_NEEDS = {
    "sqnr_db": "a float output",
    "agreement": "an output with a score for each class",
    "top1": "class scores, and validation data with labels",
    "top1_drop": "class scores, and validation data with labels",
    "matched_detections": (
        "the four standard detection outputs, which padded rows are not, and data that holds detections"
    ),
}


def shortfalls(figures: Figures, budget: Accuracy) -> list[str]:
    """Each limit that is broken, in words. Empty if the budget holds."""
    lowest = [
        ("SQNR", figures.sqnr_db, budget.sqnr_db, " dB"),
        ("agreement with FP32", figures.agreement, budget.agreement, ""),
        ("top-1", figures.top1, budget.top1, ""),
        ("the share of matched detections", figures.matched_detections, budget.matched_detections, ""),
    ]
    if budget.top1_drop is not None and figures.top1_fp32 is not None:
        lowest.append(("top-1", figures.top1, figures.top1_fp32 - budget.top1_drop, ""))
    if budget.sqnr_db is None:
        lowest.append(("SQNR", figures.logit_sqnr_db, DEFAULT_SQNR_DB, " dB"))
    if budget.agreement is None:
        lowest.append(
            ("agreement with FP32, forgiving near ties,", figures.clear_agreement, DEFAULT_AGREEMENT, "")
        )
    if budget.matched_detections is None and (figures.detections or 0) >= _FEWEST_DETECTIONS:
        lowest.append(("the share of matched detections", figures.matched_detections, DEFAULT_MATCHED, ""))
    return [
        f"{what} is {value:.3g}{unit}, under {limit:.3g}{unit}"
        for what, value, limit, unit in lowest
        # A limit of 0 is none; the slack keeps a share that equals its limit from failing by rounding.
        if value is not None and limit and value < limit - 1e-9
    ]


def refuse_unmeasurable(figures: Figures, budget: Accuracy) -> None:
    """A limit that cannot be measured must not pass unnoticed."""
    for setting, needs in _NEEDS.items():
        limit = getattr(budget, setting)
        asked = limit is not None if setting == "top1_drop" else bool(limit)
        if asked and getattr(figures, setting.removesuffix("_drop")) is None:
            raise EngineryError(
                f"accuracy.{setting} cannot be measured: it needs {needs}.",
                "Provide that, or remove the limit. Labels follow the names in a list file, or are "
                "an array `labels` in an .npz file.",
            )
    if (
        budget.top1_drop is not None
        and figures.top1_fp32 is not None
        and figures.top1_fp32 <= budget.top1_drop
    ):
        raise EngineryError(
            f"accuracy.top1_drop could never fail: FP32's own top-1 is {figures.top1_fp32:.3g}.",
            "Check `preprocess`, and that the labels count from 0 in the order of the model's classes.",
        )
