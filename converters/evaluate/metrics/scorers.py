"""A scorer holds one task's predictions against a photo's ground truth."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from pycocotools import mask as rle

from converters.data.truth.class_maps import Runs
from converters.evaluate.figures import SCORE_CUT
from converters.evaluate.metrics import similarity
from converters.evaluate.metrics.average_precision import AveragePrecision
from converters.evaluate.metrics.counts import MeanIou, Top1
from converters.evaluate.metrics.similarity import Objects
from converters.evaluate.metrics.tally import Tally
from converters.graph.interface import Meaning
from converters.predictor.decoding import decode, rows_to_read
from converters.predictor.prediction import Patch, Prediction
from converters.predictor.preprocessing import Placement
from converters.predictor.runner import Arrays
from converters.records import Record
from converters.settings.cleanup import Task

_CLEAR_SCORE = 0.25
_MOST_OF_A_CLASS, _MOST_POSES = 100, 20
_NO_PATCH = Patch(0, 0, np.zeros((0, 0), bool))

Shown = dict[str, Any]
"""A prediction as predictions.json has it, without weak objects. Its `class_map` is a `Runs` as JSON."""


class Scoring(Record):
    """This says how a model is scored. The float model and every build share it."""

    format: Literal[1] = 1
    task: Task
    meanings: dict[str, Meaning]
    own_labels: bool
    """Whether the float model's clear predictions serve as labels."""
    labels: tuple[str, ...] = ()
    """A name for each class id."""
    sigmas: tuple[float, ...] = ()
    engine_cut: float | None = None
    """The score above which the engine keeps an object. None where the model has a cut of its own."""


class Scored(NamedTuple):
    tables: dict[str, np.ndarray]
    """By metric."""
    shown: Shown


class Scorer(ABC):
    tallies: Mapping[str, type[Tally]]
    """Its metrics by their names among the figures. The first is the main one."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring

    @property
    def main(self) -> str:
        return next(iter(self.tallies))

    def decode(self, outputs: Arrays, placement: Placement, truth: Any) -> Prediction:
        """`outputs` are one photo's, without the batch axis."""
        return decode(outputs, self.scoring.meanings, placement, self.scoring.labels)

    @abstractmethod
    def score(self, prediction: Prediction, truth: Any) -> Scored:
        """A `truth` of None is the prediction itself."""

    @abstractmethod
    def as_truth(self, shown: Shown) -> Any:
        """The labels that a prediction stands for."""

    @abstractmethod
    def difference(self, source: Shown, build: Shown) -> float:
        """How far two predictions for one photo are apart. It only ranks photos."""


class ClassScorer(Scorer):
    def __init__(self, scoring: Scoring) -> None:
        super().__init__(scoring)
        self.tallies = {"agreement" if scoring.own_labels else "top1": Top1}

    def score(self, prediction: Prediction, truth: int | None) -> Scored:
        assert prediction.probabilities is not None
        best = int(prediction.probabilities.argmax()) if np.isfinite(prediction.probabilities).all() else -1
        table = Top1.table(max(best, 0) if truth is None else truth, best)
        return Scored({self.main: table}, {"classes": prediction["classes"] if best >= 0 else []})

    def as_truth(self, shown: Shown) -> int:
        return shown["classes"][0]["class"] if shown["classes"] else 0

    def difference(self, source: Shown, build: Shown) -> float:
        """Another best class outweighs any change of the probabilities."""
        wanted, got = ({each["class"]: each["score"] for each in side["classes"]} for side in (source, build))
        moved = sum(abs(wanted.get(number, 0) - got.get(number, 0)) for number in wanted | got) / 2
        return moved + (list(wanted)[:1] != list(got)[:1])


class PixelScorer(Scorer):
    tallies = {"miou": MeanIou}  # noqa: RUF012

    def score(self, prediction: Prediction, truth: dict[str, Any] | None) -> Scored:
        assert prediction.class_map is not None
        runs = Runs.of(prediction.class_map)
        table = MeanIou.table(Runs.from_json(truth) if truth else runs, runs)
        return Scored({self.main: table}, {"class_map": runs.as_json()})

    def as_truth(self, shown: Shown) -> dict[str, Any]:
        return shown["class_map"]

    def difference(self, source: Shown, build: Shown) -> float:
        wanted, got, lengths = Runs.from_json(source["class_map"]).beside(Runs.from_json(build["class_map"]))
        return float(lengths[wanted != got].sum() / lengths.sum())


