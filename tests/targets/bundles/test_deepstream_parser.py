"""What DeepStream would draw, from the bundle's compiled parser, is what the Predictor decodes."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from converters.errors import EngineryError
from converters.heads.nms.rules import Nms
from converters.predictor.decoding import decode
from converters.predictor.preprocessing import Preprocessing
from tests.targets.bundles.bundling import bundle, picture
from tests.targets.bundles.nvinfer_rules import read
from tests.targets.bundles.parsing import compile_parser, parse
from tests.targets.kit.graphs import classic

HEIGHT, WIDTH, ROWS, FOUND = 192, 320, 9, 6
PLACEMENT = Preprocessing().place((WIDTH, HEIGHT), (WIDTH, HEIGHT))
BOXES = {"detection_boxes": "boxes", "detection_scores": "scores", "detection_classes": "classes"}
MEANINGS = BOXES | {"num_detections": "count", "class_map": "class_map", "class_scores": "class_scores"}
MEANINGS |= {f"detection_{name}": name for name in ("masks", "keypoints", "angles")}


def bundle_of(folder, task, outputs, **more):
    types = {"float32": "float", "int32": "int32"}
    ends = ", ".join(
        f"{types[a.dtype.name]}[batch,{','.join(map(str, a.shape))}] {n}" for n, a in outputs.items()
    )
    text = (
        f"g (float[batch,3,{HEIGHT},{WIDTH}] image) => ({ends}) {{ {', '.join(outputs)} = custom.F (image) }}"
    )
    if task != "semantic":
        more |= {"nms": Nms(score_threshold=0.25, iou_threshold=0.5, max_detections=ROWS), "class_count": 3}
    meant = {"task": task, "meanings": {name: MEANINGS[name] for name in outputs}}
    return bundle(folder, "deepstream", classic("10.3", deepstream="7.1"), text=text, meant=meant, **more)[0]


def objects(**more):
    rng = np.random.default_rng(0)
    near = rng.uniform(0, 0.6, (ROWS, 2))
    outputs = {
        "detection_boxes": np.hstack([near, near + rng.uniform(0.2, 0.4, (ROWS, 2))]),
        "detection_scores": np.linspace(0.9, 0.3, ROWS),
        "detection_classes": rng.integers(0, 3, ROWS),
        "num_detections": [FOUND],
    }
    return {name: np.float32(array) for name, array in (outputs | more).items()}


def blobs(count, size=(WIDTH // 4, HEIGHT // 4)):
    planes = np.random.default_rng(1).normal(0, 4, (count, 6, 10)).astype(np.float32)
    return np.stack([Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC) for plane in planes])


def iou(one, other):
    return (one & other).sum() / (one | other).sum()


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parser")
    built = bundle_of(folder, "segment", objects(detection_masks=blobs(ROWS)))
    return compile_parser(built, folder), built / "parser" / "libenginery_parser.so"


@pytest.fixture
def both(compiled, tmp_path):
    """Gives the parser's objects and the Predictor's, having compared their classes, scores and boxes."""

    def run(task, outputs, **more):
        folder = bundle_of(tmp_path, task, outputs, **more)
        shutil.copy(compiled[1], folder / "parser")
        shown, predicted = parse(compiled[0], folder, outputs), decode(outputs, MEANINGS, PLACEMENT)
        if task != "semantic":
            assert [each.id for each in shown] == predicted.classes.tolist() and len(shown) == FOUND
            np.testing.assert_allclose([each.score for each in shown], predicted.scores)
            np.testing.assert_allclose([each.box for each in shown], predicted.boxes, atol=1e-3)
        return shown, predicted

    return run


def test_masks(both):
    shown, predicted = both("segment", objects(detection_masks=blobs(ROWS)))
    for each, mask in zip(shown, predicted.masks, strict=True):
        left, top, right, bottom = map(int, each.box)
        inside = np.s_[top + 1 : bottom, left + 1 : right]  # the two round a box's own edge differently
        assert iou(each.pixels[inside], mask[inside]) > 0.97 and iou(each.pixels, mask) > 0.95


@pytest.mark.parametrize("count", [5, 17])
def test_keypoints_are_drawn_where_they_are_sure_and_joined_for_a_person(both, count):
    rng, boxes = np.random.default_rng(2), objects()["detection_boxes"][:, None]
    places = boxes[..., 1::-1] + rng.uniform(0.1, 0.9, (ROWS, count, 2)) * (
        boxes[..., :1:-1] - boxes[..., 1::-1]
    )
    sure = np.broadcast_to(np.arange(count)[:, None] != 3, (ROWS, count, 1))
    shown, predicted = both("pose", objects(detection_keypoints=np.dstack([places, sure])))
    for each, points in zip(shown, predicted.keypoints, strict=True):
        assert all(each.pixels[int(y), int(x)] for x, y, confidence in points if confidence)
        lit = np.argwhere(each.pixels)[:, None, ::-1] + 0.5
        farthest = np.linalg.norm(lit - points[points[:, 2] > 0, :2], axis=2).min(1).max()
        assert (farthest > 3) == (count == 17)


def test_rotated_boxes(both):
    shown, predicted = both("obb", objects(detection_angles=np.linspace(-1, 2, ROWS)))
    for each, corners in zip(shown, predicted.corners, strict=True):
        drawn = Image.new("1", (WIDTH * 8, HEIGHT * 8))
        ImageDraw.Draw(drawn).polygon((corners * 8).ravel().tolist(), fill=1)
        assert iou(each.pixels, np.asarray(drawn)[4::8, 4::8]) > 0.97


def class_outputs():
    scores = blobs(4, (WIDTH, HEIGHT))
    scores[2] = -99
    return {"class_map": scores.argmax(0).astype(np.int32), "class_scores": scores[:, ::8, ::8]}


def test_each_class_of_a_map_is_a_named_object_and_the_background_is_hidden(both, tmp_path):
    shown, predicted = both("semantic", class_outputs(), labels="__background__\nroad\nsky\ncar\n")
    assert [each.id for each in shown] == [0, 1, 3]
    assert all((each.pixels == (predicted.class_map == each.id)).all() for each in shown)
    assert read(tmp_path / "out/deepstream/config_infer.txt")["property"]["filter-out-class-ids"] == "0"


def test_broken_rows_are_passed_over_and_another_engine_is_refused(compiled):
    outputs, folder = objects(detection_masks=blobs(ROWS)), compiled[1].parents[1]
    outputs["detection_boxes"][0, 1], outputs["detection_classes"][1:3] = np.nan, (3, -1)
    outputs["num_detections"][0] = 1e9
    assert len(parse(compiled[0], folder, outputs)) == ROWS - 3
    assert parse(compiled[0], folder, objects()) is None


def test_the_app_shows_masks_on_a_screen_or_in_a_file(compiled):
    folder = compiled[1].parents[1]
    screen, file = (read(folder / f"app_{name}.txt") for name in ("screen", "file"))
    assert screen["osd"]["display-mask"] == "1" and screen["sink0"]["type"] == "2"
    assert (file["sink0"]["type"], file["sink0"]["output-file"]) == ("3", "output.mp4")
    assert "make -C parser && deepstream-app -c app_file.txt" in (folder / "app_file.txt").read_text()
    config = read(folder / "config_infer.txt")["property"]
    assert (config["network-type"], config["cluster-mode"], config["output-instance-mask"]) == ("3", "4", "1")


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ({"labels": "a\nb\n"}, "has 4 classes"),
        ({"picture": picture(resize="letterbox", pad=0)}, "with the letterbox's bars"),
        ({"model": {"deepstream": {"parser_library": "/opt/mine.so"}}}, "loads one library"),
    ],
)
def test_a_class_map_that_would_be_drawn_wrongly_is_refused(tmp_path, case, said):
    with pytest.raises(EngineryError, match=said):
        bundle_of(tmp_path, "semantic", class_outputs(), **case)
