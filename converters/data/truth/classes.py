"""This module says which of the model's classes each class of a data set is."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from converters.errors import EngineryError, first_few

_PLACEHOLDER = re.compile(r"(class|label|category)?\d*")
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
_IMAGENET = 1000
_NAME_THEM = "Set `labels` to the model's classes, in its order and as the data set spells them."


@dataclass(frozen=True)
class ModelClasses:
    ids: Sequence[int] | None
    """Those that the model can give, if its graph says."""
    names: Mapping[int, str]
    """By id. Empty if the model has none, or only numbers."""

    @classmethod
    def of(cls, ids: Sequence[int] | None, names: Sequence[str]) -> "ModelClasses":
        """The names may leave out the ids that the model never gives, such as the background's."""
        if not names or _are_numbers(dict(enumerate(names))):
            return cls(ids, {})
        if ids is None:
            return cls(None, dict(enumerate(names)))
        if len(names) == len(ids):
            return cls(ids, dict(zip(ids, names, strict=True)))
        if len(names) - ids[-1] not in (1, 2):
            raise EngineryError(f"The model has {len(ids)} classes, but {len(names)} labels.", _NAME_THEM)
        return cls(ids, {number: names[number] for number in ids})

    def by_name(self, names: Mapping[int, str]) -> dict[int, int]:
        """A whole name goes before one of the synonyms in a label such as `tench, Tinca tinca`."""
        whole, synonyms = defaultdict(set), defaultdict(set)
        for number, label in self.names.items():
            whole[_plain(label)].add(number)
            for synonym in re.split(r",|(?<=^n\d{8}) ", label):
                synonyms[_plain(synonym)].add(number)
        found = {}
        for own, name in names.items():
            numbers = whole.get(_plain(name)) or synonyms.get(_plain(name), set())
            if len(numbers) == 1 or own in numbers:
                found[own] = own if own in numbers else min(numbers)
        return found

    def __str__(self) -> str:
        count = len(self.ids or self.names)
        listed = f" ({first_few(self.names.values(), 4)})" if self.names else ", without names"
        return f"the model has {count} class{'es' * (count != 1)}{listed}"


class ClassTable:
    """This gives the model's id for a data set's. A class that it lacks is an error once an object has it."""

    def __init__(
        self, names: Mapping[int, str], model: ModelClasses, data: Path, unused: Collection[int] = ()
    ) -> None:
        """`unused` are classes that may be no classes at all, as Roboflow's first category is not."""
        self._names, self._model, self._data = names, model, data
        real = {number: name for number, name in names.items() if number not in unused}
        ids = model.ids if model.ids is not None else list(model.names)
        self._ids: dict[int, int] | None
        self.warning = ""
        """Names the classes that are matched by their place alone."""
        if model.names and not _are_numbers(names):
            self._ids = model.by_name(names)
            if len(real) == len(ids):
                # Lists in one order may spell a few names differently, as `motorbike` and `motorcycle`.
                in_order = dict(zip(sorted(real), ids, strict=True))
                moved = any(in_order.get(own, number) != number for own, number in self._ids.items())
                if 2 * len(self._ids) > len(real) and not moved:
                    others = [own for own in in_order if own not in self._ids]
                    pairs = [f"'{real[own]}' as '{model.names[in_order[own]]}'" for own in others]
                    said = f"The model lacks some names of {data.name}, which count by their place"
                    self.warning = f"{said}: {first_few(pairs, 4)}. {_NAME_THEM}" * bool(others)
                    self._ids = in_order
        elif not ids:
            self._ids = None if not names else {number: number for number in names}
        elif same := next((each for each in (names, real) if len(each) == len(ids)), None):
            self._ids = dict(zip(sorted(same), ids, strict=True))
        else:
            # COCO's ids have gaps, and models such as torchvision's keep them.
            keeps_gaps = not names or (max(names) in ids[-2:] and max(names) >= len(names))
            self._ids = {number: number for number in names or ids if number in ids and keeps_gaps}
        if self._ids == {}:
            listed = first_few((name or str(number) for number, name in names.items()), 4)
            raise EngineryError(f"{data} has {len(names)} classes ({listed}), but {model}.", _NAME_THEM)

    def model_id(self, number: int, place: str) -> int:
        if self._ids is None or number in self._ids:
            return self._ids[number] if self._ids else number
        if number in self._names:
            cause = f"{place} has an object of class '{self._names[number] or number}', but {self._model}"
            raise EngineryError(f"{cause}, and that is none of them.", _NAME_THEM)
        known = f"{self._data.name} has {len(self._names)} classes" if self._names else self._model
        raise EngineryError(f"{place} has class {number}, but {known}.", "Classes count from 0.")


def classes_of_folders(folders: Collection[str], model: ModelClasses) -> dict[str, int]:
    """Those of the folders that are a class: by its name, its WordNet id or its number."""
    names, ids = sorted(folders), model.ids or ()
    found = {
        names[~at]: number for at, number in model.by_name({~at: n for at, n in enumerate(names)}).items()
    }
    wordnet = {name: match[0] for name in names if (match := _WORDNET_ID.match(name))}
    others = {}
    if wordnet and len(ids) in (_IMAGENET, _IMAGENET + 1):  # TensorFlow's have a background class first
        known = _WORDNET_ID.findall(Path(__file__).with_name("imagenet_ids.txt").read_text())
        numbers = dict(zip(known, ids[-_IMAGENET:], strict=True))
        others = {name: numbers[each] for name, each in wordnet.items() if each in numbers}
    elif len(wordnet) == len(names) == len(ids):
        others = dict(zip(names, ids, strict=True))
    elif not any(label.isdecimal() for label in model.names.values()):
        others = {name: int(name) for name in names if name.isdecimal() and int(name) in ids}
    return others | found


def _plain(name: str) -> str:
    """macOS writes an accent in a folder's name as a character of its own."""
    return re.sub(r"[\s_.'-]", "", unicodedata.normalize("NFKC", name).casefold())


def _are_numbers(names: Mapping[int, str]) -> bool:
    """Whether each name is empty, or only repeats its number, as `class7` and `LABEL_7` do."""
    plain = {number: _plain(name) for number, name in names.items()}
    return all(
        _PLACEHOLDER.fullmatch(name) and re.sub(r"\D", "", name) in ("", str(number))
        for number, name in plain.items()
    )
