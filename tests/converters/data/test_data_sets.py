import pytest

from converters.data import entry
from converters.data.listing import listing
from converters.errors import EngineryError
from converters.evaluate.splits import open_splits
from converters.graph.interface import Input, Interface
from converters.settings.precision import PlanSettings
from tests.converters.data.data_sets import data_files, entries, write, write_coco, write_photo

IMAGE = Input(name="image", dtype="float32", shape=(1, 3, 8, 8), layout="nchw")
INTERFACE = Interface(framework="onnx", inputs=(IMAGE,), outputs=())


def found(path, part, root):
    return [each.path.resolve().relative_to(root).as_posix() for each in entries(path, part)]


@pytest.mark.parametrize(
    ("place", "keys"),
    [
        ("pets/data.yaml", "train: train/images\nval: valid/images"),
        ("pets/data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images"),
        ("pets/data.yaml", "path: ../datasets/gone\ntrain: [train/images]\nvalidation: valid/images/"),
        ("pets/data.yaml", "path: C:\\Users\\me\\pets\ntrain: train\\images\nval: valid\\images\ntest:"),
        ("pets/data.yaml", "train: /content/pets/train/images\nval: /content/pets/valid/images"),
        ("pets/data.yaml", "path: pets\ntrain: train.txt\nval: lists/val.txt"),
        ("configs/pets.yml", "path: ../pets\ntrain: train\nval: valid\ndownload: open('ran', 'w')"),
    ],
)
def test_a_data_yaml_is_read_as_people_have_it(tmp_path, monkeypatch, place, keys):
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "pets"
    for name in ("train/images/a.jpg", "valid/images/b.1.jpg", "valid/images/empty.png"):
        write(root / name)
    write(root / "train/labels/a.txt")
    labels = write(root / "valid/labels/b.1.txt")
    write(root / "train.txt", "./train/images/a.jpg\r\n\r\n")
    write(root / "lists/val.txt", "valid/images/b.1.jpg\n/home/other/pets/valid/images/empty.png\n")
    path = write(tmp_path / place, f"{keys}\nnames: [cat]\n")
    assert found(path, "train", root) == ["train/images/a.jpg"]
    assert found(path, "val", root) == ["valid/images/b.1.jpg", "valid/images/empty.png"]
    assert [each.objects and each.objects.resolve() for each in entries(path)] == [labels, None]
    assert labels in [file.resolve() for file in data_files(path)]
    assert listing(path, "val").has_parts and not (tmp_path / "ran").exists()
    if path.name == "data.yaml":
        assert entries(root) == entries(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images\nval: images/gone\nnc: 1\ndownload: x", "`val` names 'images/gone'.*never runs"),
        ("val: images\nnc: 2\nnames: [cat]", "`nc` is 2, but it has 1 `names`"),
        ("val: images\nkpt_shape: 17", "`kpt_shape` is 17"),
        ("val: list.txt", "list.txt, line 2: 'images/gone.jpg'"),
        ("names: [cat]", "neither `train` nor `val`"),
        ("val: [images\nnc: 1", "line 2: this is not YAML"),
    ],
)
def test_a_wrong_data_yaml_is_explained(tmp_path, text, message):
    write(tmp_path / "images/a.jpg")
    write(tmp_path / "list.txt", "images/a.jpg\nimages/gone.jpg")
    with pytest.raises(EngineryError, match=f"(?s){message}"):
        listing(write(tmp_path / "data.yaml", text), "val")


@pytest.mark.parametrize(
    ("place", "name", "picture"),
    [
        ("annotations/instances_val2017.json", "1.jpg", "val2017/1.jpg"),
        ("annotations/instances_default.json", "1.jpg", "images/default/1.jpg"),
        ("valid/_annotations.coco.json", "1.jpg", "valid/1.jpg"),
        ("labels.json", "day\\1.jpg", "data/day/1.jpg"),
        ("result.json", "/srv/upload/3/1.jpg", "images/1.jpg"),
    ],
)
def test_a_coco_file_finds_its_pictures(tmp_path, place, name, picture):
    write(tmp_path / "set/train2017/1.jpg")
    write(tmp_path / "set" / picture)
    assert found(write_coco(tmp_path / "set" / place, [name]), "val", tmp_path / "set") == [picture]


def test_a_wrong_coco_file_is_explained(tmp_path):
    path = write_coco(tmp_path / "set/val.json", ["a.jpg", "b.jpg"])
    with pytest.raises(EngineryError, match=r"such as 'a\.jpg', were not found"):
        entries(path)
    write(tmp_path / "set/a.jpg")
    with pytest.raises(EngineryError, match=r"that are not in .*: b\.jpg"):
        entries(path)
    for text, message in (("[]", "file of results"), ("{}", "'images' is missing"), ("{\n,", "line 2")):
        with pytest.raises(EngineryError, match=message):
            entries(write(path, text))


def test_class_folders_have_parts_and_a_training_part_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(entry, "MOST_TRAINING_PICTURES", 10)
    for home in ("here", "there"):
        for index in range(30):
            for part in ("train", "Valid", "test"):
                write(tmp_path / home / part / ("cat", "dog")[index % 2] / f"{index}.jpg")
    here, there = (found(tmp_path / home, "train", tmp_path / home / "train") for home in ("here", "there"))
    assert here == there and len(here) == 10 and {name[:3] for name in here} == {"cat", "dog"}
    judging = entries(tmp_path / "here")
    assert len(judging) == 30 and {each.path.parent.parent.name for each in judging} == {"Valid"}
    assert [each.folder for each in judging] == ["cat"] * 15 + ["dog"] * 15


@pytest.mark.parametrize("data", ["set.json", "set.yaml", "images"])
def test_nothing_of_a_lone_part_judges_what_it_calibrated(tmp_path, monkeypatch, data):
    monkeypatch.setattr(entry, "MOST_TRAINING_PICTURES", 40)
    names = [f"{index % 2}/{index}.png" for index in range(60)]
    for index, name in enumerate(names):
        write_photo(tmp_path / "images" / name, index % 55)
    write_coco(tmp_path / "set.json", names)
    write(tmp_path / "set.yaml", "train: images\nval: ./images/\nnc: 1")
    settings = PlanSettings(calibration={"data": tmp_path / data}, validation={"data": tmp_path / data})
    with open_splits(settings, INTERFACE, 0) as splits:
        judged, used = ({each.digest for each in side} for side in (splits.samples, splits.tuning))
    assert not judged & used and len(judged | used) == 55 and len(judged) > 30 and not splits.shared
    for calibrated in (None, 0):
        with open_splits(settings, INTERFACE, calibrated, fitted=False) as splits:
            assert len(splits.samples) == 60
