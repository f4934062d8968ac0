"""What a stage reports beside its files."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from converters.errors import EngineryError
from converters.records import Record


class Check(Record):
    """One comparison. A check that could not run says why in `detail`; it never counts as passed."""

    name: str
    status: Literal["passed", "failed", "not_run"]
    detail: str = ""
    figures: dict[str, float] = Field(default_factory=dict)

    @classmethod
    def not_run(cls, name: str, reason: str) -> "Check":
        return cls(name=name, status="not_run", detail=reason)


class Repair(Record):
    """One rewrite of the graph: the pass, what it changed, and where."""

    name: str
    detail: str
    nodes: tuple[str, ...] = ()


class Findings(BaseModel):
    """Filled in as a stage runs.

    `repairs`, `warnings` and `facts` go into the manifest, so they hold no path, date or timing.
    `checks` and `measurements` go into measurements.json. `facts` and `measurements` hold JSON values.
    """

    checks: list[Check] = Field(default_factory=list)
    repairs: list[Repair] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    facts: dict[str, Any] = Field(default_factory=dict)
    measurements: dict[str, Any] = Field(default_factory=dict)

    def require(self, check: Check, fix: str) -> None:
        """Records a check, and fails the stage if the check failed."""
        self.checks.append(check)
        if check.status == "failed":
            raise EngineryError(f"The check '{check.name}' failed: {check.detail}", fix, findings=self)

    def as_json(self) -> Any:
        return self.model_dump(mode="json")

    def extend(self, other: "Findings") -> None:
        self.checks += other.checks
        self.repairs += other.repairs
        self.warnings += other.warnings
        self.facts |= other.facts
        self.measurements |= other.measurements
