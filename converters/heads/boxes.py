"""A box form says how a detector writes its boxes, and tells whether some boxes fit that."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from converters.heads.picture import HEIGHT, WIDTH, Picture

Order = Literal["xyxy", "yxyx", "xywh"]

MANY_BOXES = 16
SLACK = 1e-3
_LARGEST_NORMALIZED = 2.0
_DENSE = 1000


@dataclass(frozen=True)
class BoxForm:
    order: Order
    size: tuple[int, int]
    """The picture's height and width."""
    pixels: bool = True

    def __str__(self) -> str:
        return f"{self.order} boxes in {'pixels' if self.pixels else '0..1'}"

    def append_corners(self, picture: Picture, boxes: ir.Value) -> ir.Value:
        """Normalised y1, x1, y2, x2."""
        build = picture.build
        if self.order != "yxyx":
            boxes = build.op("Gather", boxes, [1, 0, 3, 2], axis=2)
        if self.order == "xywh":
            centres, halves = build.slice(boxes, 2, 0, 2), build.op("Mul", build.slice(boxes, 2, 2, 4), 0.5)
            low, high = build.op("Sub", centres, halves), build.op("Add", centres, halves)
            boxes = build.op("Concat", low, high, axis=2)
        if not self.pixels:
            return build.op("Identity", boxes)
        return build.op("Div", boxes, picture.sides([HEIGHT, WIDTH] * 2))

    def corners(self, boxes: np.ndarray) -> np.ndarray:
        """The same in NumPy."""
        a, b, c, d = np.moveaxis(boxes, -1, 0)
        corners = {
            "xyxy": (b, a, d, c),
            "yxyx": (a, b, c, d),
            "xywh": (b - d / 2, a - c / 2, b + d / 2, a + c / 2),
        }
        return np.stack(corners[self.order], -1) / (self.size * 2 if self.pixels else 1)

    def fault(self, images: np.ndarray, dense: bool) -> str:
        """Why the boxes of two pictures are not of this form. `dense` boxes cover the whole picture."""
        boxes = _distinct(images[-1])
        if not boxes.size:
            return ""
        centres, sides = self._centres_and_sides(boxes)
        many = len(boxes) >= MANY_BOXES
        if (sides < 0).any(1).mean() > 0.25:
            return self.order_fault(boxes)
        if (share := (np.abs(centres - 0.5) > 0.6).any(1).mean()) > 0.25:
            return f"{share:.0%} of them would lie outside the picture"
        if many and (share := (sides > 1.05).any(1).mean()) > 0.5:
            return f"{share:.0%} of them would be larger than the picture"
        low, high = np.quantile(centres, [0.05, 0.95], axis=0)
        if self.pixels and (np.abs(boxes).max() <= _LARGEST_NORMALIZED or (many and high.max() < 0.3)):
            return "they would all lie in one corner of the picture"
        if not self.pixels and many and (dense or len(boxes) >= _DENSE):
            if (high - low).max() < 0.6:
                return "they would all lie in one part of the picture"
            one, other = (self._centres_and_sides(image)[0] for image in images[[0, -1]])
            if ((one - other).std(0) > 0.7 * one.std(0)).all():
                return "a row's box would not stay at its place from one picture to the next"
        return self.order_fault(boxes)

    def order_fault(self, boxes: np.ndarray) -> str:
        """Why some boxes' four values are not in this order."""
        boxes = _distinct(boxes)
        if not boxes.size:
            return ""
        centres, sides = self._centres_and_sides(boxes)
        if (share := (sides < 0).any(1).mean()) > 0.25:
            return f"{share:.0%} of them would have a negative width or height"
        # Boxes that are all about the same can be so by chance.
        varied = len(boxes) > 2 and centres.std(0).max() > 0.05
        if self.order == "xywh" and varied and (boxes[:, 2:] > boxes[:, :2]).all(1).mean() > 0.95:
            return "each one's size would exceed its centre, as a far corner exceeds a near one"
        return ""

    def _centres_and_sides(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As x and y, in shares of the picture."""
        if self.order == "yxyx":
            boxes = boxes[..., [1, 0, 3, 2]]
        boxes = boxes / (self.size[::-1] * 2 if self.pixels else 1)
        first, second = boxes[..., :2], boxes[..., 2:]
        return (first, second) if self.order == "xywh" else ((first + second) / 2, second - first)

    def runs_down_first(self, boxes: np.ndarray) -> bool:
        """A feature map is listed line by line, so over its first lines y grows and x goes round."""
        centres, _ = self._centres_and_sides(boxes[: len(boxes) // 6])
        if len(boxes) < _DENSE or not centres.std(0).all():
            return False
        with_x, with_y = np.corrcoef(np.arange(len(centres)), centres.T)[0, 1:]
        return bool(with_x > 0.7 and abs(with_y) < 0.35)


def follow_the_cells(boxes: np.ndarray) -> bool:
    """Whether a coordinate grows over the first rows, as in a feature map that is listed line by line."""
    first = np.nan_to_num(boxes[: len(boxes) // 4, :2], posinf=0, neginf=0)
    if len(first) < MANY_BOXES or not first.std(0).all():
        return False
    return bool(np.corrcoef(np.arange(len(first)), first.T)[0, 1:].max() > 0.6)


def in_pixels(boxes: np.ndarray) -> bool:
    distinct = _distinct(boxes)
    return bool(distinct.size and np.median(np.abs(distinct)) > _LARGEST_NORMALIZED)


def _distinct(boxes: np.ndarray) -> np.ndarray:
    return np.unique(boxes[boxes.any(1)], axis=0)
