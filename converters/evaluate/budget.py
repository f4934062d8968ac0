"""These functions hold measured figures against the accuracy budget."""

from collections.abc import Sequence

from converters.errors import EngineryError
from converters.evaluate.figures import Figures
from converters.heads.table import tasks
from converters.settings.precision import ABSOLUTE_LIMITS, Accuracy

_METRICS = {name: metric for task in tasks() for name, metric in task.metrics.items()}


def words_for(figure: str) -> str:
    return _METRICS[figure].words


def limits(figures: Figures, budget: Accuracy) -> dict[str, float]:
    """The figures that are judged, each with the lowest value that passes."""
    lowest = {name: getattr(budget, name) for name in _METRICS if hasattr(budget, name)}
    for task in tasks():
        lowest |= task.limits(figures, budget)
    # A limit of 0 is none.
    return {name: limit for name, limit in lowest.items() if limit and getattr(figures, name) is not None}


def shortfalls(figures: Figures, budget: Accuracy) -> list[str]:
    """Each limit that is broken, in words. Empty if the budget holds."""
    broken = []
    for name, limit in limits(figures, budget).items():
        value, unit = getattr(figures, name), " dB" if name.endswith("_db") else ""
        # The slack keeps a share that equals its limit from failing by rounding.
        if not value >= limit - 1e-9:
            digits = 3 if f"{value:.3g}" != f"{limit:.3g}" else 5
            broken.append(f"{words_for(name)} is {value:.{digits}g}{unit}, under {limit:.{digits}g}{unit}")
    return broken


def refuse_limits(names: Sequence[str], reason: str, fix: str) -> None:
    """Raises if there are any: a limit that cannot be measured must not pass unnoticed."""
    if names:
        listed = ", ".join(f"accuracy.{name}" for name in names)
        raise EngineryError(f"{listed} cannot be measured: {reason.rstrip('.')}.", fix)


def refuse_unmeasurable(figures: Figures, budget: Accuracy) -> None:
    for name in budget.asked:
        measured = "retained" if name == "retain" else name.removesuffix("_drop")
        if getattr(figures, measured) is None or (name in ABSOLUTE_LIMITS and not figures.labelled):
            refuse_limits(
                [name],
                f"it needs {_METRICS[measured].needs}",
                "Provide that, or remove the limit. Labels come from a data set in validation.data, follow "
                "the names in a list file, or are an array `labels` in an .npz file.",
            )
    drop, own = budget.top1_drop, figures.top1_fp32
    if drop is not None and own is not None and own <= drop:
        raise EngineryError(
            f"accuracy.top1_drop could never fail: FP32's own top-1 is {own:.3g}.",
            "Check `preprocess`, and that the labels count from 0 in the order of the model's classes.",
        )
