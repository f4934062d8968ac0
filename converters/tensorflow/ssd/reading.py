"""Measures a whole SSD: its resizer, its box coder and the rules of its NMS."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from converters.errors import Unsupported
from converters.tensorflow.ssd.cut_points import BOXES, ENCODINGS, LOGITS, SCORES, Specimen
from converters.tensorflow.ssd.decoder import Coder, measure_coder
from converters.tensorflow.ssd.resizer import check_size, measure_resizer
from converters.tensorflow.ssd.rules import measure_rules

_MOST_CHANNELS = 4


class Ssd:
    """Raises `Unsupported` where the graph does not behave as one. `shape` is the config's, for the input."""

    def __init__(self, specimen: Specimen, shape: Sequence[int | str] | None) -> None:
        self.specimen = specimen
        self._asked_size = _size_in(shape, specimen.channels)
        stated = _size_in([specimen.channels, *specimen.size], specimen.channels)
        self.resizer = measure_resizer(self._resize, specimen.channels, self._asked_size, stated)
        self.zoom = np.divide(self.resizer.canvas, self.resizer.size)
        """The API gives boxes as shares of the picture, not of the padded canvas."""
        self._picture = np.random.RandomState(0).randint(0, 256, (*self.resizer.size, specimen.channels))
        self.tensors, self._shapes = self._seam()
        self.anchors, self.columns = self._shapes[SCORES][1:]
        coder = measure_coder(self._decode, self.anchors)
        self.coder = Coder(coder.centres * self.zoom, coder.sizes * self.zoom, coder.scales)
        self.rules = measure_rules(self._detect_one, specimen.marks.suppression, self.anchors, self.columns)
        check_size(self.resizer, specimen.name, self._asked_size, stated is not None)

    @property
    def backbone_outputs(self) -> dict[str, str]:
        return {role: tensor for role, tensor in self.tensors.items() if role != BOXES}

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Once repaired, and without the batch; as are the four `output_shapes`."""
        return (self.specimen.channels, *self.resizer.size)

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        most = self.rules.nms["max_detections"]
        return [(most, 4), (most,), (most,), (1,)]

    def facts(self, places: Mapping[str, str], outputs: Sequence[str]) -> dict[str, Any]:
        """The fields of `SsdFacts`. `outputs` are all of the source's."""
        cuts = (self.specimen.marks.entry, self.tensors[ENCODINGS], self.tensors[SCORES])
        return {
            "size": self.resizer.size,
            "distorts": self.resizer.keeps_aspect and not self._asked_size,
            "anchors": self.anchors,
            "columns": self.columns,
            "has_background": self.rules.has_background,
            "box_scales": self.coder.scales.tolist(),
            "score_function": self.specimen.marks.score_function,
            "nms": self.rules.nms,
            "cut_at": cuts,
            "places": dict(places),
            "dropped": [name for name in outputs if name not in (*self.rules.roles.values(), *places)],
        }

    def evaluate(self, tensors: Sequence[str]) -> Sequence[np.ndarray]:
        """The original's tensors, for one picture of noise."""
        return self.specimen.run(self._picture, {}, tensors)

    def no_scores(self) -> np.ndarray:
        return np.full(
            (self.anchors, self.columns), min(self.specimen.marks.suppression.score, 0), np.float32
        )

    def detect(self, encodings: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
        """The original's outputs, by name, had its backbone predicted these for one picture."""
        replaced = {**self._as_predicted(encodings), self.tensors[SCORES]: scores[None]}
        outputs = self.specimen.detections
        return dict(zip(outputs, self.specimen.run(self._picture, replaced, list(outputs.values()))))

    def _resize(self, picture: np.ndarray) -> np.ndarray:
        entry = self.specimen.marks.entry
        (resized,) = self.specimen.run(picture, {}, [entry])
        if resized.ndim != 4 or resized.shape[3] > _MOST_CHANNELS or resized.dtype != np.float32:
            raise Unsupported(f"its backbone reads '{entry}', which is not a float NHWC picture")
        return resized[0]

    def _seam(self) -> tuple[dict[str, str], dict[str, tuple[int, ...]]]:
        """Of each landmark's alternatives, the first with one row for each anchor; and its shape."""
        marks = self.specimen.marks
        choices = {BOXES: marks.boxes, ENCODINGS: marks.encodings, SCORES: marks.scores}
        every = [tensor for tensors in choices.values() for tensor in tensors]
        shapes = {tensor: value.shape for tensor, value in zip(every, self.evaluate(every))}
        found: dict[str, str] = {}
        for role, tensors in choices.items():
            rows = [each for each in tensors if len(shapes[each]) == 3]
            if role == ENCODINGS:  # as the predictors give them, if a simplifier has merged the Squeeze
                rows += [each for each in tensors if len(shapes[each]) == 4 and shapes[each][2] == 1]
            rows = [each for each in rows if shapes[each][0] == 1]
            rows = [each for each in rows if not found or shapes[each][1] == shapes[found[BOXES]][1]]
            if not rows or (role != SCORES and shapes[rows[0]][-1] < 4):
                raise Unsupported(f"it has no tensor of {role.split('/')[1]} with one row for each anchor")
            found[role] = rows[0]
        sizes = {role: shapes[tensor] for role, tensor in found.items()}
        return {**found, LOGITS: marks.logits or found[SCORES]}, sizes

    def _as_predicted(self, encodings: np.ndarray) -> dict[str, np.ndarray]:
        """Keypoints, where there are any, follow the four numbers of a box."""
        whole = np.zeros(self._shapes[ENCODINGS], np.float32)
        whole.reshape(len(encodings), -1)[:, :4] = encodings
        return {self.tensors[ENCODINGS]: whole}

    def _decode(self, encodings: np.ndarray) -> np.ndarray:
        return self.specimen.run(self._picture, self._as_predicted(encodings), [self.tensors[BOXES]])[0][
            0, :, :4
        ]

    def _detect_one(self, box: np.ndarray, anchor: int, column: int, score: float) -> dict[str, np.ndarray]:
        scores = self.no_scores()
        scores[anchor, column] = score
        return self.detect(self.coder.encode(box), scores)


def _size_in(shape: Sequence[Any] | None, channels: int) -> tuple[int, int] | None:
    """The height and width in the config's shape, whichever end its channels are at."""
    if shape is None or len(shape) != 3 or not all(isinstance(size, int) for size in shape):
        return None
    return (shape[1], shape[2]) if shape[0] == channels else (shape[0], shape[1])
