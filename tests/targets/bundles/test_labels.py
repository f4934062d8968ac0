import pytest

from converters.errors import EngineryError
from targets.bundles.labels import read_labels

NAMES = ("cat", "café au lait", "747 jumbo")


def labels(folder, content):
    (folder / "labels.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_labels(folder / "labels.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n", "\n\n", " \r\n\r\n"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    assert labels(tmp_path, (end.join(NAMES) + end + "\n").encode(encoding)) == NAMES


@pytest.mark.parametrize("header", ["", "id,name\n", "names:\n"])
@pytest.mark.parametrize("form", ["{} {}", "{}: {}", "{}:{}", "{}\t{}", "{},{}", "{}. {}", "  {}: '{}',"])
def test_class_ids_are_no_part_of_the_names(tmp_path, header, form):
    lines = [form.format(number, name) for number, name in enumerate(NAMES)]
    assert labels(tmp_path, header + "\n".join(lines)) == NAMES


def test_ids_give_the_order_and_may_have_gaps_or_start_at_one(tmp_path):
    assert labels(tmp_path, "1 dog\n0 cat\n3 emu\n") == ("cat", "dog", "class 2", "emu")
    assert labels(tmp_path, "1 cat\n2 dog\n") == ("cat", "dog")


@pytest.mark.parametrize(
    "names",
    [
        ("747 jumbo", "737 max"),
        ("car", "3 wheeler", "bus"),
        ("2 wheeler", "3 wheeler", "4 wheeler"),
        ("car", "1 seater", "2 door"),
        ("1 star", "2 stars", "3 stars"),
        ("0 degrees", "90 degrees", "180 degrees"),
        ("0.5 litre", "1.5 litre"),
        ("0", "1", "2"),
        ("0-9", "10-19"),
    ],
)
def test_names_that_start_with_a_number_stay_whole(tmp_path, names):
    assert labels(tmp_path, "\n".join(names)) == names


@pytest.mark.parametrize(("content", "said"), [("0: a\n1: b\n1: c", "class 1 twice"), (" \n", "no labels")])
def test_faulty_files(tmp_path, content, said):
    with pytest.raises(EngineryError, match=said):
        labels(tmp_path, content)
