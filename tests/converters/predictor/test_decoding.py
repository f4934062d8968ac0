"""Outputs become predictions in the photo's own pixels, and are drawn there."""

import json

import numpy as np
import pytest
from PIL import Image

from converters.errors import EngineryError
from converters.predictor.decoding import decode
from converters.predictor.drawing import colour_of, draw
from converters.predictor.prediction import Patch
from converters.predictor.preprocessing import Preprocessing

# 200 by 100 in 40 by 40: a fifth of its size, under a bar of 10.
BOXED = Preprocessing("letterbox").place((200, 100), (40, 40))
BOXES = np.float32([[15, 4, 25, 20], [0, 30, 40, 44], [0, 0, 0, 0]]) / 40


def decoded(placement=BOXED, score=0.0, **outputs):
    return decode(outputs, {name: name for name in outputs}, placement, ("cat", "dog"), score)


def detected(**more):
    four = {"boxes": BOXES, "scores": np.float32([0.9, 0.3, 0]), "classes": np.float32([1, 5, 0])}
    return decoded(**four, count=np.float32([2]), **more)


def test_boxes_leave_the_letterbox_and_stay_in_the_photo():
    assert dict(detected()) == {
        "objects": [
            {"class": 1, "label": "dog", "score": 0.9, "box": [20, 25, 100, 75]},
            {"class": 5, "label": "class 5", "score": 0.3, "box": [150, 0, 200, 100]},
        ]
    }
    assert detected(score=0.5).boxes.shape == (1, 4) and detected().masks is None


def test_nothing_found_gives_empty_arrays_of_the_right_shapes():
    found = detected(score=1, masks=np.ones((0, 4, 4)), keypoints=np.ones((3, 5, 3)), angles=np.ones(3))
    shapes = [array.shape for array in (found.boxes, found.masks, found.keypoints, found.corners)]
    assert shapes == [(0, 4), (0, 100, 200), (0, 5, 3), (0, 4, 2)] and found["objects"] == []


def test_an_object_whose_mask_shows_nothing_can_be_left_out():
    """The first lies wholly in the bar, and the second's logits are all negative."""
    outputs = {
        "boxes": np.float32([[0, 4, 8, 20], [15, 4, 25, 20], [15, 20, 25, 30]]) / 40,
        "scores": np.float32([0.9, 0.8, 0.7]),
        "classes": np.float32([0, 1, 2]),
        "masks": np.float32([1, -1, 1])[:, None, None] * np.ones((4, 4)),
    }
    assert len(decoded(**outputs)["objects"]) == 3
    found = decode(outputs, {name: name for name in outputs}, BOXED, empty_masks=False)
    assert [(each["class"], each["box"]) for each in found["objects"]] == [(2, [100, 25, 150, 75])]
    assert found.masks.sum((1, 2)).tolist() == [2500]


def test_keypoints_keep_their_confidence():
    found = detected(keypoints=np.tile(np.float32([0.25, 0.5, 0.75]), (3, 1, 1)))
    assert found["objects"][0]["keypoints"] == [[50, 50, 0.75]]


def test_a_box_is_turned_clockwise_in_the_input_and_then_stretched():
    stretched = Preprocessing().place((80, 40), (40, 40))
    found = detected(placement=stretched, angles=np.float32([np.pi / 2, 0, 0]))
    np.testing.assert_allclose(found.corners[0], [[34, 12], [34, 28], [14, 28], [14, 12]], atol=1e-4)
    np.testing.assert_allclose(found.boxes[0], [14, 12, 34, 28], atol=1e-4)
    assert found.corners[1, :, 0].max() == pytest.approx(88)


def test_a_mask_is_the_enlarged_logits_inside_the_box():
    logits = np.random.default_rng(0).normal(size=(2, 10, 10)).astype(np.float32)
    found = detected(masks=logits)
    for mask, plane, (left, top, right, bottom) in zip(
        found.masks, logits, found.boxes.round().astype(int), strict=True
    ):
        large = np.asarray(Image.fromarray(plane).resize((200, 200), Image.Resampling.BILINEAR))[50:150]
        wanted = np.zeros((100, 200), bool)
        wanted[top:bottom, left:right] = large[top:bottom, left:right] > 0
        assert wanted.any() and (mask == wanted).all()


@pytest.mark.parametrize(
    ("patch", "counts"),
    [  # as pycocotools encodes them
        (Patch(0, 0, np.zeros((0, 0), bool)), "`U1"),
        (Patch(0, 0, np.ones((40, 30), bool)), "0`U1"),
        (Patch(3, 0, np.ones((40, 2), bool)), "h3`2Xo0"),
        (Patch(26, 36, np.tri(4, dtype=bool)), "dQ14U1O1O1O"),
    ],
)
def test_run_lengths(patch, counts):
    assert patch.rle((30, 40)) == {"size": [40, 30], "counts": counts}


def test_a_class_map_marks_what_a_crop_hid():
    cropped = Preprocessing("crop", crop_ratio=1).place((8, 4), (2, 2))
    wanted = [[-1, -1, 0, 0, 1, 1, -1, -1]] * 2 + [[-1, -1, 2, 2, 1, 1, -1, -1]] * 2
    classes = np.int32([[0, 1], [2, 1]])
    assert decoded(cropped, class_map=classes).class_map.tolist() == wanted
    assert decoded(cropped, class_scores=np.eye(3)[classes].transpose(2, 0, 1)).class_map.tolist() == wanted


def test_only_logits_go_through_a_softmax():
    shares = np.float32([0.1, 0.05, 0.4, 0.2, 0.15, 0.1])
    for outputs in (
        {"probabilities": shares},
        {"logits": np.log(shares) + 500},
        {"logits_or_probabilities": shares},
    ):
        np.testing.assert_allclose(decoded(**outputs).probabilities, shares, rtol=1e-3)
    assert [best["class"] for best in decoded(probabilities=shares)["classes"]] == [2, 3, 4, 0, 5]
    with pytest.raises(EngineryError, match="NaN"):
        decoded(logits=np.float32([1, np.nan]))


def test_each_part_is_drawn_where_it_lies():
    photo, dog = np.zeros((100, 200, 3), np.uint8), colour_of(1)
    points = np.tile(np.float32([[0.2, 0.5, 0.9], [0.4, 0.5, 0.1]]), (3, 1, 1))
    found = detected(masks=np.ones((2, 10, 10), np.float32), keypoints=points)
    found.labels = ("", "犬 dog")
    drawn = np.asarray(draw(photo, found, score=0.5))
    assert json.dumps(dict(found)) and not photo.any() and not drawn[:, 110:].any()
    assert tuple(drawn[75, 60]) == dog and 0 < drawn[60, 60].sum() < sum(dog)
    assert (drawn[50, 40] != drawn[60, 60]).any() and (drawn[50, 80] == drawn[60, 60]).all()
    assert len(np.unique(drawn[12:24, 22:60].reshape(-1, 3), axis=0)) > 3  # the label's letters


def test_class_maps_and_classes_are_drawn():
    photo, halves = Image.new("RGB", (200, 100)), np.repeat([[0, 1]], 20, 1).repeat(40, 0)
    drawn = np.asarray(draw(photo, decoded(class_map=halves)))
    assert drawn[90, 10].any() and (drawn[90, 10] != drawn[90, 190]).any()
    drawn = np.asarray(draw(photo, decoded(probabilities=np.float32([0.2, 0.8]))))
    assert drawn[:10, :40].max() > 200 and not drawn[60:].any()
