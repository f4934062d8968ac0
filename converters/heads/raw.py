"""Raw outputs are tensors of no known meaning. Their head is the base of all others."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from converters.evaluate.figures import Figures
from converters.heads.nms.rules import Nms
from converters.predictor.comparison import Verdict
from converters.predictor.runner import Outputs, Pairs
from converters.predictor.tensors import close_tensors
from converters.settings.precision import Accuracy

DEFAULT_SQNR_DB = 15.0


class Metric(NamedTuple):
    """A metric is a figure that the accuracy budget can limit."""

    words: str
    needs: str = ""
    """What a model and its data must have for it to be measured."""


@dataclass(frozen=True, kw_only=True)
class Head:
    """A head says what a graph's outputs mean, and so how they are compared and scored."""

    metrics: ClassVar[Mapping[str, Metric]] = {
        "sqnr_db": Metric("SQNR", "a float output"),
        "logit_sqnr_db": Metric("SQNR"),
        "retained": Metric(
            "the retained share of the float model's metric",
            "a model with a `task`, and validation data on which the float model scores above 0",
        ),
    }
    selects: ClassVar[bool] = False
    """Whether its results list what the model found, which may be nothing."""

    results: tuple[str, ...] = ()
    """The outputs whose meaning it knows."""

    @classmethod
    def recognise(cls, names: Collection[str], nms: Nms | None, values: Sequence[ir.Value]) -> "Head | None":
        return cls()

    @staticmethod
    def limits(figures: Figures, budget: Accuracy) -> dict[str, float]:
        """The lowest values of its metrics that pass, beyond those that the budget gives by name."""
        by_default = {"logit_sqnr_db": DEFAULT_SQNR_DB} if budget.sqnr_db is None else {}
        return by_default | {"retained": budget.retain or 0}

    def compare(self, pairs: Pairs, tolerance: float) -> Iterator[Verdict]:
        """The criterion for two models that should compute the same."""
        as_sets = self.results if self.selects else ()
        names = dict.fromkeys(name for expected, _ in pairs for name in expected if name not in as_sets)
        return close_tensors(pairs, names, tolerance)

    def score(self, figures: Figures, pairs: Pairs, labels: Sequence[int | None]) -> Figures:
        """Adds its own metrics. Each pair is one sample's outputs in FP32 and in a lower precision."""
        return figures

    def predictions(self, samples: Sequence[Outputs]) -> tuple[np.ndarray, int] | None:
        """Each sample's class, and how many classes there are, if a sample has just one."""
        return None

    def score_threshold(self, runs: Sequence[Outputs]) -> float | None:
        """The score under which it drops what it found, if there is one."""
        return None
