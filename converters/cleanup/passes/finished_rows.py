"""This pass gathers the results of a model's own NMS into the one table that the `end_to_end` head reads."""

from converters.cleanup.passes.output_shapes import declare_shapes
from converters.cleanup.runs import Run
from converters.cleanup.state import Change, State
from converters.errors import EngineryError, Unsupported
from converters.graph.editing import Builder
from converters.graph.names import name_of
from converters.heads.finished_rows import FinishedRows
from converters.predictor.runner import Arrays


def gather_rows(state: State) -> None:
    detection, padding, graph = state.settings.detection, state.interface.padding, state.graph
    if not detection or detection.head != "end_to_end" or not padding or len(padding.rows) != 1:
        return
    selected = state.selection_runs or []
    try:
        found = FinishedRows.read(padding.rows[0], [run.outputs for run in selected])
    except Unsupported as reason:
        raise EngineryError(
            f"detection.head: end_to_end cannot read {', '.join(padding.rows[0].outputs)}: {reason}.",
            "List just the boxes, the scores and the classes in `outputs`, or remove `detection`.",
        ) from reason
    if found is None:
        return
    outputs = {name_of(value): value for value in graph.outputs}
    build = Builder(graph, "rows")
    name = build.name("detections")

    def gathered(arrays: Arrays) -> Arrays:
        return {name: found.table(arrays)} | {key: arrays[key] for key in arrays if key not in found.outputs}

    def rewrite(_: State) -> Change:
        table = found.append(build, outputs)
        table.name = name
        graph.outputs[:] = [table, *(value for key, value in outputs.items() if key not in found.outputs)]
        columns = ", ".join(f"{output}[{place}]" for output, place in found.columns[4:])
        detail = f"read the boxes in {found.columns[0][0]}, and their scores and classes in {columns}"
        return Change(detail, outputs=gathered)

    state.apply("rows", rewrite)
    state.selection_runs = [Run(run.feeds, gathered(run.outputs)) for run in selected]
    declare_shapes(state)
