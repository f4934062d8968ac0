"""This module reads protobuf's text format with no schema, so that any fork's fields can be seen."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from converters.errors import EngineryError
from converters.frontends.files import check_file, truncated
from converters.text import decode_text

MAX_BYTES = 16 << 20
MAX_DEPTH = 50

_TOKEN = re.compile(r"""#[^\n]*|\n|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[-+\w.]+|\S""")
_CLOSING = {"{": "}", "<": ">"}


@dataclass(frozen=True)
class Field:
    name: str
    value: "str | Message"
    line: int
    quoted: bool = False

    @property
    def message(self) -> "Message":
        return self.value if isinstance(self.value, Message) else Message()


@dataclass(frozen=True)
class Message:
    fields: tuple[Field, ...] = ()

    def named(self, *names: str) -> list[Field]:
        return [field for field in self.fields if field.name in names]

    def texts(self, name: str) -> list[str]:
        return [field.value for field in self.named(name) if isinstance(field.value, str)]

    def text(self, name: str, default: str = "") -> str:
        return (self.texts(name) or [default])[-1]

    def blocks(self, name: str) -> list["Message"]:
        return [field.message for field in self.named(name)]

    def block(self, *names: str) -> "Message":
        """The fields of the blocks of these names, together."""
        return Message(tuple(inner for field in self.named(*names) for inner in field.message.fields))

    def __str__(self) -> str:
        return "\n".join(map(_written, self.fields))


def _written(field: Field) -> str:
    if isinstance(field.value, Message):
        return f"{field.name} {{\n{field.value}\n}}"
    escaped = field.value.replace("\\", "\\\\").replace('"', '\\"')
    return f'{field.name}: "{escaped}"' if field.quoted else f"{field.name}: {field.value}"


def read_prototxt(path: Path) -> Message:
    check_file(path)
    wrong_file = EngineryError(
        f"source.path: '{path.name}' is not a prototxt, which is text in UTF-8, UTF-16 or Windows-1252.",
        "Give the prototxt in source.path, and the .caffemodel in source.weights.",
    )
    if ".caffemodel" in path.suffixes:
        raise wrong_file
    if path.stat().st_size > MAX_BYTES:
        raise EngineryError(
            f"source.path: '{path.name}' is larger than {MAX_BYTES >> 20} MiB, the limit for a prototxt.",
            wrong_file.fix,
        )
    try:
        text = decode_text(path.read_bytes(), path.name)
    except EngineryError:
        raise wrong_file from None
    if "\0" in text:
        raise wrong_file
    return _Parser(path, text).message(None)


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    line = 1
    for match in _TOKEN.finditer(re.sub(r"\r\n?", "\n", text)):
        if (token := match[0]) == "\n":
            line += 1
        elif token[0] != "#":
            yield token, line


class _Parser:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.tokens = _tokens(text)
        self.token, self.line = next(self.tokens, ("", 1))

    def take(self) -> str:
        token = self.token
        self.token, self.line = next(self.tokens, ("", self.line))
        return token

    def skip(self, *tokens: str) -> bool:
        return self.token in tokens and bool(self.take())

    def message(self, closing: str | None, depth: int = 0) -> Message:
        if depth > MAX_DEPTH:
            raise EngineryError(
                f"source.path: {self.path.name}, line {self.line}: "
                f"blocks are nested more than {MAX_DEPTH} levels deep.",
                "Close each block with `}` before the next layer starts.",
            )
        fields: list[Field] = []
        while not (self.skip(closing) if closing else not self.token):
            if not self.token.isidentifier():
                raise self.unexpected("a field's name")
            line, name = self.line, self.take()
            if not self.skip(":") and self.token not in (*_CLOSING, "["):
                raise self.unexpected(f"':' or '{{' after '{name}'")
            if self.skip("["):
                while not self.skip("]"):
                    fields.append(self.field(name, line, depth))
                    self.skip(",")
            else:
                fields.append(self.field(name, line, depth))
            self.skip(",", ";")
        return Message(tuple(fields))

    def field(self, name: str, line: int, depth: int) -> Field:
        if self.token in _CLOSING:
            return Field(name, self.message(_CLOSING[self.take()], depth + 1), line)
        parts = []
        while len(self.token) > 1 and self.token[0] in "\"'":
            parts.append(re.sub(r"""\\(["'\\])""", r"\1", self.take()[1:-1]))
        if parts:
            return Field(name, "".join(parts), line, quoted=True)
        if not re.match(r"[-+\w.]", self.token):
            raise self.unexpected(f"a value for '{name}'")
        return Field(name, self.take(), line)

    def unexpected(self, wanted: str) -> EngineryError:
        token, line = self.token, self.line
        if not token or (token in "\"'" and all(later == line for _, later in self.tokens)):
            return truncated(self.path, f"it ends inside a block, on line {line}")
        return EngineryError(
            f"{self.path.name}, line {line}: expected {wanted}, but found {token!r}.", "Correct that line."
        )
