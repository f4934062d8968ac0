"""Finds the files that a `data:` setting stands for. The scheduler calls this: standard library only."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from converters.errors import EngineryError
from converters.text import decode_text

IMAGES = frozenset(
    {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
ARRAYS = frozenset({".npy", ".npz"})

_FORMS = "Data is a folder of images, a text file that lists them, or .npy/.npz arrays of model input."
_SEPARATORS = " \t,;\"'"
_PATH_END = re.compile(rf"\.\w+(?=[{_SEPARATORS}]|$)")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str
    """What messages call it: its path within the data, which is the same on every machine."""
    label: int | None = None

    @property
    def is_image(self) -> bool:
        return self.path.suffix.lower() in IMAGES


def data_files(path: Path) -> list[Path]:
    """Every file that reading this data depends on, a list file included."""
    files = [entry.path for entry in entries(path)]
    return list(dict.fromkeys(files if path.is_dir() else [path, *files]))


def entries(path: Path) -> list[Entry]:
    if path.is_dir():
        found = [Entry(file, file.relative_to(path).as_posix()) for file in _walk(path, frozenset())]
        # Arrays beside pictures are labels or embeddings, not model input.
        found = [entry for entry in found if entry.is_image] or found
    elif not path.is_file():
        raise EngineryError(f"The data '{path}' does not exist.", _FORMS)
    elif _is_sample(path):
        found = [Entry(path, path.name)]
    else:
        found = _listed(path)
    if not found:
        raise EngineryError(f"The data '{path}' holds no images and no arrays.", _FORMS)
    return found


def _is_sample(path: Path) -> bool:
    return path.suffix.lower() in IMAGES | ARRAYS


def _walk(folder: Path, above: frozenset[str]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a parent
        return
    with os.scandir(folder) as scan:
        children = sorted(scan, key=lambda child: child.name)
    for child in children:
        if child.name.startswith(".") or child.name == "__MACOSX":
            continue
        if child.is_dir():
            yield from _walk(Path(child.path), above | {real})
        elif child.is_file() and _is_sample(Path(child.name)):
            yield Path(child.path)


def _listed(listing: Path) -> list[Entry]:
    found: list[Entry] = []
    lines = [(number, line.strip()) for number, line in enumerate(_text(listing).splitlines(), start=1)]
    lines = [(number, line) for number, line in lines if line.strip(_SEPARATORS) and not line.startswith("#")]
    for number, line in lines:
        if entry := _entry(line, listing.parent):
            found.append(entry)
        elif number != lines[0][0] or re.search(r"[./\\]", line):  # a CSV header holds no path
            raise EngineryError(
                f"{listing}, line {number}: '{line[:200]}' is not an image or array file that exists.",
                "Each line is a path, relative to the list, and may end with a class number.",
            )
    return found


def _entry(line: str, folder: Path) -> Entry | None:
    """A name may hold separators, so the path is the longest start of the line that is a file."""
    for end in reversed([match.end() for match in _PATH_END.finditer(line)]):
        name = line[:end].lstrip("\"'")
        for path in (folder / name, folder / name.replace("\\", "/")):
            # os.path.isfile answers False where Path.is_file raises, as for a name that is too long.
            if _is_sample(path) and os.path.isfile(path):  # noqa: PTH113
                shown = path.name if Path(name).is_absolute() else name
                return Entry(path, shown, _label(line[end:]))
    return None


def _label(columns: str) -> int | None:
    """The one number after the path. Several, such as a box's corners, are no class."""
    numbers = list(filter(_NUMBER.fullmatch, re.split(f"[{_SEPARATORS}]+", columns)))
    return class_number(float(numbers[0])) if len(numbers) == 1 else None


def class_number(value: float) -> int | None:
    """Data sets mark a sample that has no label with -1 or NaN."""
    return int(value) if value.is_integer() and 0 <= value < 2**31 else None


def _text(listing: Path) -> str:
    text = decode_text(listing.read_bytes(), listing)
    if "\0" in text:
        raise EngineryError(f"The data '{listing}' is not a text file, an image or an array.", _FORMS)
    return text
