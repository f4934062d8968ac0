"""This module turns a layer's `*_param` block into the keyword arguments that its converter declares.

The converter's signature is the schema, so a field that no converter reads cannot pass unnoticed.
"""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Collection
from enum import Enum
from typing import Any

from converters.caffe.prototxt import Field, Message

Ints = tuple[int, ...]
Floats = tuple[float, ...]

_NO_EFFECT = {"engine", "filler", "weight_filler", "bias_filler", "scale_filler"}
_TRUTH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlobShape:
    dim: Ints = ()


class Problem(typing.NamedTuple):
    line: int
    text: str


@dataclasses.dataclass
class ParameterReader:
    """This reads on past a fault, so that the user hears of all of them at once."""

    ignored: Collection[str] = ()
    problems: list[Problem] = dataclasses.field(default_factory=list)

    def arguments(self, taker: Callable[..., Any], block: Message, line: int, where: str) -> dict[str, Any]:
        declared = _keywords(taker)
        arguments: dict[str, Any] = {}
        for field in block.fields:
            if field.name in declared:
                kind, repeated = _kind(declared[field.name].annotation)
                value = self._value(kind, field, where)
                if not repeated and arguments.get(field.name, value) != value:
                    self.problems.append(Problem(field.line, f"'{field.name}' has two values in {where}"))
                arguments[field.name] = (*arguments.get(field.name, ()), value) if repeated else value
            elif field.name not in _NO_EFFECT and field.name not in self.ignored:
                self.problems.append(Problem(field.line, f"unknown field '{field.name}' in {where}"))
        for name, parameter in declared.items():
            if name not in arguments and parameter.default is parameter.empty:
                self.problems.append(Problem(line, f"'{name}' is missing from {where}"))
                arguments[name] = None
        return arguments

    def _value(self, kind: Any, field: Field, where: str) -> Any:
        if kind is Message:
            return field.message
        if dataclasses.is_dataclass(kind) and isinstance(kind, type):
            return kind(**self.arguments(kind, field.message, field.line, where))
        try:
            return scalar(kind, field.value)
        except (ValueError, KeyError, TypeError):
            wanted = " or ".join(kind.__members__) if issubclass(kind, Enum) else f"of type {kind.__name__}"
            shown = "a block" if isinstance(field.value, Message) else field.value
            self.problems.append(Problem(field.line, f"'{field.name}' in {where} is {shown}, not {wanted}"))
            return None


def scalar(kind: Any, text: Any) -> Any:
    if not isinstance(text, str):
        raise TypeError(text)
    if kind is bool:
        return _TRUTH[text.lower()]
    if kind is float:
        return float(text if "inf" in text.lower() else text.rstrip("fF"))
    if kind is int:
        return int(text, 16 if "x" in text.lower() else 10)
    if issubclass(kind, Enum):
        return kind(int(text)) if text.isdigit() else kind[text]
    return text


@functools.cache
def _keywords(taker: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(taker, eval_str=True).parameters
    return {name: each for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}


def _kind(annotation: Any) -> tuple[Any, bool]:
    """The type of one value, and whether the field repeats."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is tuple:
        return typing.get_args(annotation)[0], True
    return annotation, False
