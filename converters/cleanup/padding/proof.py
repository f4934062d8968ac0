"""This module proves a padded graph on inputs from which it selects something."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.tail import ENOUGH_SAMPLES, NOTHING_SELECTED, cut_at, noisy
from converters.cleanup.runs import Run, batch_of, batched_feeds
from converters.cleanup.state import State
from converters.evaluate.compare import compare
from converters.evaluate.rounding import forgive_rounding
from converters.evaluate.runtime import CannotRun
from converters.findings import Check
from converters.graph.cutting import with_outputs
from converters.graph.names import tensors_of
from converters.graph.operators import WEIGHTED
from converters.graph.structure import ancestors, ragged, selects
from converters.heads.nms.exported_plugins import exported_plugins
from converters.predictor.runner import Arrays

BATCH_PROOF = "padded batch"
BODY_PROOF = "before the selection"
_REPLACED = "a later repair replaced a layer at which the graph is cut"
_OUR_FAULT = (
    "Name the tensors from before the selection in `outputs`, and report the model to Enginery's maintainers."
)


def cut_points(state: State, source: ir.Model, outputs: Collection[str]) -> list[ir.Value]:
    """The inputs, and the results of weighted layers, that are nearest to these outputs."""
    graph, shared, varying = state.graph, tensors_of(source), ragged(state.graph)
    results = (node.outputs[0] for node in graph if node.op_type in WEIGHTED)
    layers = {value.producer(): value for value in results if value.name in shared and value not in varying}
    ends = (value for value in graph.outputs if value.name in outputs)
    needed = ancestors(ends, lambda node: node not in layers) & state.image_values()
    return [value for value in (*graph.inputs, *layers.values()) if value in needed]


def prove_padding(
    state: State,
    source: ir.Model,
    seen: Sequence[Arrays],
    outputs: Sequence[str],
    counts: Sequence[str],
    padded: Callable[[Arrays], Arrays | None],
) -> Check:
    """Compares the graph with `source`, and keeps the samples for the proof of the batch.

    `seen` holds the tensors at the cut for each run, `counts` names those that count selected rows, and
    `padded` gives the source's results in their new form.
    """
    own = [value.name or "" for value in state.graph.outputs if value.name not in tensors_of(source)]
    before = cut_at(source, seen[0], outputs)
    after = cut_at(state.model, seen[0], [*outputs, *own, *counts])
    samples, pairs, rows = [], [], 0
    for feeds in noisy([run.feeds for run in state.runs], seen):
        try:
            expected = padded(before(feeds))
        except CannotRun:  # some exports fail on too few rows
            continue
        if expected is None or any(np.isinf(array).any() for array in expected.values() if rows):
            continue
        actual = after(feeds)
        pairs.append((expected, actual))
        if selected := sum(int(actual[name].sum()) for name in counts):
            samples.append(Run(feeds, expected))
            rows += selected
        if len(samples) == ENOUGH_SAMPLES:
            break
    state.selection_runs = samples
    check = compare("padding", pairs, state.tolerance)
    if check.status == "failed":
        return check
    if not rows:
        return Check.not_run("padding", NOTHING_SELECTED)
    return check.model_copy(update={"figures": check.figures | {"selected_rows": rows}})


def prove_padded_batch(state: State) -> None:
    """Different selections in one batch must each give what the source gives for them alone."""
    if state.selection_runs is not None and state.batchable:
        sizes = (1, max(state.interface.batch.max, 2))
        state.findings.require(_check_batch(state, state.selection_runs, sizes), _OUR_FAULT)


def _check_batch(state: State, samples: Sequence[Run], sizes: Collection[int]) -> Check:
    if len(samples) < 2:
        return Check.not_run(BATCH_PROOF, NOTHING_SELECTED)
    tensors, first = tensors_of(state.model), samples[0]
    if any(name not in tensors for name in first.feeds):
        return Check.not_run(BATCH_PROOF, _REPLACED)
    pairs, alone = [], state.runs[0].outputs
    try:
        one, two = state.observe([tensors[name] for name in first.feeds], state.batch_feeds(1, 2))
        tail = cut_at(state.model, one, list(first.outputs))
        for size in sizes:
            members = [samples[-1 - place % len(samples)] for place in range(size)]
            feeds = _joined([run.feeds for run in members], one, two)
            stacked = {name: np.stack([run.outputs[name] for run in members]) for name in first.outputs}
            expected = {name: stacked[name].reshape(size, *alone[name].shape[1:]) for name in stacked}
            pairs.append((expected, tail(feeds)))
    except CannotRun as error:
        return Check(name=BATCH_PROOF, status="failed", detail=error.cause)
    check = compare(BATCH_PROOF, pairs, state.tolerance)
    return check.model_copy(update={"figures": check.figures | {"largest_batch": max(sizes)}})


def remember_export(state: State) -> None:
    state.exported = state.fork() if selects(state.graph) or exported_plugins(state.graph) else None


def prove_body(state: State) -> None:
    """Checks every repair ahead of the cut: their own checks look at outputs that may hold only padding."""
    inputs, padding = {spec.name for spec in state.interface.inputs}, state.interface.padding
    if state.exported and padding and (layers := [name for name in padding.seam if name not in inputs]):
        state.findings.require(_check_body(state, state.exported, layers), _OUR_FAULT)


def _check_body(state: State, exported: State, cut: Sequence[str]) -> Check:
    old, new = tensors_of(exported.model), tensors_of(state.model)
    if any(name not in old or name not in new for name in cut):
        return Check.not_run(BODY_PROOF, _REPLACED)
    if not exported.runs or (state.batchable and (exported.fixed_batch or 1) > 1):
        return Check.not_run(BODY_PROOF, "the export does not run on single images")
    seen = exported.observe([old[name] for name in cut])
    runs = [Run(run.feeds, arrays) for run, arrays in zip(state.runs, seen, strict=True)]
    largest = max(state.interface.batch.max, 2)
    batches = [batch_of(runs, count) for count in ((1, 2, largest) if state.batchable else (1, 1, 1))]
    feeds = [batched_feeds(members, state.interface) for members in batches]
    one, two, actual = state.observe([new[name] for name in cut], feeds)
    expected = _joined([run.outputs for run in batches[-1]], one, two)
    check = compare(BODY_PROOF, [(expected, actual)], state.tolerance)
    body = partial(with_outputs, state.model, cut)
    return forgive_rounding(check, body, [(feeds[-1], actual, expected)], state.tolerance)


def _joined(images: Sequence[Arrays], one: Arrays, two: Arrays) -> Arrays:
    """Along the axis that is longer for two images than for one. All images share a tensor that has none."""
    batch = {}
    for name, single in one.items():
        axes = np.flatnonzero(np.not_equal(single.shape, two[name].shape))
        shaped = [image[name].reshape(single.shape) for image in images]
        batch[name] = np.concatenate(shaped, axes[0]) if axes.size else shaped[0]
    return batch
