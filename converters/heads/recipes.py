"""This module finds which of the usual scales and channel orders a model was trained with, from pictures.

Confidence alone misleads, since a model that is fed far too large values is sure of nonsense. So a recipe
scores for what the model finds in both a picture and its mirror image, less what it finds in any picture.
A recipe is named only if it beats every other by more than chance.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from converters.graph.interface import Input
from converters.predictor.detections import overlaps
from converters.predictor.preprocessing import Preprocessing
from converters.predictor.runner import Arrays, Outputs

FEWEST_PICTURES, MOST_PICTURES = 8, 64
_FIRST_ROUND, _ROUND = 4, 4
_CERTAINTY = 3.0
"""In standard errors of the difference between two recipes."""
_LEAST_LEAD = 0.05
"""Of the best score. More contrast than in training can make a model a little surer."""
_HOPELESS = 0.25
"""Of the best score. So far behind, a recipe is out after the first round."""
_LEAST_SCORE = 0.03
_WEAKEST_BOX, _MOST_BOXES, _SAME_BOX = 0.1, 200, 0.5


class Recipe(NamedTuple):
    words: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    color: str = "rgb"

    def __str__(self) -> str:
        return f"{self.color.upper()} {self.words}"

    @property
    def keys(self) -> dict[str, Any]:
        return {"color": self.color, "mean": self.mean, "std": self.std}


PIXELS = Recipe("of 0..255", (0,), (1,))
_SCALES = (PIXELS, Recipe("of 0..1", (0,), (255,)), Recipe("of -1..1", (127.5,), (127.5,)))
_BY_CHANNEL = (
    Recipe("by ImageNet's mean and deviation", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    Recipe("less ImageNet's mean", (123.68, 116.78, 103.94), (1,)),
)


class Sight(NamedTuple):
    """This is how one task's results are compared."""

    read: Callable[[Outputs, bool], Any]
    """What a picture's outputs show. If the flag is set they are its mirror image's, and are turned back."""
    likeness: Callable[[Any, Any], float]


class Verdict(NamedTuple):
    contenders: list[Recipe]
    """Those that the pictures did not rule out, the best first. Empty if the model saw nothing in them."""
    pictures: int
    runner_up: str = ""
    """The last one that was ruled out, and its score as a share of the best."""


def usual_recipes(spec: Input) -> list[Recipe]:
    scales = _SCALES if spec.dtype.startswith("float") else (PIXELS,)
    if spec.shape[1 if spec.layout == "nchw" else 3] == 1:
        return [each._replace(color="gray") for each in scales]
    recipes = [*scales, *(_BY_CHANNEL if len(scales) > 1 else ())]
    return recipes + [Recipe(each.words, each.mean[::-1], each.std[::-1], "bgr") for each in recipes]


def best_recipes(
    run: Callable[[Arrays], Arrays],
    spec: Input,
    resize: dict[str, Any],
    sight: Sight,
    photos: Sequence[Callable[[], Image.Image]],
) -> Verdict:
    """Tries the recipes on more and more photos, until one is left. `spec` has a fixed shape."""

    def seen(recipe: Recipe, photo: Image.Image) -> tuple[Any, Any]:
        sample = np.empty([int(size) for size in spec.shape[1:]], spec.dtype)
        planes, across = (sample, 2) if spec.layout == "nchw" else (sample.transpose(2, 0, 1), 1)
        Preprocessing.of(resize | recipe.keys).fill(planes, photo)
        plain, mirrored = (
            np.stack([each] * int(spec.shape[0])) for each in (sample, np.flip(sample, across))
        )
        return sight.read(run({spec.name: plain}), False), sight.read(run({spec.name: mirrored}), True)

    scores: dict[Recipe, list[float]] = {recipe: [] for recipe in usual_recipes(spec)}
    done, runner_up = 0, ""
    while len(photos) - done >= 2 and (len(scores) > 1 or done < FEWEST_PICTURES):
        batch = [read() for read in photos[done : done + _ROUND]]
        done += len(batch)
        for recipe, own in scores.items():
            pairs = [seen(recipe, photo) for photo in batch]
            for (plain, mirrored), (_, stranger) in zip(pairs, [*pairs[1:], pairs[0]], strict=True):
                own.append(
                    float(np.nan_to_num(sight.likeness(plain, mirrored) - sight.likeness(plain, stranger)))
                )
        scores = dict(sorted(scores.items(), key=lambda item: -sum(item[1])))
        best, *others = scores
        if np.mean(scores[best]) < _LEAST_SCORE:
            if done >= 2 * FEWEST_PICTURES:
                break
            continue
        for other in reversed(others):
            if _is_beaten(scores[other], scores[best]):
                runner_up = (
                    f"{other}, at {max(sum(scores.pop(other)) / sum(scores[best]), 0):.0%} of its score"
                )
    is_blind = not done or np.mean(next(iter(scores.values()))) < _LEAST_SCORE
    return Verdict([] if is_blind else list(scores), done, runner_up)


def _is_beaten(own: Sequence[float], best: Sequence[float]) -> bool:
    gaps = np.subtract(best, own)
    if sum(own) < _HOPELESS * sum(best) and (gaps > _LEAST_SCORE).sum() >= _FIRST_ROUND - 1:
        return True
    chance = _CERTAINTY * gaps.std(ddof=1) / np.sqrt(len(gaps))
    return len(gaps) >= FEWEST_PICTURES and gaps.mean() > max(chance, _LEAST_LEAD * np.mean(best))


def class_sight(probabilities: Callable[[Outputs], np.ndarray]) -> Sight:
    """For a picture's probabilities as [C], or its pixels' as [C, H, W]."""

    def read(outputs: Outputs, mirrored: bool) -> np.ndarray:
        found = probabilities(outputs)
        return found[..., ::-1] if mirrored and found.ndim > 1 else found

    return Sight(read, lambda one, other: float((one * other).sum(0).mean()))


def box_sight(detections: Callable[[Outputs], tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Sight:
    """For a picture's boxes, as y1, x1, y2, x2 in shares of it, with their scores and classes."""

    def read(outputs: Outputs, mirrored: bool) -> tuple[np.ndarray, ...]:
        boxes, scores, classes = detections(outputs)
        order = np.argsort(-scores)[:_MOST_BOXES]
        order = order[(scores[order] > _WEAKEST_BOX) & np.isfinite(boxes[order]).all(1)]
        order = order[~np.triu(overlaps(boxes[order], boxes[order]) > _SAME_BOX, 1).any(0)]
        boxes = boxes[order][:, [0, 3, 2, 1]] * [1, -1, 1, -1] + [0, 1, 0, 1] if mirrored else boxes[order]
        return boxes, scores[order], classes[order]

    def likeness(one: tuple[np.ndarray, ...], other: tuple[np.ndarray, ...]) -> float:
        same = (overlaps(one[0], other[0]) > _SAME_BOX) & (one[2][:, None] == other[2])
        # The root keeps one crowded picture from outweighing all others.
        return float(np.sqrt((same * one[1][:, None] * other[1]).max(1, initial=0).sum()))

    return Sight(read, likeness)
