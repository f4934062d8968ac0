"""A prediction is what a model found in one photo, in that photo's own pixels."""

from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from .preprocessing import Size

_BEST_CLASSES = 5


class Patch(NamedTuple):
    """A patch is an object's mask inside its box. A hundred masks of a whole photo would fill the memory."""

    left: int
    top: int
    pixels: np.ndarray

    @property
    def window(self) -> tuple:
        """The index of its place in an array of the photo's size."""
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def rle(self, size: Size) -> Dict[str, Any]:
        """COCO's compressed run lengths, for a photo of this width and height."""
        width, height = size
        columns = np.zeros((self.pixels.shape[1], self.pixels.shape[0] + 2), bool)
        columns[:, 1:-1] = self.pixels.T
        x, y = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), columns.shape[1] - 1)
        edges = (x + self.left) * height + y + self.top
        # A run that ends at the foot of a column and one that starts at the head of the next are one.
        joined = np.flatnonzero(edges[1:] == edges[:-1])
        edges = np.delete(edges, np.concatenate([joined, joined + 1]))
        runs = np.diff(np.concatenate([[0], edges[edges < width * height], [width * height]]))
        return {"size": [height, width], "counts": _compressed(runs)}


def _compressed(runs: np.ndarray) -> str:
    """Each run, less the one two before it, in signed groups of five bits. A sixth says if more follow."""
    values = runs.astype(np.int64)
    values[3:] -= runs[1:-2]
    shifts = np.arange(0, 40, 5)
    shifted = values[:, None] >> shifts
    more = (shifted >= 16) | (shifted < -16)
    used = np.ones_like(more)
    used[:, 1:] = more[:, :-1]
    return ((shifted & 31) + 32 * more + 48)[used].astype(np.uint8).tobytes().decode()


class Prediction(Mapping[str, Any]):
    """Its attributes are arrays, or None where the task has no such thing.

    As a mapping it has the keys of a picture in predictions.json, such as `prediction["objects"]`.
    """

    def __init__(self, size: Size, labels: Sequence[str] = ()) -> None:
        self.size = size
        """The photo's width and height."""
        self.labels = labels
        """A name for each class id, as far as they are known."""
        self.path: Optional[str] = None
        self.boxes: Optional[np.ndarray] = None
        """[objects, 4]: x1, y1, x2, y2. Around a rotated box, it is the upright one that holds it."""
        self.scores: Optional[np.ndarray] = None
        self.classes: Optional[np.ndarray] = None
        """The class id of each object."""
        self.patches: Optional[List[Patch]] = None
        self.keypoints: Optional[np.ndarray] = None
        """[objects, points, 3]: x, y and a confidence."""
        self.corners: Optional[np.ndarray] = None
        """[objects, 4, 2]: x and y of a rotated box's corners, clockwise."""
        self.probabilities: Optional[np.ndarray] = None
        """[classes]"""
        self.class_map: Optional[np.ndarray] = None
        """[height, width]: a class id for each pixel, or -1 where a crop hid the photo from the model."""
        self.outputs: Dict[str, np.ndarray] = {}
        """Those outputs whose meaning is unknown, by name."""

    @property
    def masks(self) -> Optional[np.ndarray]:
        """[objects, height, width] of booleans, made from `patches` each time that it is read."""
        if self.patches is None:
            return None
        masks = np.zeros((len(self.patches), self.size[1], self.size[0]), bool)
        for mask, patch in zip(masks, self.patches):
            mask[patch.window] = patch.pixels
        return masks

    def label(self, number: int) -> str:
        return self.labels[number] if 0 <= number < len(self.labels) else f"class {number}"

    def __iter__(self) -> Iterator[str]:
        held = (self.path, self.probabilities, self.boxes, self.class_map)
        return (
            key for key, value in zip(("path", "classes", "objects", "class_map"), held) if value is not None
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key: object) -> bool:
        return any(key == held for held in self)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        if key == "classes":
            return self._best_classes()
        return self._objects() if key == "objects" else getattr(self, key)

    def __repr__(self) -> str:
        if self.probabilities is not None:
            found = ["{label} {score:.2f}".format(**best) for best in self._best_classes()]
        elif self.classes is not None:
            found = [f"{n} {self.label(c)}" for c, n in zip(*np.unique(self.classes, return_counts=True))]
        else:
            found = list(self.outputs) if self.class_map is None else ["a class map"]
        return "<Prediction for {}x{}: {}>".format(*self.size, ", ".join(found) or "nothing")

    def _named(self, number: int, score: float) -> Dict[str, Any]:
        return {"class": int(number), "label": self.label(int(number)), "score": float(f"{score:.6g}")}

    def _best_classes(self) -> List[Dict[str, Any]]:
        assert self.probabilities is not None
        best = np.argsort(-self.probabilities, kind="mergesort")[:_BEST_CLASSES]
        return [self._named(number, self.probabilities[number]) for number in best]

    def _objects(self) -> List[Dict[str, Any]]:
        assert self.classes is not None and self.scores is not None
        objects = [self._named(number, score) for number, score in zip(self.classes, self.scores)]
        for key, array in (("box", self.boxes), ("keypoints", self.keypoints), ("corners", self.corners)):
            for found, row in zip(objects, () if array is None else array.astype(float).round(3).tolist()):
                found[key] = row
        for found, patch in zip(objects, self.patches or ()):
            found["mask"] = patch.rle(self.size)
        return objects
