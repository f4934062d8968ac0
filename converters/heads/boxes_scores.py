"""The `boxes_scores` head reads two outputs: decoded boxes, and a score for each class."""

from dataclasses import replace
from itertools import permutations
from typing import Self

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.heads.boxes import SLACK
from converters.heads.detector import Detector, Shapes, sigmoid
from converters.heads.picture import Picture

_BOX_WORDS = ("box", "loc", "coord")


class BoxesScores(Detector):
    def fit(self, shapes: Shapes) -> Self:
        # The last layout is what ONNX's NonMaxSuppression reads: [A, 4] and [C, A].
        for box_order, score_order in ((1, 1), (-1, -1), (1, -1)):
            pairs = [
                (boxes, scores)
                for boxes, scores in permutations(shapes, 2)
                if len(shapes[scores]) in ((1, 2) if score_order == 1 else (2,))
                and shapes[boxes][::box_order] == (shapes[scores][::score_order][0], 4)
            ]
            if len(pairs) > 1:
                pairs = [pair for pair in pairs if _names_boxes(pair[0]) and not _names_boxes(pair[1])]
            if len(pairs) == 1:
                ((boxes, scores),) = pairs
                orders = {boxes: box_order, scores: score_order}
                outputs = {name: shapes[name] for name in orders}
                transposed = tuple(name for name, order in orders.items() if order < 0)
                columns = (*shapes[scores][::score_order], 1)[1]
                return replace(self, outputs=outputs, transposed=transposed, classes=columns)
        wanted = "just two outputs, boxes [N, A, 4] and scores [N, A, classes], told apart by name if alike"
        raise self.unlike(wanted, shapes)

    def is_finished(self, rows: np.ndarray, operators: frozenset[str]) -> bool:
        return self.classes == 1 and bool(operators & {"ReduceMax", "TopK"})

    def append_table(self, picture: Picture, raw: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        one_column = len(list(self.outputs.values())[1]) == 1
        return raw[0], picture.build.along("Unsqueeze", raw[1], [2]) if one_column else raw[1]

    def verify_classes(self, scores: np.ndarray, rows: int) -> Self:
        """Finds the background, unless the config names it."""
        activation = self.settings.activation
        if self.settings.background is not None or self.classes == 1:
            return self
        wins = np.bincount(scores.argmax(1), minlength=self.classes) / len(scores)
        column = int(wins.argmax())
        usual = column in (0, self.classes - 1) and wins[column] > 0.5
        if activation == "softmax" or np.allclose(scores.sum(1), 1, atol=10 * SLACK):
            # Every row must name a class, so one of them means "nothing here".
            if usual:
                return replace(self, background=column)
            raise EngineryError(
                "The head's scores add up to 1, but neither the first nor the last wins in most rows, as a "
                "background does.",
                "If the model was trained with a sigmoid, set detection.activation to that. Otherwise give "
                "the background's column as detection.background.",
            )
        typical = np.median(scores if activation == "none" else sigmoid(scores), axis=0)
        if usual and typical[column] > 0.8 and np.delete(typical, column).max() < 0.5:
            raise EngineryError(
                f"Score column {column} is high in most rows, as a background is, so each would be a "
                "detection.",
                "If the model was trained with a softmax, set detection.activation to that."
                if activation == "sigmoid"
                else f"Set detection.background to {column}.",
            )
        return self


def _names_boxes(name: str) -> bool:
    return any(word in name.lower() for word in _BOX_WORDS)
