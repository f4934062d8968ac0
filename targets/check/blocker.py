"""A blocker is something that the check finds, with its cause and its fix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from converters.errors import EngineryError, first_few
from converters.findings import Findings

MOST_NAMED = 3
Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Blocker:
    node: str
    """The node, input or output at fault. Empty where the fault is the target's or the whole graph's."""
    cause: str
    fix: str
    severity: Severity = "error"
    """An error stops the build, or makes the engine wrong. With a warning, the engine builds."""
    rule: str = ""
    """The kind of fault, such as `operator` or `volume`."""
    others: tuple[str, ...] = ()
    """Further nodes with the same cause."""

    @property
    def headline(self) -> str:
        names = [f"'{name}'" for name in (self.node, *self.others) if name]
        return f"{first_few(names, MOST_NAMED)}: {self.cause}" if names else self.cause

    def __str__(self) -> str:
        return f"{self.headline}\n  Fix: {self.fix}"


def errors_among(blockers: Sequence[Blocker]) -> list[Blocker]:
    return [blocker for blocker in blockers if blocker.severity == "error"]


def refuse_errors(blockers: Sequence[Blocker], findings: Findings | None = None) -> None:
    """Fails with every error at once."""
    errors = errors_among(blockers)
    if len(errors) == 1:
        raise EngineryError(errors[0].headline, errors[0].fix, findings)
    if errors:
        listed = "\n".join(f"- {error}" for error in errors)
        raise EngineryError(f"{len(errors)} things stop this build:\n{listed}", findings=findings)
