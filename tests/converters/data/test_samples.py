import io
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageOps

from converters.data import decoding, entry
from converters.data.dataset import groups, open_samples, read_batch, split
from converters.data.recorded import generated_samples, recorded_inputs
from converters.errors import EngineryError
from converters.graph.interface import BATCH, Input, Interface
from converters.settings.shapes import Span
from tests.converters.data.data_sets import data_files, entries


def interface(*inputs, **axes):
    return Interface(framework="onnx", inputs=inputs, outputs=(), axes={BATCH: Span(max=3), **axes})


def picture(shape=(3, 4, 4), layout="nchw", **preprocess):
    return interface(
        Input(name="x", dtype="float32", shape=(BATCH, *shape), layout=layout, preprocess=preprocess)
    )


def read(data, model):
    with open_samples(data, model) as samples:
        return {sample.name: sample.read() for sample in samples}


def only(path, image, model, **options):
    image.save(path, **options)
    return read(path, model)[path.name]["x"]


def flat(path, level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), level).save(path, "PNG")
    return path


def test_a_folder_gives_its_nested_images_and_no_stray_files(tmp_path):
    wanted = [flat(tmp_path / name, 1) for name in ("a.PNG", "deep/er/b.JPG")]
    for stray in ("._a.PNG", ".hidden/c.png", "__MACOSX/d.png", "Thumbs.db", "notes.txt", "labels.npy"):
        flat(tmp_path / stray, 2)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    assert data_files(tmp_path) == wanted


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_may_have_crlf_labels_spaces_and_a_header(tmp_path, encoding):
    files = [
        flat(tmp_path / name, level) for level, name in enumerate(("a b.png", "in/c.png", "d.png", "e.png"))
    ]
    lines = ["file,label", "a b.png 7", "", "# comment", "in\\c.png,12", f"{files[2]}", "e.png\tNA"]
    (listing := tmp_path / "list.txt").write_bytes("\r\n".join(lines).encode(encoding))
    assert data_files(listing) == [listing, *files]
    with open_samples(listing, picture()) as samples:
        assert {int(s.read()["x"].max()): s.label for s in samples} == {0: 7, 1: 12, 2: None, 3: None}


def test_data_that_is_missing_or_empty_is_named(tmp_path):
    with pytest.raises(EngineryError, match="holds no images"):
        data_files(tmp_path)
    with pytest.raises(EngineryError, match="does not exist"):
        data_files(tmp_path / "gone")
    (tmp_path / "list.txt").write_text(f"{flat(tmp_path / 'a.png', 1).name}\ngone.png 3\n")
    with pytest.raises(EngineryError, match=r"line 2: 'gone\.png 3'"):
        data_files(tmp_path / "list.txt")


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P", "CMYK", "I;16", "F"])
def test_every_kind_of_pixel_reads_as_the_same_grey(tmp_path, mode):
    deep = {"I;16": np.full((4, 4), 102 * 257, np.uint16), "F": np.full((4, 4), 0.4, np.float32)}
    image = (
        Image.fromarray(deep[mode]) if mode in deep else Image.new("RGB", (4, 4), (102,) * 3).convert(mode)
    )
    name = "a.tif" if mode in ("CMYK", "F") else "a.png"
    np.testing.assert_array_equal(only(tmp_path / name, image, picture()), np.full((3, 4, 4), 102))


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_exif_rotation_is_applied_once(tmp_path, name):
    stored, exif = Image.fromarray(np.arange(0, 160, 10, dtype=np.uint8).reshape(4, 4)), Image.Exif()
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        values = only(tmp_path / name, stored, picture((1, 4, 4)), exif=exif)
        with Image.open(tmp_path / name) as image:
            np.testing.assert_array_equal(values[0], ImageOps.exif_transpose(image))
        assert (orientation == 1) == np.allclose(values[0], stored, atol=9)


def test_a_mistyped_exif_tag_does_not_stop_the_rotation(tmp_path):
    upright, exif = Image.fromarray(np.arange(8, dtype=np.uint8).reshape(4, 2)), Image.Exif()
    exif.update({0x0112: 6, 0x010F: "maker"})
    text_for_a_number = exif.tobytes().replace(b"\x01\x0f", b"\x01\x28")
    stored = upright.rotate(90, expand=True)
    values = only(tmp_path / "a.png", stored, picture((1, 4, 2)), exif=text_for_a_number)
    np.testing.assert_array_equal(values[0], upright)


def test_colour_order_arithmetic_and_layout(tmp_path):
    model = picture((2, 2, 3), "nhwc", color="bgr", mean=[1, 2, 3], std=[1, 2, 4])
    values = only(tmp_path / "a.png", Image.new("RGB", (5, 3), (43, 22, 11)), model)
    np.testing.assert_array_equal(values, np.full((2, 2, 3), 10))


