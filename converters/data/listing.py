"""This module finds the files of a `data:` setting. The scheduler calls it, so it imports no NumPy."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from converters.data.coco_file import list_coco
from converters.data.data_yaml import describes_data, list_yolo
from converters.data.entry import (
    FORMS,
    Entry,
    Listing,
    Part,
    check_count,
    is_image,
    is_sample,
    taken_for,
)
from converters.data.folders import part_folders, walk
from converters.data.lists import read_list
from converters.errors import EngineryError

_YAML = (".yaml", ".yml")
_USUAL_YAML = ("data.yaml", "dataset.yaml")
# Enough for ImageNet's training part, of which only a sample is read.
_MOST_FILES = 2_000_000
_ROBOFLOW_COCO = "_annotations.coco.json"


def listing(path: Path, part: Part) -> Listing:
    suffix = path.suffix.lower()
    if path.is_dir():
        found = _of_folder(path, part)
    elif not path.is_file():
        raise EngineryError(f"The data '{path}' does not exist.", FORMS)
    elif suffix in _YAML:
        found = list_yolo(path, part)
    elif suffix == ".json":
        found = list_coco(path, part)
    elif is_sample(path.name):
        found = Listing([Entry(path, path.name)])
    else:
        found = Listing(read_list(path), read=[path])
    if not found.entries:
        which = f"{'training' if part == 'train' else 'validation'} part of the " * found.has_parts
        raise EngineryError(f"The {which}data '{path}' holds no images and no arrays.", FORMS)
    return found


def _of_folder(path: Path, part: Part) -> Listing:
    parts = part_folders(path)
    folder = parts.get(part, path)
    if described := [path / name for name in _USUAL_YAML if describes_data(path / name)]:
        found = list_yolo(described[0], part)
    elif (folder / _ROBOFLOW_COCO).is_file():
        found = replace(list_coco(folder / _ROBOFLOW_COCO, part), has_parts=bool(parts))
    else:
        found = _of_files(folder, part, bool(parts))
    beside = [str(path / name) for name in _USUAL_YAML]
    return replace(found, looked_at=[str(path), str(folder), *beside, *found.looked_at])


def _of_files(folder: Path, part: Part, has_parts: bool) -> Listing:
    looked_at: list[str] = []
    start = len(os.path.join(folder, ""))  # noqa: PTH118
    names = [file[start:] for file in islice(walk(str(folder), looked_at), _MOST_FILES + 1)]
    if len(names) > _MOST_FILES:
        check_count(len(names), folder)
    # Arrays beside pictures are labels or embeddings, not model input.
    pictures = list(filter(is_image, names))
    subfolders = set(_subfolders(pictures))
    by_folder = bool(pictures) and "" not in subfolders and (len(subfolders) > 1 or has_parts)
    names = pictures or names
    if by_folder or (has_parts and pictures):
        names = taken_for(part, names, str, folder)
    check_count(len(names), folder)
    entries = [
        Entry(folder / name, name, folder=subfolder)
        for name, subfolder in zip(names, _subfolders(names), strict=True)
    ]
    return Listing(entries, "folders" if by_folder else "plain", has_parts=has_parts, looked_at=looked_at)


def _subfolders(names: list[str]) -> Iterator[str]:
    return (name.partition("/")[0] if "/" in name else "" for name in names)
