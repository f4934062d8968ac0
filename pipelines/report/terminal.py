"""This module prints the table and messages that end a run."""

import os
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence

from pipelines.report.layout import LOG
from pipelines.report.outcome import Outcome
from pipelines.report.report import Report
from pipelines.report.verdict import verdict_of
from pipelines.request import EXAMPLE

_COLOURS = {"failed": "red"}
_MOST_VERDICTS = 12
METRICS = {
    "top1": "top-1",
    "mask_map": "mask mAP",
    "keypoint_map": "keypoint mAP",
    "map": "mAP",
    "miou": "mIoU",
}
_FIGURES = {name: (words, "{:.1%}") for name, words in METRICS.items()} | {
    "retained": ("retains", "{:.1%}"),
    "agreement": ("agrees", "{:.1%}"),
    "clear_agreement": ("agrees or ties", "{:.1%}"),
    "matched_detections": ("detections", "{:.1%}"),
    "sqnr_db": ("SQNR", "{:.1f} dB"),
    "logit_sqnr_db": ("logit SQNR", "{:.1f} dB"),
}


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def size_text(size: float) -> str:
    unit = next((power for power in (3, 2, 1) if size >= 1024**power), 0)
    return f"{size / 1024**unit:.{1 if unit else 0}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def accuracy_text(outcome: Outcome) -> str:
    """The figures that the accuracy budget judged, each beside its limit. Metrics are always shown."""
    figures, limits, parts = outcome.figures, outcome.limits, []
    for name, (words, form) in _FIGURES.items():
        is_metric = name in METRICS or name == outcome.metric.get("name")
        is_share = name == "retained" and outcome.precision != "fp32" and not figures.get("own_labels")
        if name not in limits and not ((is_metric or is_share) and name in figures):
            continue
        if name == "logit_sqnr_db" and figures[name] == figures.get("sqnr_db"):
            words = "SQNR"
        beside = _beside_source(outcome, name) if name in METRICS else []
        beside += [f"min {form.format(limits[name])}"] if name in limits else []
        parts.append(f"{words} {form.format(figures[name])}" + (f" ({', '.join(beside)})" if beside else ""))
    return ", ".join(parts)


def _beside_source(outcome: Outcome, name: str) -> list[str]:
    figures = outcome.figures
    if figures.get("own_labels"):
        return ["FP32's predictions as labels"]
    if outcome.precision == "fp32" or name not in figures.get("source", ()):
        return []
    is_main = name == outcome.metric.get("name") and "interval" in figures
    interval = (
        ["{:+.1f} to {:+.1f} points".format(*(100 * end for end in figures["interval"]))] if is_main else []
    )
    return [f"FP32 {figures['source'][name]:.1%}", *interval]


def device_text(outcome: Outcome) -> str:
    if not outcome.verified:
        return "not run" if outcome.status == "built" else "-"
    latency = outcome.figures.get("latency_ms")
    parts = ["matches", *([f"{latency:.3g} ms"] if latency else [])]
    if engine := outcome.figures.get("engine"):
        name = outcome.metric["name"]
        parts.append(f"{_FIGURES[name][0]} {engine[name]:.1%} (simulated {engine['simulation'][name]:.1%})")
    return ", ".join(parts)


def result_word(outcome: Outcome) -> str:
    if outcome.status == "built" and outcome.stages[-1].cached:
        return "reused"
    return f"{outcome.stages[-1].task} done" if outcome.status == "partial" else outcome.status


def result_cells(outcome: Outcome) -> tuple[str, str, str]:
    return result_word(outcome), device_text(outcome), accuracy_text(outcome) or "-"


def show(report: Report) -> None:
    lines = _table(report.builds) if report.builds else []
    lines += _notes(report.builds) + report.notes
    for change in report.changes or ():
        lines.append(f"{'Regression' if change.regression else 'Change'}: {change.build}: {change.text}")
    if release := report.release:
        lines.append(f"Released: {release['archive']}")
        gaps = {"Never ran on a device": release["never_ran"], "Left out": release["left_out"]}
        lines += [f"  {words}: {', '.join(builds)}" for words, builds in gaps.items() if builds]
    if report.builds:
        if report.builds[0].build.config.path == str(EXAMPLE) and os.path.exists("enginery.yaml"):
            lines.append("This is the packaged example. For your own models, add --config enginery.yaml.")
        lines += ["", *_verdicts(report.builds), ""]
        lines.append(f"Report: {report.out / 'report.html'}")
    if lines:
        print("\n".join(lines), flush=True)
    failures = {outcome.error: outcome for outcome in reversed(report.builds) if outcome.error}
    for error, outcome in reversed(failures.items()):
        print(f"\n{error}\nLog: {outcome.folder / LOG}", file=sys.stderr)
    if report.error:
        print(f"Error: {report.error}", file=sys.stderr)


def _table(outcomes: list[Outcome]) -> list[str]:
    rows = [("Model", "Target", "Precision", "Result", "On a device", "Accuracy (simulated)", "Where")]
    for outcome in outcomes:
        where = outcome.engine or (outcome.folder / "kit" if outcome.status == "kit" else outcome.folder)
        rows.append((outcome.model, outcome.target, outcome.precision, *result_cells(outcome), str(where)))
    return ["", *(_rich_table(rows) if sys.stdout.isatty() else table(rows)), ""]


def _rich_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Fits the terminal's width. A pipe gets plain columns, which stay whole and cost a rerun no import."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    drawn = Table(*(Column(title, overflow="fold") for title in rows[0]), box=None, pad_edge=False)
    for row in rows[1:]:
        drawn.add_row(*(Text(cell, _COLOURS.get(cell, "") if at == 3 else "") for at, cell in enumerate(row)))
    with (console := Console()).capture() as captured:
        console.print(drawn)
    return captured.get().splitlines()


def _verdicts(outcomes: list[Outcome]) -> list[str]:
    """A line for each build, or for a large matrix the number of each answer."""
    verdicts = {outcome: verdict_of(outcome) for outcome in outcomes}
    if len(outcomes) > _MOST_VERDICTS:
        counts = Counter(verdict.words.lower() for verdict in verdicts.values())
        return [f"Can I ship this? {', '.join(f'{words}: {count}' for words, count in counts.items())}."]
    lines = ["Can I ship this?"]
    for outcome, verdict in verdicts.items():
        lines.append(f"  {outcome.build.name}: {verdict.text}")
        on_device = f"on the device it {device_text(outcome)}" * outcome.verified
        if shown := "; ".join(filter(None, [accuracy_text(outcome), on_device])):
            lines.append(f"    {shown}")
    return lines


def _notes(outcomes: list[Outcome]) -> list[str]:
    warned: dict[tuple[str, str], None] = {(o.model, text): None for o in outcomes for text in o.warnings}
    notes = [f"Warning: {model}: {textwrap.indent(text, '  ').lstrip()}" for model, text in warned]
    notes += dict.fromkeys(
        f"Not checked: {outcome.model}: {check['name']}: {check['detail']}"
        for outcome in outcomes
        for check in outcome.gathered("checks")
        if check["status"] == "not_run" and check["name"] != "device"
    )
    unrun = [o.device_check.get("detail", "") for o in outcomes if o.status == "built" and not o.verified]
    for reason in dict.fromkeys(unrun):
        count = unrun.count(reason)
        engines = "1 engine was" if count == 1 else f"{count} engines were"
        notes.append(f"{engines} built but not run ({reason.rstrip('.')}).")
    if any(outcome.status == "kit" for outcome in outcomes):
        notes.append(
            "A kit has no engine yet. Run it on the board as its README says, then `enginery import` it."
        )
    return notes
