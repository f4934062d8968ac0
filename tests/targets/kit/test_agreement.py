import numpy as np
import pytest

from converters.predictor.agreement import compare_engine
from converters.settings.precision import Accuracy
from targets.kit.recording import limits_for

FP32, INT8 = (limits_for(precision, Accuracy()) for precision in ("fp32", "int8"))
VALUES = np.random.default_rng(0).normal(size=(4, 100)).astype(np.float32)
CAT, DOG = [0.1, 0.1, 0.4, 0.4, 0.9, 1], [0.5, 0.5, 0.9, 0.8, 0.7, 2]
FAINT = [0.2, 0.6, 0.3, 0.7, 0.305, 1]


def tensors(wanted, got, limits=FP32):
    return compare_engine([({"y": np.asarray(wanted)}, {"y": np.asarray(got)})], limits, None)


def detections(*rows, kept=5):
    table = np.zeros((1, kept, 6), np.float32)
    table[0, : len(rows)] = np.reshape(rows, (-1, 6))
    return {
        "detection_boxes": table[..., :4],
        "detection_scores": table[..., 4],
        "detection_classes": table[..., 5],
        "num_detections": np.float32([[len(rows)]]),
    }


def test_noise_is_measured_in_decibels_against_the_precision_s_limit():
    verdict = tensors(VALUES, VALUES * 1.1)
    assert (verdict.status, verdict.figures) == ("failed", {"sqnr_db": 20})
    assert tensors(VALUES, VALUES * 1.1, INT8).status == "passed"


@pytest.mark.parametrize(
    ("wanted", "got", "status"),
    [
        (VALUES, VALUES[:2], "failed"),
        ([1.0, 2.0], [1.0, np.inf], "failed"),
        ([1.0, -np.inf], [1.0, -65504.0], "passed"),
        ([np.nan], [np.nan], "not_run"),
        ([0.0, 0.0], [0.0, 1e-8], "passed"),
        ([0.0, 0.0], [0.0, 0.1], "failed"),
        (np.int64([900, 901]), np.int32([900, 901]), "passed"),
        (np.int64([900, 901]), np.int32([900, 902]), "failed"),
    ],
)
def test_odd_tensors(wanted, got, status):
    assert tensors(wanted, got).status == status


def test_a_fault_at_the_small_batch_is_not_averaged_away_by_the_large():
    large = {"y": np.tile(VALUES, (50, 1))}
    assert (
        compare_engine([({"y": VALUES[:1]}, {"y": -VALUES[:1]}), (large, large)], INT8, None).status
        == "failed"
    )


@pytest.mark.parametrize(
    ("wanted", "got", "status"),
    [
        ([CAT, DOG], [DOG, CAT], "passed"),
        ([CAT, DOG, FAINT], [CAT, DOG], "passed"),
        ([CAT, DOG], [CAT], "failed"),
        ([CAT], [], "failed"),
        ([], [CAT], "failed"),
        ([CAT, DOG], [CAT, DOG, DOG], "failed"),
        ([CAT], [[*CAT[:5], 0]], "failed"),
        ([CAT], [[*CAT[:4], 0.6, 1]], "failed"),
        ([DOG], [[0.5, 0.5, 0.8, 0.9, 0.7, 2]], "failed"),
        ([], [], "not_run"),
        ([FAINT], [], "not_run"),
    ],
)
def test_detections_are_compared_as_sets(wanted, got, status):
    assert compare_engine([(detections(*wanted), detections(*got))], FP32, 0.3).status == status


def test_the_last_of_a_full_list_may_change_places_with_one_left_out():
    rival = [0.0, 0.6, 0.1, 0.9, 0.701, 3]
    pair = detections(CAT, CAT, DOG, kept=3), detections(CAT, CAT, rival, kept=3)
    assert compare_engine([pair], FP32, 0.3).status == "passed"


def test_a_detector_that_is_blind_to_the_second_image_fails():
    def batch(*images):
        return {name: np.concatenate([image[name] for image in images]) for name in images[0]}

    seen, blind = detections(CAT, DOG), detections()
    single = [(seen, seen)] * 4
    assert (
        compare_engine(single + [(batch(seen, seen), batch(seen, blind))] * 2, INT8, 0.3).status == "failed"
    )
    assert (
        compare_engine(single + [(batch(blind, blind), batch(blind, blind))] * 2, INT8, 0.3).status
        == "passed"
    )


def test_the_first_image_s_result_for_every_image_fails():
    wanted = 5 + VALUES
    assert tensors(wanted, wanted[[0, 0, 0, 0]], INT8).status == "failed"
    alike = 500 + VALUES
    assert tensors(alike, alike[[0, 0, 0, 0]], INT8).status == "passed"


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_boxes_in_pixels_do_not_hide_the_scores_beside_them(axes):
    wanted = np.random.default_rng(0).uniform(size=(1, 7, 200)) * np.reshape([640] * 4 + [1] * 3, (7, 1))
    lost = wanted * np.reshape([1] * 4 + [0] * 3, (7, 1))
    assert "the scores in" in tensors(wanted.transpose(axes), lost.transpose(axes)).detail
    assert tensors(wanted.transpose(axes), wanted.transpose(axes) * 1.2, INT8).status == "passed"


def test_a_feature_map_s_quiet_channel_may_round_to_zero():
    wanted = np.random.default_rng(0).uniform(size=(1, 3, 200)) * np.reshape([100, 5, 0.3], (3, 1))
    assert tensors(wanted, wanted * np.reshape([1, 1, 0], (3, 1)), INT8).status == "passed"


def test_a_mask_that_is_all_background_fails():
    mask = np.zeros((1, 64, 64), np.int32)
    mask[:, :20, :20] = 3
    assert tensors(mask, mask * 0, INT8).status == "failed"
    assert tensors(mask, np.roll(mask, 2, axis=1), INT8).status == "passed"
