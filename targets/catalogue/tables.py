"""This module reads the packaged tables, and lays a config's own rows over them."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from converters.errors import EngineryError, suggest
from targets.settings.catalogue import Board, CatalogueAdditions, Release, TensorrtVersion


@dataclass(frozen=True)
class Catalogue:
    boards: Mapping[str, Board]
    releases: Mapping[str, Release]
    tensorrt: Mapping[str, TensorrtVersion]


@cache
def read_table(name: str) -> Mapping[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))


def load_catalogue(additions: CatalogueAdditions | None = None) -> Catalogue:
    packaged = _packaged()
    if additions is None:
        return packaged
    return Catalogue(
        _with_boards(packaged.boards, additions.boards),
        {**packaged.releases, **additions.releases},
        {**packaged.tensorrt, **additions.tensorrt},
    )


@cache
def _packaged() -> Catalogue:
    return Catalogue(
        _with_boards({}, {name: Board(**row) for name, row in read_table("boards").items()}),
        {name: Release(**row) for name, row in read_table("releases").items()},
        {name: TensorrtVersion(**row) for name, row in read_table("tensorrt").items()},
    )


def _with_boards(known: Mapping[str, Board], added: Mapping[str, Board]) -> dict[str, Board]:
    """Fills in each added board from the earlier one that it is `like`."""
    boards = dict(known)
    for name, row in added.items():
        if row.like is None:
            boards[name] = row
        elif row.like in boards:
            stated = {field: getattr(row, field) for field in row.model_fields_set}
            boards[name] = boards[row.like].model_copy(update={"aliases": ()} | stated)
        else:
            raise EngineryError(
                f"catalogue.boards.{name} is like '{row.like}', but no board before it has that name.",
                suggest(row.like, boards),
            )
    return boards
