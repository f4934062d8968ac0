"""The heads are held against Ultralytics' own post-processing, and against people's labels of photos."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
from PIL import Image

from converters.evaluate.runtime import Session
from converters.graph.cutting import with_outputs
from converters.predictor.detections import detections_of, overlaps
from converters.predictor.outputs import ANGLES, KEYPOINTS, MASKS
from converters.predictor.preprocessing import Preprocessing
from tests.converters.cleanup.graphs import clean
from tests.converters.heads import networks


def by_ultralytics(python, folder, cases):
    """Each case is the maps and the other arrays of one picture."""
    for index, (maps, arrays) in enumerate(cases):
        np.savez(folder / f"{index}.npz", *maps, **arrays)
    subprocess.run([python, Path(__file__).with_name("ultralytics_nms.py"), folder], check=True, timeout=300)
    return [np.load(folder / f"{index}.npy") for index in range(len(cases))]


def fed(paths, side, **keys):
    batch, preprocessing = (
        np.empty((len(paths), 3, side, side), np.float32),
        Preprocessing("letterbox", **keys),
    )
    photos = (Image.open(path).convert("RGB") for path in paths)
    return batch, [preprocessing.fill(sample, photo) for sample, photo in zip(batch, photos, strict=True)]


def copied(corpus, name, folder):
    return Path(shutil.copy(corpus / "vision" / f"{name}.onnx", folder))


def photos_of(corpus):
    return sorted((corpus / "coco" / "yolo" / "images" / "val2017").glob("*.jpg"))


def labels_of(photo):
    """Rows of a class, a centre and a size, in shares of the photo."""
    path = photo.parents[2] / "labels" / "val2017" / f"{photo.stem}.txt"
    return np.array(path.read_text().split() if path.exists() else [], float).reshape(-1, 5)


def tall_people(photo):
    rows = labels_of(photo)
    return ((rows[:, 0] == 0) & (rows[:, 4] > 0.5)).sum()


def test_rotated_nms_keeps_what_ultralytics_keeps(vision_python, tmp_path):
    source, feeds = networks.yolo(tmp_path / "m.onnx", "obb"), networks.pictures(4)
    tables = [Session(source).run({"x": image[None]})["y"] for image in feeds["x"]]
    cases, found = [], []
    for agnostic in (False, True):
        detection = {"head": "yolov8", "score": 0.1, "class_agnostic": agnostic}
        found += detections_of(clean(source, 4, task="obb", detection=detection).run(feeds))
        options = {"nc": networks.CLASSES, "rotated": True, "agnostic": agnostic, "conf_thres": 0.1}
        cases += [((), {"table": table, **options}) for table in tables]
    for ours, theirs, table in zip(
        found, by_ultralytics(vision_python, tmp_path, cases), tables * 2, strict=True
    ):
        assert 5 < len(theirs) < (table[0, 4:-1].max(0) > 0.1).sum() - 10
        y1, x1, y2, x2 = (ours.boxes * ([networks.HEIGHT, networks.WIDTH] * 2)).T
        rows = [
            (x1 + x2) / 2,
            (y1 + y2) / 2,
            x2 - x1,
            y2 - y1,
            ours.scores,
            ours.classes,
            ours.further[ANGLES],
        ]
        np.testing.assert_allclose(np.column_stack(rows), theirs, atol=1e-3)


def test_trained_masks_and_keypoints_are_ultralytics_own(corpus, vision_python, tmp_path):
    images = fed(photos_of(corpus)[:4], 320, std=[255])[0]
    masks = clean(
        copied(corpus, "yolov8n_seg_dynamic_int8", tmp_path), 1, task="segment", detection={"head": "yolov8"}
    )
    # Cleanup brings this model back to float, so the export's own outputs are slightly different.
    raw, runner = Session(with_outputs(masks.model, ["output0", "output1"])), Session(masks.path)
    outputs = [raw.run({"images": image[None]}) for image in images]
    found = [detections_of(runner.run({"images": image[None]}))[0] for image in images]
    cases = [((), {"table": each["output0"], "nc": 80}) for each in outputs]

    images = fed(sorted(photos_of(corpus), key=tall_people)[-2:], 640, std=[255])[0]
    faces = clean(copied(corpus, "yolov8_lite_face", tmp_path), 2, task="pose", detection={"head": "yolov8"})
    found += detections_of(faces.run({"images": images}))
    raw = Session(faces.exported)
    cases += [(raw.run({"images": image[None]}).values(), {"nc": 1}) for image in images]

    wanted = by_ultralytics(vision_python, tmp_path, cases)
    assert min(sum(map(len, wanted[:4])), sum(map(len, wanted[4:]))) > 1
    for index, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        side = 320 if index < 4 else 640
        np.testing.assert_allclose(ours.boxes * side, theirs[:, [1, 0, 3, 2]].clip(0, side), atol=0.05)
        assert ours.classes.tolist() == theirs[:, 5].tolist()
        if index < 4:
            logits = np.tensordot(theirs[:, 6:], outputs[index]["output1"][0], 1)
            np.testing.assert_allclose(ours.further[MASKS], logits, atol=0.01)
        else:
            points = ours.further[KEYPOINTS] * [side, side, 1]
            np.testing.assert_allclose(points, theirs[:, 6:].reshape(-1, 5, 3), atol=0.05)


def test_a_trained_yolox_finds_the_labelled_objects(corpus, tmp_path):
    paths = photos_of(corpus)[:12]
    images, placements = fed(paths, 416, align="corner", color="bgr")
    cleaned = clean(copied(corpus, "yolox_nano", tmp_path), 12, detection={"head": "yolox", "score": 0.6})
    hits = []
    for path, place, found in zip(
        paths, placements, detections_of(cleaned.run({"images": images})), strict=True
    ):
        ids, x, y, w, h = labels_of(path).T
        truth = (
            np.stack([y - h / 2, x - w / 2, y + h / 2, x + w / 2], 1)
            * ([place.height, place.width] * 2)
            / 416
        )
        hits += list(((overlaps(found.boxes, truth) > 0.7) & (found.classes[:, None] == ids)).any(1))
    assert len(hits) >= 10 and np.mean(hits) > 0.75
