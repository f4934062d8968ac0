"""This module says how a build differs from the same build on earlier nights."""

from collections.abc import Iterator
from typing import NamedTuple

from pipelines.report.outcome import Outcome
from pipelines.report.report import Change
from pipelines.report.terminal import METRICS, size_text

_OWN, _ENGINE = "own_", "engine_"
_SHARES = (
    METRICS
    | {"agreement": "agreement with FP32", "matched_detections": "matched detections"}
    | {_OWN + name: f"{words} against FP32's predictions" for name, words in METRICS.items()}
    | {_ENGINE + name: f"the engine's {words}" for name, words in METRICS.items()}
)
_COSTS = {"latency_ms": ("latency", "latency"), "engine_bytes": ("size", "engine size")}
_OF_ENGINE = (*_COSTS, *(_ENGINE + name for name in METRICS))
_KINDS = {figure: ("accuracy", name) for figure, name in (_SHARES | {"sqnr_db": "SQNR"}).items()} | _COSTS
"""The kind of change and the name, for each figure that is compared."""


class Past(NamedTuple):
    failed: bool
    """Whether it failed on the night before."""
    good: dict[str, float]
    """The figures of its last night with neither a failure nor a regression."""
    accepted: dict[str, float] | None = None
    """Each figure as it first was, or as it was last accepted. Where a history has none, `good` stands in."""


def _figures(outcome: Outcome) -> dict[str, float]:
    """A metric against the float model's own predictions is another figure than one against labels."""
    figures = outcome.figures
    own, engine = figures.pop("own_labels", False), figures.get("engine", {})
    flat = {
        _OWN + name if own and name in METRICS else name: value
        for name, value in figures.items()
        if isinstance(value, int | float)
    }
    return flat | {_ENGINE + name: engine[name] for name in METRICS if name in engine and not own}


def changes_of(outcome: Outcome, past: Past | None) -> Iterator[Change]:
    """The accepted figures catch a slow slide, and the last good night's a fall after a gain."""
    name = outcome.build.name
    if outcome.error:
        if past is None or not past.failed:
            yield Change(name, "newly failing", "fails" if past is None else "newly failing", True)
        return
    if past is None:
        return
    if past.failed:
        yield Change(name, "fixed", "fixed", False)
    limits, now = outcome.build.config.thresholds, _figures(outcome)
    accepted = past.good | (past.accepted or {})
    for figure in filter(past.good.__contains__, _KINDS):
        if figure not in now and figure.removeprefix(_OWN) in now:
            continue  # the data has been given labels
        if figure not in now:
            kind, words = _KINDS[figure]
            awaited = outcome.status == "kit" and figure in _OF_ENGINE
            yield Change(name, kind, f"{words} is no longer measured", not awaited)
            continue
        slide = _compare(name, figure, accepted[figure], now[figure], limits)
        if slide.regression:
            yield slide
        elif now[figure] != past.good[figure]:
            yield _compare(name, figure, past.good[figure], now[figure], limits)


def moved_on(past: Past | None, outcome: Outcome, accept: bool, regressed: bool) -> Past:
    """What the next night is compared with. A regression stays one until it is mended or accepted."""
    good, now = past.good if past else {}, _figures(outcome)
    accepted = good | ((past and past.accepted) or {})
    if outcome.error or regressed:
        return Past(bool(outcome.error), good, accepted)
    if accept:
        awaited = [figure for figure in _OF_ENGINE if outcome.status == "kit" and figure in good]
        return Past(False, {f: good[f] for f in awaited} | now, {f: accepted[f] for f in awaited} | now)
    return Past(False, good | now, now | accepted)


def _compare(name: str, figure: str, before: float, now: float, limits: dict[str, float]) -> Change:
    if figure in _SHARES:
        text = f"{_SHARES[figure]} {before:.1%} → {now:.1%}"
        return Change(name, "accuracy", text, round(before - now, 9) > limits["accuracy_drop"])
    if figure == "sqnr_db":
        text = f"SQNR {before:.1f} → {now:.1f} dB"
        return Change(name, "accuracy", text, before - now > limits["sqnr_drop"])
    if figure == "latency_ms":
        text = f"latency {before:.3g} → {now:.3g} ms"
        return Change(name, "latency", text, now > before * (1 + limits["latency_increase"]))
    text = f"engine {size_text(before)} → {size_text(now)}"
    return Change(name, "size", text, now > before * (1 + limits["size_increase"]))
