"""A detector's graph ends in NMS, and gives boxes, scores, classes and their count.

It may give masks, keypoints or angles too, which are compared row for row with their boxes.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from converters.evaluate.figures import Figures
from converters.heads.nms.rules import Nms
from converters.heads.raw import Head, Metric
from converters.predictor.comparison import Verdict
from converters.predictor.detections import Detections, alike_further, images_of, overlaps
from converters.predictor.matching import Matches, pair_up
from converters.predictor.outputs import DETECTION_OUTPUTS, EXTRA_OUTPUTS
from converters.predictor.runner import Outputs, Pairs
from converters.settings.precision import Accuracy

DEFAULT_MATCHED = 0.8
# With fewer, one borderline box would decide the default rule.
_FEWEST_DETECTIONS = 10
# A wrongly decoded box looks just like one that lost a tie, so only a few may have that excuse.
_CONTESTED_SHARE = 0.1
_LOWEST_USUAL_IOU, _PARTNERS_IOU = 0.3, 0.5
_CROWDED_CUT, _CLEAR_OF_THE_CUT = 0.01, 0.1


@dataclass(frozen=True, kw_only=True)
class Detection(Head):
    """Detections are compared as sets, since rounding alone can reorder them or tip one over a threshold."""

    metrics: ClassVar[Mapping[str, Metric]] = {
        "matched_detections": Metric(
            "the share of matched detections",
            "the four standard detection outputs, which padded rows are not, and data that holds detections",
        ),
        "map": Metric("mAP", "a detector, and validation data with labelled objects"),
        "mask_map": Metric("mask mAP", "`task: segment`, and validation data with labelled masks"),
        "keypoint_map": Metric("keypoint mAP", "`task: pose`, and validation data with labelled keypoints"),
    }
    selects = True

    results: tuple[str, ...] = DETECTION_OUTPUTS
    nms: Nms | None = None
    """None if the model came with an NMS of its own."""

    @classmethod
    def recognise(cls, names: Collection[str], nms: Nms | None, values: Sequence[ir.Value]) -> Head | None:
        results = (*DETECTION_OUTPUTS, *(name for name in EXTRA_OUTPUTS if name in names))
        return cls(nms=nms, results=results) if set(DETECTION_OUTPUTS) <= set(names) else None

    @staticmethod
    def limits(figures: Figures, budget: Accuracy) -> dict[str, float]:
        by_default = budget.matched_detections is None and (figures.detections or 0) >= _FEWEST_DETECTIONS
        return {"matched_detections": DEFAULT_MATCHED} if by_default else {}

    def compare(self, pairs: Pairs, tolerance: float) -> Iterator[Verdict]:
        yield from super().compare(pairs, tolerance)
        found = self.match_exactly(pairs, tolerance)
        counts = {"matched_detections": found.matched, "contested_detections": found.contested}
        figures = {"relative_error": found.error, **counts}
        excusable = max(2, _CONTESTED_SHARE * found.matched) if found.matched else 0
        detail = (
            f"{found.matched} detections match, but {found.missed} are missing, {found.spurious} are extra "
            f"and {found.contested} only overlap one of the other side"
        )
        yield Verdict.of(not (found.missed or found.spurious or found.contested > excusable), detail, figures)
        if found.error > tolerance:
            further = " or ".join(f"'{name}'" for name in self.results if name in EXTRA_OUTPUTS)
            detail = f"output {further} differs by {found.error:.3g} of its largest value"
            yield Verdict("failed", f"{detail}; {tolerance:g} is allowed", figures)
        if not found.matched:
            yield Verdict("not_run", "neither model detected anything in the inputs", {})

    def score(self, figures: Figures, pairs: Pairs, labels: Sequence[int | None]) -> Figures:
        found = self.match_loosely(pairs)
        count = found.matched + max(found.missed, found.spurious)
        return replace(figures, matched_detections=found.share, detections=count)

    def score_threshold(self, runs: Sequence[Outputs]) -> float:
        """For a model's own NMS, the weakest detection stands in for it."""
        if self.nms:
            return self.nms.score_threshold
        scores = [outputs["detection_scores"] for outputs in runs if outputs]
        return min((float(found[found > 0].min(initial=1)) for found in scores), default=0)

    def match_exactly(self, pairs: Pairs, tolerance: float) -> Matches:
        """Pairs detections whose class is equal and whose score and corners are within `tolerance`.

        One that sits on the score threshold, or found no room in the other side's outputs, is not counted.
        The error includes that of the pairs' masks, keypoints or angles, so it may exceed `tolerance`.
        """
        images = []
        for wanted, got in images_of(pairs):
            box_scale = max(np.abs(wanted.boxes[np.isfinite(wanted.boxes)]).max(initial=0), 1)
            score_scale = max(np.abs(wanted.scores).max(initial=0), 1e-12)
            distance = np.maximum(
                np.abs(wanted.boxes[:, None] - got.boxes).max(-1, initial=0) / box_scale,
                np.abs(wanted.scores[:, None] - got.scores) / score_scale,
            )
            alike = (distance <= tolerance) & (wanted.classes[:, None] == got.classes)
            for name, values in wanted.further.items():
                scale = max(np.abs(values[np.isfinite(values)]).max(initial=0), 1)
                for row, column in np.argwhere(alike):
                    apart = np.nan_to_num(values[row]) - np.nan_to_num(got.further[name][column])
                    distance[row, column] = max(distance[row, column], np.abs(apart).max() / scale)
            rows, columns = pair_up(distance, alike)
            missed, contested = _unexplained(wanted, rows, got, tolerance * score_scale, self.nms)
            spurious, also_contested = _unexplained(got, columns, wanted, tolerance * score_scale, self.nms)
            error = float(distance[rows, columns].max(initial=0))
            images.append(Matches(len(rows), missed, spurious, contested + also_contested, error))
        return Matches.total(images)

    def match_loosely(self, pairs: Pairs) -> Matches:
        """Pairs detections of one class that mostly overlap: the measure for FP16 and INT8.

        Only those well above the cut are counted, though a weaker one may be their partner. The cut is the
        threshold of NMS, or the last score of outputs that are full.
        """
        images, threshold = [], self.nms.score_threshold if self.nms else 0.0
        for wanted, got in images_of(pairs):
            lasts = [side.scores.min() for side in (wanted, got) if side.full and side.scores.size]
            cut = max([threshold, *lasts])
            sure, claimed = (~(side.scores < cut + _CLEAR_OF_THE_CUT) for side in (wanted, got))
            overlap = overlaps(wanted.boxes, got.boxes)
            alike = (overlap >= _PARTNERS_IOU) & (wanted.classes[:, None] == got.classes)
            alike = alike_further(wanted, got, alike & (sure[:, None] | claimed), _PARTNERS_IOU)
            rows, columns = pair_up(-overlap, alike)
            missed, spurious = int(np.delete(sure, rows).sum()), int(np.delete(claimed, columns).sum())
            images.append(Matches(len(rows), missed, spurious))
        return Matches.total(images)


