import numpy as np
import pytest

from converters.evaluate.compare import compare
from converters.heads.detection import Detection
from converters.heads.nms.rules import Nms
from converters.predictor.outputs import DETECTION_OUTPUTS

NMS = Nms(score_threshold=0.3, iou_threshold=0.5, max_detections=6)
A, B, C = [0, 0, 0.2, 0.2, 0.9, 1], [0.5, 0.5, 0.7, 0.7, 0.9, 1], [0, 0.6, 0.3, 0.9, 0.6, 2]


def outputs(*rows, room=6):
    table = np.zeros((1, room, 6), np.float32)
    table[0, : len(rows)] = np.reshape(rows, (-1, 6))
    arrays = (table[..., :4], table[..., 4], table[..., 5], np.float32([len(rows)]))
    return dict(zip(DETECTION_OUTPUTS, arrays, strict=True))


def changed(row, column, by):
    return [value + by * (index == column) for index, value in enumerate(row)]


@pytest.mark.parametrize(
    ("expected", "actual", "status"),
    [
        (outputs(A, B, C), outputs(B, A, C), "passed"),
        (outputs(A, changed(C, 4, -0.29999)), outputs(A), "passed"),
        (outputs(A, C, room=2), outputs(A, changed(B, 4, -0.3), room=2), "passed"),
        (outputs(A, B, C), outputs(changed(A, 0, 0.02), B, C), "passed"),
        (outputs(A, B, C), outputs(A, B), "failed"),
        (outputs(A, B), outputs(A, B, C), "failed"),
        (outputs(A, C), outputs(A, changed(C, 5, 1)), "failed"),
        (outputs(A, C), outputs(A, changed(C, 4, 0.01)), "failed"),
        (outputs(A, B, C), outputs(*(changed(row, 0, 0.01) for row in (A, B, C))), "failed"),
        (outputs(A), outputs(changed(A, 0, np.nan)), "failed"),
        (outputs(A), outputs(), "failed"),
        (outputs(), outputs(), "not_run"),
    ],
    ids=[
        *("reordered", "on the threshold", "tie at the cut", "one lost a tie", "missing", "extra", "class"),
        *("score", "all shifted", "nan", "none left", "nothing to compare"),
    ],
)
def test_detections_are_compared_as_sets(expected, actual, status):
    assert compare("same", [(expected, actual)], nms=NMS).status == status


def test_loose_matching_counts_only_what_clears_the_threshold():
    weak, match = changed(C, 4, -0.28), Detection(nms=NMS).match_loosely
    found = match([(outputs(A, B, weak), outputs(changed(A, 0, 0.02), C))])
    assert (found.matched, found.missed, found.spurious, found.share) == (2, 1, 0, 0.8)
    assert match([(outputs(weak), outputs())]).share is None
