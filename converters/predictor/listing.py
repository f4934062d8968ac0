"""This module finds the pictures and videos that a run is given, and names what is written for each."""

import os
from pathlib import Path
from typing import Iterator, List, NamedTuple, Sequence, Set, Tuple

from converters.errors import EngineryError

from .video import VIDEOS

_WRITTEN = (".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_PICTURES = (*_WRITTEN, ".avif", ".dib", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".mpo")
_PICTURES += (".pbm", ".pgm", ".pnm")  # type: ignore[assignment]


class Source(NamedTuple):
    path: str
    drawn: str
    """The name of its drawn copy, below the output folder."""
    class_map: str
    """The name of its class map, or for a video that of the folder of them."""

    @property
    def is_video(self) -> bool:
        return self.path.lower().endswith(VIDEOS)


def list_sources(inputs: Sequence[str], out: Path) -> List[Source]:
    """Each file once. It keeps its name, and gets its folders before that where two names are the same."""
    found = list(
        {
            os.path.abspath(path): (path, name) for given in inputs for path, name in _files(given, out)
        }.values()
    )
    if len({name.lower() for _, name in found}) < len(found):
        root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path, _ in found])
        found = [(path, os.path.relpath(path, root)) for path, _ in found]
    taken: Set[str] = set()
    sources = []
    for path, name in found:
        stem, suffix = os.path.splitext(name)
        is_video = suffix.lower() in VIDEOS
        suffix = ".mp4" if is_video else suffix if suffix.lower() in _WRITTEN else ".png"
        names = _free(stem, suffix, taken), _free(stem, ".classes" if is_video else ".classes.png", taken)
        sources.append(Source(path, *names))
    return sources


def _files(given: str, out: Path) -> List[Tuple[str, str]]:
    """Each file's path, and its name within what was given."""
    if os.path.isfile(given):
        return [(given, os.path.basename(given))]
    if not os.path.isdir(given):
        raise EngineryError(
            f"There is no file or folder at {given}.", "Name pictures, videos or folders of them."
        )
    files = [(path, os.path.relpath(path, given)) for path in _walk(given, {os.path.realpath(out)})]
    if not files:
        raise EngineryError(f"The folder {given} holds no picture or video.", "Name one that does.")
    return files


def _walk(folder: str, passed: Set[str]) -> Iterator[str]:
    """It passes over hidden files, the output folder, and links that lead in a circle."""
    passed.add(os.path.realpath(folder))
    for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            yield from () if os.path.realpath(path) in passed else _walk(path, passed)
        elif name.lower().endswith(_PICTURES + VIDEOS):
            yield path


def _free(stem: str, suffix: str, taken: Set[str]) -> str:
    """Some file systems take two names that differ in case for one."""
    name, number = stem + suffix, 1
    while name.lower() in taken:
        number += 1
        name = f"{stem}-{number}{suffix}"
    taken.add(name.lower())
    return name
