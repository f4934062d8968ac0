"""`enginery targets`: lists the boards, releases and TensorRT versions of the catalogue."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipelines.report.terminal import table
from targets.catalogue.lookup import releases_for
from targets.catalogue.tables import Catalogue, load_catalogue
from targets.settings.catalogue import Row

_UNVERIFIED = "*"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, help="list this config's own `catalogue:` rows too")
    parser.add_argument("--sources", action="store_true", help="say where each row's facts come from")


def run(args: argparse.Namespace) -> int:
    additions = None
    if args.config:
        from pipelines.config.load import load_config

        additions = load_config(args.config).catalogue
    catalogue = load_catalogue(additions)
    boards = ("compute_capability", "dla_cores", "precisions", "memory")
    spans = [_span(catalogue, name) for name in catalogue.boards]
    _print_table("board", catalogue.boards, boards, args.sources, releases=spans)
    _print_table("release", catalogue.releases, ("tensorrt", "deepstream", "python"), args.sources)
    _print_table("tensorrt", catalogue.tensorrt, ("opset", "dla"), args.sources)
    print("Patch releases, such as jetpack-4.6.4, and TensorRT versions in between take the row before them.")
    print(f"A TensorRT below 7.0 is too old to build for. {_UNVERIFIED}: not confirmed by NVIDIA.")
    return 0


def _span(catalogue: Catalogue, name: str) -> str:
    board = catalogue.boards[name]
    if not board.shared_memory:
        return "-" if board.builder == "nvdla" else "any `tensorrt`"
    rows = ((each, catalogue.releases[each]) for each in releases_for(catalogue, board))
    names = [each for each, row in rows if row.socs and row.shared_memory] or ["any `tensorrt`"]
    return " to ".join(dict.fromkeys((names[0], board.last_release or names[-1])))


def _cell(row: Row, field: str) -> str:
    value = getattr(row, field)
    if not value:
        return "-"
    if field == "memory":
        value = f"{value / 2**30:g} GiB"
    text = "yes" if value is True else " ".join(value) if isinstance(value, tuple) else str(value)
    return text + _UNVERIFIED * (field in row.unverified)


def _print_table(
    title: str, rows: Mapping[str, Row], fields: Sequence[str], sources: bool, **more: list[str]
) -> None:
    """Plain columns that are never wrapped, so that names can be copied and searched for."""
    cells = {field: [_cell(row, field) for row in rows.values()] for field in fields}
    columns = {title: list(rows)} | cells | more
    if sources:
        columns["source"] = [row.source for row in rows.values()]
    headings = [name.replace("_", " ").upper() for name in columns]
    print(*table([headings, *zip(*columns.values(), strict=True)]), "", sep="\n")
