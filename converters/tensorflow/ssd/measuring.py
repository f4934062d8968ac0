"""This module measures a whole SSD: its resizer, its box coder and the rules of its NMS."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.errors import Unsupported
from converters.frontends.declared import Declared
from converters.tensorflow.ssd.cut_points import BOXES, ENCODINGS, LOGITS, SCORES, SourceGraph
from converters.tensorflow.ssd.decoder import Coder, measure_coder
from converters.tensorflow.ssd.resizer import Resizer, check_size, measure_resizer
from converters.tensorflow.ssd.rules import Rules, measure_rules
from converters.tensorflow.wiring import node_name

_MOST_CHANNELS = 4


@dataclass(frozen=True)
class SsdFacts:
    """This is what was measured on the original graph."""

    resizer: Resizer
    coder: Coder
    rules: Rules
    distorts: bool
    """Whether the source keeps a picture's aspect ratio, and nobody has said what that is."""
    columns: int
    score_function: str
    cut_at: tuple[str, ...]
    places: dict[str, str]
    """Each output that the config asks for → a detection output, `BOXES`, or an output of the backbone."""
    dropped: list[str]
    """The source's other outputs."""
    crowds: dict[str, np.ndarray]
    """Made-up predictions, and the detections that the original makes of them."""

    @property
    def anchors(self) -> int:
        return len(self.coder.centres)

    @property
    def classes(self) -> int:
        return self.columns - self.rules.has_background


class Ssd:
    """This is a measured SSD. Any other graph raises `Unsupported`. `shape` is the config's input shape."""

    def __init__(self, source: SourceGraph, shape: Sequence[int | str] | None) -> None:
        self.source = source
        self._detections = {
            name: each for name, each in source.outputs.items() if node_name(each) in source.cuts.suppressed
        }
        self._asked_size = _size_in(shape, source.channels)
        stated = _size_in([source.channels, *source.size], source.channels)
        self.resizer = measure_resizer(self._resize, source.channels, self._asked_size, stated)
        self.zoom = np.divide(self.resizer.canvas, self.resizer.size)
        """The API gives boxes as shares of the picture, not of the padded canvas."""
        self._picture = np.random.RandomState(0).randint(0, 256, (*self.resizer.size, source.channels))
        self.tensors, self._shapes = self._choose_cuts()
        self.anchors, self.columns = self._shapes[SCORES][1:]
        coder = measure_coder(self._decode, self.anchors)
        self.coder = Coder(coder.centres * self.zoom, coder.sizes * self.zoom, coder.scales)
        self.rules = measure_rules(self._detect_one, source.cuts.suppression, self.anchors, self.columns)
        check_size(self.resizer, source.name, self._asked_size, stated is not None)

    @property
    def backbone_outputs(self) -> dict[str, str]:
        return {role: tensor for role, tensor in self.tensors.items() if role != BOXES}

    def repaired_ends(self) -> tuple[list[Declared], list[Declared]]:
        """The input and the four outputs, once it is repaired."""
        most = self.rules.nms["max_detections"]
        shapes = zip(self.rules.roles, [(most, 4), (most,), (most,), (1,)])
        image = Declared(self.source.name, "float32", (None, self.source.channels, *self.resizer.size))
        return [image], [Declared(role, "float32", (None, *shape)) for role, shape in shapes]

    def facts(
        self, places: dict[str, str], outputs: Iterable[str], crowds: dict[str, np.ndarray]
    ) -> SsdFacts:
        """`outputs` are all of the source's."""
        return SsdFacts(
            self.resizer,
            self.coder,
            self.rules,
            distorts=self.resizer.keeps_aspect and not self._asked_size,
            columns=self.columns,
            score_function=self.source.cuts.score_function,
            cut_at=(self.source.cuts.entry, self.tensors[ENCODINGS], self.tensors[SCORES]),
            places=places,
            dropped=[name for name in outputs if name not in (*self.rules.roles.values(), *places)],
            crowds=crowds,
        )

    def evaluate(self, tensors: Sequence[str]) -> Sequence[np.ndarray]:
        """The original's tensors, for one picture of noise."""
        return self.source.run(self._picture, {}, tensors)

    def no_scores(self) -> np.ndarray:
        return np.full((self.anchors, self.columns), min(self.source.cuts.suppression.score, 0), np.float32)

    def detect(self, encodings: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
        """The original's outputs, by name, had its backbone predicted these for one picture."""
        replaced = {**self._as_predicted(encodings), self.tensors[SCORES]: scores[None]}
        outputs = self._detections
        return dict(zip(outputs, self.source.run(self._picture, replaced, list(outputs.values()))))

    def _resize(self, picture: np.ndarray) -> np.ndarray:
        entry = self.source.cuts.entry
        (resized,) = self.source.run(picture, {}, [entry])
        if resized.ndim != 4 or resized.shape[3] > _MOST_CHANNELS or resized.dtype != np.float32:
            raise Unsupported(f"its backbone reads '{entry}', which is not a float NHWC picture")
        return resized[0]

    def _choose_cuts(self) -> tuple[dict[str, str], dict[str, tuple[int, ...]]]:
        """Of each cut point's alternatives, the first with one row for each anchor; and its shape."""
        cuts = self.source.cuts
        choices = {BOXES: cuts.boxes, ENCODINGS: cuts.encodings, SCORES: cuts.scores}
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
        return {**found, LOGITS: cuts.logits or found[SCORES]}, sizes

    def _as_predicted(self, encodings: np.ndarray) -> dict[str, np.ndarray]:
        """Keypoints, where there are any, follow the four numbers of a box."""
        whole = np.zeros(self._shapes[ENCODINGS], np.float32)
        whole.reshape(len(encodings), -1)[:, :4] = encodings
        return {self.tensors[ENCODINGS]: whole}

    def _decode(self, encodings: np.ndarray) -> np.ndarray:
        (boxes,) = self.source.run(self._picture, self._as_predicted(encodings), [self.tensors[BOXES]])
        return boxes[0, :, :4]

    def _detect_one(self, box: np.ndarray, anchor: int, column: int, score: float) -> dict[str, np.ndarray]:
        scores = self.no_scores()
        scores[anchor, column] = score
        return self.detect(self.coder.encode(box), scores)


def _size_in(shape: Sequence[Any] | None, channels: int) -> tuple[int, int] | None:
    """The height and width in the config's shape, whichever end its channels are at."""
    if shape is None or len(shape) != 3 or not all(isinstance(size, int) for size in shape):
        return None
    return (shape[1], shape[2]) if shape[0] == channels else (shape[0], shape[1])
