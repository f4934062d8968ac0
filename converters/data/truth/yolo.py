"""This module reads YOLO's label files: a line for each object, in shares of the picture."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from converters.data.entry import Entry
from converters.data.truth.classes import ClassTable
from converters.data.truth.objects import Object, box_around, mask_of, unfit
from converters.errors import EngineryError
from converters.predictor.preprocessing import Size
from converters.text import decode_text

_FORM = (
    "A line has a class number, and then a box's centre and size or a polygon's points, as shares of the "
    "picture, with spaces between."
)
# Tools let a turned box, or a point that is hidden, reach beyond the picture. Pixels reach much further.
_LOWEST, _HIGHEST = -1, 2


@dataclass(frozen=True)
class YoloLabels:
    task: str
    classes: ClassTable
    keypoints: tuple[int, ...]
    """The data.yaml's `kpt_shape`, if it has one."""
    points: int
    """How many keypoints the model gives."""

    def __call__(self, entry: Entry, size: Size) -> list[Object]:
        """A picture with no file is one of the background. A line that is repeated counts once."""
        rows = {numbers: place for place, numbers in self._rows(entry)}
        return [self._object(np.array(numbers), size, place) for numbers, place in rows.items()]

    def _rows(self, entry: Entry) -> Iterator[tuple[str, tuple[float, ...]]]:
        text = decode_text(entry.objects.read_bytes(), entry.objects) if entry.objects else ""
        for number, line in enumerate(text.replace("\ufeff", "").splitlines(), start=1):
            place = f"{entry.objects}, line {number}"
            try:
                numbers = tuple(map(float, line.partition("#")[0].split()))
            except ValueError as error:
                raise EngineryError(f"{place}: '{line.strip()[:80]}' is not all numbers.", _FORM) from error
            if numbers:
                yield place, numbers

    def _object(self, numbers: np.ndarray, size: Size, place: str) -> Object:
        if not numbers[0].is_integer():
            raise EngineryError(f"{place} starts with {numbers[0]:g}, which is no class number.", _FORM)
        found: Object = {"class": self.classes.model_id(int(numbers[0]), place)}
        values = numbers[1:]
        if self.task == "pose":
            found["keypoints"] = self._keypoints(values[4:], size, place)
        if self.task == "pose" or (self.keypoints and len(values) == 4 + np.prod(self.keypoints)):
            values = values[:4]
        if len(values) < 4 or len(values) % 2:
            raise EngineryError(f"{place} has {len(numbers)} numbers, as no box or polygon has.", _FORM)
        points = _in_pixels(values.reshape(-1, 2), size, place)
        if len(points) == 2:
            if self.task in ("segment", "obb"):
                raise unfit(place, "an upright box", self.task)
            if (points[1] < 0).any():
                raise EngineryError(f"{place} has a box of negative size.", _FORM)
            points = points[0] + points[1] * [[-0.5], [0.5]]
        elif self.task == "segment":
            found["mask"] = mask_of([points], size)
        elif self.task == "obb":
            if len(points) != 4:
                raise unfit(place, f"a polygon of {len(points)} points", self.task)
            found["corners"] = points.tolist()
        return found | {"box": box_around(points)}

    def _keypoints(self, values: np.ndarray, size: Size, place: str) -> list[list[float]]:
        widths = self.keypoints[1:] or (2, 3)
        if not len(values):
            raise unfit(place, "only a box", self.task)
        if len(values) not in [self.points * width for width in widths]:
            raise EngineryError(
                f"{place} has {len(values)} numbers after its box, "
                f"but the model gives {self.points} keypoints.",
                "Give the labels that the model was trained on, with their `kpt_shape`.",
            )
        table = values.reshape(self.points, -1)
        seen = table[:, 2] > 0 if table.shape[1] == 3 else table.min(1) >= 0
        return np.column_stack([_in_pixels(table[:, :2] * seen[:, None], size, place), seen]).tolist()


def _in_pixels(shares: np.ndarray, size: Size, place: str) -> np.ndarray:
    if (odd := shares[~((shares >= _LOWEST) & (shares <= _HIGHEST))]).size:
        fix = "Divide each x by the picture's width, and each y by its height."
        raise EngineryError(f"{place} has the coordinate {odd[0]:g}, which is no share of the picture.", fix)
    return shares * size
