"""This module finds the samples in a folder, and a data set's parts among its subfolders."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from converters.data.entry import UNREAD_IMAGES, Part, is_sample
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
_TRAINING, _VALIDATION, _TEST = r"train(ing)?\d*", r"val(id(ation)?)?\d*", r"test(ing)?\d*"


def part_folders(folder: Path) -> dict[Part, Path]:
    """Empty unless the folder has both parts. A test part stands in for a missing validation part."""
    names = sorted(os.listdir(folder))  # noqa: PTH208
    train, val, test = (
        [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE) and (folder / name).is_dir()]
        for pattern in (_TRAINING, _VALIDATION, _TEST)
    )
    judging = val or test
    return {"train": folder / train[0], "val": folder / judging[0]} if len(train) == len(judging) == 1 else {}


def walk(folder: str, seen: list[str], above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The samples at any depth, in order. Each folder on the way is added to `seen`."""
    real = os.path.realpath(folder)
    if real in above:  # a link back to a parent
        return
    seen.append(folder)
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
            yield from walk(child.path, seen, above | {real})
        elif child.is_file() and is_sample(name):
            yield child.path
        # A camera saves its raw file beside a JPEG of the same picture.
        elif name.lower().endswith(UNREAD_IMAGES) and name.rpartition(".")[0] not in stems:
            raise EngineryError(
                f"'{child.path}' is an image in a format that Enginery does not read.",
                "Convert such files to PNG or TIFF, or give a list of the images to use.",
            )
