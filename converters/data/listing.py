"""This module finds the files of a `data:` setting. The scheduler calls it, so it imports no NumPy."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from converters.data.entry import FORMS, MAX_SAMPLES, UNREAD_IMAGES, Entry, check_count, is_sample
from converters.data.lists import read_list
from converters.errors import EngineryError

# Thumbnails, deleted files and snapshots, as Synology, QNAP, NetApp, Windows, macOS and Linux keep them.
_SYSTEM_FOLDERS = frozenset(
    {
        *("@eadir", "#recycle", "#snapshot", "@sharebin", "@tmp"),
        *("@recycle", "@recently-snapshot", "@transcode", "@__thumb", "~snapshot"),
        *("$recycle.bin", "recycler", "system volume information", "_vti_cnf"),
        *("__macosx", "network trash folder", "temporary items", "lost+found"),
    }
)


def data_files(path: Path) -> list[Path]:
    """Every file that reading this data depends on, a list file included."""
    files = [entry.path for entry in entries(path)]
    return list(dict.fromkeys(files if path.is_dir() else [path, *files]))


def entries(path: Path) -> list[Entry]:
    if path.is_dir():
        files = list(islice(_walk(str(path), frozenset()), MAX_SAMPLES + 1))
        check_count(len(files), path)
        found = [Entry(file, file.relative_to(path).as_posix()) for file in map(Path, files)]
        # Arrays beside pictures are labels or embeddings, not model input.
        found = [entry for entry in found if entry.is_image] or found
    elif not path.is_file():
        raise EngineryError(f"The data '{path}' does not exist.", FORMS)
    elif is_sample(path.name):
        found = [Entry(path, path.name)]
    else:
        found = read_list(path)
    if not found:
        raise EngineryError(f"The data '{path}' holds no images and no arrays.", FORMS)
    return found


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a parent
        return
    with os.scandir(folder) as scan:
        children = sorted(scan, key=lambda child: child.name)
    stems = {child.name.rpartition(".")[0] for child in children if is_sample(child.name)}
    for child in children:
        name = child.name
        if name.startswith(".") or name.lower() in _SYSTEM_FOLDERS:
            continue
        if child.is_symlink() and not os.path.exists(child):  # noqa: PTH110  (False for a loop too)
            if is_sample(name) or "." not in name:
                raise EngineryError(
                    f"'{child.path}' is a broken link: '{Path(child).readlink()}' does not exist.",
                    "Mount or fetch what it points to, or remove the link.",
                )
        elif child.is_dir():
            yield from _walk(child.path, above | {real})
        elif child.is_file() and is_sample(name):
            yield child.path
        # A camera saves its raw file beside a JPEG of the same picture.
        elif name.lower().endswith(UNREAD_IMAGES) and name.rpartition(".")[0] not in stems:
            raise EngineryError(
                f"'{child.path}' is an image in a format that Enginery does not read.",
                "Convert such files to PNG or TIFF, or give a list of the images to use.",
            )
