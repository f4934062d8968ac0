"""A list of samples is plain lines, or a table as a spreadsheet, pandas or R writes it."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from converters.data.entry import FORMS, SAMPLES, UNREAD_IMAGES, Entry, check_count, is_sample
from converters.data.labels import Row, choose_header, class_numbers
from converters.errors import EngineryError
from converters.text import decode_text

MAX_BYTES = 256 << 20
MAX_TITLE_LINES = 20

_DELIMITERS = "\t,;| "
_MOST_PARTS_OF_A_NAME = 32
_NAMES_A_FILE = re.compile(rf"({'|'.join(map(re.escape, SAMPLES + UNREAD_IMAGES))})\b", re.IGNORECASE)


def read_list(listing: Path) -> list[Entry]:
    table = _Table(listing)
    rows = list(table.rows())
    labels = class_numbers(rows, table.header, listing)
    return [Entry(row.path, row.name, label) for row, label in zip(rows, labels, strict=True)]


def _lines(listing: Path) -> list[str]:
    if listing.stat().st_size > MAX_BYTES:
        raise EngineryError(
            f"The data '{listing}' is larger than {MAX_BYTES >> 20} MiB, the limit for a list.", FORMS
        )
    fix = f"{FORMS} Save a list as UTF-8 text or CSV."
    try:
        text = decode_text(listing.read_bytes(), f"The data '{listing}'")
    except EngineryError as error:
        raise EngineryError(error.cause, fix) from error
    if "\0" in text:
        raise EngineryError(f"The data '{listing}' is not a text file, an image or an array.", fix)
    for ending in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(ending, "\n")
    lines = text.replace("\ufeff", "").split("\n")  # files that were joined each bring a byte-order mark
    check_count(sum(map(bool, lines)) - 1, listing)  # before any file is looked for; one may be a header
    return lines


class _Table:
    """A table finds the rows of a list that name a file, and the header above them."""

    def __init__(self, listing: Path) -> None:
        self._listing, self._folder, self._lines = listing, str(listing.parent), _lines(listing)
        self._delimiters = _DELIMITERS
        if stated := re.match(r'"?sep=(.)', self._lines[0], re.IGNORECASE):  # Excel's
            self._delimiters, self._lines[0] = stated[1] + _DELIMITERS, ""
        self.header: list[str] = []

    def rows(self) -> Iterator[Row]:
        titles: list[int] = []
        above: list[str] = []
        first: Row | None = None
        comment, end = "", 0
        for index, line in enumerate(self._lines):
            if index < end or not line.strip().strip(f"{_DELIMITERS}\"'") or (first and line in above):
                continue
            if found := self._row(index):
                row, end = found
                if not first:
                    # numpy.savetxt writes its header as a comment.
                    first, above = row, [self._lines[at] for at in titles] or [comment]
                    self.header = choose_header([_cells(text.lstrip("# "), row.delimiter) for text in above])
                self._check(row, first)
                yield row
            elif line.lstrip().startswith(("#", '"#')):
                comment = line
            elif first or _NAMES_A_FILE.search(line):
                raise self._no_file(index)
            elif len(titles) == MAX_TITLE_LINES:
                raise self._no_file(titles[0])
            else:
                titles.append(index)
        if titles and not first:
            raise self._no_file(titles[min(1, len(titles) - 1)])

    def _row(self, index: int) -> tuple[Row, int] | None:
        """The row that starts on this line, and the line after it. Its delimiter is the one that sets a
        file's name apart.
        """
        line = self._lines[index]
        if not _NAMES_A_FILE.search(line) and line.count('"') % 2 == 0:
            return None
        delimiters = [delimiter for delimiter in self._delimiters if delimiter in line] or ","
        commented = line.lstrip().startswith("#")
        for delimiter, skip_spaces in product(delimiters, (True, False)):
            following = (f"{self._lines[at]}\n" for at in range(index, len(self._lines)))
            reader = csv.reader(following, delimiter=delimiter, skipinitialspace=skip_spaces)
            try:
                cells = next(reader)
            except csv.Error as error:
                raise self._error(index, f"{error}.", "Close the quote that starts on this line.") from error
            for start, stop in _spans(cells):
                name = delimiter.join(cells[start:stop]).strip().strip("'")
                if not (commented and start) and (path := self._file(name)):
                    shown = path.name if Path(name).is_absolute() else name
                    after = [cell for cell in cells[stop:] if cell.strip() or delimiter != " "]
                    kept = [cell.strip() for cell in (*cells[:start], name, *after)]
                    return Row(index + 1, path, shown, kept, start, delimiter), index + reader.line_num
        return None

    def _file(self, name: str) -> Path | None:
        """macOS writes an accent in a name as a character of its own, and other systems do not."""
        slashed = name.replace("\\", "/")
        for spelling in (name, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))):
            # os.path.isfile answers False where Path.is_file raises, as for a name that is too long.
            if os.path.isfile(path := os.path.join(self._folder, spelling)):  # noqa: PTH113, PTH118
                return Path(path)
        return None

    def _check(self, row: Row, first: Row) -> None:
        if row.column != first.column:
            raise self._error(
                row.line - 1,
                f"the first file that exists is in column {row.column + 1}, "
                f"but on line {first.line} it is in column {first.column + 1}.",
                "Restore the file that is missing on one of the two lines, or quote the cells that hold "
                f"{row.delimiter!r}.",
            )
        if any(_NAMES_A_FILE.search(cell.partition("\n")[2]) for cell in row.cells):
            raise self._error(row.line - 1, "a quote runs on into the next sample.", "Close or remove it.")

    def _no_file(self, index: int) -> EngineryError:
        line = self._lines[index].strip()
        fix = "Each line has a path, relative to the list, and may have a class number."
        if re.search(r"(?<!\w)([A-Za-z]:[\\/]|\\\\\w)", line):
            fix = "That is a path on a Windows drive or share. Write paths relative to the list."
        return self._error(index, f"'{line[:200]}' is not an image or array file that exists.", fix)

    def _error(self, index: int, cause: str, fix: str) -> EngineryError:
        return EngineryError(f"{self._listing}, line {index + 1}: {cause}", fix)


def _spans(cells: list[str]) -> Iterator[tuple[int, int]]:
    """The runs of cells that may be a file's name, since one that has no quotes may hold the delimiter."""
    for stop, cell in enumerate(cells, start=1):
        if is_sample(cell.strip().rstrip("'")):
            yield from ((start, stop) for start in range(max(stop - _MOST_PARTS_OF_A_NAME, 0), stop))


def _cells(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]
