import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from converters.data.entry import Entry
from converters.data.truth.class_maps import Runs
from converters.data.truth.classes import ModelClasses
from converters.data.truth.coco import CocoLabels
from converters.evaluate.metrics.average_precision import AveragePrecision
from converters.evaluate.metrics.counts import MeanIou, Top1
from converters.evaluate.metrics.scorers import ObjectScorer, Scoring
from converters.evaluate.metrics.similarity import Objects, of_rotated_boxes
from converters.evaluate.metrics.tally import interval
from converters.predictor.decoding import decode
from converters.predictor.preprocessing import Placement
from tests.converters.evaluate.coco_oracle import as_results, blurred, coco_map

SIZE, IDS = (96, 64), [2, 5, 9]


def data_set(rng):
    """With crowds, objects that have no labelled point, and photos that have no object."""
    annotations = []
    for number in range(1, 61):
        x, y, width, height = rng.integers(4, 30, 4).tolist()
        seen = rng.integers(0, 3, (17, 1)) * (number % 7 > 0)
        points = np.hstack([rng.uniform(0, 1, (17, 2)) * (width, height) + (x, y), seen])
        crowd = number % 11 == 0
        annotations.append(
            {
                "id": number,
                "image_id": int(rng.integers(12)),
                "category_id": IDS[number % 3],
                "iscrowd": crowd,
            }
            | {"bbox": [x, y, width, height], "area": 0.8 * width * height}
            | {"segmentation": [[x, y, x + width, y, x + width, y + height, x + 2, y + height]]}
            | {"keypoints": points.ravel().tolist(), "num_keypoints": int((seen > 0).sum())}
        )
    images = [{"id": at, "file_name": f"{at}.jpg", "width": SIZE[0], "height": SIZE[1]} for at in range(14)]
    return {"images": images, "annotations": annotations, "categories": [{"id": at} for at in IDS]}


def scored(tmp_path, task, copies=3):
    rng = np.random.default_rng(0)
    (tmp_path / "set.json").write_text(json.dumps(content := data_set(rng)))
    labels = CocoLabels(tmp_path / "set.json", task, ModelClasses.of(range(3), ()), 17)
    scorer, tables, results = ObjectScorer(Scoring(task=task, meanings={}, own_labels=False)), [], []
    for at in range(14):
        own = [each for each in content["annotations"] if each["image_id"] == at % 12]
        found = blurred(own, SIZE, IDS, task, rng, copies)
        tables.append(scorer.score(found, labels(Entry(Path(), f"{at}.jpg"), SIZE)).tables)
        results += as_results(found, at, IDS)
    return content, tables, results


@pytest.mark.parametrize(("task", "copies"), [("detect", 3), ("detect", 60), ("segment", 3), ("pose", 12)])
def test_map_equals_that_of_pycocotools(tmp_path, task, copies):
    content, tables, results = scored(tmp_path, task, copies)
    for name in tables[0]:
        ours = AveragePrecision([each[name] for each in tables]).value()
        assert 0.05 < ours < 0.95 and ours == pytest.approx(coco_map(content, results, name), abs=1e-5)


def test_a_resample_is_the_metric_of_the_repeated_photos(tmp_path):
    rng = np.random.default_rng(1)
    maps = [MeanIou.table(*map(Runs.of, rng.integers(-1, 3 + at % 2, (2, 5, 4)))) for at in range(14)]
    classes = [Top1.table(*rng.integers(0, 2, 2)) for _ in range(14)]
    boxes = [each["map"] for each in scored(tmp_path, "detect")[1]]
    weights = rng.integers(0, 3, (4, 14))
    for kind, tables in ((AveragePrecision, boxes), (MeanIou, maps), (Top1, classes)):
        repeated = [kind([tables[at] for at in np.arange(14).repeat(row)]).value() for row in weights]
        assert kind(tables).resampled(weights.astype("f4")) == pytest.approx(repeated, abs=1e-6)


