"""A semantic segmenter gives a class for each pixel."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from converters.heads.nms.rules import Nms
from converters.heads.raw import Head, Metric
from converters.predictor.class_maps import without_ties
from converters.predictor.comparison import Verdict
from converters.predictor.outputs import CLASS_MAP
from converters.predictor.runner import Pairs


@dataclass(frozen=True, kw_only=True)
class Semantic(Head):
    """Class maps must be equal, but for pixels at which rounding alone can put another class first."""

    metrics: ClassVar[Mapping[str, Metric]] = {
        "miou": Metric("mIoU", "`task: semantic` and validation.masks")
    }

    results: tuple[str, ...] = (CLASS_MAP,)

    @classmethod
    def recognise(cls, names: Collection[str], nms: Nms | None, values: Sequence[ir.Value]) -> Head | None:
        return cls() if CLASS_MAP in names else None

    def compare(self, pairs: Pairs, tolerance: float) -> Iterator[Verdict]:
        fair = [(wanted, without_ties(wanted, got, tolerance, least=tolerance)) for wanted, got in pairs]
        return super().compare(fair, tolerance)
