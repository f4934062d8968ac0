"""This module shows that a lowered graph computes what the clean one does."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.tail import ENOUGH_SAMPLES, NOTHING_SELECTED, Part, cut_at, noisy
from converters.data.generated import probes
from converters.evaluate.compare import TOLERANCE, compare
from converters.evaluate.rounding import forgive_rounding
from converters.evaluate.runtime import CannotRun, Session
from converters.findings import Check
from converters.graph.cutting import extract, make_identity
from converters.graph.editing import constant_of, required
from converters.graph.files import load_graph
from converters.graph.interface import Interface, Padding
from converters.graph.names import name_of, tensors_of
from converters.graph.operators import QDQ
from converters.graph.retyping import to_float32
from converters.graph.shapes import fixed_sizes
from converters.heads.nms.node import NmsNode, find_nms
from converters.heads.nms.rules import Nms
from converters.heads.table import head_of
from converters.predictor.runner import Arrays

_SELECTION = "lowered selection"
_OBJECTS = 40
_SCORED = 600
_SOME_CELLS, _SOME_PIXELS = 8, 640


def prove_lowering(clean: Path, lowered: ir.Model, half: bool = False) -> Iterator[Check]:
    """`lowered` has a twin in place of any plugin. `half`: float16 was in it.

    A model that selects rows may see nothing in generated pictures. So it is cut, ahead of its NMS or behind
    its last weighted layers. The first part is compared on pictures, and the rest on inputs of its own.
    """
    before, source = Interface.beside(clean), load_graph(clean)
    if any(node.op_type == "Multinomial" for node in source.graph.all_nodes()):
        yield Check.not_run("lowered graph", "Multinomial draws other random numbers once it is lowered")
        return
    feeds, inputs = probes(before), [spec.name for spec in before.inputs]
    padding, found = before.padding, find_nms(source)
    head = head_of(before.output_names)
    if padding:
        cut, selected = _cut(source, lowered, padding), padding.outputs
    elif found and head.selects:
        cut, selected = list(map(name_of, found.inputs)), head.results
    else:
        yield _compared(clean, lowered, feeds, half)
        return
    others = [output.name for output in before.outputs if output.name not in selected]
    if body := [name for name in dict.fromkeys([*cut, *others]) if name not in inputs]:
        yield _compared(extract(source, inputs, body), extract(lowered, inputs, body), feeds, half)
    if padding:
        yield _compared_selection(source, lowered, padding, cut, feeds, half)
    elif found:
        boxes = [crowded_boxes(found, batch) for batch in sorted({before.batch.min, before.batch.max})]
        old, new = (extract(model, cut, selected) for model in (source, lowered))
        yield _compared(old, new, boxes, half, found.nms)


def prove_selection(clean: Path, lowered: ir.Model, half: bool = False) -> Check:
    """The second part of `prove_lowering` alone, for a graph whose rows are padded."""
    before, source = Interface.beside(clean), load_graph(clean)
    assert before.padding is not None
    cut = _cut(source, lowered, before.padding)
    return _compared_selection(source, lowered, before.padding, cut, probes(before), half)


def _cut(source: ir.Model, lowered: ir.Model, padding: Padding) -> list[str]:
    kept = tensors_of(source).keys() & tensors_of(lowered).keys()
    return list(padding.seam if kept.issuperset(padding.seam) else map(name_of, source.graph.inputs))


def _tolerance(half: bool) -> float:
    """A rewritten float16 operator rounds at other places."""
    return 1e-2 if half else TOLERANCE


def _unrounded(model: ir.Model) -> ir.Model:
    """A copy whose activations skip their Q/DQ pairs, where a value's last bit can move it by a level."""
    copy = model.clone()
    for node in copy.graph.all_nodes():
        source = required(node).producer() if node.op_type == "DequantizeLinear" else None
        if source and source.op_type == "QuantizeLinear" and constant_of(source.inputs[0]) is None:
            make_identity(node)
            node.replace_input_with(0, source.inputs[0])
    return copy


