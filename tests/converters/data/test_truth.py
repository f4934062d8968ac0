import numpy as np
import pytest
from PIL import Image

from converters.data.listing import listing
from converters.data.truth.class_maps import Runs
from converters.data.truth.classes import ClassTable, ModelClasses, classes_of_folders
from converters.data.truth.reader import ground_truth
from converters.errors import EngineryError
from converters.settings.precision import Validation
from tests.converters.data.data_sets import write, write_coco

PETS = ModelClasses.of(range(2), ["cat", "dog"])
SIZE = (200, 100)


def truth_of(data, task, model=PETS, **settings):
    listed = listing(data, "val")
    truth = ground_truth(Validation(data=data, **settings), listed, task, lambda: model, 2)
    return [truth.read(entry, SIZE) for entry in listed.entries] if truth.read else truth


def yolo(folder, lines, task="detect", more=""):
    write(folder / "images/a.jpg")
    write(folder / "images/background.jpg")
    write(folder / "labels/a.txt", lines)
    return truth_of(write(folder / "data.yaml", f"val: images\nnames: [Dog, cat, bird]\n{more}"), task)


def test_yolo_labels_become_pixels_and_the_models_classes(tmp_path):
    box, turned = "0 0.5 0.5 0.2 0.4", "1 0.1 0.2 0.3 0.1 0.4 0.5 0.2 0.6"
    objects, background = yolo(tmp_path, f"\ufeff{box}\r\n\r\n{box}\r\n{turned}")
    assert objects == [{"class": 1, "box": [80, 30, 120, 70]}, {"class": 0, "box": [20, 10, 80, 60]}]
    assert background == []
    assert yolo(tmp_path, turned, "obb")[0][0]["corners"] == [[20, 20], [60, 10], [80, 50], [40, 60]]
    assert yolo(tmp_path, turned, "segment")[0][0]["mask"]["size"] == [100, 200]
    for points, shape in (("0.5 0.4 2 0.1 0.1 0", "[2, 3]"), ("0.5 0.4 -1 -1", "[2, 2]")):
        (pose,), _ = yolo(tmp_path, f"{box} {points}", "pose", f"kpt_shape: {shape}")
        assert pose == objects[0] | {"keypoints": [[100, 40, 1], [0, 0, 0]]}
        assert yolo(tmp_path, f"{box} {points}", "detect", f"kpt_shape: {shape}")[0] == objects[:1]


@pytest.mark.parametrize(
    ("line", "task", "message"),
    [
        ("0 120 80 30 40", "detect", "line 1 has the coordinate 120, which is no share"),
        ("0 0,5 0,5 0,2 0,2", "detect", "is not all numbers"),
        ("0 0.5 0.5 0.2 0.2 0.9", "detect", "has 6 numbers"),
        ("2 0.5 0.5 0.2 0.2", "detect", r"class 'bird', but the model has 2 classes \(cat, dog\)"),
        ("3 0.5 0.5 0.2 0.2", "detect", "class 3, but data.yaml has 3 classes"),
        ("0 0.5 0.5 0.2 0.2", "segment", "an upright box, but a model of task segment is measured on masks"),
        ("0 0.1 0.1 0.2 0.1 0.2 0.2", "obb", "a polygon of 3 points"),
        ("0 0.5 0.5 0.2 0.2" + " 0.5" * 9, "pose", "9 numbers after its box, but the model gives 2"),
        ("0 0.5 0.5 0.2 0.2", "classify", "labels objects, but the model gives one class"),
        ("0 0.5 0.5 0.2 0.2", "semantic", "validation.masks"),
    ],
)
def test_labels_that_do_not_fit_say_how(tmp_path, line, task, message):
    with pytest.raises(EngineryError, match=message):
        yolo(tmp_path, line, task)


def test_a_data_set_without_labels_says_so(tmp_path):
    assert "data.yaml has no labels" in yolo(tmp_path, "").warning


@pytest.mark.parametrize(
    ("ids", "labels", "names", "wanted"),
    [
        (range(3), "cat dog traffic_light", {7: "Traffic Light", 90: "cat"}, [2, 0]),
        (range(3), "cat dog motorcycle", {0: "cat", 1: "dog", 2: "motorbike"}, [0, 1, 2]),
        (range(1, 3), "background cat dog", {0: "cat", 1: "dog"}, [1, 2]),
        (range(2), "class0 LABEL_1", {1: "cat", 5: "dog"}, [0, 1]),
        (range(6), "", {1: "cat", 5: "dog"}, [1, 5]),
        (range(2), "cat caf\u00e9", {0: "cafe\u0301", 1: "cat"}, [1, 0]),
        (range(2), "cat dog", {0: "", 1: ""}, [0, 1]),
        (range(2), "cat dog", {0: "Katze", 1: "Hund"}, None),
        (range(80), "", {0: "cat", 1: "dog"}, None),
    ],
)
def test_classes_are_matched_by_name_and_else_by_number(tmp_path, ids, labels, names, wanted):
    model = ModelClasses.of(ids, labels.split())
    if wanted:
        assert [ClassTable(names, model, tmp_path).model_id(number, "") for number in names] == wanted
    else:
        with pytest.raises(EngineryError, match=rf"has 2 classes .*, but the model has {len(ids)} classes"):
            ClassTable(names, model, tmp_path)


