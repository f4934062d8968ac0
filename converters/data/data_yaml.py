"""This module reads an Ultralytics data.yaml, and finds its pictures and their label files.

Its `download` key holds a script or an address, and is never looked at.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from converters.data.entry import Entry, Listing, Part, is_image, taken_for
from converters.data.folders import walk
from converters.errors import EngineryError
from converters.text import decode_text

_MAX_BYTES = 16 << 20
_NULL = ("", "~", "null", "none")
_EXAMPLE = "A data.yaml has `train` and `val`, which name folders or lists of pictures, and `names`."


@dataclass(frozen=True)
class DataYaml:
    """This is what the file states. Its paths are as they were typed."""

    root: str
    parts: dict[Part, tuple[str, ...]]
    names: dict[int, str]
    """A class that `nc` alone gives has an empty name."""
    keypoints: tuple[int, ...]
    """How many points an object has, and how many numbers a point. Empty if it has none."""
    sigmas: tuple[float, ...]
    masks: str
    """What stands for `images` in the path of a picture's class map."""
    relabelled: dict[int, int | None]
    """The class that a class map's value stands for, or None for one to ignore."""


def describes_data(path: Path) -> bool:
    """Whether a file in a folder of pictures is a data set's, and not some other program's."""
    if not path.is_file():
        return False
    try:
        keys = _load(path)
    except EngineryError:
        return False
    return bool(keys.keys() & {"train", "val"} and keys.keys() & {"names", "nc"})


def read_data_yaml(path: Path) -> DataYaml:
    keys = _load(path)

    def read(key: str, parse: Any, absent: Any, wanted: str) -> Any:
        try:
            return parse(keys[key]) if key in keys else absent
        except (TypeError, ValueError, AttributeError) as error:
            cause = f"{path}: `{key}` is {str(keys[key])[:80]}, which cannot be read."
            raise EngineryError(cause, f"Write {wanted}.") from error

    paths = "a path, or a list of paths"
    judging = next((key for key in ("val", "validation", "valid", "test") if key in keys), "val")
    train, val = (read(key, _paths, (), paths) for key in ("train", judging))
    if not (train or val):
        raise EngineryError(f"{path} has neither `train` nor `val`.", _EXAMPLE)
    count = read("nc", _whole, 0, "the number of classes")
    names = read("names", _names, {}, "a list of names, or a line such as `0: person` for each class")
    if names and count and count != len(names):
        raise EngineryError(f"{path}: `nc` is {count}, but it has {len(names)} `names`.", "Correct one.")
    return DataYaml(
        root=read("path", _slashed, "", "the data set's folder"),
        parts={"train": train or val, "val": val or train},
        names=names or dict.fromkeys(range(count), ""),
        keypoints=read("kpt_shape", _keypoints, (), "the points and their numbers, such as [17, 3]"),
        sigmas=read("kpt_oks_sigmas", lambda values: tuple(map(float, values)), (), "a list of numbers"),
        masks=read("masks_dir", _slashed, "masks", "a folder's name"),
        relabelled=read("label_mapping", _relabelled, {}, "a line such as `7: 0` for each value"),
    )