def _compared(
    clean: Path | ir.Model, lowered: ir.Model, feeds: Sequence[Arrays], half: bool, nms: Nms | None = None
) -> Check:
    name = "lowered NMS" if nms else "lowered graph"
    quantized = any(node.op_type in QDQ for node in lowered.graph.all_nodes())
    try:
        expected = _results(clean, feeds, half, quantized)
    except CannotRun as error:
        return Check.not_run(name, error.cause)
    try:
        actual = _results(lowered, feeds, half, quantized)
    except CannotRun as error:
        return Check(name=name, status="failed", detail=error.cause)
    check = compare(name, zip(expected, actual, strict=True), _tolerance(half), nms)
    if quantized or half:
        return check
    # The rounding is that of the clean graph, since a faulty one might excuse itself.
    source = partial(load_graph, clean) if isinstance(clean, Path) else clean.clone
    return forgive_rounding(check, source, list(zip(feeds, expected, actual, strict=True)), nms=nms)


def _results(graph: Path | ir.Model, feeds: Sequence[Arrays], half: bool, quantized: bool) -> list[Arrays]:
    """The graph runs without its own rounding, which would pass for a fault of the lowering."""
    model = load_graph(graph) if isinstance(graph, Path) else graph
    if quantized:
        graph = model = _unrounded(model)
    if half:
        graph = model = model.clone()
        to_float32(model, ir.DataType.FLOAT16)
    session = Session(graph, optimize=not quantized)
    types = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype}
    return [session.run({key: each[key].astype(types[key], copy=False) for key in each}) for each in feeds]


def crowded_boxes(found: NmsNode, batch: int) -> Arrays:
    """Boxes that gather on a few objects, some partly or wholly out of the frame, with distinct scores."""
    rng = np.random.default_rng(batch)
    leading, *box_shape = (size or 0 for size in fixed_sizes(found.boxes)[:-1])
    batch = leading or batch
    objects = np.hstack([rng.uniform(-0.15, 1.15, (_OBJECTS, 2)), rng.uniform(0.04, 0.2, (_OBJECTS, 2))])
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
    feeds = {name_of(found.boxes): boxes, name_of(found.scores): scores}
    for role, value in found.further.items():
        shape = (batch, *(size or _SOME_CELLS for size in fixed_sizes(value)[1:]))
        values = rng.integers(3, size=shape) if role == "classes" else rng.normal(0, 0.5, shape)
        feeds[name_of(value)] = (boxes * _SOME_PIXELS if role == "pixel_boxes" else values).astype(np.float32)
    return feeds


def _compared_selection(
    source: ir.Model, lowered: ir.Model, padding: Padding, cut: list[str], feeds: Sequence[Arrays], half: bool
) -> Check:
    """Compares a padded graph's end, on inputs that select rows."""
    try:
        seen = list(map(cut_at(source, {}, cut), feeds))
        runs = _selecting(cut_at(source, seen[0], padding.outputs), noisy(feeds, seen), padding)
    except CannotRun as error:
        return Check.not_run(_SELECTION, error.cause)
    try:
        tail = cut_at(lowered, seen[0], padding.outputs)
        pairs = [(wanted, tail(sample)) for sample, wanted in runs]
    except CannotRun as error:
        return Check(name=_SELECTION, status="failed", detail=error.cause)
    check = compare(_SELECTION, pairs, _tolerance(half))
    if check.status != "failed" and not _differ([wanted for _, wanted in runs], padding):
        return Check.not_run(_SELECTION, NOTHING_SELECTED)
    return check


def _selecting(tail: Part, samples: Iterator[Arrays], padding: Padding) -> list[tuple[Arrays, Arrays]]:
    """Inputs and their results, up to a few beyond the first that selects rows."""
    runs, telling = [], 0
    for sample in samples:
        results = tail(sample)
        if all(np.isfinite(array).all() for array in results.values()):
            runs.append((sample, results))
            telling += _differ([wanted for _, wanted in runs], padding)
        if telling == ENOUGH_SAMPLES:
            break
    return runs


def _differ(results: Sequence[Arrays], padding: Padding) -> bool:
    """Whether every list of rows differs between two images, which padding alone never does."""

    def varies(name: str, shape: Sequence[int]) -> bool:
        return len({image.tobytes() for each in results for image in each[name].reshape(-1, *shape)}) > 1

    whole = {name: array.shape[1:] for first in results[:1] for name, array in first.items()}
    lists = [rows.outputs for rows in padding.rows] or [whole]
    return all(any(varies(*output) for output in shapes.items()) for shapes in lists)
