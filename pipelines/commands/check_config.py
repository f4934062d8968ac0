"""This module gives `enginery check`'s verdict on each build of a config, after all possible repairs."""

import sys

from converters.errors import EngineryError
from pipelines.api import build
from pipelines.report.layout import LOG
from pipelines.report.outcome import Outcome
from pipelines.report.terminal import table
from pipelines.request import Request
from pipelines.store.store import Store
from targets.settings.graph import GraphOptions, PrepareSettings


def check_config(request: Request) -> int:
    report = build(request)
    outcomes = report.builds
    if outcomes:
        rows = [(o.model, o.target, o.precision, _settings(o).platform.title, _verdict(o)) for o in outcomes]
        print("\n".join(["", *table([("Model", "Target", "Precision", "Builder", "Verdict"), *rows]), ""]))
    for model, text in dict.fromkeys((o.model, text) for o in outcomes for text in o.warnings):
        print(f"Warning: {model}: {text}\n")
    for error, outcome in {o.error: o for o in outcomes if o.error}.items():
        print(error, *_graph_blockers(outcome, request), f"Log: {outcome.folder / LOG}\n", sep="\n")
    if report.error:
        sys.stdout.flush()
        print(f"Error: {report.error}", file=sys.stderr)
    elif failed := [outcome.build.name for outcome in outcomes if outcome.failed]:
        print(f"{len(failed)} of {len(outcomes)} builds would fail: {', '.join(failed)}.")
    else:
        print("No blocker on any target.")
    return 0 if report.ok else 1


def _settings(outcome: Outcome) -> PrepareSettings:
    return PrepareSettings.model_validate(outcome.build.steps["prepare"].settings)


def _verdict(outcome: Outcome) -> str:
    if outcome.failed:
        step = outcome.failed[0]
        return "blocked" if step.kind == "prepare" else f"not checked: {step.stage.reported_as()} failed"
    if _settings(outcome).platform.builder == "nvdla":
        return "tables only: its compiler has every layer"
    return "fits, with warnings" if outcome.findings("prepare", "warnings") else "fits"


def _graph_blockers(outcome: Outcome, request: Request) -> list[str]:
    """A precision or a DLA that the board lacks ends a build before its graph is read. So read it here."""
    step, settings = outcome.build.steps["prepare"], _settings(outcome)
    if not step.problem or "clean" not in outcome.done or settings.platform.opset is None:
        return []
    from targets.prepare import prepare_target  # imports ONNX, which a cached run does without

    platform = settings.platform.model_copy(update={"precisions": ("fp32",)})
    options, store = GraphOptions(nms=settings.options.nms), Store(request.store)
    neutral = PrepareSettings(platform=platform, options=options, plugin_ops=settings.plugin_ops)
    with store.scratch() as folder:
        store.unpack(outcome.done["clean"].result, folder)
        try:
            prepare_target(folder / "clean.onnx", None, neutral, folder)
        except EngineryError as error:
            return [f"Besides: {error}"]
    return []
