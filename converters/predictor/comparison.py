"""One comparison takes the outputs of any two runners, and a criterion says how close they must be."""

from typing import Any, Callable, Dict, Iterable, List, NamedTuple

from .runner import Pairs


class Verdict(NamedTuple):
    status: Any
    """`passed`, `failed` or `not_run`."""
    detail: str
    figures: Dict[str, float]

    @classmethod
    def of(cls, holds: bool, problem: str, figures: Dict[str, float]) -> "Verdict":
        return cls("passed", "", figures) if holds else cls("failed", problem, figures)


class Malformed(Exception):
    """An output is so wrong that no figure would mean anything."""


def compare_outputs(pairs: Pairs, criterion: Callable[[Pairs], Iterable[Verdict]]) -> Verdict:
    """The worst of the criterion's verdicts, with the worst value of each figure.

    The criterion gives a verdict for each output or group of outputs, or raises `Malformed`.
    """
    try:
        _require_shapes(pairs)
        verdicts = list(criterion(pairs))
    except Malformed as error:
        return Verdict("failed", str(error), {})
    figures: Dict[str, float] = {}
    for verdict in verdicts:
        for key, value in verdict.figures.items():
            figures[key] = (max if key.endswith("_error") else min)(value, figures.get(key, value))
    for status in ("failed", "not_run"):
        for verdict in verdicts:
            if verdict.status == status:
                return Verdict(status, verdict.detail, figures)
    if not figures:
        return Verdict("not_run", "the outputs held no finite value to compare", {})
    return Verdict("passed", "", figures)


def by_shape(pairs: Pairs) -> List[Pairs]:
    """A fault at one batch size must not be averaged away by the runs at another."""
    groups: Dict[tuple, list] = {}
    for pair in pairs:
        groups.setdefault(tuple(array.shape for array in pair[0].values()), []).append(pair)
    return list(groups.values())


def _require_shapes(pairs: Pairs) -> None:
    for expected, actual in pairs:
        for name, wanted in expected.items():
            if name not in actual:
                raise Malformed(f"output '{name}' is missing")
            if actual[name].shape != wanted.shape:
                raise Malformed(f"output '{name}' has shape {actual[name].shape}, not {wanted.shape}")
