"""This module writes the schema as a JSON Schema for editors, and as docs/reference/config-keys.md."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from converters.settings.shapes import Span
from converters.settings.source import Source
from pipelines.config.load import settings_class
from pipelines.config.schema import Config

_SHORT_FORMS = {Span: "integer", Source: "string"}


class _AsTyped(GenerateJsonSchema):
    """This schema allows what the reader does: one value for a list, any case, a number for a version."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def tuple_schema(self, schema: Any) -> dict[str, Any]:
        listed = super().tuple_schema(schema)
        return {"anyOf": [listed, listed["items"]]} if listed.get("items") else listed

    def literal_schema(self, schema: Any) -> dict[str, Any]:
        words = schema["expected"]
        if not all(isinstance(word, str) for word in words):
            return super().literal_schema(schema)
        return {"enum": list(dict.fromkeys([*words, *(word.upper() for word in words)]))}

    def str_schema(self, schema: Any) -> dict[str, Any]:
        text = super().str_schema(schema)
        return text | {"type": ["string", "number"]} if "pattern" not in text else text

    def model_schema(self, schema: Any) -> dict[str, Any]:
        whole = super().model_schema(schema)
        short = _SHORT_FORMS.get(schema["cls"])
        return whole | {"type": ["object", short]} if short else whole


def schema_text() -> str:
    schema = Config.model_json_schema(schema_generator=_AsTyped)
    schema["patternProperties"] = {"^x-": {}}
    return json.dumps({"$schema": _AsTyped.schema_dialect} | schema, indent=1, ensure_ascii=False) + "\n"


def markdown_reference() -> str:
    lines = [
        "# Config keys",
        "",
        "`enginery schema --markdown` writes this page from the schema.",
        "[The config](config.md) has the rules.",
    ]
    tables: dict[str, list[str]] = {"Top level": []}
    for name, field in Config.model_fields.items():
        if section := settings_class(field.annotation):
            tables[f"`{name}{'.<name>' * _is_named(field)}`"] = list(_rows(section, ""))
        else:
            tables["Top level"].append(_row(name, field))
    for title, rows in tables.items():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


def _is_named(field: FieldInfo) -> bool:
    return "dict[" in str(field.annotation)


def _rows(settings: type[BaseModel] | None, prefix: str) -> Iterator[str]:
    for name, field in settings.model_fields.items() if settings else ():
        yield _row(prefix + name, field)
        yield from _rows(settings_class(field.annotation), f"{prefix}{name}.{'<name>.' * _is_named(field)}")


def _row(key: str, field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    if field.is_required():
        shown = "required"
    elif default in (None, (), {}) or isinstance(default, BaseModel):
        shown = ""
    else:
        single = default[0] if isinstance(default, tuple) and len(default) == 1 else default
        shown = "`" + json.dumps(single).replace('"', "") + "`"
    words = ", ".join(f"`{word}`" for word in _words(field.annotation))
    meaning = " ".join((field.description or "").split()) + (f" ({words})" if words else "")
    return f"| `{key}` | {shown} | {meaning.replace('|', '/')} |"


def _words(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(map(str, get_args(annotation)))
    return [word for part in get_args(annotation) for word in _words(part)]