def test_the_interval_is_paired():
    """The build loses 20 of 1000 photos. Apart, each top-1 would be uncertain by three points."""
    source = [Top1.table(0, at % 2) for at in range(1000)]
    build = [Top1.table(0, 1)] * 40 + source[40:]
    error = 1.96 * (0.02 * 0.98 / 1000) ** 0.5
    assert interval(Top1(build), Top1(source)) == pytest.approx((-0.02 - error, -0.02 + error), abs=0.002)


def test_miou_is_over_all_pixels_but_those_ignored_or_hidden():
    rng = np.random.default_rng(2)
    truth, predicted = rng.integers(-1, 3, (5, 6, 7)), rng.integers(-1, 4, (5, 6, 7))
    stored = [Runs.from_json(Runs.of(each).as_json()) for each in truth]
    tally = MeanIou([MeanIou.table(a, Runs.of(b)) for a, b in zip(stored, predicted, strict=True)])
    wanted, got = (side[(truth >= 0) & (predicted >= 0)] for side in (truth, predicted))
    ious = [((wanted == c) & (got == c)).sum() / ((wanted == c) | (got == c)).sum() for c in range(4)]
    assert tally.value() == pytest.approx(np.mean(ious)) and (stored[0].pixels == truth[0]).all()
    assert [own.value for own in tally.by_class().values()] == pytest.approx(ious)


def test_rotated_overlaps_are_those_of_the_drawn_polygons():
    rng = np.random.default_rng(3)
    turns = np.exp(1j * rng.uniform(0, 6.3, (8, 1))) * np.array([-2 - 1j, 2 - 1j, 2 + 1j, -2 + 1j])
    corners = turns * rng.uniform(60, 150, (8, 1)) + rng.uniform(350, 650, (8, 2)) @ [[1], [1j]]
    corners = np.stack([corners.real, corners.imag], 2)
    corners[::2] = corners[::2, ::-1]
    drawn = []
    for polygon in corners:
        ImageDraw.Draw(image := Image.new("1", (1000, 1000))).polygon(polygon.ravel().tolist(), 1)
        drawn.append(np.asarray(image))
    objects = Objects.listed([{"box": [0] * 4, "corners": polygon} for polygon in corners])
    wanted = np.array([[(a & b).sum() / (a | b).sum() for b in drawn] for a in drawn])
    assert np.abs(of_rotated_boxes(objects, objects) - wanted).max() < 0.01 and (wanted > 0.2).sum() > 16


def test_leaving_out_the_masks_that_cannot_match_changes_nothing(tmp_path):
    rng = np.random.default_rng(4)
    (tmp_path / "set.json").write_text(json.dumps(data_set(rng)))
    labels = CocoLabels(tmp_path / "set.json", "segment", ModelClasses.of(range(3), ()), 0)
    meanings = {name: name for name in ("boxes", "scores", "classes", "count", "masks")}
    scorer = ObjectScorer(Scoring(task="segment", meanings=meanings, own_labels=False))
    placement, skipped, hits = Placement(SIZE, SIZE, 0, 0, *SIZE), 0, 0
    for at in range(12):
        if not (truth := labels(Entry(Path(), f"{at}.jpg"), SIZE)):
            continue
        boxes = np.repeat([each["box"] for each in truth], 8, 0)[:, [1, 0, 3, 2]] / (SIZE[::-1] * 2)
        outputs = {"boxes": boxes + rng.normal(0, 0.04, boxes.shape), "count": np.array([len(boxes)])}
        outputs |= {"scores": rng.uniform(0.01, 0.3, len(boxes)), "classes": rng.integers(0, 3, len(boxes))}
        outputs["masks"] = rng.normal(1, 1, (len(boxes), 16, 24))
        few, every = scorer.decode(outputs, placement, truth), decode(outputs, meanings, placement)
        ours, whole = (scorer.score(each, truth) for each in (few, every))
        assert (ours.tables["mask_map"] == whole.tables["mask_map"]).all() and ours.shown == whole.shown
        skipped += sum(not patch.pixels.size for patch in few.patches)
        hits += np.count_nonzero(ours.tables["mask_map"]["hits"])
    assert skipped > 100 and hits > 20
