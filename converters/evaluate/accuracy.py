"""A baseline measures what a model loses against FP32."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from converters.data.dataset import MOST_HELD_OUT, Batch, Sample
from converters.data.parallel import over_batches
from converters.errors import EngineryError
from converters.evaluate.figures import SCORE_CUT, Figures
from converters.evaluate.runtime import Session
from converters.graph.cutting import add_outputs
from converters.graph.interface import Interface
from converters.graph.names import name_of
from converters.graph.operators import op
from converters.graph.shapes import fixed_sizes
from converters.graph.structure import ancestors, descendants
from converters.heads.classification import SELECTING, Classification
from converters.heads.error_weights import detection_weights, relative_weight
from converters.heads.nms.node import find_nms, with_score_threshold
from converters.heads.nms.proposals import PROPOSAL_ROWS
from converters.heads.table import head_of
from converters.precision.quantization.qdq import has_qdq
from converters.precision.statistics.gather import refuse_nan
from converters.precision.structure import layers
from converters.predictor.detections import without_empty_masks
from converters.predictor.metrics import sqnr_db
from converters.predictor.outputs import DETECTION_OUTPUTS, MASKS
from converters.predictor.preprocessing import Placement
from converters.predictor.runner import Arrays, Runner

FLOAT = ir.DataType.FLOAT

# A larger output is judged on evenly spaced values, so that the references fit in memory.
_MOST_VALUES = 100_000
_MASK_SIDE = 64
_SQUASHING = frozenset({"Softmax", "LogSoftmax", "Sigmoid", "ArgMax"})
# Outputs are compared on as many samples as these values allow, but never on fewer than can be held out.
_VALUES_COMPARED = 1 << 24


class Watcher(Protocol):
    """A watcher sees the whole outputs of every sample that it wants, before they are cut down."""

    def wants(self, sample: Sample) -> bool: ...

    def look(self, sample: Sample, outputs: Arrays, placement: Placement) -> Any:
        """Runs on any thread. The outputs have no batch axis."""

    def keep(self, sample: Sample, outputs: Arrays | None, seen: Any) -> None:
        """Runs in the samples' order, with what `look` gave and the outputs that are to be compared."""


