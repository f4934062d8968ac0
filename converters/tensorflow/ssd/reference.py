"""This module gathers what the original SSD gives, for the repair to be held to."""

from __future__ import annotations

from typing import Callable, Iterable, Iterator, Sequence

import numpy as np

from converters.frontends.declared import Declared
from converters.tensorflow.messages import FoundInputs, SettledInputs
from converters.tensorflow.ssd.cut_points import BOXES, ENCODINGS, SCORES
from converters.tensorflow.ssd.measuring import Ssd, SsdFacts

_FEW = 40
_CROWD = 900
_NEIGHBOURS = 20
_SPECK = 0.002
_WHOLE = np.array([0.001, 0.001, 0.999, 0.999])

Observe = Callable[[np.ndarray, Sequence[str], Sequence[str]], Sequence[np.ndarray]]
"""For a picture, gives the values of some inner tensors and then those of some outputs."""


def run_original(
    ssd: Ssd,
    settle: Callable[[FoundInputs], SettledInputs],
    observe: Observe,
    places: dict[str, str],
    outputs: Iterable[str],
) -> tuple[SsdFacts, dict[int, dict[str, np.ndarray]]]:
    """Has the input settled, and gives the facts and the results of each feed."""
    image = Declared(ssd.source.name, "float32", [None, *ssd.resizer.size, ssd.source.channels])
    feeds = settle(FoundInputs([image], is_ssd=True)).feeds
    extra = [name for name, place in places.items() if place not in ssd.rules.roles]
    expected = {run: _on_pictures(ssd, each[image.name], observe, extra) for run, each in enumerate(feeds)}
    return ssd.facts(places, outputs, _on_crowds(ssd)), expected


def _on_pictures(ssd: Ssd, pictures: np.ndarray, observe: Observe, extra: list[str]) -> dict[str, np.ndarray]:
    """The tensors at the cuts, and the source's outputs. One picture at a time, which every SSD takes."""
    results = []
    for picture in pictures:
        values = observe(picture, list(ssd.tensors.values()), [*ssd.rules.roles.values(), *extra])
        seen = dict(zip([*ssd.tensors, *ssd.rules.roles, *extra], values))
        results.append({**seen, BOXES: (seen[BOXES] * np.tile(ssd.zoom, 2)).astype(np.float32)})
    return _batched(ssd, results)


def _on_crowds(ssd: Ssd) -> dict[str, np.ndarray]:
    """Made-up predictions and their detections."""
    results = []
    for encodings, scores in (*_crowds(ssd), *_every_class(ssd)):
        outputs = ssd.detect(encodings, scores)
        detections = {role: outputs[name] for role, name in ssd.rules.roles.items()}
        results.append({ENCODINGS: encodings[None], SCORES: scores[None], **detections})
    return _batched(ssd, results)


def _crowds(ssd: Ssd) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A few, a crowd, and a crowd of one class."""
    random, suppression = np.random.RandomState(0), ssd.source.cuts.suppression
    for count, columns in ((_FEW, ssd.columns), (_CROWD, ssd.columns), (_CROWD, 1)):
        encodings = (random.normal(0, 0.25, (ssd.anchors, 4)) * ssd.coder.scales).astype(np.float32)
        if count == _FEW or not suppression.best_class_only:
            # Some boxes leave the picture. In a class-agnostic crowd the API lets those use up places.
            encodings[::13, :2] *= 12
        # Runs of neighbouring anchors, whose boxes overlap, with two classes in each run.
        starts = random.randint(ssd.anchors, size=(count // _NEIGHBOURS, 1))
        anchors = (starts + np.arange(_NEIGHBOURS)).ravel() % ssd.anchors
        classes = ssd.columns - 1 - random.randint(columns, size=2 * len(starts)).repeat(_NEIGHBOURS // 2)
        spread = np.linspace(-0.1, 1, count) * max(1 - suppression.score, 0.1)
        scores = ssd.no_scores()
        scores[anchors, classes] = suppression.score + random.permutation(spread)
        yield encodings, scores


def _every_class(ssd: Ssd) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Every class, and boxes from a speck to the whole picture, with room in the outputs for each.

    A crowd's boxes are about their anchors' size, and its best few show only some of many classes. So it
    would not tell of a class that is dropped or renumbered, or of a filter on size.
    """
    threshold = ssd.source.cuts.suppression.score
    room = min(ssd.rules.nms["max_detections"], ssd.anchors, _CROWD)
    grid = int(np.ceil(np.sqrt(room)))
    # One box in each cell of a grid, so that none suppresses another.
    middles = (np.stack(np.divmod(np.arange(room), grid), axis=1) + 0.5) / grid
    halves = np.geomspace(_SPECK, 0.9 / grid, room)[:, None] / 2
    apart = np.concatenate([middles - halves, middles + halves], axis=1)
    rounds = [(apart, first) for first in range(0, ssd.columns, room)]
    for boxes, first in (*rounds, (_WHOLE[None], ssd.columns - 1)):
        encodings, scores = np.zeros((ssd.anchors, 4), np.float32), ssd.no_scores()
        anchors = np.arange(len(boxes)) * (ssd.anchors // len(boxes))
        encodings[anchors] = ssd.coder.of(anchors).encode(boxes)
        spread = np.linspace(0.9, 0.1, len(boxes)) * max(1 - threshold, 0.1)
        scores[anchors, (first + np.arange(len(boxes))) % ssd.columns] = threshold + spread
        yield encodings, scores


def _batched(ssd: Ssd, results: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    batch = {name: np.concatenate([each[name] for each in results]) for name in results[0]}
    batch["num_detections"] = batch["num_detections"].reshape(-1, 1)
    if ssd.rules.nms["clip"]:
        # After combined NMS the API leaves a box that is outside the picture inside out. Ours is empty.
        batch["detection_boxes"] = batch["detection_boxes"].clip(0, 1)
    return batch
