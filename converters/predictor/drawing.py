"""This module draws a prediction on its photo."""

import colorsys
import functools
from typing import Any, Sequence, Tuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .prediction import Prediction
from .preprocessing import Photo, as_image

Colour = Tuple[int, int, int]

_TINT = 115  # of 255, for masks and class maps
_SEEN = 0.5  # the confidence from which a keypoint is drawn
# The limbs between COCO's 17 keypoints of a person.
_LIMBS = (
    *((15, 13), (13, 11), (16, 14), (14, 12), (11, 12), (5, 11), (6, 12), (5, 6), (5, 7), (6, 8)),
    *((7, 9), (8, 10), (0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6)),
)
_LEGEND_LINES = 8


def draw(photo: Photo, prediction: Prediction, score: float = 0.0) -> Image.Image:
    """A copy of the upright photo, with all of the prediction but the objects under `score`."""
    canvas = _Canvas(as_image(photo).convert("RGB"))
    if prediction.class_map is not None:
        _draw_class_map(canvas, prediction, prediction.class_map)
    if prediction.scores is not None:
        # The strongest go last, and so lie on top.
        rows = [row for row in np.argsort(prediction.scores) if prediction.scores[row] >= score]
        for part in (_draw_mask, _draw_outline, _draw_keypoints, _draw_label):
            for row in rows:
                part(canvas, prediction, row)
    if prediction.probabilities is not None:
        canvas.legend(
            [("{label} {score:.2f}".format(**best), (32, 32, 32)) for best in prediction["classes"]]
        )
    return canvas.image


def colour_of(number: int) -> Colour:
    """Steps of the golden ratio around the hues keep neighbouring classes apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + number * 0.618034) % 1, 0.85, (1.0, 0.8)[number // 5 % 2])
    return round(255 * red), round(255 * green), round(255 * blue)


class _Canvas:
    """Its lines and letters grow with the photo."""

    def __init__(self, image: Image.Image) -> None:
        self.image, self.pen = image, ImageDraw.Draw(image)
        self.line = max(round(sum(image.size) / 600), 1)
        self._font = _font(max(sum(image.size) // 80, 10))

    def path(self, points: Sequence[Sequence[float]], colour: Colour) -> None:
        self.pen.line([(float(x), float(y)) for x, y in points], colour, self.line)

    def tag(self, text: str, x: float, y: float, colour: Colour, above: bool = False) -> int:
        """Writes on a coloured ground that stays inside the photo, and returns its height."""
        if not hasattr(self._font, "path"):  # the bitmap font has only these letters
            text = text.encode("latin-1", "replace").decode("latin-1")
        width, height = self._extent(text)[0] + 4, self._extent("Ág")[1] + 2
        x = max(min(x, self.image.width - width), 0)
        y = max(min(y - height * above, self.image.height - height), 0)
        self.pen.rectangle((x, y, x + width, y + height), colour)
        is_light = np.dot(colour, (0.299, 0.587, 0.114)) > 150
        self.pen.text((x + 2, y), text, (0, 0, 0) if is_light else (255, 255, 255), self._font)
        return height

    def legend(self, lines: Sequence[Tuple[str, Colour]]) -> None:
        """As many lines as fit in the upper half, and at least one."""
        y = 0
        for text, colour in lines:
            y += self.tag(text, 0, y, colour) + 1
            if y > self.image.height / 2:
                return

    def _extent(self, text: str) -> Tuple[int, int]:
        return self._font.getbbox(text)[2:] if hasattr(self._font, "getbbox") else self._font.getsize(text)


@functools.lru_cache(8)
def _font(size: int) -> Any:
    """Pillow has had a scalable font of its own since 10.1, but DejaVu has more alphabets."""
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)
    except (OSError, ImportError):
        try:
            return ImageFont.load_default(size)
        except TypeError:
            return ImageFont.load_default()


def _colour(prediction: Any, row: int) -> Colour:
    return colour_of(int(prediction.classes[row]))


def _draw_mask(canvas: _Canvas, prediction: Prediction, row: int) -> None:
    if prediction.patches and prediction.patches[row].pixels.size:
        left, top, pixels = prediction.patches[row]
        box = (left, top, left + pixels.shape[1], top + pixels.shape[0])
        canvas.image.paste(_colour(prediction, row), box, Image.fromarray(pixels * np.uint8(_TINT)))


def _outline(prediction: Any, row: int) -> Sequence[Sequence[float]]:
    if prediction.corners is not None:
        return prediction.corners[row].tolist()
    left, top, right, bottom = np.minimum(prediction.boxes[row], np.tile(prediction.size, 2) - 1)
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def _draw_outline(canvas: _Canvas, prediction: Prediction, row: int) -> None:
    corners = _outline(prediction, row)
    canvas.path([*corners, corners[0]], _colour(prediction, row))


def _draw_keypoints(canvas: _Canvas, prediction: Prediction, row: int) -> None:
    if prediction.keypoints is None:
        return
    points, radius = prediction.keypoints[row], canvas.line + 1
    seen = points[:, 2] >= _SEEN
    for limb in _LIMBS if len(points) == 17 else ():
        if seen[list(limb)].all():
            canvas.path(points[list(limb), :2].tolist(), _colour(prediction, row))
    for number in np.flatnonzero(seen):
        x, y = points[number, :2].tolist()
        canvas.pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour_of(int(number) + 1))


def _draw_label(canvas: _Canvas, prediction: Any, row: int) -> None:
    x, y = min(_outline(prediction, row), key=lambda corner: (corner[1], corner[0]))
    text = f"{prediction.label(int(prediction.classes[row]))} {prediction.scores[row]:.2f}"
    canvas.tag(text, float(x), float(y), _colour(prediction, row), above=True)


def _draw_class_map(canvas: _Canvas, prediction: Prediction, classes: np.ndarray) -> None:
    areas = np.bincount(classes.ravel() + 1, minlength=2)[1:]
    palette = np.array([colour_of(number) for number in range(len(areas))], np.uint8)
    tint = Image.fromarray((classes >= 0) * np.uint8(_TINT))
    canvas.image.paste(Image.fromarray(palette.take(classes, 0, mode="clip")), (0, 0), tint)
    largest = [int(number) for number in np.argsort(-areas)[:_LEGEND_LINES] if areas[number]]
    canvas.legend([(prediction.label(number), colour_of(number)) for number in largest])
