"""Shows that a lowered graph computes what the clean one does."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters.cleanup.lineage import tensors_of
from converters.cleanup.padding.seam import ENOUGH_SCENES, NOTHING_SELECTED, cut_at, noisy
from converters.compare import TOLERANCE, compare
from converters.detection.nms import NmsNode, find_nms
from converters.findings import Check
from converters.graphs import load_graph
from converters.interface import DETECTION_OUTPUTS, Interface, Padding
from converters.probes import probes
from converters.runtime import Arrays, CannotRun, Session
from targets.lowering.rewrite import fixed_sizes

_NAME = "lowered graph"
_SELECTION = "lowered selection"
# A rewritten float16 operator rounds at other places.
_HALF_TOLERANCE = 1e-2
_OBJECTS = 40
_SCORED = 600


def prove_lowering(
    clean: Path, lowered: ir.Model, interface: Interface, half: bool = False
) -> Iterator[Check]:
    """`lowered` has a twin in place of any plugin, and `interface` is its own. `half`: float16 was in it.

    A detector may see nothing in generated pictures. So what goes into its NMS is compared too, and the
    NMS itself is compared on generated boxes.
    """
    before = Interface.beside(clean)
    if before.padding:
        yield from _prove_padded(load_graph(clean), lowered, before, before.padding, interface, half)
        return
    source = load_graph(clean) if before.detects else None
    found = find_nms(source) if source else None
    if not source or not found:
        yield _compared(_NAME, clean, lowered, probes(before), interface, half)
        return
    cut = [value.name or "" for value in (found.boxes, found.scores)]
    others = [output.name for output in before.outputs if output.name not in DETECTION_OUTPUTS]
    inputs = [spec.name for spec in before.inputs]
    if set(cut) != set(inputs):
        bodies = (_part(model, inputs, list(dict.fromkeys([*cut, *others]))) for model in (source, lowered))
        yield _compared(_NAME, next(bodies), next(bodies), probes(before), interface, half)
    heads = [_part(model, cut, DETECTION_OUTPUTS) for model in (source, lowered)]
    scenes = [crowded_scene(found, batch) for batch in sorted({before.batch.min, before.batch.max})]
    yield _compared("lowered NMS", heads[0], heads[1], scenes, interface, half, found)


def _prove_padded(
    source: ir.Model, lowered: ir.Model, before: Interface, padding: Padding, after: Interface, half: bool
) -> Iterator[Check]:
    """Up to the last weighted layers on generated pictures, and from there on scenes that select rows."""
    feeds, inputs = probes(before), {spec.name for spec in before.inputs}
    kept = tensors_of(source).keys() & tensors_of(lowered).keys()
    seam = padding.seam if kept.issuperset(padding.seam) else tuple(feeds[0])
    body = [name for name in seam if name not in inputs]
    body += [output.name for output in before.outputs if output.name not in (*padding.outputs, *body)]
    try:
        expected = _results(source, feeds, body)
    except CannotRun as error:
        yield Check.not_run(_NAME, error.cause)
        return
    seen = [{name: (own | found)[name] for name in seam} for own, found in zip(feeds, expected, strict=True)]
    scenes = _selecting(cut_at(source, seen[0], padding.outputs), noisy(feeds, seen), padding)
    try:
        actual = _results(lowered, [_typed(each, _types(after)) for each in feeds], body)
        types = _types(after) | {name: array.dtype.name for name, array in actual[0].items()}
        tail = cut_at(lowered, _typed(seen[0], types), padding.outputs)
        pairs = [(wanted, tail.run(_typed(scene, types))) for scene, wanted in scenes]
    except CannotRun as error:
        yield Check(name=_NAME, status="failed", detail=error.cause)
        return
    if body:
        yield compare(_NAME, zip(expected, actual, strict=True), _tolerance(half))
    check = compare(_SELECTION, pairs, _tolerance(half))
    blind = check.status != "failed" and not _differ([wanted for wanted, _ in pairs], padding)
    yield Check.not_run(_SELECTION, NOTHING_SELECTED) if blind else check


def _results(model: ir.Model, feeds: Sequence[Arrays], names: Sequence[str]) -> list[Arrays]:
    if not names:
        return [{} for _ in feeds]
    return list(map(cut_at(model, {}, names).run, feeds))


def _selecting(tail: Session, scenes: Iterator[Arrays], padding: Padding) -> list[tuple[Arrays, Arrays]]:
    """Scenes and their results, until rows were selected from several."""
    runs, telling = [], 0
    for scene in scenes:
        results = tail.run(scene)
        if all(np.isfinite(array).all() for array in results.values()):
            runs.append((scene, results))
            telling += _differ([wanted for _, wanted in runs], padding)
        if telling == ENOUGH_SCENES:
            break
    return runs


def _differ(results: Sequence[Arrays], padding: Padding) -> bool:
    """Whether every list of rows differs between two images, which padding alone never does."""

    def varies(name: str, shape: Sequence[int]) -> bool:
        images = [image for each in results for image in each[name].reshape(-1, *shape)]
        return len({image.tobytes() for image in images}) > 1

    whole = {name: array.shape[1:] for first in results[:1] for name, array in first.items()}
    lists = [rows.outputs for rows in padding.rows] or [whole]
    return all(any(varies(*output) for output in shapes.items()) for shapes in lists)


def _types(interface: Interface) -> dict[str, str]:
    return {spec.name: spec.dtype for spec in interface.inputs}


def _typed(feeds: Arrays, types: dict[str, str]) -> Arrays:
    return {name: array.astype(types.get(name, array.dtype), copy=False) for name, array in feeds.items()}


def _tolerance(half: bool) -> float:
    return _HALF_TOLERANCE if half else TOLERANCE


def _part(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Model:
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))


def _compared(
    name: str,
    clean: Path | ir.Model,
    lowered: ir.Model,
    feeds: Sequence[Arrays],
    interface: Interface,
    half: bool,
    found: NmsNode | None = None,
) -> Check:
    try:
        session = Session(clean)
        expected = [session.run(each) for each in feeds]
    except CannotRun as error:
        return Check.not_run(name, error.cause)
    del session  # a large model's two copies need not be in memory together
    try:
        session = Session(lowered)
        actual = [session.run(_typed(each, _types(interface))) for each in feeds]
    except CannotRun as error:
        return Check(name=name, status="failed", detail=error.cause)
    return compare(name, zip(expected, actual, strict=True), _tolerance(half), found.nms if found else None)


def crowded_scene(found: NmsNode, batch: int) -> Arrays:
    """Boxes that pile up on a few objects, some partly or wholly out of the frame, with distinct scores."""
    rng = np.random.default_rng(batch)
    leading, *box_shape = (size or 0 for size in fixed_sizes(found.boxes)[:-1])
    batch = leading or batch
    objects = np.concatenate(
        [rng.uniform(-0.15, 1.15, (_OBJECTS, 2)), rng.uniform(0.04, 0.2, (_OBJECTS, 2))], 1
    )
    picked = objects[rng.integers(_OBJECTS, size=(batch, *box_shape))]
    centres, halves = picked[..., :2], picked[..., 2:] * rng.uniform(0.7, 1.3, picked[..., 2:].shape)
    centres = centres + halves * rng.uniform(-0.3, 0.3, halves.shape)

    scores = np.zeros((batch, *(size or 0 for size in fixed_sizes(found.scores)[1:])), np.float32)
    lowest = found.nms.score_threshold
    count = min(_SCORED, scores[0].size, found.nms.candidates or _SCORED)
    for image in scores:
        image[...] = min(0, lowest - 1) if lowest < 0 else 0
        places = rng.choice(image.size, count, replace=False)
        image.flat[places] = np.linspace(lowest - 0.1 * (1 - lowest), 1, count).clip(image.min())
    boxes = np.concatenate([centres - halves, centres + halves], axis=-1).astype(np.float32)
    return {found.boxes.name or "": boxes, found.scores.name or "": scores}
