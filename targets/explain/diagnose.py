"""This module matches a log against the table of known errors."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from targets.kit.script import causes

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ERROR = re.compile(r"\[E\]|error|assert|fail|abort", re.IGNORECASE)
_RTX = re.compile(r"TensorRT[-_]RTX", re.IGNORECASE)
_SHARED_SIGNS = {"driver": [causes.NO_DRIVER], "out-of-memory": [causes.DEVICE_FULL]}
_SYMPTOMS = ("no-implementation", "compiler")
_LONGEST_LINE = 2000
_LONGEST_QUOTE = 240


@dataclass(frozen=True)
class Diagnosis:
    name: str
    cause: str
    fix: str
    line: str
    """The line of the log that shows it."""
    number: int


@dataclass(frozen=True)
class _KnownError:
    """A known error is a row of errors.toml, which describes the fields."""

    name: str
    signs: Sequence[str]
    cause: str
    fix: str
    details: Sequence[str] = ()
    explains: Sequence[str] = ()
    fallback: bool = False
    hints: Sequence[str] = ()


@cache
def _known() -> list[_KnownError]:
    table = tomllib.loads(Path(__file__).with_name("errors.toml").read_text(encoding="utf-8"))
    for name, signs in _SHARED_SIGNS.items():
        table[name]["signs"][:0] = signs
    return [_KnownError(name, **row) for name, row in table.items()]


def _lines(log: str) -> list[str]:
    """A verbose log has many megabytes of routine lines. They are blanked, which keeps the numbering."""
    text = _COLOUR.sub("", log).replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ")
    # Beside newlines, a lone carriage return redraws a progress bar, and editors count no line for it.
    lines = text.split("\n" if "\n" in text else "\r")
    return causes.relevant(["" if _is_routine(line) else line[:_LONGEST_LINE] for line in lines])


def _is_routine(line: str) -> bool:
    return "[V]" in line and not ("Skipping" in line or "xceed" in line or causes.REQUEST.search(line))


def error_lines(log: str) -> list[str]:
    return [line.strip()[:_LONGEST_QUOTE] for line in _lines(log) if _ERROR.search(line)]


def explain(log: str) -> list[Diagnosis]:
    """Each known fault once, the likeliest root cause first. Empty if the log holds none."""
    lines = _lines(log)
    text = "\n".join(lines)
    shortfall = causes.shortfall(text, rtx=bool(_RTX.search(log)))
    signs = {known.name: _first(known.signs, text) for known in _known()}
    signs["workspace"] = shortfall.sign if shortfall else None
    if shortfall and not causes.is_device_full(text):
        signs["out-of-memory"] = None
    found = [(known, match) for known in _known() if (match := signs[known.name])]
    if not causes.was_built(text) and all(known.name in _SYMPTOMS for known, _ in found):
        hinted = [(known, match) for known in _known() if (match := _first(known.hints, text))]
        found = hinted + found
    explained = {name for known, _ in found for name in known.explains}
    diagnoses: list[Diagnosis] = []
    for known, match in found:
        if known.name in explained or (known.fallback and diagnoses):
            continue
        facts = _facts(known, match, text)
        if shortfall and shortfall.request:
            facts["mib"] = str(-(-shortfall.request // causes.MIB))
        index = text.count("\n", 0, match.start())
        quote = lines[index].strip()[:_LONGEST_QUOTE]
        cause, fix = _filled(known.cause, facts), _filled(known.fix, facts)
        diagnoses.append(Diagnosis(known.name, cause, fix, quote, index + 1))
    return diagnoses


def _facts(known: _KnownError, match: re.Match[str], text: str) -> dict[str, str]:
    """Of a detail that the log has several times, the last counts, since a build ends at its fault."""
    details = (each for pattern in known.details for each in re.finditer(pattern, text, re.IGNORECASE))
    facts: dict[str, str] = {}
    for each in (*details, match):
        facts |= {name: value for name, value in each.groupdict().items() if value}
    return facts


def _first(patterns: Sequence[str], text: str) -> re.Match[str] | None:
    return next(filter(None, (re.search(pattern, text, re.IGNORECASE) for pattern in patterns)), None)


def _filled(template: str, facts: dict[str, str]) -> str:
    """A part between « and » is left out unless the log gave all that it names."""

    def optional(part: re.Match[str]) -> str:
        return part[1] if set(re.findall(r"\{(\w+)\}", part[1])) <= set(facts) else ""

    return re.sub(r"\{(\w+)\}", lambda name: facts[name[1]], re.sub("«(.*?)»", optional, template))
