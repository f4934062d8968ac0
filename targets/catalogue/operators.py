"""This module says which operators a TensorRT release has, and what it asks of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from targets.catalogue.tables import read_table
from targets.platform import Platform

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Versions:
    """This is a span of TensorRT versions. RTX counts as the newest, unless `rtx` says otherwise."""

    since: str = "7.0"
    before: str | None = None
    rtx: bool | None = None

    def include(self, platform: Platform) -> bool:
        if platform.builder == "rtx" and self.rtx is not None:
            return self.rtx
        return platform.at_least(self.since) and not (self.before and platform.at_least(self.before))


@dataclass(frozen=True)
class Restriction(Versions):
    """A restriction is one demand on some operators. A name that starts with `@` is a group of them."""

    operators: Sequence[str] = ()
    constant: Sequence[int] = ()
    """Inputs that must be constants."""
    absent: Sequence[int] = ()
    """Inputs that must be left out."""
    outputs: int | None = None
    """How many outputs may be used."""
    attribute: str | None = None
    allowed: Sequence[Any] = ()
    """The values that the attribute, or each of its items, may have."""
    ignored: bool = False
    """The parser passes over the attribute, so the engine builds and is wrong."""
    input: int = 0
    """The input that `refuses`, `ranks` and `static` speak of."""
    refuses: Sequence[str] = ()
    ranks: Sequence[int] = ()
    static: bool = False
    fix: str = ""

    def refuses_attribute(self, node: "ir.Node") -> bool:
        if self.attribute is None or self.attribute not in node.attributes:
            return False
        value = node.attributes[self.attribute].value
        items = value if isinstance(value, list | tuple) else [value]
        return any(item not in self.allowed for item in items)


@dataclass(frozen=True)
class Operators:
    """These are the operators and restrictions of one platform."""

    native: frozenset[str]
    plugins: frozenset[str]
    restrictions: Mapping[str, Sequence[Restriction]]

    def __contains__(self, op_type: str) -> bool:
        return op_type in self.native or op_type in self.plugins


@cache
def operators_of(platform: Platform) -> Operators:
    table = read_table("operators")
    native = {name for since, names in table["since"].items() if platform.at_least(since) for name in names}
    if platform.builder == "rtx":
        native = (native - set(table["rtx"]["lacks"])) | set(table["rtx"]["adds"])
    plugins = {name for name, row in table["plugins"].items() if Versions(**row, rtx=False).include(platform)}
    return Operators(frozenset(native | set(platform.operators)), frozenset(plugins), _restrictions(platform))


def _restrictions(platform: Platform) -> dict[str, list[Restriction]]:
    table = read_table("restrictions")
    found: dict[str, list[Restriction]] = {}
    for restriction in (Restriction(**row) for row in table["restriction"]):
        if restriction.include(platform):
            for name in restriction.operators:
                for op_type in table["groups"][name[1:]] if name.startswith("@") else [name]:
                    found.setdefault(op_type, []).append(restriction)
    return found


def first_version_with(op_type: str) -> str | None:
    table = read_table("operators")
    if op_type in table["plugins"]:
        return str(table["plugins"][op_type]["since"])
    return next((since for since, names in table["since"].items() if op_type in names), None)


def advice_for(op_type: str) -> str | None:
    rows = read_table("operators")["advice"]
    return next((row["fix"] for row in rows if op_type in row["operators"]), None)


@dataclass(frozen=True)
class Dla:
    """This is what the DLA runs. dla.toml describes the fields."""

    operators: Sequence[str]
    later: Sequence[str]
    orin_only: Sequence[str]
    free: Sequence[str]
    most_batch: int
    most_size: int
    limits: Mapping[str, Mapping[str, Sequence[int]]]