def test_a_coco_file_may_have_a_first_category_that_is_no_class(tmp_path):
    write(tmp_path / "a.jpg")
    dog = {"id": 1, "image_id": 10, "category_id": 2, "bbox": [1, 2, 3, 4], "iscrowd": 1}
    path = write_coco(tmp_path / "set.json", ["a.jpg"], [dog], {0: "pets", 1: "cat", 2: "dog"})
    for model in (PETS, ModelClasses.of(range(2), ())):
        assert truth_of(path, "detect", model) == [[{"class": 1, "box": [1, 2, 4, 6], "crowd": True}]]
    write(path, path.read_text().replace('"a.jpg"', '"a.jpg", "width": 100, "height": 200'))
    with pytest.raises(EngineryError, match="as 100×200, but it is 200×100 once its EXIF"):
        truth_of(path, "detect")


def test_labels_that_may_be_anothers_or_missing_are_named(tmp_path):
    write(tmp_path / "labels/a.txt", "0 0.5 0.5 0.2 0.2")
    for name in "ab":
        write(tmp_path / f"images/{name}.jpg")
    data = write(tmp_path / "data.yaml", "val: images\nnames: [cat, dog, horse]")

    def warning(labels):
        model = ModelClasses.of(range(3), labels.split())
        return ground_truth(Validation(data=data), listing(data, "val"), "detect", lambda: model, 0).warning

    assert warning("cat dog horse").startswith("1 of the 2 validation pictures have no label file")
    write(tmp_path / "labels/b.txt")
    assert not warning("cat dog horse") and "'horse' as 'bird'" in warning("cat dog bird")


def test_a_coco_annotation_must_find_its_picture(tmp_path):
    write(tmp_path / "a.jpg")
    cat = {"image_id": 10.0, "category_id": 1, "bbox": [1, 2, 3, 4]}
    assert len(truth_of(write_coco(tmp_path / "set.json", ["a.jpg"], [cat]), "detect")[0]) == 1
    with pytest.raises(EngineryError, match=r"No annotation .* has the `image_id`"):
        truth_of(write_coco(tmp_path / "set.json", ["a.jpg"], [cat | {"image_id": "a"}]), "detect")


def test_the_class_maps_of_a_data_yaml_follow_its_names(tmp_path):
    write(tmp_path / "images/a.jpg")
    Image.fromarray(np.eye(*SIZE[::-1], dtype=np.uint8)).save(write(tmp_path / "masks/a.png"))

    def read(names):
        (found,) = truth_of(write(tmp_path / "data.yaml", f"val: images\nnames: [{names}]"), "semantic")
        return Runs.from_json(found).pixels[0, :2].tolist()

    assert (read("cat, dog"), read("Katze, Hund"), read("dog"), read("dog, cat")) == ([1, 0],) * 3 + ([0, 1],)
    with pytest.raises(EngineryError, match="has the value 1, which"):
        read("dog, bird")


def test_folders_are_classes_by_name_number_or_wordnet_id(tmp_path):
    named = ModelClasses.of(range(3), ["tench, Tinca tinca", "Great White", "x"])
    assert classes_of_folders(["great_white", "tench", "002", "3"], named) == {
        "tench": 0,
        "great_white": 1,
        "002": 2,
    }
    for count in (1000, 1001):
        found = classes_of_folders(["n01440764", "n02099601-golden"], ModelClasses.of(range(count), ()))
        assert list(found.values()) == [count - 1000, count - 793]
    assert classes_of_folders(["1", "10"], ModelClasses.of(range(3), ["0", "10", "1"])) == {"10": 1, "1": 2}
    for name in ("pets/cat", "pets/dog", "more/cat", "more/dog", "more/bird", "times/day", "times/night"):
        write(tmp_path / name / "a.jpg")
    pets, more, times = (truth_of(tmp_path / name, "classify") for name in ("pets", "more", "times"))
    assert pets.folders == {"cat": 0, "dog": 1} and "'bird'" in more.misfit
    assert not (times.folders or times.misfit) and "not named like classes" in times.warning


def test_class_maps_are_found_and_checked(tmp_path):
    write(tmp_path / "photos/val/a.jpg")
    write(tmp_path / "photos/val/unlabelled.jpg")
    write(tmp_path / "masks/train/a.png")
    path, values = write(tmp_path / "masks/val/a.png"), np.zeros(SIZE[::-1], np.uint8)
    values[:10], values[10:20] = 255, 1

    def read(pixels, **settings):
        Image.fromarray(pixels).save(path)
        found, missing = truth_of(tmp_path / "photos", "semantic", masks=tmp_path / "masks", **settings)
        assert missing is None
        return Runs.from_json(found).pixels[[0, 10, 20], 0].tolist()

    assert (read(values), read(values, ignore=0), read(values, ignore="none")) == (
        [-1, 1, 0],
        [1, 1, -1],
        [1, 1, 0],
    )
    for pixels, message in (
        (values // 2, "the value 127, but the model's classes are 0 to 1"),
        (values[:50], "is 200×50, but its picture is 200×100"),
        (np.dstack([values, values, ~values]), "holds colours"),
    ):
        with pytest.raises(EngineryError, match=message):
            read(pixels)
