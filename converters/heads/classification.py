"""A classifier gives a score for each class, or the number of the best one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from converters.evaluate.figures import FEWEST_HELD_OUT, Figures
from converters.graph.editing import required
from converters.graph.names import name_of
from converters.graph.operators import DATA_DEPENDENT, RESHAPES, WEIGHTED, op
from converters.graph.shapes import fixed_sizes
from converters.graph.structure import ancestors
from converters.heads.nms.rules import Nms
from converters.heads.raw import Head, Metric
from converters.predictor.runner import Outputs, Pairs
from converters.settings.precision import Accuracy

DEFAULT_AGREEMENT = 0.85
SELECTING = DATA_DEPENDENT | {"TopK"}
"""After these, one value that crosses a threshold or swaps places moves every row behind it."""

# Of the spread of a sample's scores.
_NEAR_TIE = 0.1


@dataclass(frozen=True, kw_only=True)
class Classification(Head):
    """A classifier is scored by how often it names FP32's class, and the labelled one."""

    metrics: ClassVar[Mapping[str, Metric]] = {
        "agreement": Metric("agreement with FP32", "an output with a score for each class"),
        "clear_agreement": Metric("agreement with FP32, forgiving near ties,"),
        "top1": Metric("top-1", "class scores, and validation data with labels"),
    }
    classes: int | None = None
    """How many scores an output of class numbers was chosen from, if the graph says."""

    @classmethod
    def recognise(cls, names: Collection[str], nms: Nms | None, values: Sequence[ir.Value]) -> Head | None:
        """By the output that gives a score a class, or else a class number, for each sample."""
        scores, numbers = {}, []
        for value in values:
            head, wide = cls(results=(name_of(value),)), _wide_axes(value)
            is_float = value.dtype is not None and value.dtype.is_floating_point()
            if len(ranked := _wide_axes(ranked_scores(value))) == 1 and value.shape and len(wide) <= 1:
                numbers.append(replace(head, classes=ranked[0]))
            elif is_float and len(wide) == 1 and wide[0] is not None and not is_selected(value):
                scores[head] = (op(value.producer()) in ("Softmax", "LogSoftmax"), wide[0])
        return max(scores, key=lambda head: scores[head], default=next(iter(numbers), None))

    @staticmethod
    def limits(figures: Figures, budget: Accuracy) -> dict[str, float]:
        lowest = {}
        if budget.top1_drop is not None and figures.top1_fp32 is not None:
            lowest["top1"] = max(budget.top1 or 0, figures.top1_fp32 - budget.top1_drop)
        # Among a few samples, one would decide the default rule.
        if budget.agreement is None and figures.samples >= FEWEST_HELD_OUT:
            lowest["clear_agreement"] = DEFAULT_AGREEMENT
        return lowest

    def score(self, figures: Figures, pairs: Pairs, labels: Sequence[int | None]) -> Figures:
        wanted, got = (self._rows(side) for side in zip(*pairs, strict=True))
        if wanted is None or got is None:
            return figures
        if wanted.dtype.kind == "f":
            # NumPy would take a NaN for the best score, and so agree by luck.
            best, chosen = wanted.argmax(1), np.where(np.isnan(got).any(1), -1, got.argmax(1))
            gap = wanted.max(1) - wanted[np.arange(len(wanted)), chosen]
            spread = wanted.max(1) - wanted.min(1, initial=np.inf, where=np.isfinite(wanted))
            clear = (chosen >= 0) & (gap <= _NEAR_TIE * spread)
        else:
            best, chosen = wanted[:, 0], got[:, 0]
            clear = best == chosen
        agreement = float((best == chosen).mean())
        figures = replace(figures, agreement=agreement, clear_agreement=float(clear.mean()))
        if not (known := [index for index, label in enumerate(labels) if label is not None]):
            return replace(figures, retained=agreement)
        top1, own = (float((top == np.array(labels))[known].mean()) for top in (chosen, best))
        retained = top1 / own if own else None
        return replace(figures, top1=top1, top1_fp32=own, labelled=len(known), retained=retained)

    def predictions(self, samples: Sequence[Outputs]) -> tuple[np.ndarray, int] | None:
        if (rows := self._rows(samples)) is None:
            return None
        if rows.dtype.kind == "f":
            return rows.argmax(1), rows.shape[1]
        return rows[:, 0], self.classes or int(rows.max()) + 1

    def _rows(self, samples: Sequence[Outputs]) -> np.ndarray | None:
        arrays = [sample[self.results[0]] for sample in samples]
        one_row_each = all(len(array) == 1 for array in arrays)
        return np.stack([array.ravel() for array in arrays]) if one_row_each else None


def _wide_axes(value: ir.Value | None) -> list[int | None]:
    """The sizes of a sample's axes, but for those of length 1."""
    return [size for size in fixed_sizes(value)[1:] if size != 1] if value else []


def ranked_scores(output: ir.Value) -> ir.Value | None:
    """The scores, if the output is the index of the best one or of the best few."""
    value = output
    while (node := value.producer()) and op(node) in RESHAPES | {"Cast"}:
        value = required(node, 0)
    if node is None or op(node) not in ("ArgMax", "TopK") or value is not node.outputs[-1]:
        return None
    return None if output.dtype == ir.DataType.FLOAT else node.inputs[0]


def is_selected(output: ir.Value) -> bool:
    behind_layers = ancestors([output], lambda node: op(node) not in WEIGHTED | {"Shape"})
    return any(op(value.producer()) in SELECTING for value in behind_layers)
