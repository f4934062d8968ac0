"""This module finds the column of a list that holds class numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from converters.data.entry import class_number
from converters.errors import EngineryError

_NUMBER = re.compile(r"[-+]?\d+(\.\d*|,00?)?([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_BLANKS = frozenset({"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})
# Both are matched against a column's name in lower case, without separators.
_LABEL = re.compile(
    r"(true|gt|image|img|int|numeric|encoded)?"
    r"(labels?|class(es|label)?|cls|targets?|category|gt|(ground)?truth|ytrue)"
    r"(id|idx|index|num|number|no|nr|int|code|encoded|name)?"
)
_NOT_A_LABEL = re.compile(
    r"(unnamed\d*|(image|img|file|sample|row)?(id|idx|index|no|nr|num|number|width|height|size)|[whn])"
    r"|.*(fold|split|weight|score|conf|prob|pred|time|date|frame).*|(is)?(train|val|valid|test)|is[a-z]+"
)
_NAME_IT = "Give the list a header line that calls the column of class numbers `label`."


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    path: Path
    name: str
    cells: list[str]
    column: int
    """The cell that holds the path."""
    delimiter: str

    def cell(self, column: int) -> str:
        """Empty where the row has no value."""
        text = self.cells[column].strip("'") if column < len(self.cells) else ""
        return "" if text.lower() in _BLANKS else text


def choose_header(lines: list[list[str]]) -> list[str]:
    """Among the lines above the samples, which may also be titles or units."""
    return max(
        reversed(lines),
        key=lambda cells: (
            sum(map(bool, cells)) > 1 and any(_LABEL.fullmatch(_plain(cell)) for cell in cells),
            sum(map(bool, cells)),
        ),
    )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def class_numbers(rows: Sequence[Row], header: list[str], listing: Path) -> list[int | None]:
    """One for each row. Every row's comes from the same column."""
    if not rows:
        return []
    names = _column_names(rows, header)
    filled = {at for row in rows for at, cell in enumerate(row.cells) if cell} - {rows[0].column}
    columns = {at: [row.cell(at) for row in rows] for at in sorted(filled)}
    named = [at for at, name in names.items() if _LABEL.fullmatch(name)]
    if "x" not in names.values():
        named = named or [at for at, name in names.items() if name == "y"]
    if named:
        cells = _named_column(rows, names, {at: columns[at] for at in named if at in columns}, listing)
    else:
        unknown = {at: v for at, v in columns.items() if not _NOT_A_LABEL.fullmatch(names.get(at) or "?")}
        cells = _unnamed_column(rows, unknown, listing)
    for row, cell in zip(rows, cells, strict=False):
        if cell and not _NUMBER.fullmatch(cell):
            raise EngineryError(
                f"{listing}, line {row.line}: '{cell[:80]}' is text in a column of class numbers.",
                "Write a number, or nothing for a sample that has no label. If the column holds names, "
                "call it `class_name` in a header line.",
            )
    values = [float(cell.replace(",", ".") or -1) for cell in cells]
    fractions = [index for index, value in enumerate(values) if not value.is_integer()]
    if fractions and any(map(str.isdigit, cells)) and all(_GROUPED.fullmatch(cells[at]) for at in fractions):
        raise EngineryError(
            f"{listing}, line {rows[fractions[0]].line}: '{cells[fractions[0]]}' may be a fraction, "
            "or a class number with a thousands separator.",
            "Write class numbers as digits alone.",
        )
    if not cells or fractions:  # measurements, not classes
        return [None] * len(rows)
    return list(map(class_number, values))


def _column_names(rows: Sequence[Row], header: list[str]) -> dict[int, str]:
    """Of the columns other than the path's."""
    names = list(map(_plain, header))
    first = rows[0]
    if first.delimiter == " " and len(names) > max(len(row.cells) for row in rows):
        return {}  # a sentence
    if first.column and names and all(len(row.cells) == len(names) + 1 and row.cells[-1] for row in rows):
        names.insert(0, "")  # R's write.table gives the row names no heading
    if first.column and len(names) > 1 and not names[0]:
        names[0] = "index"  # as pandas and R leave it
    return {at: name for at, name in enumerate(names) if at != first.column}


def _is_numeric(cells: list[str]) -> bool:
    """Most of its values are numbers. A column of names may have a few, such as 747."""
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > sum(map(bool, cells))


def _named_column(
    rows: Sequence[Row], names: dict[int, str], columns: dict[int, list[str]], listing: Path
) -> list[str]:
    numeric = [at for at, cells in columns.items() if _is_numeric(cells) and not names[at].endswith("name")]
    numeric = [at for at in numeric if names[at] == "label"] or numeric
    if not numeric:
        return []
    at, *others = numeric
    if rival := next((other for other in others if columns[other] != columns[at]), None):
        raise EngineryError(
            f"{listing}: columns {at + 1} and {rival + 1} are both named like a class, and they differ.",
            "Call the one that holds the model's class numbers `label`, and the other something else.",
        )
    for row in rows:
        if at > row.column + 1 and any(row.cells[len(names) + 1 :]):
            raise EngineryError(
                f"{listing}, line {row.line}: it has more cells than the header.",
                f"Put quotes around each cell that holds {row.delimiter!r}.",
            )
    return columns[at]


def _unnamed_column(rows: Sequence[Row], columns: dict[int, list[str]], listing: Path) -> list[str]:
    """The one column of numbers. Several, such as a box's corners, are no class."""
    path = rows[0].column
    values = [[cells[index] for cells in columns.values() if cells[index]] for index in range(len(rows))]
    if min(columns, default=0) > path and max(map(len, values)) == 1:  # perhaps lined up with tabs
        columns = {path + 1: ["".join(cells) for cells in values]}
    numeric = [at for at, cells in columns.items() if _is_numeric(cells)]
    counts_rows = numeric[:1] == [0] and len(set(columns[0])) == len(rows)
    if counts_rows and len(numeric) > 1:
        del columns[numeric.pop(0)]
    if len(numeric) != 1:
        return []
    at = numeric[0]
    texts = {other: cells for other, cells in columns.items() if other != at}
    if at == 0 and counts_rows:
        doubt = "class numbers or row numbers"
    elif between := [cells for other, cells in texts.items() if path < other < at or at < path]:
        # A name and its number go together one to one. Where spaces split, they may be one name.
        if rows[0].delimiter != " " and any(_one_to_one(cells, columns[at]) for cells in between):
            return columns[at]
        doubt = "class numbers, or something else such as a fold or the end of a name"
    else:
        return columns[at]
    raise EngineryError(
        f"{listing}, line {rows[0].line}: column {at + 1} ('{columns[at][0][:80]}') may hold {doubt}.",
        f"{_NAME_IT} If it has none, remove that column.",
    )


def _one_to_one(names: list[str], numbers: list[str]) -> bool:
    return len(set(names)) == len(set(numbers)) == len(set(zip(names, numbers, strict=True)))
