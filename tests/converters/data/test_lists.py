import unicodedata

import pytest

from converters.errors import EngineryError
from tests.converters.data.data_sets import data_files, entries

NAMES = ("a.jpg", "b c.jpg", "in/d.jpg")


@pytest.fixture
def listed(tmp_path):
    """Reads a list in which A, B and D stand for the three files."""
    (tmp_path / "in").mkdir()
    for name in (*NAMES, "mask.png"):
        (tmp_path / name).touch()

    def read(text):
        (listing := tmp_path / "list.csv").write_bytes(
            text.format(**dict(zip("ABD", NAMES, strict=True))).encode()
        )
        found = entries(listing)
        assert data_files(listing) == [listing, *(tmp_path / name for name in NAMES)]
        assert [each.path for each in found] == [tmp_path / name for name in NAMES]
        return [each.label for each in found]

    return read


LABELLED = {
    "plain": "{A} 7\n{B}  7\n{D} 2",
    "doubled line ends": "{A} 7\r\r\n{B} 7\r\r\n{D} 2\r\r\n",
    "old mac": "{A},7\r{B},7\r{D},2\r",
    "lined up": "{A}\t\t7\n{B}\t7\n{D}\t2\n",
    "backslashes": "{A},7\n.\\{B},7\nin\\d.jpg,2\n",
    "class and fold": "path,class,fold\n{A},7,0\n{B},7,1\n{D},2,0\n",
    "fold first": "path,fold,Class ID\n{A},0,7\n{B},1,7\n{D},0,2\n",
    "name and number": "path,label,target\n{A},cat,7\n{B},cat,7\n{D},Boeing 747,2\n",
    "label wins": "path,category,label\n{A},1,7\n{B},1,7\n{D},0,2\n",
    "own name": "path,breed,fold\n{A},7,0\n{B},7,1\n{D},2,0\n",
    "label first": "label,path\n7,{A}\n7,{B}\n2,{D}\n",
    "label first, no header": "7 {A}\n7 {B}\n2 {D}\n",
    "pandas": ",path,label\n0,{A},7.0\n1,{B},7.0\n2,{D},2.0\n",
    "pandas, no names": ",0,1\n5,{A},7\n1,{B},7\n3,{D},2\n",
    "pandas, no header": "5,{A},7\n1,{B},7\n3,{D},2\n",
    "R": '"","file.path","label"\n"1","{A}",7\n"2","{B}",7\n"3","{D}",2\n',
    "R's table": '"path" "label" "fold"\n"1" "{A}" 7 0\n"2" "{B}" 7 1\n"3" "{D}" 2 0\n',
    "excel": "sep=;\r\nid;path;label;;\r\n1;{A};7,0;;\r\n2;{B};7,0;;\r\n3;{D};2,0;;\r\n;;;;\r\n",
    "stated delimiter": "sep=:\n{A}:7\n{B}:7\n{D}:2\n",
    "title": "Export v1.2\n\npath, fold, label\n{A}, 0, 7\n{B}, 1, 7\n{D}, 0, 2\n",
    "units": "path,fold,label\n(file),(n),(id)\n{A},0,7\n{B},1,7\n{D},0,2\n",
    "title, no header": "Night shots,\n{A},7\n{B},7\n{D},2\n",
    "savetxt": "# path,fold,label\n{A},0,7\n# 1,{A},0\n{B},1,7\n{D},0,2\n",
    "joined": "path,label\n{A},7\n{B},7\n\ufeffpath,label\n{D},2\n",
    "notes": 'note,path,label\n"one,\ntwo",{A},7\n5" nail,{B},7\n,{D},2\n',
    "masks": "image,mask,label\n{A},mask.png,7\n{B},mask.png,7\n{D},mask.png,2\n",
    "a name and its number": "{A},cat,7\n{B},cat,7\n{D},dog,2\n",
}
UNLABELLED = {
    "names with numbers": "{A},Boeing 747\n{B},Airbus 320\n{D},Boeing 737\n",
    "some names are numbers": "{A},A320\n{B},747\n{D},DC-3\n",
    "class names and fold": "path,class,fold\n{A},cat,0\n{B},cat,0\n{D},dog,1\n",
    "fold alone": "path,fold\n{A},0\n{B},1\n{D},0\n",
    "pandas": ",path\n0,{A}\n1,{B}\n2,{D}\n",
    "points": "path,x,y\n{A},1,2\n{B},1,2\n{D},3,4\n",
    "measurements": "path,target\n{A},1.0\n{B},2.5\n{D},3.0\n",
    "names by the header": "path,class_name\n{A},747\n{B},737\n{D},A320\n",
}


@pytest.mark.parametrize("text", LABELLED.values(), ids=LABELLED)
def test_the_class_is_found_however_the_table_was_saved(listed, text):
    assert listed(text) == [7, 7, 2]


@pytest.mark.parametrize("text", UNLABELLED.values(), ids=UNLABELLED)
def test_another_number_is_never_taken_for_the_class(listed, text):
    assert listed(text) == [None] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{A},cat,0\n{B},cat,1\n{D},dog,0\n", r"(?s)line 1: column 3 .* such as a fold.*`label`"),
        ("{A} Boeing 747\n{B} Airbus 320\n{D} Boeing 747\n", "the end of a name"),
        ("0,{A}\n1,{B}\n2,{D}\n", "class numbers or row numbers"),
        ("path,class,target\n{A},1,7\n{B},1,7\n{D},0,2\n", "columns 2 and 3 are both named like a class"),
        ("{A},7\n{B},7\n{D},l2\n", "line 3: 'l2' is text"),
        ("path,note,label\n{A},x,7\n{B},x,1,7\n{D},x,2\n", "line 3: it has more cells"),
        ('{A},7,"open\n{B},7,\n{D},2,\n', "line 1: a quote runs on"),
        ("gone.jpg,mask.png\n{B},mask.png\n", "line 2: the first file that exists is in column 1"),
        ("{A};7\n{B};1.203\n{D};2\n", "line 2: '1.203' may be a fraction"),
        ("gone.jpg,7\n{B},7\n", r"line 1: 'gone\.jpg,7' is not"),
        ("id,label\n0001,7\n0002,7\n", "line 2: '0001,7' is not"),
        ("D:\\photos\\{A},7\n", "Windows drive"),
        pytest.param("{A}\n" * 500_002, "more than 500,000 samples", id="too long"),
    ],
)
def test_a_list_that_is_unclear_says_why(listed, text, message):
    with pytest.raises(EngineryError, match=message):
        listed(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_name_with_accents_is_found(tmp_path, encoding, form):
    (file := tmp_path / unicodedata.normalize(form, "café,  été.jpg")).touch()
    (tmp_path / "list.txt").write_bytes("café,  été.jpg,3\r\n".encode(encoding))
    assert [(each.path, each.label) for each in entries(tmp_path / "list.txt")] == [(file, 3)]