class Baseline:
    """This runs the float model once, and then any variants of `self.model`, on the same samples.

    `known` gives the float model's outputs where an earlier baseline kept them. With `low_cut`, NMS keeps the
    weak objects that mAP needs, but only a watcher sees them.
    """

    def __init__(
        self,
        model: ir.Model,
        interface: Interface,
        samples: Sequence[Sample],
        *,
        known: Callable[[Sample], Arrays | None] | None = None,
        watcher: Watcher | None = None,
        low_cut: bool = False,
    ) -> None:
        own = find_nms(model) if low_cut else None
        self._cut = own.nms.score_threshold if own and own.nms.score_threshold > SCORE_CUT else None
        lowest = min(own.nms.score_threshold, SCORE_CUT) if own else 0
        self.model = with_score_threshold(model, lowest) if own else model.clone()
        self.samples, self._interface, self.low_cut = samples, interface, low_cut
        graph = self.model.graph
        judged = list(graph.outputs)
        if found := find_nms(self.model):
            judged = [value for value in judged if value.producer() is not found.node]
            judged += [value for value in found.inputs if value is not found.further.get("pixel_boxes")]
        # Padded rows move when one of them is dropped, and padding alone always agrees.
        padding = interface.padding
        padded, before = (padding.outputs, padding.seam) if padding else ((), ())
        if found:  # so do the rows that a model sorts itself, ahead of our cut
            padded = (*padded, *(name_of(value) for value in found.inputs if _is_sorted(value, graph)))
        plain = [value for value in judged if value.name not in padded]
        last = [_last_layers(value, graph) for value in judged if value.name in padded]
        stand_ins = list(chain(*last))
        has_rows = padding or (found and found.boxes.name in PROPOSAL_ROWS)
        self._on_selected_rows = {
            name_of(value)
            for value in stand_ins
            if has_rows and set(map(name_of, _behind_layers(value, graph))).isdisjoint(before)
        }
        names = interface.output_names
        self._head = head_of(names, (own or found).nms) if found else head_of(names, values=plain)
        judged = list(dict.fromkeys(plain + stand_ins))
        self._outputs = [name_of(value) for value in judged if value.dtype == FLOAT]
        logits = [_logits_of(value, graph) for value in plain] + last
        self._logits = [[name_of(value) for value in group] for group in logits if group]
        if found and found.nms.suppression == "none":  # RT-DETR sorts its queries ahead of its last layers
            chosen = [node.outputs[1] for node in graph if op(node) == "TopK"]
            moved = descendants(chosen, lambda node: op(node) != "Shape")
            self._on_selected_rows |= {name_of(value) for value in chain(judged, *logits) if value in moved}
        add_outputs(graph, [*judged, *chain(*logits)])
        roles = zip(("boxes", "scores", *found.further), found.inputs, strict=True) if found else ()
        self._into_nms = {role: name_of(value) for role, value in roles}
        self._compared = samples if isinstance(self._head, Classification) else samples[: self._room()]
        rows = [known(sample) if known else None for sample in self._compared]
        if missing := [sample for sample, row in zip(self._compared, rows, strict=True) if row is None]:
            # The optimiser changes a Q/DQ graph's numbers.
            session = Session(self.model, optimize=not has_qdq(model), threads=1)
            fresh = iter(self._run(session, missing, "running FP32", watcher, model))
            rows = [row or next(fresh) for row in rows]
        self._reference = [row for row in rows if row]

    def _room(self) -> int:
        shapes = (fixed_sizes(output)[1:] if output.shape else [None] for output in self.model.graph.outputs)
        values = sum(min(math.prod(size or _MOST_VALUES for size in sizes), _MOST_VALUES) for sizes in shapes)
        return MOST_HELD_OUT if self._head.results else max(_VALUES_COMPARED // values, MOST_HELD_OUT)

    @property
    def watched(self) -> list[str]:
        """The tensors whose errors make the loss that steers a search."""
        return list(dict.fromkeys(self._into_nms.values() or chain(*self._logits)))

    def error_weights(self, tensors: Arrays) -> Arrays:
        """For a batch of the `watched` tensors."""
        if self._into_nms:
            weights = detection_weights({role: tensors[name] for role, name in self._into_nms.items()})
            return {self._into_nms[role]: each for role, each in weights.items()}
        weights = {}
        for group in self._logits:
            weights |= dict.fromkeys(
                group, relative_weight(map(tensors.__getitem__, group), len(self._logits))
            )
        return weights

    def worst_sqnr(self, figures: Figures) -> float:
        """The figure that compares variants. Among a detector's logits, boxes would drown the scores."""
        found = figures.sqnr_db if self._into_nms else figures.logit_sqnr_db
        return -math.inf if found is not None and math.isnan(found) else found or 0

    def own_figures(self) -> Figures:
        """Of the model as it is."""
        return self._figures(self._reference, self._compared)

    def predictions(self) -> tuple[np.ndarray, int] | None:
        """The model's class for each sample, and how many classes it has. None if it is no classifier."""
        return self._head.predictions(self._reference)

    def figures(
        self, variant: Runner, activity: str, most: int | None = None, watcher: Watcher | None = None
    ) -> Figures:
        """On the first `most` samples, or on as many as there is room to compare."""
        samples = self._compared[:most]
        return self._figures(self._run(variant, samples, activity, watcher), samples)

    def _figures(self, actual: Sequence[Arrays], samples: Sequence[Sample]) -> Figures:
        pairs = list(zip(self._reference, actual, strict=False))
        rated = pairs[:1] if actual is self._reference else pairs  # against itself, every sample is exact

        def worst(groups: Iterable[Sequence[str]]) -> float | None:
            ratios = (
                sqnr_db(self._aligned(name, want[name], got[name]) for want, got in rated for name in names)
                for names in groups
            )
            return min(ratios, default=None)

        figures = Figures(len(samples), worst([name] for name in self._outputs), worst(self._logits))
        return self._head.score(figures, pairs, [sample.label for sample in samples])

    def _aligned(self, name: str, wanted: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A layer behind a selection may get its rows in another order, so each is held to the nearest."""
        if name not in self._on_selected_rows or not np.isfinite(got).all():
            return wanted, got
        rows = got.astype(np.float64)
        return wanted, got[(np.square(rows).sum(1) - 2 * wanted @ rows.T).argmin(1)]

    def _run(
        self,
        session: Runner,
        samples: Sequence[Sample],
        activity: str,
        watcher: Watcher | None,
        source: ir.Model | None = None,
    ) -> list[Arrays]:
        """Each sample's outputs. `source` is the model in which to look for the cause of a NaN."""

        def run(batch: Batch) -> list[tuple[Sample, Arrays, Any]]:
            outputs = session.run(batch.feeds)
            if source and any(_holds_nan(values) for values in outputs.values()):
                refuse_nan(source, self._interface, batch.samples)
            results = []
            for at, sample in enumerate(batch.samples):
                row = {name: self._row(name, values, at, batch.rows) for name, values in outputs.items()}
                if source:
                    _refuse_no_numbers(row, sample)
                seen = self._look(watcher, batch, at, outputs) if watcher and watcher.wants(sample) else None
                results.append((sample, self._at_own_cut(row), seen))
            return results

        further = [each for each in self.samples[len(self._compared) :] if watcher and watcher.wants(each)]
        rows: list[Arrays] = []
        batches = over_batches(run, [*samples, *further], self._interface, activity)
        for sample, row, seen in chain.from_iterable(batches):
            is_compared = len(rows) < len(samples)
            rows += [row] * is_compared
            if watcher:
                watcher.keep(sample, row if is_compared else None, seen)
        return rows

    def _look(self, watcher: Watcher, batch: Batch, at: int, outputs: Arrays) -> Any:
        meant = (name for name in self._interface.meanings if name in outputs)
        own = {
            name: outputs[name][at] if outputs[name].shape[:1] == (batch.rows,) else outputs[name]
            for name in meant
        }
        if not (placement := batch.placements[at]):  # an array is a photo of the input's size
            spec = next((spec for spec in self._interface.inputs if spec.layout), None)
            shape = batch.feeds[spec.name].shape if spec else (1, 1, 1, 1)
            size = (shape[3], shape[2]) if spec and spec.layout == "nchw" else (shape[2], shape[1])
            placement = Placement(size, size, 0, 0, *size)
        return watcher.look(batch.samples[at], own, placement)

    def _at_own_cut(self, row: Arrays) -> Arrays:
        """A weak box never suppresses a stronger one, so the engine's rows are the first of these."""
        if self._cut:
            _, scores, _, count = DETECTION_OUTPUTS
            kept = int((row[scores] > np.float32(self._cut)).sum())
            for name in set(self._head.results) - {count}:
                row[name][:, kept:] = 0
            row[count][...] = kept
            if MASKS in row:
                row[MASKS] = without_empty_masks(row[MASKS]).copy()
        return row

    def _row(self, name: str, values: np.ndarray, row: int, rows: int) -> np.ndarray:
        if values.ndim and len(values) % rows == 0:
            values = np.split(values, rows)[row]
        if name in self._on_selected_rows:
            length = next((size for size in values.shape[:-1] if size > 1), 1)
            return values.reshape(length, -1)[:, :: values.size // _MOST_VALUES + 1].copy()
        if name == MASKS and name in self._head.results and values.ndim == 4:
            step = math.ceil(max(values.shape[2:]) / _MASK_SIDE)
            return without_empty_masks(values[:, :, ::step, ::step]).copy()
        if name in self._head.results or values.size <= _MOST_VALUES:
            return values.copy()
        step = values.size // _MOST_VALUES + 1
        while math.gcd(step, values.size) > 1:
            step += 1
        return values.reshape(-1)[::step].copy()


def _holds_nan(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(np.isnan(values).any())


def _refuse_no_numbers(results: Arrays, sample: Sample) -> None:
    for name, values in results.items():
        if _holds_nan(values) or (values.size and not np.isfinite(values).any()):
            raise EngineryError(
                f"The model's result '{name}' is NaN or infinite for the sample '{sample.name}'.",
                "Check that sample and `preprocess`. If every sample does it, the weights are at fault.",
            )


def _logits_of(output: ir.Value, graph: ir.Graph) -> list[ir.Value]:
    """The last weighted layers before an output that is squashed, selected or no float; else the output."""
    tail = _behind_layers(output, graph)
    squashed = output.dtype != FLOAT or any(op(v.producer()) in _SQUASHING | SELECTING for v in tail)
    last = _last_layers(output, graph) if squashed else []
    return last or ([output] if output.dtype == FLOAT else [])


def _is_sorted(value: ir.Value, graph: ir.Graph) -> bool:
    return any(op(each.producer()) == "TopK" for each in _behind_layers(value, graph))


def _behind_layers(output: ir.Value, graph: ir.Graph) -> set[ir.Value]:
    ends = {layer.node for layer in layers(graph)}
    return ancestors([output], lambda node: node not in ends and op(node) != "Shape")


def _last_layers(output: ir.Value, graph: ir.Graph) -> list[ir.Value]:
    """Their results, from before any Sigmoid."""
    tail = _behind_layers(output, graph)
    near = [layer for layer in layers(graph) if layer.node.outputs[0] in tail]
    # A Sigmoid that gates features, as in SiLU, leads back to layers that are not the last.
    feeding = ancestors([layer.input for layer in near])
    last = [(layer.node, *layer.tail) for layer in near if layer.output not in feeding]
    return [[node for node in nodes if op(node) != "Sigmoid"][-1].outputs[0] for nodes in last]