class ObjectScorer(Scorer):
    def __init__(self, scoring: Scoring) -> None:
        super().__init__(scoring)
        by_task: dict[str, dict[str, Callable[[Objects, Objects], np.ndarray]]] = {
            "detect": {"map": similarity.of_boxes},
            "obb": {"map": similarity.of_rotated_boxes},
            "segment": {"mask_map": similarity.of_masks, "map": similarity.of_boxes},
            "pose": {
                "keypoint_map": partial(similarity.of_keypoints, sigmas=scoring.sigmas),
                "map": similarity.of_boxes,
            },
        }
        self._similarities = by_task[scoring.task]
        self.tallies = dict.fromkeys(self._similarities, AveragePrecision)
        self._clear = np.float32(max(scoring.engine_cut or 0, _CLEAR_SCORE))

    def decode(self, outputs: Arrays, placement: Placement, truth: Any) -> Prediction:
        """Of the weak objects, only those that could match a labelled one get their masks."""
        meanings: Mapping[str, str] = self.scoring.meanings
        labels = self.scoring.labels
        meant = {meanings[name]: array for name, array in outputs.items() if name in meanings}
        masks, same = meant.pop("masks", None), dict(zip(meanings.values(), meanings.values(), strict=True))
        found = decode(meant, same, placement, labels, SCORE_CUT)
        if masks is not None:
            assert found.scores is not None
            wanted = np.flatnonzero((found.scores > self._clear) | _may_match(found, truth or ()))
            rows = rows_to_read(meant["scores"], meant["count"], SCORE_CUT)[wanted]
            some = {key: meant[key][rows] for key in ("boxes", "scores", "classes")}
            some |= {"masks": masks[rows], "count": np.array(len(rows))}
            patches = dict(zip(wanted.tolist(), decode(some, same, placement).patches or (), strict=True))
            found.patches = [patches.get(row, _NO_PATCH) for row in range(len(found.scores))]
        return found

    def score(self, prediction: Prediction, truth: list[Any] | None) -> Scored:
        found = Objects.predicted(prediction)
        shown = {"objects": self._clear_objects(prediction, found)}
        wanted, tables = Objects.listed(self.as_truth(shown) if truth is None else truth), {}
        for name, alike in self._similarities.items():
            is_pose = name == "keypoint_map"
            ignored = wanted.crowd | ~wanted.visible.any(1) if is_pose else wanted.crowd
            most = _MOST_POSES if is_pose else _MOST_OF_A_CLASS
            tables[name] = AveragePrecision.table(
                alike(found, wanted), found.classes, found.scores, wanted.classes, ignored, wanted.crowd, most
            )
        return Scored(tables, shown)

    def _clear_objects(self, prediction: Prediction, found: Objects) -> list[dict[str, Any]]:
        rows, clear = (
            np.flatnonzero(found.scores > self._clear),
            Prediction(prediction.size, prediction.labels),
        )
        for key in ("classes", "scores", "boxes", "keypoints", "corners"):
            if (values := getattr(prediction, key)) is not None:
                setattr(clear, key, np.nan_to_num(values[rows]))
        objects = clear["objects"]
        for each, row in zip(objects, rows.tolist() if found.masks else (), strict=False):
            each["mask"] = found.masks[row] or _NO_PATCH.rle(prediction.size)
        return objects

    def as_truth(self, shown: Shown) -> list[Any]:
        return shown["objects"]

    def difference(self, source: Shown, build: Shown) -> float:
        """Each object on either side adds its score, less what its likest partner makes up for."""
        wanted, got = (Objects.listed(side["objects"]) for side in (source, build))
        alike = self._similarities[self.main](got, wanted) * (got.classes[:, None] == wanted.classes)
        missed, extra = (1 - alike.max(axis, initial=0) for axis in (0, 1))
        return float(wanted.scores @ missed + got.scores @ extra)


def _may_match(found: Prediction, truth: Any) -> np.ndarray:
    """A mask lies inside its box, so that box must hold half of a labelled mask, or touch a crowd."""
    assert found.boxes is not None and found.classes is not None
    if not truth:
        return np.zeros(len(found.boxes), bool)
    wanted = Objects.listed(truth)
    around = rle.toBbox(wanted.masks)
    around[:, 2:] += around[:, :2]
    areas = np.array([rle.area(mask) for mask in wanted.masks])
    shared = similarity.shared_area(found.boxes + np.array([-1, -1, 1, 1]), around)
    enough = (shared > 0) & (wanted.crowd | (2 * shared >= areas))
    return (enough & (found.classes[:, None] == wanted.classes)).any(1)


SCORERS: dict[str, type[Scorer]] = {
    "classify": ClassScorer,
    "semantic": PixelScorer,
    **dict.fromkeys(("detect", "segment", "pose", "obb"), ObjectScorer),
}
