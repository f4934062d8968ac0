"""This module reads `.npy` and `.npz` files of model input, one sample at a time."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

import numpy as np

from converters.data.axes import is_batched
from converters.data.entry import Entry, class_number
from converters.errors import EngineryError, suggest
from converters.graph.interface import Input, Interface
from converters.predictor.runner import Arrays

_LABEL_KEYS = ("labels", "label", "y")
_MOST_LABEL_VALUES = 1 << 28
_RESAVE = "Save plain numeric arrays with numpy.save or numpy.savez."


@dataclass(frozen=True)
class _Rows:
    """This is an array on disk, as its header describes it. Its first axis counts samples."""

    path: Path
    member: str
    """Its name in an archive. Empty for an `.npy` file."""
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    order: Literal["C", "F"]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: int | slice) -> np.ndarray:
        # A mapping that stayed open would keep every sample resident.
        return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)[index])


class ArrayFile:
    """An array file holds a single sample or a stack of them, for each of the model's inputs.

    It is judged by its headers alone. `load` must come before `read` and `label`.
    """

    def __init__(self, entry: Entry, interface: Interface) -> None:
        self._entry, self._interface = entry, interface
        with self._explained():
            members = _headers(entry.path)
            self._rows = {spec.name: self._stack(spec, rows) for spec, rows in self._assigned(members)}
        counts = {name: rows.shape[0] for name, rows in self._rows.items()}
        self.count = max(counts.values())
        if min(counts.values()) != self.count:
            raise EngineryError(
                f"The arrays in '{entry.name}' hold different numbers of samples: {counts}.",
                "Give every input the same number.",
            )
        labels = (members[key] for key in _LABEL_KEYS if key in members and key not in self._rows)
        self._label_rows = next(filter(None, map(self._as_labels, labels)), None)
        self._labels: np.ndarray | None = None

    def load(self, scratch: Path) -> None:
        """Unpacks the arrays that are needed, since an archive cannot be read in parts."""
        with self._explained():
            self._rows = {name: _unpacked(rows, scratch) for name, rows in self._rows.items()}
            if self._label_rows and self.count:
                self._labels = _classes(_unpacked(self._label_rows, scratch)[:])

    def label(self, index: int) -> int | None:
        return self._entry.label if self._labels is None else class_number(float(self._labels[index]))

    def name(self, index: int) -> str:
        return self._entry.name if self.count == 1 else f"{self._entry.name}[{index}]"

    def read(self, index: int) -> Arrays:
        return {spec.name: self._typed(spec, index) for spec in self._interface.inputs}

    def _typed(self, spec: Input, index: int) -> np.ndarray:
        stored = self._rows[spec.name][index]
        with np.errstate(all="ignore"):
            values = np.array(stored, dtype=spec.dtype, order="C")
        if not (np.isfinite(stored).all() and np.isfinite(values).all()):
            problem = "NaN" if np.isnan(stored).any() else f"infinity or values too large for {spec.dtype}"
        elif values.dtype.kind != "f" and not np.array_equal(values, stored):
            problem = f"values that {spec.dtype} cannot hold"
        else:
            return values
        raise EngineryError(
            f"The input tensor '{spec.name}' holds {problem} in the sample '{self.name(index)}'.",
            "Correct that sample, or remove it from the data.",
        )

    def _assigned(self, members: dict[str, _Rows]) -> list[tuple[Input, _Rows]]:
        inputs = self._interface.inputs
        others = [rows for key, rows in members.items() if key not in _LABEL_KEYS]
        if len(inputs) == len(others) == 1:
            return [(inputs[0], others[0])]
        for spec in inputs:
            if spec.name not in members:
                raise EngineryError(
                    f"'{self._entry.name}' has no array for the input '{spec.name}'. "
                    + suggest(spec.name, filter(None, members)),
                    "Save one array for each input, under the input's name, with numpy.savez.",
                )
        return [(spec, members[spec.name]) for spec in inputs]

    def _stack(self, spec: Input, array: _Rows) -> _Rows:
        if array.dtype.kind not in "biuf":
            raise ValueError(f"its elements are {array.dtype}, not numbers")
        wanted = spec.shape[1:] if is_batched(spec, self._interface) else spec.shape
        shape = array.shape
        if len(shape) == len(wanted):
            shape = (1, *shape)
        elif len(shape) == len(wanted) + 2 and shape[1] == 1:  # a stack of batches of one
            shape = (shape[0], *shape[2:])
        if len(shape) != len(wanted) + 1 or not all(map(self._fits, shape[1:], wanted)):
            raise EngineryError(
                f"'{self._entry.name}' has the shape {list(array.shape)}, "
                f"but one sample of the input '{spec.name}' is {list(wanted)}.",
                "Arrays are model input as it is: preprocessed, in the model's layout, stacked on axis 0.",
            )
        return replace(array, shape=shape)

    def _as_labels(self, array: _Rows) -> _Rows | None:
        """As a row for each sample. Names and masks are no class numbers."""
        size = math.prod(array.shape)
        if array.dtype.kind not in "biuf" or sum(dim > 1 for dim in array.shape) > 2:
            return None
        if size == self.count:
            return replace(array, shape=(size, 1))
        if self.count == 1 and size == max(array.shape):
            array = replace(array, shape=(1, size))
        if self.count > 1 and array.shape[:1] != (self.count,):
            raise EngineryError(
                f"'{self._entry.name}' holds {self.count} samples, "
                f"but its '{array.member.removesuffix('.npy')}' has the shape {list(array.shape)}.",
                "Give one label for each sample.",
            )
        fits = len(array.shape) == 2 and array.shape[0] == self.count and 0 < size <= _MOST_LABEL_VALUES
        return array if fits else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            cause = f"The array file '{self._entry.name}' cannot be read: {error}"
            raise EngineryError(cause, _RESAVE) from error

    def _fits(self, size: int, wanted: int | str) -> bool:
        if isinstance(wanted, int):
            return size == wanted
        return self._interface.axes[wanted].min <= size <= self._interface.axes[wanted].max


def _classes(rows: np.ndarray) -> np.ndarray | None:
    """From a column of whole numbers, or from one-hot rows."""
    if rows.shape[1] == 1:
        return None if (np.nan_to_num(rows.astype(float)) % 1).any() else rows[:, 0]
    one_hot = ((rows != 0).sum(axis=1) == 1).all() and (rows.max(axis=1) == 1).all()
    return rows.argmax(axis=1) if one_hot else None


def _headers(path: Path) -> dict[str, _Rows]:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return {"": _header(path, "", file)}
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if member.endswith(".npy") and not member.startswith("__MACOSX/"):
                with archive.open(member) as packed:
                    arrays[member.removesuffix(".npy")] = _header(path, member, packed)
    return arrays


def _header(path: Path, member: str, file: IO[bytes]) -> _Rows:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if min(shape, default=0) < 0:
        raise ValueError(f"its header gives the shape {list(shape)}")
    return _Rows(path, member, dtype, shape, file.tell(), "F" if fortran else "C")


def _unpacked(rows: _Rows, scratch: Path) -> _Rows:
    if not rows.member:
        _check_whole(rows, rows.path.stat().st_size)
        return rows
    with zipfile.ZipFile(rows.path) as archive:
        _check_whole(rows, size := archive.getinfo(rows.member).file_size)
        if size > shutil.disk_usage(scratch).free:
            raise EngineryError(
                f"Unpacked, '{rows.path.name}' would not fit in the temporary folder '{scratch.parent}'.",
                "Give fewer samples, save them as .npy, or set TMPDIR to a folder on a larger disk.",
            )
        with (
            archive.open(rows.member) as packed,
            tempfile.NamedTemporaryFile(dir=scratch, delete=False) as unpacked,
        ):
            shutil.copyfileobj(packed, unpacked)
    return replace(rows, path=Path(unpacked.name), member="")


def _check_whole(rows: _Rows, size: int) -> None:
    if size < rows.end:
        raise ValueError(f"it is cut short, at {size:,} of the {rows.end:,} bytes that its header gives")
