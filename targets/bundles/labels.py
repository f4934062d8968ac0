"""This module reads class names."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from converters.errors import EngineryError
from converters.text import decode_text

LABELS = "labels.txt"
_NUMBERED = re.compile(r"(\d{1,6})(?:\s*([:,;=\t]|[.)](?!\d)|\s-\s)\s*|\s+)(\S.*)")


def read_labels(labels: Path | Sequence[str]) -> tuple[str, ...]:
    """One name for each class, from the first on, out of a file or a list."""
    names = _read(labels) if isinstance(labels, Path) else [" ".join(name.split()) for name in labels]
    # Servers skip an empty line, which would give every later class its neighbour's name.
    return tuple(name or f"class {index}" for index, name in enumerate(names))


def _read(path: Path) -> list[str]:
    try:
        text = decode_text(path.read_bytes(), path)
    except OSError as error:
        raise EngineryError(
            f"The labels in '{path}' cannot be read: {error.strerror}.", "Give a text file, one name a line."
        ) from error
    lines = [line.strip() for line in re.split(r"\r*\n|\r", text.rstrip())]
    if not any(lines) or "\0" in text:
        raise EngineryError(f"'{path}' holds no labels.", "Give one name a line, or remove 'labels'.")
    if not any(lines[1::2]):  # doubled line ends
        lines = lines[::2]
    if len(lines) == 1:  # as DeepStream's own classifiers have them
        lines = [name.strip() for name in lines[0].removesuffix(";").split(";")]
    return _by_number([line for line in lines if line], path) or lines


def by_class_id(labels: list[str], count: int, offset: int = 0, background: int | None = None) -> list[str]:
    """One name for each of `count` ids. A file may leave out the background, and the ids below `offset`."""
    first = offset + (background == 0)
    if len(labels) == count - first:
        return ["background"] * first + labels
    if len(labels) == count - 1 and background == count - 1 - offset:
        return [*labels, "background"]
    # With a name too many, such as a background that the model lacks, every class would get another's.
    if len(labels) != count:
        raise EngineryError(
            f"The model's class ids go from {first} to {count - 1}, but 'labels' has {len(labels)} names.",
            "Give one name a line for every class, and no other lines.",
        )
    return labels


def text_file(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _by_number(lines: list[str], path: Path) -> list[str] | None:
    """The names of a list whose lines start with their class ids, or None if it is no such list."""
    matches = [_NUMBERED.fullmatch(line) for line in lines]
    has_header = len(matches) > 2 and not matches[0]
    rows = [match for match in matches[has_header:] if match]
    if not rows or len(rows) != len(lines) - has_header:
        return None
    ids, names = [int(row[1]) for row in rows], [_unquoted(row[3]) for row in rows]
    first, last, punctuated = min(ids), max(ids), all(row[2] for row in rows)
    # `0 degrees, 90 degrees` and `1 star, 2 stars, 3 stars` are names that start with a number.
    counts = last < 2 * len(ids) and len({name.removesuffix("s") for name in names}) > len(names) / 2
    if first > 1 or not (punctuated or counts) or (has_header and first and not punctuated):
        return None
    named = dict(zip(ids, names, strict=True))
    if len(named) < len(ids):
        twice = next(number for number in ids if ids.count(number) > 1)
        raise EngineryError(f"'{path}' names class {twice} twice.", "Give each number one line.")
    return [named.get(number, "") for number in range(first, last + 1)]


def _unquoted(name: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", name)
    return quoted[2] if quoted else name
