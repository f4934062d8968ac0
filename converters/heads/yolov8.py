"""The `yolov8` head reads one table of boxes and class scores, with no objectness."""

import numpy as np

from converters.heads.yolo import Yolo


class Yolov8(Yolo):
    layout = "[N, 4 + classes, A]"
    rival, harm = "yolov5", "whose objectness would be read as a class"

    def has_rival_layout(self) -> bool:
        return not self.transposed and self.has_rows_for(3) and not self.has_rows_for(1)

    def has_rival_scores(self, scores: np.ndarray, rows: int) -> bool:
        first, best = np.median(scores[:, 0]), np.median(scores[:, 1:].max(1))
        return bool((first < 0.02 and best > 0.1) or (scores[:, 0] == 1).all())
