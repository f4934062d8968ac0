"""A record from an earlier Enginery lacks the settings that were added since. Mostly no user chose those."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

_SLICE_NAMES = ("model", "target", "builder", "options")
"""Under these, a stage's slice holds keys of a model or of a target."""
_DERIVED = ("hold_out",)
"""An Enginery may derive these otherwise, from keys that are compared anyway."""


def without_added(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """`now` without the keys that `then` could not have had, but for those that the config sets."""
    return _kept(then, now, ()) | {key: then[key] for key in _DERIVED if key in then}


def _kept(then: Mapping[str, Any], now: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    kept = {}
    for key, value in now.items():
        if isinstance(value, dict) and isinstance(then.get(key), dict):
            kept[key] = _kept(then[key], value, (*path, key))
        elif key in then or _is_chosen((*path, key), value):
            kept[key] = value
    return kept


def _is_chosen(path: Sequence[str], value: Any) -> bool:
    """Whether a config has such a key, and this is not its default."""
    from pipelines.config.schema import ModelSettings, TargetSettings

    keys = path[1:] if path[0] in _SLICE_NAMES and path[1:] else path
    return any(_differs(settings, keys, value) for settings in (ModelSettings, TargetSettings))


def _differs(settings: Any, keys: Sequence[str], value: Any) -> bool:
    from pydantic_core import to_jsonable_python

    if (field := settings.model_fields.get(keys[0])) is None:
        return False
    default, inner, rest = (
        field.get_default(call_default_factory=True),
        _settings_in(field.annotation),
        keys[1:],
    )
    if isinstance(default, dict) and rest:  # its names are the user's own
        return len(rest) == 1 or any(_differs(each, rest[1:], value) for each in inner) or not inner
    if rest:
        return any(_differs(each, rest, value) for each in inner)
    if hasattr(default, "model_fields_set") and not isinstance(value, dict):  # only a namesake of the key
        return False
    return bool(value != to_jsonable_python(default))


def _settings_in(annotation: Any) -> list[Any]:
    def walk(each: Any) -> Iterator[Any]:
        if isinstance(each, type) and hasattr(each, "model_fields"):
            yield each
        for argument in get_args(each):
            yield from walk(argument)

    return list(walk(annotation))
