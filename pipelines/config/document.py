"""This module reads YAML into plain values, and remembers the line of every key.

Scalars stay text, so that the schema decides what `10.10` or `no` means.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from converters.errors import EngineryError
from converters.settings.base import Unquoted
from converters.text import decode_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 200_000
"""Counted with aliases expanded."""

Location = tuple[str | int, ...]

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@dataclass
class Document:
    path: Path
    value: Any = None
    lines: dict[Location, int] = field(default_factory=dict)

    def where(self, location: Location) -> str:
        """`file:line: key`, with the line of the nearest enclosing key that the file has."""
        known = (location[:length] for length in range(len(location), 0, -1))
        line = next((self.lines[prefix] for prefix in known if prefix in self.lines), 1)
        key = ".".join(map(str, location))
        return f"{self.path.name}:{line}: {key}" if key else f"{self.path.name}:{line}"


def read_document(path: Path) -> Document:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        cause = f"{path} is larger than 1 MiB."
        raise EngineryError(cause, "Give the YAML config, or split it into several.")
    document, text = Document(path), decode_text(content, path.name)
    if control := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise EngineryError(
            f"{path.name}:{line}: this is not text: it holds the control character {control[0]!r}.",
            "Remove it, and save the file as UTF-8.",
        )
    try:
        _Reader(document, yaml.parse(text, _Loader)).read()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from error
    return document


def _syntax_error(path: Path, content: str, error: yaml.MarkedYAMLError) -> EngineryError:
    line = error.problem_mark.line if error.problem_mark else 0
    text = "".join(content.splitlines()[line : line + 1])
    if "\t" in text:
        fix = "Indent with spaces: YAML allows no tabs."
    elif "\N{NO-BREAK SPACE}" in content:
        fix = "The file has non-breaking spaces, as copied text often does. Replace them."
    elif text.startswith("```"):
        fix = "Remove the ``` lines: they belong to the page that this was copied from."
    elif "\\" in text:
        fix = "In double quotes, a backslash starts an escape. Use single quotes, or forward slashes."
    else:
        fix = "Check the indentation, brackets and quotes on this line and the one above."
    return EngineryError(f"{path.name}:{line + 1}: not valid YAML: {error.problem}.", fix)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _scalar(event: yaml.ScalarEvent) -> Any:
    if event.style or event.tag:
        return event.value
    if event.value in _NULLS:
        return None
    scalar = Unquoted(event.value)
    scalar.value = {"true": True, "false": False}.get(event.value.lower(), event.value)
    if len(scalar) < 100 and _NUMBER.fullmatch(scalar):
        scalar.value = int(scalar) if scalar.lstrip("+-").isdigit() else float(scalar)
    return scalar


class _Reader:
    """This reader works from the parser's events, so that a limit is met before the memory is spent."""

    def __init__(self, document: Document, events: Iterator[Any]) -> None:
        self._document = document
        self._events = events
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._count = 0
        self._deepest = 0

    def read(self) -> None:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        if next(starts, None):
            self._document.value = self._value(next(self._events), ())
        for start in starts:
            if self._value(next(self._events), ()) is not None:
                raise self._error(start, "a second YAML document starts here.", "Keep one document a file.")

    def _error(self, event: Any, cause: str, fix: str) -> EngineryError:
        return EngineryError(f"{self._document.path.name}:{_line(event)}: {cause}", fix)

    def _grow(self, event: Any, values: int, depth: int) -> None:
        self._count += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, f"nested more than {MAX_DEPTH} levels deep.", "Flatten it.")
        if self._count > MAX_VALUES:
            raise self._error(event, f"more than {MAX_VALUES} values, aliases included.", "Split the config.")

    def _value(self, event: Any, location: Location) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                fix = f"Define &{event.anchor} above it."
                raise self._error(event, f"*{event.anchor} has no anchor.", fix)
            value, values, height = self._anchors[event.anchor]
            self._grow(event, values, len(location) + height)
            return value
        if event.tag and not event.tag.endswith(":str"):
            raise self._error(event, f"the tag {event.tag} is not supported.", "Write the plain value.")
        count, deepest, self._deepest = self._count, self._deepest, 0
        self._grow(event, 1, len(location))
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(location)
        else:
            value = self._mapping(location)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._count - count, self._deepest - len(location))
        self._deepest = max(self._deepest, deepest)
        return value

    def _sequence(self, location: Location) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._document.lines[(*location, len(items))] = _line(event)
            items.append(self._value(event, (*location, len(items))))
        return items

    def _mapping(self, location: Location) -> dict[str, Any]:
        own: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be plain text.", "Write `name: value`.")
            here = (*location, event.value)
            if event.value in own:
                key, first = ".".join(map(str, here)), self._document.lines[here]
                cause = f"{key}: duplicate key, first on line {first}."
                raise self._error(event, cause, "Keep one of the two.")
            self._document.lines[here] = _line(event)
            own[event.value] = self._value(next(self._events), here)
        merged = own.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                where = self._document.where((*location, "<<"))
                raise EngineryError(f"{where}: only a mapping can be merged.", "Write `<<: *anchor`.")
            own |= {key: value for key, value in defaults.items() if key not in own}
        return own
