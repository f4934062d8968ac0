"""This module checks a config against the schema, and says what is wrong with file, line and key."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from converters.errors import EngineryError, suggest
from pipelines.config.document import Document, Location, read_document
from pipelines.config.schema import Config

_MOST_PROBLEMS = 20


def load_config(path: Path) -> Config:
    return validate(read_document(path))


def validate(document: Document) -> Config:
    if not isinstance(document.value, dict):
        cause = f"{document.where(())}: this is not a config: it has no `models:` key."
        raise EngineryError(cause, "`enginery init SOURCE` writes one.")
    try:
        config = Config.model_validate(document.value, context={"folder": document.path.absolute().parent})
    except ValidationError as error:
        raise EngineryError("\n".join(_problems(document, error.errors()))) from error
    for name, model in config.models.items():
        for target in model.targets or ():
            if target not in config.targets:
                cause = f"{document.where(('models', name, 'targets'))}: there is no target '{target}'."
                raise EngineryError(cause, suggest(target, config.targets))
    return config


def _problems(document: Document, errors: list[ErrorDetails]) -> Iterator[str]:
    """One line a key. A union reports each of its arms, and a list its items and then its length."""
    told: list[Location] = []
    for error in errors:
        location = _typed_location(document.value, error)
        if any(earlier[: len(location)] == location for earlier in told):
            continue
        if len(told) == _MOST_PROBLEMS:
            yield "There are more; fix these first."
            return
        told.append(location)
        yield f"{document.where(location)}: {_message(error)}"


def _typed_location(value: Any, error: ErrorDetails) -> Location:
    """The part of pydantic's location that the user typed, without the steps that validators added."""
    location: list[str | int] = []
    for part in error["loc"]:
        if (isinstance(value, dict) and part in value) or (
            isinstance(value, list) and isinstance(part, int) and part < len(value)
        ):
            value = value[part]  # type: ignore[index]
        elif error["type"] != "missing":
            break
        location.append(part)
    return tuple(location)


def _message(error: ErrorDetails) -> str:
    kind, given = error["type"], error["input"]
    if kind == "extra_forbidden":
        return f"unknown key. {suggest(str(error['loc'][-1]), _keys_at(error['loc'][:-1]), most=40)}"
    if kind == "missing":
        return "this is required."
    if kind == "literal_error" and given is not None:
        allowed = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        return f"'{given}' is not allowed. {suggest(str(given), allowed)}"
    if given is None:
        return "this has no value. Give one, or remove the key."
    if kind in ("model_type", "dict_type"):
        example = next(iter(_keys_at(error["loc"])), "name")
        return f"expected keys and values, such as {{{example}: ...}}."
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    message = message[0].lower() + message[1:] if message.startswith("Input") else message
    if not isinstance(given, str):
        return f"{message}."
    return f"{message} (found '{given[:80] if given.isprintable() else repr(given[:80])[1:-1]}')."


def settings_class(annotation: Any) -> type[BaseModel] | None:
    """The settings class inside an annotation such as `dict[str, Span] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(settings_class, get_args(annotation))), None)


def _keys_at(location: Location) -> list[str]:
    settings: type[BaseModel] | None = Config
    parts = iter(location)
    for part in parts:
        if settings and part in settings.model_fields:
            annotation = settings.model_fields[str(part)].annotation
            settings = settings_class(annotation)
            if "dict[" in str(annotation):
                next(parts, None)  # the user's own name for an entry
    return list(settings.model_fields) if settings else []
