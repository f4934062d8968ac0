"""Measures what a plan loses against FP32."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.data.dataset import Batch, Sample
from converters.data.parallel import over_batches
from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from converters.graph.editing import required
from converters.graph.interface import DETECTION_OUTPUTS, Interface
from converters.graph.names import name_of
from converters.graph.operators import RESHAPES, WEIGHTED, op
from converters.graph.structure import DATA_DEPENDENT, ancestors
from converters.heads.matching import Agreement, match_loosely
from converters.heads.nms.node import find_nms
from converters.precision.quantization.qdq import has_qdq
from converters.precision.statistics.gather import refuse_nan
from converters.precision.structure import FLOAT, layers
from converters.predictor.metrics import sqnr_db
from converters.predictor.runner import Arrays, Runner

# A larger output is judged on evenly spaced values, so that the references fit in memory.
_MOST_VALUES = 100_000
# Of the spread of a sample's scores.
_NEAR_TIE = 0.1
_SQUASHING = frozenset({"Softmax", "LogSoftmax", "Sigmoid", "ArgMax"})
# One value that crosses a threshold or swaps places moves every row after it.
_SELECTING = DATA_DEPENDENT | {"TopK"}


@dataclass(frozen=True)
class Figures:
    samples: int
    sqnr_db: float | None
    """Of the worst output. For a model with NMS, of the boxes and scores that go into it."""
    logit_sqnr_db: float | None
    """The same before any final Softmax or Sigmoid, which hide some errors and magnify others."""
    agreement: float | None = None
    clear_agreement: float | None = None
    """Forgiving a sample whose two classes nearly tie in FP32."""
    top1: float | None = None
    top1_fp32: float | None = None
    labelled: int | None = None
    """How many samples the two top-1 figures count."""
    matched_detections: float | None = None
    detections: int | None = None

    def as_dict(self) -> dict[str, float]:
        return {name: round(value, 4) for name, value in vars(self).items() if value is not None}


class Baseline:
    """Runs the float model once, and then any number of variants of `self.model`, on the same samples."""

    def __init__(self, model: ir.Model, interface: Interface, samples: Sequence[Sample]) -> None:
        self.model, self.samples, self._interface = model.clone(), samples, interface
        graph = self.model.graph
        judged = list(graph.outputs)
        self._score_cut = None
        if found := find_nms(self.model):
            judged = [value for value in judged if value.producer() is not found.node] + [
                found.boxes,
                found.scores,
            ]
            self._score_cut = found.nms.score_threshold
        # Padded rows move when one of them is dropped, and padding alone always agrees.
        padded, seam = (interface.padding.outputs, interface.padding.seam) if interface.padding else ((), ())
        plain = [value for value in judged if value.name not in padded]
        heads = [_last_layers(value, graph) for value in judged if value.name in padded]
        self._on_selected_rows = {
            name_of(value)
            for group in heads
            for value in group
            if set(map(name_of, _behind_layers(value, graph))).isdisjoint(seam)
        }
        judged = list(dict.fromkeys([*plain, *(value for group in heads for value in group)]))
        self._outputs = [name_of(value) for value in judged if value.dtype == FLOAT]
        self._classes = _class_output(plain) if not found else None
        logits = [_logits_of(value, graph) for value in plain] + heads
        self._logits = [[name_of(value) for value in group] for group in logits if group]
        for value in (*judged, *(value for group in logits for value in group)):
            if not value.is_graph_output():
                graph.outputs.append(value)
        # The optimiser changes a Q/DQ graph's numbers.
        session = Session(self.model, optimize=not has_qdq(model), threads=1)
        self._reference = self._run(session, samples, "running FP32", model)

    def own_figures(self) -> Figures:
        """Of the model as it is."""
        return self._figures(self._reference, self.samples)

    def predictions(self) -> tuple[np.ndarray, int] | None:
        """The model's class for each sample, and how many classes it has. None if it is no classifier."""
        rows = self._class_rows(self._reference)
        if rows is None:
            return None
        if rows.dtype.kind == "f":
            return rows.argmax(1), rows.shape[1]
        output = next(value for value in self.model.graph.outputs if value.name == self._classes)
        count = next(dim for dim in _ranked_scores(output) if dim != 1)
        return rows[:, 0], count if isinstance(count, int) else int(rows.max()) + 1

    def figures(self, variant: Runner, activity: str, most: int | None = None) -> Figures:
        """On the first `most` samples, or on all."""
        samples = self.samples[:most]
        return self._figures(self._run(variant, samples, activity), samples)

    def _figures(self, actual: Sequence[Arrays], samples: Sequence[Sample]) -> Figures:
        pairs = list(zip(self._reference, actual, strict=False))

        def worst(groups: Iterable[Sequence[str]]) -> float | None:
            ratios = (
                sqnr_db(self._aligned(name, want[name], got[name]) for want, got in pairs for name in names)
                for names in groups
            )
            return min(ratios, default=None)

        return Figures(
            len(samples),
            worst([name] for name in self._outputs),
            worst(self._logits),
            **self._classification(pairs, samples),
            **self._detection(pairs),
        )

    def _aligned(self, name: str, wanted: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A layer behind a selection may get its rows in another order, so each is held to the nearest."""
        if name not in self._on_selected_rows or not np.isfinite(got).all():
            return wanted, got
        rows = got.astype(np.float64)
        return wanted, got[(np.square(rows).sum(1) - 2 * wanted @ rows.T).argmin(1)]

    def _run(
        self, session: Runner, samples: Sequence[Sample], activity: str, source: ir.Model | None = None
    ) -> list[Arrays]:
        """Each sample's outputs. `source` is the model in which to look for the cause of a NaN."""

        def run(batch: Batch) -> list[Arrays]:
            outputs = session.run(batch.feeds)
            if source and any(_holds_nan(values) for values in outputs.values()):
                refuse_nan(source, self._interface, batch.samples)
            rows = [
                {name: self._row(name, values, row, batch.rows) for name, values in outputs.items()}
                for row in range(len(batch.samples))
            ]
            for sample, row in zip(batch.samples, rows, strict=True) if source else ():
                _refuse_no_numbers(row, sample)
            return rows

        return [row for rows in over_batches(run, samples, self._interface, activity) for row in rows]

    def _row(self, name: str, values: np.ndarray, row: int, rows: int) -> np.ndarray:
        if values.ndim and len(values) % rows == 0:
            values = np.split(values, rows)[row]
        if name in self._on_selected_rows:
            length = next((size for size in values.shape[:-1] if size > 1), 1)
            return values.reshape(length, -1)[:, :: values.size // _MOST_VALUES + 1].copy()
        if name in DETECTION_OUTPUTS or name == self._classes or values.size <= _MOST_VALUES:
            return values.copy()
        step = values.size // _MOST_VALUES + 1
        while math.gcd(step, values.size) > 1:
            step += 1
        return values.reshape(-1)[::step].copy()

    def _class_rows(self, results: Sequence[Arrays]) -> np.ndarray | None:
        if self._classes is None or any(result[self._classes].shape[0] != 1 for result in results):
            return None
        return np.stack([result[self._classes].reshape(-1) for result in results])

    def _classification(self, pairs: list[tuple[Arrays, Arrays]], samples: Sequence[Sample]) -> dict:
        wanted, got = (self._class_rows(side) for side in zip(*pairs, strict=True))
        if wanted is None or got is None:
            return {}
        if wanted.dtype.kind == "f":
            # NumPy would take a NaN for the best score, and so agree by luck.
            best, chosen = wanted.argmax(1), np.where(np.isnan(got).any(1), -1, got.argmax(1))
            gap = wanted.max(1) - wanted[np.arange(len(wanted)), chosen]
            spread = wanted.max(1) - wanted.min(1, initial=np.inf, where=np.isfinite(wanted))
            clear = (chosen >= 0) & (gap <= _NEAR_TIE * spread)
        else:
            best, chosen = wanted[:, 0], got[:, 0]
            clear = best == chosen
        figures = {"agreement": float((best == chosen).mean()), "clear_agreement": float(clear.mean())}
        if labelled := [index for index, sample in enumerate(samples) if sample.label is not None]:
            labels = np.array([samples[index].label for index in labelled])
            figures["labelled"] = len(labelled)
            figures["top1"], figures["top1_fp32"] = (
                float((top[labelled] == labels).mean()) for top in (chosen, best)
            )
        return figures

    def _detection(self, pairs: list[tuple[Arrays, Arrays]]) -> dict:
        if not self._interface.detects:
            return {}
        cut = self._score_cut or 0.0
        total = sum((match_loosely(want, got, min_score=cut, margin=0.1) for want, got in pairs), Agreement())
        return {
            "matched_detections": total.share,
            "detections": total.matched + max(total.missed, total.spurious),
        }


def _holds_nan(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(np.isnan(values).any())


def _refuse_no_numbers(results: Arrays, sample: Sample) -> None:
    for name, values in results.items():
        if _holds_nan(values) or (values.size and not np.isfinite(values).any()):
            raise EngineryError(
                f"The model's result '{name}' is NaN or infinite for the sample '{sample.name}'.",
                "Check that sample and `preprocess`. If every sample does it, the weights are at fault.",
            )


def _class_output(outputs: Iterable[ir.Value]) -> str | None:
    """The output that gives a score a class, or else a class number, for each sample."""
    scores, numbers = {}, []
    for value in outputs:
        dims = list(value.shape or ())[1:]
        wide = [dim for dim in dims if dim != 1]
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        if _ranked_scores(value) and value.shape and len(wide) <= 1:
            numbers.append(name_of(value))
        elif is_float and len(wide) == 1 and isinstance(wide[0], int) and not _selected(value):
            scores[name_of(value)] = (op(value.producer()) in ("Softmax", "LogSoftmax"), wide[0])
    return max(scores, key=lambda name: scores[name], default=next(iter(numbers), None))


def _ranked_scores(output: ir.Value) -> list:
    """The shape of one sample's scores, if the output is the index of the best or of the best few."""
    value = output
    while (node := value.producer()) and op(node) in RESHAPES | {"Cast"}:
        value = required(node, 0)
    if node is None or op(node) not in ("ArgMax", "TopK") or value is not node.outputs[-1]:
        return []
    scores = list(required(node, 0).shape or ())[1:]
    return scores if output.dtype != FLOAT and sum(dim != 1 for dim in scores) == 1 else []


def _head(output: ir.Value) -> set[ir.Value]:
    """The tensors from the last weighted layers to an output."""
    return ancestors([output], lambda node: op(node) not in WEIGHTED | {"Shape"})


def _selected(output: ir.Value) -> bool:
    return any(op(value.producer()) in _SELECTING for value in _head(output))


def _logits_of(output: ir.Value, graph: ir.Graph) -> list[ir.Value]:
    """The last weighted layers before an output that is squashed, selected or no float; else the output."""
    head = _behind_layers(output, graph)
    squashed = output.dtype != FLOAT or any(op(v.producer()) in _SQUASHING | _SELECTING for v in head)
    last = _last_layers(output, graph) if squashed else []
    return last or ([output] if output.dtype == FLOAT else [])


def _behind_layers(output: ir.Value, graph: ir.Graph) -> set[ir.Value]:
    ends = {layer.node for layer in layers(graph)}
    return ancestors([output], lambda node: node not in ends and op(node) != "Shape")


def _last_layers(output: ir.Value, graph: ir.Graph) -> list[ir.Value]:
    """Their results, from before any Sigmoid."""
    head = _behind_layers(output, graph)
    heads = [layer for layer in layers(graph) if layer.node.outputs[0] in head]
    # A Sigmoid that gates features, as in SiLU, leads back to layers that are not the last.
    feeding = ancestors([layer.input for layer in heads], lambda node: True)
    last = [layer for layer in heads if layer.output not in feeding]
    return [
        [node for node in (layer.node, *layer.tail) if op(node) != "Sigmoid"][-1].outputs[0] for layer in last
    ]
