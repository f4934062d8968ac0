"""Proves a padded graph on inputs from which it selects something."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_ir as ir

from converters.cleanup.batch.latent import image_values
from converters.cleanup.padding.tail import ENOUGH_SCENES, NOTHING_SELECTED, cut_at, noisy
from converters.cleanup.runs import Run, batch_of, batched_feeds
from converters.cleanup.state import Work
from converters.evaluate.compare import compare
from converters.evaluate.runtime import Arrays, CannotRun
from converters.findings import Check
from converters.graph.names import tensors_of
from converters.graph.structure import ragged, reads

BATCH_PROOF = "padded batch"
BODY_PROOF = "before the selection"
_REPLACED = "a later repair replaced a layer at which the graph is cut"
_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


def seam_of(work: Work, source: ir.Model, outputs: Collection[str]) -> list[ir.Value]:
    """The inputs, and the results of weighted layers, that are nearest to these outputs."""
    graph, shared = work.model.graph, tensors_of(source)
    varying, from_image = ragged(graph), image_values(work)
    needed, seam = {value for value in graph.outputs if value.name in outputs}, []
    for node in reversed(graph):
        result = node.outputs[0]
        if needed.isdisjoint(node.outputs):
            continue
        if node.op_type in _WEIGHTED and result.name in shared and result not in varying:
            seam.append(result)
        else:
            needed.update(reads(node))
    return [value for value in (*graph.inputs, *seam[::-1]) if value in needed and value in from_image]


def prove_padding(
    work: Work,
    source: ir.Model,
    seen: Sequence[Arrays],
    outputs: Sequence[str],
    counts: Sequence[str],
    padded: Callable[[Arrays], Arrays | None],
) -> Check:
    """Compares the graph with `source`, and keeps the scenes for the proof of the batch.

    `seen` is the seam for each run, `counts` the tensors that count selected rows, and `padded` gives the
    source's results in their new form.
    """
    own = [value.name or "" for value in work.model.graph.outputs if value.name not in tensors_of(source)]
    before = cut_at(source, seen[0], outputs)
    after = cut_at(work.model, seen[0], [*outputs, *own, *counts])
    scenes, pairs, rows = [], [], 0
    for feeds in noisy([run.feeds for run in work.runs], seen):
        try:
            expected = padded(before(feeds))
        except CannotRun:  # some exports fail on too few rows
            continue
        if expected is None or any(np.isinf(array).any() for array in expected.values() if rows):
            continue
        actual = after(feeds)
        pairs.append((expected, actual))
        if selected := sum(int(actual[name].sum()) for name in counts):
            scenes.append(Run(feeds, expected))
            rows += selected
        if len(scenes) == ENOUGH_SCENES:
            break
    work.scenes = scenes
    check = compare("padding", pairs, work.tolerance)
    if check.status == "failed":
        return check
    if not rows:
        return Check.not_run("padding", NOTHING_SELECTED)
    return check.model_copy(update={"figures": check.figures | {"selected_rows": rows}})


def prove_padded_batch(work: Work, sizes: Collection[int]) -> Check:
    """Different scenes in one batch must each give what the source gives for them alone."""
    scenes = work.scenes or []
    if len(scenes) < 2:
        return Check.not_run(BATCH_PROOF, NOTHING_SELECTED)
    tensors, first = tensors_of(work.model), scenes[0]
    if any(name not in tensors for name in first.feeds):
        return Check.not_run(BATCH_PROOF, _REPLACED)
    pairs = []
    try:
        feeds = [batched_feeds(batch_of(work.runs, count), work.interface) for count in (1, 2)]
        one, two = work.observe([tensors[name] for name in first.feeds], feeds)
        tail = cut_at(work.model, one, list(first.outputs))
        for size in sizes:
            members = [scenes[-1 - place % len(scenes)] for place in range(size)]
            actual = tail(
                {name: _joined([run.feeds[name] for run in members], one[name], two[name]) for name in one}
            )
            expected = {
                name: np.stack([run.outputs[name] for run in members]).reshape(size, *shape[1:])
                for name in first.outputs
                for shape in [work.runs[0].outputs[name].shape]
            }
            pairs.append((expected, actual))
    except CannotRun as error:
        return Check(name=BATCH_PROOF, status="failed", detail=error.cause)
    check = compare(BATCH_PROOF, pairs, work.tolerance)
    return check.model_copy(update={"figures": check.figures | {"largest_batch": max(sizes)}})


def prove_body(work: Work, opened: Work, seam: Sequence[str]) -> Check:
    """Every repair ahead of the seam, at the largest batch. `opened` is the work before any of them.

    Their own checks look at the outputs, which may hold only padding.
    """
    old, new = tensors_of(opened.model), tensors_of(work.model)
    if any(name not in old or name not in new for name in seam):
        return Check.not_run(BODY_PROOF, _REPLACED)
    if not opened.runs or (work.batchable and (opened.fixed_batch or 1) > 1):
        return Check.not_run(BODY_PROOF, "the export does not run on single images")
    seen = opened.observe([old[name] for name in seam], (run.feeds for run in opened.runs))
    runs = [Run(run.feeds, arrays) for run, arrays in zip(work.runs, seen, strict=True)]
    largest = max(work.interface.batch.max, 2)
    batches = [batch_of(runs, count) for count in ((1, 2, largest) if work.batchable else (1, 1, 1))]
    feeds = [batched_feeds(members, work.interface) for members in batches]
    one, two, actual = work.observe([new[name] for name in seam], feeds)
    expected = {
        name: _joined([run.outputs[name] for run in batches[-1]], one[name], two[name]) for name in seam
    }
    return compare(BODY_PROOF, [(expected, actual)], work.tolerance)


def _joined(arrays: list[np.ndarray], one: np.ndarray, two: np.ndarray) -> np.ndarray:
    """Along the axis that is longer for two images than for one. All images share a tensor that has none."""
    axes = np.flatnonzero(np.not_equal(one.shape, two.shape))
    shaped = [array.reshape(one.shape) for array in arrays]
    return np.concatenate(shaped, axes[0]) if axes.size else shaped[0]
