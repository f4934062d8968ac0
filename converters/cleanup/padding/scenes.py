"""Proves a padded graph on inputs from which it selects something.

A detector finds nothing in generated pictures, and two empty results always agree. So both graphs are cut
behind their last weighted layers, and are fed those layers' results with more and more noise.
"""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from converters.cleanup.batch.latent import image_values
from converters.cleanup.lineage import tensors_of
from converters.cleanup.runs import Run, batch_of, batched_feeds
from converters.cleanup.structure import prune, ragged, reads
from converters.cleanup.work import Work
from converters.compare import compare
from converters.findings import Check
from converters.runtime import Arrays, CannotRun, Session

BATCH_PROOF = "padded batch"
_NOTHING = "nothing was selected from any generated input"
_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_NOISE = (0, 0.25, 0.5, 0.75, 1, 1.4, 2, 2.8, 4, 5.6, 8, 12)
_ENOUGH_SCENES = 4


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
    before = _cut(source, seen[0], outputs)
    after = _cut(work.model, seen[0], [*outputs, *own, *counts])
    scenes, pairs, rows = [], [], 0
    for feeds in _noisy(work, seen):
        try:
            expected = padded(before.run(feeds))
        except CannotRun:  # some exports fail on too few rows
            continue
        if expected is None or any(np.isinf(array).any() for array in expected.values() if rows):
            continue
        actual = after.run(feeds)
        pairs.append((expected, actual))
        if selected := sum(int(actual[name].sum()) for name in counts):
            scenes.append(Run(feeds, expected))
            rows += selected
        if len(scenes) == _ENOUGH_SCENES:
            break
    work.scenes = scenes
    check = compare("padding", pairs, work.tolerance)
    if check.status == "failed":
        return check
    if not rows:
        return Check.not_run("padding", _NOTHING)
    return check.model_copy(update={"figures": check.figures | {"selected_rows": rows}})


def prove_padded_batch(work: Work, sizes: Collection[int]) -> Check:
    """Different scenes in one batch must each give what the source gives for them alone."""
    scenes = work.scenes or []
    if len(scenes) < 2:
        return Check.not_run(BATCH_PROOF, _NOTHING)
    tensors, first = tensors_of(work.model), scenes[0]
    if any(name not in tensors for name in first.feeds):
        return Check.not_run(BATCH_PROOF, "the batch pass replaced a layer at which the graph is cut")
    pairs = []
    try:
        feeds = [batched_feeds(batch_of(work.runs, count), work.interface) for count in (1, 2)]
        one, two = work.observe([tensors[name] for name in first.feeds], feeds)
        session = _cut(work.model, one, list(first.outputs))
        for size in sizes:
            members = [scenes[-1 - place % len(scenes)] for place in range(size)]
            actual = session.run(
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


def _joined(arrays: list[np.ndarray], one: np.ndarray, two: np.ndarray) -> np.ndarray:
    """Along the axis that is longer for two images than for one. All images share a tensor that has none."""
    axes = np.flatnonzero(np.not_equal(one.shape, two.shape))
    return np.concatenate([array.reshape(one.shape) for array in arrays], axes[0]) if axes.size else one


def _noisy(work: Work, seen: Sequence[Arrays]) -> Iterator[Arrays]:
    rng = np.random.default_rng(0)
    for step, strength in enumerate(_NOISE):
        feeds = work.runs[-1].feeds | seen[step % len(seen)]
        for name, array in seen[step % len(seen)].items():
            if array.dtype.kind == "f" and array.size:
                spread = strength * max(float(array.std(dtype=np.float64)), 1)
                feeds[name] = np.asarray(array + rng.normal(0, spread, array.shape), array.dtype)
        yield feeds


def _cut(model: ir.Model, seam: Arrays, outputs: Sequence[str]) -> Session:
    """The part of the graph behind these tensors. It takes them beside the graph's own inputs."""
    part = model.clone()
    graph, tensors = part.graph, tensors_of(part)
    graph.outputs[:] = [tensors[name] for name in dict.fromkeys(outputs)]
    for name, array in seam.items():
        if not (old := tensors[name]).is_graph_input():
            old.name = f"{name}/cut"
            new = ir.val(name, ir.DataType.from_numpy(array.dtype))
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            graph.inputs.append(new)
    prune(part)
    return Session(part, optimize=False)
