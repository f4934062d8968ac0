"""All settings are strict about keys, and tolerant of how people write values.

The config reader hands every YAML scalar over as text, so `10.10` stays 10.10 and the field's type
decides what it means.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, cast

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationInfo

T = TypeVar("T")

_ESCAPES = dict(zip("\0\a\b\t\n\v\f\r\x1b\x85\xa0\u2028\u2029", "0abtnvfreN_LP", strict=True))


class Settings(BaseModel):
    """A stage's settings are one slice of the config; a docstring under a field documents its key."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @classmethod
    def of(cls, whole: "Settings") -> Self:
        """This slice of a wider set of settings."""
        return cast(Self, cls.model_construct(**{name: getattr(whole, name) for name in cls.model_fields}))


class Unquoted(str):
    """A YAML scalar that had no quotes, with the value that YAML itself would give it."""

    value: Any


def _as_yaml_reads_it(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_yaml_reads_it(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_yaml_reads_it(item) for item in value]
    return value.value if isinstance(value, Unquoted) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _with_slashes(typed: str, folder: Path) -> str:
    """A path as Windows writes it, unless a file has that very name."""
    if os.path.lexists(folder / typed):
        return typed
    if escaped := next((letter for letter in typed if letter in _ESCAPES), None):
        raise ValueError(
            f"in double quotes, YAML reads the \\{_ESCAPES[escaped]} of this path as an escape. "
            "Write it in single quotes, or with forward slashes"
        )
    if re.match(r"[A-Za-z]:[\\/]|\\\\", typed):
        raise ValueError("this path is on a Windows drive or share. Write it relative to the config")
    return typed.replace("\\", "/")


def config_folder(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", Path.cwd()))


def locate_python(typed: str, info: ValidationInfo) -> str:
    """An interpreter's path is relative to the config. A bare name is left for PATH to find."""
    python = _with_slashes(typed, config_folder(info))
    return str(config_folder(info) / os.path.expanduser(python)) if "/" in python else python  # noqa: PTH111


def _located(path: Path, info: ValidationInfo) -> Path:
    folder = config_folder(info)
    # Settings without a config's folder are a stage's, whose paths were settled when the config was read.
    typed = _with_slashes(str(path), folder) if info.context else path
    return folder / os.path.expanduser(typed)  # noqa: PTH111  (pathlib raises on a name such as ~draft)


def _quantity(units: dict[str, int], example: str) -> BeforeValidator:
    def parse(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", value.strip().lower())
        if not match or match[2] not in units:
            raise ValueError(f"write a number and a unit, such as {example}")
        return round(float(match[1]) * units[match[2]])

    return BeforeValidator(parse, json_schema_input_type=int | str)


_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}

Choice = Annotated[T, BeforeValidator(_lower)]
"""A `Literal` of lower-case words, accepted in any case."""

Many = Annotated[tuple[T, ...], BeforeValidator(_listed)]
"""A list; one value stands for a list of one."""

InputPath = Annotated[Path, AfterValidator(_located)]
"""A file or folder that the stage reads, relative to the config. Its content is part of the cache key."""

FreeForm = Annotated[JsonValue, BeforeValidator(_as_yaml_reads_it)]
"""A value of no declared type, such as a factory's argument."""

Bytes = Annotated[int, Field(gt=0), _quantity(_BYTES, "512MiB or 4GiB")]
Seconds = Annotated[int, Field(gt=0), _quantity(_SECONDS, "90s, 30m or 2h")]