def _load(path: Path) -> dict[str, Any]:
    """Every value stays text, so that classes named `no` or `010` keep their names."""
    import yaml

    if path.stat().st_size > _MAX_BYTES:
        raise EngineryError(f"{path} is larger than {_MAX_BYTES >> 20} MiB, so it is no data.yaml.", _EXAMPLE)
    text = decode_text(path.read_bytes(), path)
    try:
        keys = yaml.load(text.expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place, problem = f", line {mark.line + 1}" if mark else "", getattr(error, "problem", error)
        fix = "Correct it. A path with backslashes takes single quotes or none."
        raise EngineryError(f"{path}{place}: this is not YAML: {problem}.", fix) from error
    if not isinstance(keys, dict):
        raise EngineryError(f"{path} has no keys.", _EXAMPLE)
    return {key.lower(): value for key, value in keys.items() if value and str(value).lower() not in _NULL}


def _slashed(text: str) -> str:
    return text.strip().replace("\\", "/")


def _paths(value: Any) -> tuple[str, ...]:
    return tuple(map(_slashed, value if isinstance(value, list) else [value]))


def _whole(text: str) -> int:
    if not (number := float(text)).is_integer() or not 0 <= number < 1e6:
        raise ValueError(text)
    return int(number)


def _names(value: Any) -> dict[int, str]:
    pairs = enumerate(value) if isinstance(value, list) else value.items()
    return {_whole(str(number)): name.strip() for number, name in pairs}


def _keypoints(value: Any) -> tuple[int, int]:
    points, numbers = map(_whole, value)
    if numbers not in (2, 3) or not isinstance(value, list):
        raise ValueError(value)
    return points, numbers


def _relabelled(value: Any) -> dict[int, int | None]:
    return {int(old): None if new == "ignore_label" else int(new) for old, new in value.items()}


def list_yolo(path: Path, part: Part) -> Listing:
    stated = read_data_yaml(path)
    search = _Search(path, stated.root)
    found = dict(pair for typed in stated.parts[part] for pair in search.pictures(typed, part))
    entries = []
    for name in taken_for(part, found, str, path):
        picture = search.listed(name, *found[name]) if found[name][1] else found[name][0]
        if part == "train":
            entries.append(Entry(Path(picture), name))
        else:
            objects = search.beside(picture, "labels", ".txt")
            class_map = search.beside(picture, stated.masks, ".png") if "/images/" in picture else None
            entries.append(Entry(Path(picture), name, objects=objects, class_map=class_map))
    train, val = ({PurePosixPath(typed) for typed in each} for each in stated.parts.values())
    return Listing(entries, "yolo", path, train != val, [path, *search.lists], list(search.looked_at))


class _Search:
    """A data.yaml is often moved from the machine that it was written on, so its paths are looked for."""

    def __init__(self, path: Path, root: str) -> None:
        self._path, home = path, path.parent
        root = os.path.expanduser(root)  # noqa: PTH111
        # Ultralytics takes `path` from the working folder, or else from a folder called datasets.
        starts = (home, home / "datasets", home / "..", home / "../datasets") if root else ()
        self._roots = list(dict.fromkeys([*(start / root for start in starts if root != "."), home]))
        self.lists: list[Path] = []
        self.looked_at: dict[str, None] = {}

    def pictures(self, typed: str, part: Part) -> Iterator[tuple[str, tuple[str, int]]]:
        """Each picture's name, with its path and 0, or with the list that names it and the line."""
        if not (source := self._first(typed, self._roots)):
            other = "val" if part == "train" else "train"
            raise EngineryError(
                f"{self._path}: `{part}` names '{typed}', which is not in {self._roots[0]} or beside it.",
                "Set `path` to the data set's folder: Enginery never runs `download`. If you have only the "
                f"`{other}` part, remove the `{part}` line.",
            )
        shown = "/".join(_own_parts(typed))
        if source.is_dir():
            seen: list[str] = []
            for file in filter(is_image, walk(str(source), seen)):
                yield f"{shown}{file[len(str(source)) :]}".lstrip("/"), (file, 0)
            self.looked_at |= dict.fromkeys(seen)
        elif is_image(source.name):
            yield shown, (str(source), 0)
        else:
            self.lists.append(source)
            for number, line in enumerate(decode_text(source.read_bytes(), source).splitlines(), start=1):
                if (name := _slashed(line).strip("\"'")) and not name.startswith("#"):
                    yield name.removeprefix("./"), (str(source), number)

    def listed(self, name: str, listing: str, line: int) -> str:
        found = self._first(name, [Path(listing).parent, *self._roots], note_folders=True)
        if not (found and is_image(found.name)):
            cause = f"{listing}, line {line}: '{name[:200]}' is not an image that exists."
            raise EngineryError(cause, "Each line has a picture's path, relative to the list.")
        return str(found)

    def beside(self, picture: str, folder: str, suffix: str) -> Path | None:
        """The file whose path has `folder` in place of the last `images`, before or after links."""
        home, name = os.path.split(picture)
        for resolve in (str, os.path.realpath):
            place = f"/{folder}/".join(f"{resolve(home)}/".rsplit("/images/", 1))
            self.looked_at[place] = None
            if os.path.isdir(place):  # noqa: PTH112
                file = Path(place, name.rpartition(".")[0] + suffix)
                return file if file.is_file() else None
        return None

    def _first(self, typed: str, roots: list[Path], note_folders: bool = False) -> Path | None:
        """Failing the path as it is, its end is looked for: Roboflow's start with a `../` too many."""
        parts = _own_parts(typed)
        ends = ["/".join(parts[start:]) for start in range(max(len(parts) - 1, 1))]
        for spelling in dict.fromkeys([os.path.expanduser(typed), *ends]):  # noqa: PTH111
            for root in roots:
                candidate = root / spelling
                self.looked_at[str(candidate.parent if note_folders else candidate)] = None
                if spelling and os.path.exists(candidate):  # noqa: PTH110  (False for a name too long)
                    return candidate
        return None


def _own_parts(typed: str) -> list[str]:
    """A path's names, without a drive and the steps that lead up."""
    return [part for part in typed.split("/") if not re.fullmatch(r"\.{0,2}|~|[A-Za-z]:", part)]
