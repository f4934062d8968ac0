"""The limit on each pyramid level, and the comparison of a two-stage detector's proposals."""

import numpy as np
import onnx_ir as ir
import pytest

from converters.evaluate.compare import compare
from converters.evaluate.runtime import Session
from converters.heads.nms.greedy import greedy_nms
from converters.heads.nms.node import append_nms
from converters.heads.nms.proposals import PROPOSAL_ROWS
from converters.heads.nms.rules import Nms


def test_each_level_hands_on_its_best_scores_over_all_classes():
    scores = np.array([[[0.9, 0.8], [0.7, 0.1], [0.6, 0.5], [0.2, 0.4], [0.3, 0.1]]], np.float32)
    boxes = (np.arange(5)[None, :, None] / 5 + [0, 0, 0.1, 0.1]).astype(np.float32)
    nms = Nms(
        score_threshold=0.05, iou_threshold=0.5, max_detections=6, levels=(3, 2), candidates_per_level=2
    )
    feeds = {"boxes": boxes, "scores": scores}
    inputs = [ir.val(name, ir.DataType.FLOAT, ["batch", *array.shape[1:]]) for name, array in feeds.items()]
    model = ir.Model(ir.Graph(inputs, [], nodes=[], opset_imports={"": 17}, name="nms"), ir_version=8)
    model.graph.outputs.extend(append_nms(model, *inputs, nms))
    for found in (Session(model).run(feeds), greedy_nms(boxes, scores, nms)):
        np.testing.assert_allclose(found["detection_scores"], [[0.9, 0.8, 0.4, 0.3, 0, 0]])
        np.testing.assert_array_equal(found["detection_classes"], [[0, 1, 1, 0, 0, 0]])
        np.testing.assert_array_equal(found["detection_boxes"][0, :4], boxes[0, [0, 0, 3, 4]])


@pytest.mark.parametrize(
    ("changed", "images", "status"),
    [(0, [0, 1], "passed"), (2, [0, 1], "passed"), (3, [0, 1], "failed"), (0, [1, 0], "failed")],
)
def test_proposals_may_come_in_any_order_and_one_in_a_hundred_may_differ(changed, images, status):
    rng = np.random.default_rng(0)
    arrays = [rng.random(shape, np.float32) for shape in ((2, 200, 3, 4), (2, 200, 3))]
    expected, order = dict(zip(PROPOSAL_ROWS, arrays, strict=True)), rng.permutation(200)
    actual = {name: rows[images][:, order] for name, rows in expected.items()}
    actual[PROPOSAL_ROWS[1]][0, :changed] += 0.01
    assert compare("rewrite", [(expected, actual)]).status == status
