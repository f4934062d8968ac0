"""This module has the errors that the user sees, and the one by which a rule declines.

Exporters import this file in other people's environments, so it keeps to Python 3.6 and the standard library.
"""

import difflib
from typing import Any, Iterable


class EngineryError(Exception):
    """This is a failure whose cause and fix are known. It is shown without a traceback."""

    def __init__(self, cause: str, fix: str = "", findings: Any = None) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix
        self.findings = findings  # what the stage had found before it failed

    def __str__(self) -> str:
        return f"{self.cause}\nFix: {self.fix}" if self.fix else self.cause


class TransientError(EngineryError):
    """This is a fault that may pass by itself, such as a dropped link. Only these are retried."""


class Unsupported(Exception):
    """A rewrite, rule or converter cannot handle what it was given. The text says why.

    It is not for the user's eyes as it stands: the caller tries another way, or makes it part of a warning or
    an `EngineryError`. `node` is the one at fault, where the text does not name it.
    """

    def __init__(self, reason: str, node: Any = None) -> None:
        super().__init__(reason)
        self.node = node


def suggest(name: str, valid: Iterable[str], most: int = 20) -> str:
    """Says which of the valid names is nearest to a wrong one, and lists them."""
    names = list(valid)
    by_lower = {known.lower(): known for known in names}
    nearest = [by_lower[match] for match in difflib.get_close_matches(name.lower(), by_lower, most, 0)]
    close = difflib.get_close_matches(name.lower(), by_lower, 1)
    hint = f"Did you mean '{by_lower[close[0]]}'? " if close else ""
    if len(names) > most:
        return f"{hint}The nearest of {len(names)} valid names: {', '.join(nearest)}."
    return f"{hint}Valid names: {', '.join(names) or 'none'}."


def first_few(items: Iterable[str], most: int, separator: str = ", ") -> str:
    """Lists the first of the items in a message, and counts the rest."""
    listed = list(items)
    more = f"{separator.lstrip(',')}and {len(listed) - most} more" if len(listed) > most else ""
    return separator.join(listed[:most]) + more
