"""This module reads a COCO JSON file, and finds the folder of its pictures."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from converters.data.entry import Entry, Listing, Part, taken_for
from converters.errors import EngineryError, first_few
from converters.text import decode_text

_FORM = "A COCO file has `images`, `annotations` and `categories`. Each image has an `id` and a `file_name`."
_TRIED_PICTURES = 16


class Picture(NamedTuple):
    id: str
    size: tuple[int, int] | None
    """Width and height, if the file states them."""


@dataclass(frozen=True)
class CocoFile:
    pictures: dict[str, Picture]
    """By file name."""
    names: dict[int, str]
    """By category id."""
    used: set[int]
    """The categories that have an object."""
    annotations: dict[str, list[str]]
    """By picture id. Each is kept as JSON text, which takes a tenth of the memory."""


def read_coco(path: Path, with_annotations: bool) -> CocoFile:
    annotations: dict[str, list[str]] = defaultdict(list)
    used = set()

    def set_aside(item: dict[str, Any]) -> Any:
        if "image_id" not in item or "file_name" in item:
            return item
        if "category_id" in item:  # a file of captions has none
            used.add(int(item["category_id"]))
        if with_annotations:
            annotations[_id(item["image_id"])].append(json.dumps(item, separators=(",", ":")))
        return None

    try:
        content = json.loads(decode_text(path.read_bytes(), path), object_hook=set_aside)
        if not isinstance(content, dict):
            raise EngineryError(f"{path} is not a COCO data set. It may be a file of results.", _FORM)
        pictures = {image["file_name"].replace("\\", "/"): _picture(image) for image in content["images"]}
        names = {int(each["id"]): str(each.get("name", "")) for each in content.get("categories") or ()}
    except json.JSONDecodeError as error:
        raise EngineryError(f"{path}, line {error.lineno}: this is not JSON: {error.msg}.", _FORM) from error
    except KeyError as error:
        raise EngineryError(f"{path} is not a COCO data set: a key {error} is missing.", _FORM) from error
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise EngineryError(f"{path} is not a COCO data set: {error}.", _FORM) from error
    if len({picture.id for picture in pictures.values()}) < len(content["images"]):
        raise EngineryError(f"{path} has two images with one `id` or one `file_name`.", "Keep one of them.")
    if unknown := sorted(used - names.keys()):
        cause = f"{path} has objects of category {first_few(map(str, unknown), 5)}, which `categories` lacks."
        raise EngineryError(cause, "List every category with its `id` and `name`.")
    if annotations and pictures and annotations.keys().isdisjoint(each.id for each in pictures.values()):
        cause = f"No annotation in {path} has the `image_id` of an image there. One has {min(annotations)}."
        raise EngineryError(cause, "Give each annotation its image's `id`.")
    return CocoFile(pictures, names, used, dict(annotations))


def _id(value: Any) -> str:
    """A table with a gap in it turns 7 into 7.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _picture(image: dict[str, Any]) -> Picture:
    width, height = (int(float(image.get(key) or 0)) for key in ("width", "height"))
    return Picture(_id(image["id"]), (width, height) if width and height else None)


def list_coco(path: Path, part: Part) -> Listing:
    names = taken_for(part, read_coco(path, with_annotations=False).pictures, str, path)
    if not names:
        return Listing([])
    folders = _usual_folders(path)
    folder, bare = _home(path, names[:_TRIED_PICTURES], folders)
    entries = [Entry(folder / (name.rpartition("/")[2] if bare else name), name) for name in names]
    if missing := [entry.name for entry in entries if not entry.path.is_file()]:
        raise EngineryError(
            f"{path} lists pictures that are not in {folder}: {first_few(missing, 3)}.",
            "Fetch them, or remove them from `images`.",
        )
    if bare and len({entry.path for entry in entries}) < len(entries):
        cause = f"{path} names pictures in subfolders that {folder} does not have."
        raise EngineryError(cause, "Restore those folders.")
    looked_at = {*map(str, folders), *(str(entry.path.parent) for entry in entries)}
    return Listing(entries, "coco", path, read=[path], looked_at=sorted(looked_at))


def _usual_folders(path: Path) -> list[Path]:
    """As COCO, CVAT, Roboflow, FiftyOne and Label Studio lay them out, the most telling first."""
    words = path.stem.split("_")
    parts = ["_".join(words[start:]) for start in range(len(words))]
    homes = (path.parent, path.parent / "..")
    named = [home / images / part for home in homes for part in parts if part for images in ("", "images")]
    return named + [home / name for home in homes for name in ("", "images", "data", "JPEGImages")]


def _home(path: Path, names: list[str], folders: list[Path]) -> tuple[Path, bool]:
    """The pictures' folder, and whether the folders in their names are another machine's."""
    for bare in (False, True):
        tried = [name.rpartition("/")[2] for name in names] if bare else names
        for folder in folders:
            if any(os.path.isfile(folder / name) for name in tried):  # noqa: PTH113  (False if too long)
                return folder, bare
    raise EngineryError(
        f"The pictures of {path}, such as '{names[0]}', were not found.",
        f"Put them beside it, or in `images` or `{path.stem.rpartition('_')[2]}` there or one folder up.",
    )
