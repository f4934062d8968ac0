"""Samples come in an order that depends on their content alone, and batches are made of them."""

import hashlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from converters.data.arrays import ArrayFile
from converters.data.axes import fixed_batch, is_batched
from converters.data.entry import Entry, Listing, Part, check_count
from converters.data.images import PictureInput
from converters.data.listing import listing
from converters.errors import EngineryError
from converters.evaluate.figures import FEWEST_HELD_OUT
from converters.graph.interface import Interface
from converters.predictor.preprocessing import Placement
from converters.predictor.runner import Arrays

MOST_HELD_OUT = 128

# Small samples are run together to spread Python's overhead; a large one is fastest alone.
_VALUES_A_BATCH = 1 << 16
_LARGEST_BATCH = 64


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    digest: bytes
    read: Callable[[], Arrays]
    """Gives every input, without the batch axis."""
    label: int | None = None
    entry: Entry | None = None
    """Only a picture has this and `read_placed`."""
    read_placed: Callable[[], tuple[Arrays, Placement]] | None = None


@dataclass(frozen=True)
class Batch:
    samples: Sequence[Sample]
    feeds: Arrays
    """Where the graph's batch is fixed, the last sample is repeated to fill it."""
    rows: int
    placements: Sequence[Placement | None]
    """Where each picture lies in the input."""


@contextmanager
def open_samples(
    data: Path, interface: Interface, part: Part = "train", listed: Listing | None = None
) -> Iterator[list[Sample]]:
    """Sorted by content, so that neither file names nor their order can change a result.

    `listed` is that part's listing, if the caller has it already.
    """
    with tempfile.TemporaryDirectory(prefix="enginery-") as scratch:
        found = (listed or listing(data, part)).entries
        files = [ArrayFile(entry, interface) for entry in found if not entry.is_image]
        check_count(len(found) - len(files) + sum(file.count for file in files), data)
        samples = []
        if pictures := [entry for entry in found if entry.is_image]:
            picture_input = PictureInput.of(interface, pictures)
            samples += [_picture(entry, picture_input) for entry in pictures]
        for file in files:
            file.load(Path(scratch))
            samples += _rows(file)
        if not samples:
            raise EngineryError(f"The arrays in '{data}' are empty.", "Save at least one sample.")
        yield sorted(samples, key=lambda sample: (sample.digest, sample.label or 0))


def split(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The samples to calibrate on, and a fifth to judge by. Copies of a sample stay on one side."""
    distinct = sorted({sample.digest for sample in samples})
    count = min(max(len(distinct) // 5, FEWEST_HELD_OUT), MOST_HELD_OUT)
    held = set(distinct[:count]) if len(distinct) >= 2 * FEWEST_HELD_OUT else set()
    return (
        [sample for sample in samples if sample.digest not in held],
        list({sample.digest: sample for sample in samples if sample.digest in held}.values()),
    )


def groups(samples: Sequence[Sample], interface: Interface) -> list[Sequence[Sample]]:
    """The samples of each batch."""
    size = group_size(interface)
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def group_size(interface: Interface) -> int:
    size = fixed_batch(interface)
    if not all(is_batched(spec, interface) for spec in interface.inputs):
        size = 1  # each sample has its own value for an input that serves a whole batch
    elif size is None:
        if any(isinstance(dim, str) for spec in interface.inputs for dim in spec.shape[1:]):
            size = 1  # samples may differ in shape
        else:
            values = sum(math.prod(interface.shape_at(spec, "opt")[1:]) for spec in interface.inputs)
            size = min(max(_VALUES_A_BATCH // max(values, 1), 1), _LARGEST_BATCH)
        # Cleanup proves that samples keep apart only where a batch above 1 is asked for.
        size = size if interface.batch.max > 1 else 1
    return size


def read_batch(samples: Sequence[Sample], interface: Interface) -> Batch:
    read = [sample.read_placed() if sample.read_placed else (sample.read(), None) for sample in samples]
    rows = [row for row, _ in read]
    rows += rows[-1:] * ((fixed_batch(interface) or 0) - len(rows))
    feeds = {
        spec.name: _stacked([row[spec.name] for row in rows])
        if is_batched(spec, interface)
        else rows[0][spec.name]
        for spec in interface.inputs
    }
    return Batch(samples, feeds, len(rows), [placement for _, placement in read])


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    largest = np.max([row.shape for row in rows], axis=0).astype(int)
    return np.stack([fitted(row, tuple(largest)) for row in rows])


def fitted(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cut or repeated along each axis to the given shape."""
    if values.shape == shape:
        return values
    return values[np.ix_(*(np.arange(want) % have for want, have in zip(shape, values.shape, strict=True)))]


def _picture(entry: Entry, picture_input: PictureInput) -> Sample:
    try:
        with entry.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise EngineryError(
            f"The image '{entry.name}' cannot be read: {error.strerror}.", "Check its permissions."
        ) from error
    read, read_placed = partial(picture_input.read, entry), partial(picture_input.read_placed, entry)
    return Sample(entry.name, digest, read, entry.label, entry, read_placed)


def _rows(file: ArrayFile) -> Iterator[Sample]:
    for index in range(file.count):
        digest = hashlib.sha256()
        for values in file.read(index).values():
            digest.update(values.tobytes())
        yield Sample(file.name(index), digest.digest(), partial(file.read, index), file.label(index))