def test_crop_keeps_the_centre_and_letterbox_pads(tmp_path):
    columns = Image.fromarray(np.tile(np.arange(16, dtype=np.uint8), (8, 1)))
    cropped = only(tmp_path / "a.png", columns, picture((1, 4, 4), resize="crop", crop_ratio=0.5))
    np.testing.assert_array_equal(cropped[0, 0], [6, 7, 8, 9])
    boxed = only(tmp_path / "b.png", Image.new("L", (16, 8), 9), picture((1, 4, 4), resize="letterbox"))
    np.testing.assert_array_equal(boxed[0, :, 0], [114, 9, 9, 114])


def test_a_corrupt_or_enormous_image_is_named(tmp_path, monkeypatch):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "cut.jpg")
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    with pytest.raises(EngineryError, match=r"'cut\.jpg' has more than 1,000 pixels"):
        read(tmp_path, picture())
    monkeypatch.undo()
    for content in (path.read_bytes()[:900], b""):
        path.write_bytes(content)
        with pytest.raises(EngineryError, match=r"'cut\.jpg' is corrupt"):
            read(tmp_path, picture())


@pytest.mark.parametrize("shape", [(3, 4, 4), (2, 3, 4, 4), (2, 1, 3, 4, 4)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_float64_arrays_are_model_input_single_or_stacked(tmp_path, shape, order):
    values = np.random.default_rng(0).random(shape)
    np.save(tmp_path / "a.npy", np.asarray(values, order=order))
    rows = [sample["x"] for _, sample in sorted(read(tmp_path, picture(mean=100)).items())]
    np.testing.assert_array_equal(rows, values.reshape(-1, 3, 4, 4).astype(np.float32), strict=True)


TEXT = interface(
    Input(name="ids", dtype="int32", shape=(BATCH, "length")),
    Input(name="weights", dtype="float32", shape=(BATCH, "length")),
    length=Span(min=2, max=7),
)


def test_several_inputs_come_by_name_and_are_recorded_at_both_ends_of_their_axes(tmp_path):
    ids = np.arange(10).reshape(2, 5)
    np.savez_compressed(tmp_path / "a.npz", weights=ids / 2, ids=ids, unused=ids)
    smallest, largest = recorded_inputs(TEXT, tmp_path)
    assert (smallest["ids"].shape, largest["ids"].shape, largest["ids"].dtype) == ((1, 2), (3, 7), np.int32)
    np.testing.assert_array_equal(largest["weights"] * 2, largest["ids"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"idz": np.zeros((2, 5)), "weights": np.zeros((2, 5))},
            "no array for the input 'ids'. Did you mean 'idz'",
        ),
        ({"ids": np.zeros((2, 5)), "weights": np.zeros((3, 5))}, "different numbers of samples"),
        ({"ids": np.zeros((2, 9)), "weights": np.zeros((2, 9))}, r"has the shape \[2, 9\]"),
        ({"ids": np.full((2, 5), 0.5), "weights": np.zeros((2, 5))}, "values that int32 cannot hold"),
        ({"ids": np.zeros((2, 2)), "weights": [[0, 0], [0, np.nan]]}, r"'weights' holds NaN .* 'a.npz\[1\]'"),
        ({"ids": np.array([{}, {}]), "weights": np.zeros((2, 5))}, "cannot be read"),
    ],
)
def test_arrays_that_do_not_fit_say_why(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(EngineryError, match=message):
        read(tmp_path, TEXT)


def test_images_cannot_feed_several_inputs(tmp_path):
    with pytest.raises(EngineryError, match=r"\.npz files"):
        read(flat(tmp_path / "a.png", 0), TEXT)


def test_the_held_out_part_goes_by_content_and_shares_nothing_with_the_rest(tmp_path):
    held = []
    for folder, sign in (("up", 1), ("down", -1)):
        for level in range(80):
            flat(tmp_path / folder / f"{500 + sign * level}.png", level // 2)
        with open_samples(tmp_path / folder, picture()) as samples:
            used, held_out = ({int(s.read()["x"].max()) for s in part} for part in split(samples))
            assert len(held_out) == 16 and not used & held_out
            assert split(samples[:31])[1] == []
            held.append(held_out)
    assert held[0] == held[1]


@pytest.mark.parametrize(
    ("columns", "label"),
    [
        (",7.0", 7),
        (',"7"', 7),
        (";cat;7;", 7),
        (",7,a note", 7),
        (",", None),
        (" -1", None),
        (" 1 2 3 4", None),
    ],
)
def test_a_label_is_the_one_number_after_the_path(tmp_path, columns, label):
    path = flat(tmp_path / "v1.2 a,b.png", 0)
    (tmp_path / "list.csv").write_text(f'"file","label",\n{path.name}{columns}\n,,\n')
    assert [(each.path, each.label) for each in entries(tmp_path / "list.csv")] == [(path, label)]


@pytest.mark.parametrize("shape", [(), (2,)])
def test_an_input_without_a_batch_axis_is_fed_whole(tmp_path, shape):
    model = interface(
        Input(name="cut", dtype="float32", shape=shape), Input(name="x", dtype="float32", shape=(BATCH, 5))
    )
    np.savez(tmp_path / "a.npz", x=np.arange(20).reshape(4, 5), cut=np.ones((4, *shape)))
    with open_samples(tmp_path, model) as samples:
        for group in groups([*samples, *generated_samples(model, 1)], model):
            batch = read_batch(group, model)
            assert (batch.feeds["cut"].shape, batch.feeds["x"].shape, batch.rows) == (shape, (1, 5), 1)
    largest = recorded_inputs(model, tmp_path)[1]
    assert (largest["cut"].shape, largest["x"].shape) == (shape, (3, 5))


@pytest.mark.parametrize(
    "stray",
    [
        "@eaDir/a.png/SYNOPHOTO_THUMB_M.jpg",
        "#recycle/b.png",
        "#snapshot/monday/a.png",
        "cats/@Recycle/b.png",
        ".@__thumb/s100a.png",
        "$RECYCLE.BIN/S-1-5/$R1.png",
        "$Recycle.Bin/b.png",
        "System Volume Information/b.png",
        "a.CR2",
    ],
)
def test_thumbnails_and_deleted_files_are_neither_read_nor_hashed(tmp_path, stray):
    wanted = [flat(tmp_path / name, 1) for name in ("#1/c.png", "a.png", "recycled/b.png")]
    flat(tmp_path / stray, 2)
    assert data_files(tmp_path) == wanted
    assert sorted(tmp_path / name for name in read(tmp_path, picture())) == wanted


@pytest.mark.parametrize(("name", "target"), [("b.jpg", "gone.jpg"), ("cats", "gone"), ("b.jpg", "b.jpg")])
def test_a_broken_link_to_samples_is_an_error(tmp_path, name, target):
    wanted = flat(tmp_path / "a.png", 1)
    (tmp_path / "README.md").symlink_to("gone.md")
    assert data_files(tmp_path) == [wanted]
    (tmp_path / name).symlink_to(target)
    with pytest.raises(EngineryError, match=f"{name}' is a broken link: '{target}'"):
        data_files(tmp_path)


def test_an_image_in_a_format_that_is_not_read_is_an_error(tmp_path):
    flat(tmp_path / "a.png", 1)
    (tmp_path / "b.jxl").write_bytes(b"\xff\x0a")
    with pytest.raises(EngineryError, match=r"b\.jxl' is an image in a format"):
        data_files(tmp_path)


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(entry, "MAX_SAMPLES", 3)
    for level in range(3):
        flat(tmp_path / f"{level}.png", level)
    assert len(data_files(tmp_path)) == 3
    flat(tmp_path / "more.png", 9)
    with pytest.raises(EngineryError, match=r"(?s)more than 3 samples.*calibration\.data"):
        data_files(tmp_path)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((10**9, 3, 4, 4), "more than 500,000 samples"),
        ((3, 100_000, 100_000), r"has the shape \[3, 100000, 100000\]"),
        ((9, 3, 4, 4), "cut short, at 128 of the 1,856 bytes"),
        ((0, 3, 4, 4), "are empty"),
    ],
)
def test_an_array_is_judged_by_its_header(tmp_path, name, shape, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(EngineryError, match=message):
        read(tmp_path / name, picture())


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        ([2, 0, -1], [2, 0, None]),
        ([[2.0], [0.0], [np.nan]], [2, 0, None]),
        (np.eye(4)[[2, 0, 3]], [2, 0, 3]),
        ([1.0, 0.5, 2.0], [None] * 3),
        (["cat", "dog", "cat"], [None] * 3),
        (np.zeros((3, 4, 4)), [None] * 3),
    ],
)
def test_an_archive_s_labels_are_numbers_or_one_hot_rows(tmp_path, labels, wanted):
    np.savez(tmp_path / "a.npz", x=np.arange(144).reshape(3, 3, 4, 4), labels=labels)
    with open_samples(tmp_path, picture()) as samples:
        assert [sample.label for sample in sorted(samples, key=lambda sample: sample.name)] == wanted


def test_an_archive_with_too_few_labels_is_an_error(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((3, 3, 4, 4)), y=[1, 2])
    with pytest.raises(EngineryError, match=r"3 samples, but its 'y' has the shape \[2\]"):
        read(tmp_path, picture())
