"""This module writes GLib key files, the format of DeepStream's configs."""

import re
from collections.abc import Mapping

from converters.errors import EngineryError

Group = dict[str, object]

_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def key_file(comments: list[str], groups: Mapping[str, Group]) -> bytes:
    blocks = ["\n".join(f"# {line}" for comment in comments for line in comment.splitlines())]
    for name, group in groups.items():
        lines = [f"{_key(key)}={_value(item)}" for key, item in group.items()]
        blocks.append("\n".join([f"[{name}]", *lines]))
    return ("\n\n".join(blocks) + "\n").encode()


def _key(key: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", key):
        raise EngineryError(
            f"{key!r} cannot be a key of a DeepStream config.", "Use letters, digits and '-'."
        )
    return key


def _value(value: object) -> str:
    if isinstance(value, list | tuple):
        return ";".join(_value(item).replace(";", "\\;") for item in value)
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if not isinstance(value, int | str):
        raise EngineryError(f"A DeepStream config cannot hold {value!r}.", "Give a number, a text or a list.")
    return re.sub("^ ", r"\\s", str(value).translate(_ESCAPES))