def _unexplained(
    own: Detections, paired: list[int], other: Detections, slack: float, nms: Nms | None
) -> tuple[int, int]:
    """Of the detections without a partner: how many nothing explains, and how many are contested."""
    alone = np.delete(np.arange(len(own.scores)), paired)
    scores, weakest = own.scores[alone], other.scores.min(initial=np.inf)
    same_class = own.classes[alone, None] == other.classes
    cut_off = (scores <= weakest + slack) & other.full
    if nms:
        cut_off |= np.abs(scores - nms.score_threshold) <= slack
        if nms.max_per_class:
            ahead = same_class & (other.scores >= scores[:, None] - slack)
            cut_off |= ahead.sum(1) >= nms.max_per_class
    # Clipping after suppression changes the overlaps, so the threshold says little about these boxes.
    # Nor does it for rotated ones.
    exact = nms and nms.clip != "after" and nms.suppression == "greedy"
    limit = nms.iou_threshold - 0.01 if nms and exact else _LOWEST_USUAL_IOU
    rivals = (overlaps(own.boxes[alone], other.boxes) >= limit) & (other.scores >= scores[:, None] - slack)
    contested = (rivals & (same_class | bool(nms and nms.class_agnostic))).any(1)
    if not nms:
        contested |= (scores <= weakest) & (scores >= weakest - _CROWDED_CUT)
    return int((~cut_off & ~contested).sum()), int((~cut_off & contested).sum())
