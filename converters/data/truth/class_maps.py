"""A class map is a picture whose values are class ids. This module finds and reads a photo's."""

import base64
import os
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from converters.data.entry import Entry, is_image
from converters.data.folders import walk
from converters.errors import EngineryError
from converters.predictor.preprocessing import Size

IGNORED = -1
_WHITE = 255
_AS_IDS = "Save each map as a grey or palette PNG whose values are the model's class ids."


@dataclass(frozen=True)
class Runs:
    """This is a class map, row after row, as runs of one class. It is a hundredth of the pixels' size."""

    size: Size
    classes: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Runs":
        flat = pixels.ravel()
        ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]) + 1, flat.size)
        return cls((pixels.shape[1], pixels.shape[0]), flat[ends - 1].astype(np.int64), ends)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Runs":
        classes, lengths = np.frombuffer(zlib.decompress(base64.b64decode(stored["runs"])), "<i4").reshape(
            2, -1
        )
        return cls((stored["size"][1], stored["size"][0]), classes.astype(np.int64), lengths.cumsum())

    def as_json(self) -> dict[str, Any]:
        packed = zlib.compress(np.array([self.classes, np.diff(self.ends, prepend=0)], "<i4").tobytes(), 1)
        return {"size": list(self.size[::-1]), "runs": base64.b64encode(packed).decode()}

    @property
    def pixels(self) -> np.ndarray:
        return self.classes.repeat(np.diff(self.ends, prepend=0)).reshape(self.size[::-1])

    def beside(self, other: "Runs") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each stretch in which neither map changes: this one's class, the other's, and its length."""
        ends = np.union1d(self.ends, other.ends)
        mine, theirs = (each.classes[each.ends.searchsorted(ends)] for each in (self, other))
        return mine, theirs, np.diff(ends, prepend=0)


def find_class_maps(folder: Path, entries: Sequence[Entry]) -> dict[Entry, Path]:
    """A photo's map has its name. Of several, it is the one whose folders are named most like the photo's."""
    if not folder.is_dir():
        raise EngineryError(f"validation.masks, '{folder}', is no folder.", "Name the folder of class maps.")
    by_stem = defaultdict(list)
    for path in map(Path, filter(is_image, walk(str(folder), []))):
        by_stem[path.stem].append(path)
    found: dict[Entry, Path] = {}
    for entry in entries:
        ours = entry.path.parent.parts
        others = (path for path in by_stem.get(entry.path.stem, ()) if not path.samefile(entry.path))
        alike = {path: sum(part in ours for part in path.relative_to(folder).parts) for path in others}
        best = [path for path, count in alike.items() if count == max(alike.values())]
        if len(best) > 1:
            cause = f"Both '{best[0]}' and '{best[1]}' could be the class map of '{entry.name}'."
            raise EngineryError(cause, "Set validation.masks to the folder that has only the right one.")
        found |= {entry: best[0]} if best else {}
    if not found:
        stem = os.path.splitext(entries[0].name)[0]  # noqa: PTH122
        cause = f"No file in '{folder}' is named like a validation picture."
        raise EngineryError(cause, f"The class map of '{entries[0].name}' is '{stem}.png' there.")
    return found


@dataclass(frozen=True)
class ClassMaps:
    files: Mapping[Entry, Path]
    classes: int | None
    ignore: int | None
    relabelled: Mapping[int, int | None]
    ids: Mapping[int, int] | None = None
    """The model's id for each of the data set's, if it numbers its classes otherwise."""

    def __call__(self, entry: Entry, size: Size) -> dict[str, Any] | None:
        if not (path := self.files.get(entry)):
            return None
        runs = Runs.of(_values(path))
        if runs.size != size:
            cause = "The class map '{}' is {}×{}, but its picture is {}×{}.".format(path, *runs.size, *size)
            raise EngineryError(cause, "Give each map its picture's size, as the picture is shown.")
        values, places = np.unique(runs.classes, return_inverse=True)
        classes = np.array([self._class(value, path) for value in values.tolist()])
        return Runs(size, classes[places], runs.ends).as_json()

    def _class(self, value: int, path: Path) -> int:
        number = self.relabelled.get(value, value)
        if number is None or number == self.ignore:
            return IGNORED
        number = 1 if self.classes == 2 and number == _WHITE else number
        if self.ids and number not in self.ids:
            raise EngineryError(
                f"The class map '{path}' has the value {value}, which data.yaml's `names` do not give as "
                "one of the model's classes.",
                "Name it as `labels` does. If the values are the model's own ids, set validation.masks.",
            )
        number = self.ids[number] if self.ids else number
        if number < 0 or (self.classes and number >= self.classes):
            known = f"0 to {self.classes - 1}" if self.classes else "not negative"
            raise EngineryError(
                f"The class map '{path}' has the value {value}, but the model's classes are {known}.",
                f"{_AS_IDS} If {value} marks unlabelled pixels, set `validation.ignore: {value}`.",
            )
        return number


def _values(path: Path) -> np.ndarray:
    try:
        with Image.open(path, formats=("PNG", "BMP", "TIFF", "GIF", "PPM", "WEBP")) as image:
            values = np.atleast_3d(np.asarray(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise EngineryError(f"The class map '{path}' is damaged, or in a lossy format.", _AS_IDS) from error
    colours = values[..., : 3 if values.shape[2] > 2 else 1]
    if values.dtype.kind == "f" or (colours != colours[..., :1]).any():
        raise EngineryError(f"The class map '{path}' holds colours, not class ids.", _AS_IDS)
    return values[..., 0]
