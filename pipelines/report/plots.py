"""This module works out the geometry of the report's plots. The template draws them as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipelines.report.outcome import Outcome
from pipelines.report.terminal import METRICS

LEFT, RIGHT, TOP, BOTTOM = 52, 500, 14, 170
_ACCURACY = {
    "top1": "top-1, %",
    "mask_map": "mask mAP, %",
    "keypoint_map": "keypoint mAP, %",
    "map": "mAP, %",
    "miou": "mIoU, %",
    "matched_detections": "matched detections, %",
    "agreement": "agreement with FP32, %",
    "sqnr_db": "SQNR, dB",
    "logit_sqnr_db": "logit SQNR, dB",
}


@dataclass(frozen=True)
class Axis:
    title: str
    values: tuple[float, ...]
    """Those of the ticks, in even steps from one end to the other."""
    start: float
    end: float
    log: bool = False

    def at(self, value: float) -> float:
        low, high = self.values[0], self.values[-1]
        value = min(max(value, low), high)
        share = math.log(value / low) / math.log(high / low) if self.log else (value - low) / (high - low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self.at(value), f"{value:g}") for value in self.values]


class Mark(NamedTuple):
    x: float
    y: float
    kind: str
    """A precision, or `clip`."""
    tip: str
    label: str = ""


class Plot(NamedTuple):
    title: str
    x: Axis
    y: Axis
    bars: Sequence[Mark] = ()
    dots: Sequence[Mark] = ()
    note: str = ""

    @property
    def bar_width(self) -> float:
        return round(min(18, 0.8 * (RIGHT - LEFT) / max(1, len(self.bars))), 2)


def _linear(title: str, values: Iterable[float], start: float, end: float) -> Axis:
    low, high = min(values := list(values)), max(values)
    span = high - low or abs(high) / 10 or 1
    unit = 10 ** math.floor(math.log10(span / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 5)
    first = math.floor(low / step)
    ticks = range(first, max(math.ceil(high / step), first + 1) + 1)
    return Axis(title, tuple(tick * step for tick in ticks), start, end)


def _logarithmic(title: str, values: list[float]) -> Axis:
    first, last = math.ceil(math.log10(min(values))) - 1, math.ceil(math.log10(max(values)))
    powers = range(max(first, last - 7), last + 1)
    return Axis(title, tuple(10.0**power for power in powers), BOTTOM, TOP, log=True)


def _layers_axis(count: int) -> tuple[Axis, list[float]]:
    places = [round(LEFT + (index + 0.5) * (RIGHT - LEFT) / count, 1) for index in range(count)]
    return Axis(f"{count} layers, input to output", (), LEFT, RIGHT), places


def _measured(outcome: Outcome, name: str, *figures: str) -> list[dict[str, Any]]:
    rows = outcome.findings("plan", "measurements").get(name) or []
    return [row for row in rows if all(_is_finite(row.get(key)) for key in figures)]


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def tradeoff(outcomes: list[Outcome]) -> Plot | None:
    """One model's accuracy against latency. Where no engine has run, size stands in for latency."""
    figures = {outcome: outcome.figures for outcome in outcomes if outcome.status == "built"}
    metric = next((name for name in _ACCURACY if any(name in known for known in figures.values())), None)
    if metric is None:
        return None
    if metric == "sqnr_db" and any("logit_sqnr_db" in outcome.limits for outcome in figures):
        metric = "logit_sqnr_db"
    in_decibels = metric.endswith("_db")
    # FP32 is what the others are measured against.
    sources = (known["source"][metric] for known in figures.values() if metric in known.get("source", ()))
    full = next(sources, None if metric in METRICS else 1.0)
    for outcome, known in figures.items():
        if outcome.precision == "fp32" and not in_decibels and full is not None:
            known.setdefault(metric, full)
    figures = {outcome: known for outcome, known in figures.items() if metric in known}
    note = "Accuracy is simulated on a CPU."
    if any("latency_ms" in known for known in figures.values()):
        against, cost, title, unit = "latency", "latency_ms", "median latency, ms", 1
    else:
        against, cost, title, unit = "size", "engine_bytes", "engine size, KiB", 1024
        note += " No engine has run, so there is no latency."
    scale = 1 if in_decibels else 100
    points = {o: (known[cost] / unit, known[metric] * scale) for o, known in figures.items() if cost in known}
    xs, ys = zip(*points.values(), strict=True)
    x = _linear(title, (0, *xs, max(xs) * 1.25), LEFT, RIGHT)
    y = _linear(_ACCURACY[metric], (min(ys) - 1, *ys), BOTTOM, TOP)
    dots = []
    for outcome, (across, up) in points.items():
        tip = f"{outcome.build.name}: {up:.4g} at {across:.4g}"
        label = f"{outcome.target} {outcome.precision}"
        dots.append(Mark(x.at(across), y.at(up), outcome.precision, tip, label))
    return Plot(f"Accuracy against {against}", x, y, dots=dots, note=note)


def layer_error(outcome: Outcome) -> Plot | None:
    rows = _measured(outcome, "layers", "sqnr_db")
    if not rows:
        return None
    x, places = _layers_axis(len(rows))
    y = _linear("SQNR, dB", (0, *(min(row["sqnr_db"], 80) for row in rows)), BOTTOM, TOP)
    bars = []
    for place, row in zip(places, rows, strict=True):
        tip = f"{row['layer']}: {row['sqnr_db']:.1f} dB, {row['precision']}"
        bars.append(Mark(place, y.at(row["sqnr_db"]), row["precision"], tip))
    worst = min(rows, key=lambda row: row["sqnr_db"])
    note = f"Higher is better; blue and grey stay in float. Noisiest: {worst['layer']}."
    return Plot(f"{outcome.precision.upper()} error by layer", x, y, bars, note=note)


def ranges(outcome: Outcome) -> Plot | None:
    rows = [row for row in _measured(outcome, "ranges", "max", "clip") if min(row["max"], row["clip"]) > 0]
    if not rows:
        return None
    x, places = _layers_axis(len(rows))
    y = _logarithmic("magnitude", [row[key] for row in rows for key in ("max", "clip")])
    bars, dots = [], []
    for place, row in zip(places, rows, strict=True):
        tip = f"{row['layer']}: largest {row['max']:.4g}, clipped at {row['clip']:.4g}"
        bars.append(Mark(place, y.at(row["max"]), "range", tip))
        dots.append(Mark(place, y.at(row["clip"]), "clip", tip))
    note = "Bars are the largest values seen; dots are the chosen clips."
    return Plot("Activation ranges", x, y, bars, dots, note)
