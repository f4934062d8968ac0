"""Holds measured figures against the accuracy budget."""

from collections.abc import Sequence

from converters.data.dataset import FEWEST_HELD_OUT
from converters.errors import EngineryError
from converters.evaluate.accuracy import Figures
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
_WORDS = {
    "sqnr_db": "SQNR",
    "logit_sqnr_db": "SQNR",
    "agreement": "agreement with FP32",
    "clear_agreement": "agreement with FP32, forgiving near ties,",
    "top1": "top-1",
    "matched_detections": "the share of matched detections",
}


def limits(figures: Figures, budget: Accuracy) -> dict[str, float]:
    """The figures that are judged, each with the lowest value that passes."""
    lowest = {name: getattr(budget, name) for name in ("sqnr_db", "agreement", "top1", "matched_detections")}
    if budget.top1_drop is not None and figures.top1_fp32 is not None:
        lowest["top1"] = max(budget.top1 or 0, figures.top1_fp32 - budget.top1_drop)
    if budget.sqnr_db is None:
        lowest["logit_sqnr_db"] = DEFAULT_SQNR_DB
    # Among a few samples, one would decide the default rule.
    if budget.agreement is None and figures.samples >= FEWEST_HELD_OUT:
        lowest["clear_agreement"] = DEFAULT_AGREEMENT
    if budget.matched_detections is None and (figures.detections or 0) >= _FEWEST_DETECTIONS:
        lowest["matched_detections"] = DEFAULT_MATCHED
    # A limit of 0 is none.
    return {name: limit for name, limit in lowest.items() if limit and getattr(figures, name) is not None}


def shortfalls(figures: Figures, budget: Accuracy) -> list[str]:
    """Each limit that is broken, in words. Empty if the budget holds."""
    broken = []
    for name, limit in limits(figures, budget).items():
        value, unit = getattr(figures, name), " dB" if name.endswith("_db") else ""
        # The slack keeps a share that equals its limit from failing by rounding.
        if not value >= limit - 1e-9:
            broken.append(f"{_WORDS[name]} is {value:.3g}{unit}, under {limit:.3g}{unit}")
    return broken


def refuse_limits(names: Sequence[str], reason: str, fix: str) -> None:
    """Raises if there are any: a limit that cannot be measured must not pass unnoticed."""
    if names:
        listed = ", ".join(f"accuracy.{name}" for name in names)
        raise EngineryError(f"{listed} cannot be measured: {reason.rstrip('.')}.", fix)


def refuse_unmeasurable(figures: Figures, budget: Accuracy) -> None:
    for name in budget.asked:
        if getattr(figures, name.removesuffix("_drop")) is None:
            refuse_limits(
                [name],
                f"it needs {_NEEDS[name]}",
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
