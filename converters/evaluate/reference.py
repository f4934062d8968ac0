"""A reference is the float model's results on the validation data, which all of a model's builds read.

It is one archive that is read a sample at a time, so memory does not grow with the data.
"""

import base64
import hashlib
import io
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from converters.data.dataset import Sample
from converters.evaluate.metrics.scorers import SCORERS, Scored, Scoring
from converters.predictor.runner import Arrays
from converters.records import Record

ARCHIVE, SUMMARY = "reference.zip", "reference.json"
JUDGED = "judged.txt"
"""Beside a plan, the keys of the samples that its metric counts."""

# A build works out again those outputs that found no room.
_MOST_OUTPUT_BYTES = 128 << 20


class Summary(Record):
    format: Literal[1] = 1
    scoring: Scoring | None = None
    """None for a model that has no metric, or none on this data."""
    folders: dict[str, int] = Field(default_factory=dict)
    """For a classifier, the class of each subfolder."""
    misfit: str = ""
    """Why the subfolders are not its classes, if they look as if they should be."""


class Judged(NamedTuple):
    """This is a photo's ground truth, and how the float model did on it."""

    truth: Any
    source: Scored


def key_of(sample: Sample) -> str:
    """Copies of a photo may have different labels."""
    return hashlib.sha256(sample.digest + os.fsencode(sample.name)).hexdigest()[:24]


def with_folder_labels(samples: Sequence[Sample], folders: dict[str, int]) -> Sequence[Sample]:
    if not folders:
        return samples
    return [replace(each, label=folders.get(each.entry.folder)) if each.entry else each for each in samples]


class ReferenceWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._room = archive, _MOST_OUTPUT_BYTES
        self._written: set[str] = set()

    def add(self, sample: Sample, outputs: Arrays | None, judged: Judged | None) -> None:
        if (key := key_of(sample)) in self._written:
            return
        self._written.add(key)
        if judged:
            tables = {
                name: base64.b64encode(t.tobytes()).decode() for name, t in judged.source.tables.items()
            }
            content = json.dumps([judged.truth, tables, judged.source.shown], separators=(",", ":"))
            self._archive.writestr(zipfile.ZipInfo(f"{key}.json"), content)
        self._room -= sum(values.nbytes for values in (outputs or {}).values())
        if outputs and self._room >= 0:
            with self._archive.open(zipfile.ZipInfo(f"{key}.npy"), "w") as file:
                for values in (np.array(list(outputs)), *outputs.values()):
                    np.save(file, values)


class Reference:
    def __init__(self, summary: Summary, archive: zipfile.ZipFile) -> None:
        self.summary, self._archive = summary, archive
        self.scorer = SCORERS[summary.scoring.task](summary.scoring) if summary.scoring else None
        self._members = frozenset(archive.namelist())

    def outputs(self, sample: Sample) -> Arrays | None:
        """As a baseline keeps them."""
        if (member := f"{key_of(sample)}.npy") not in self._members:
            return None
        with io.BytesIO(self._archive.read(member)) as file:
            return {name: np.load(file) for name in np.load(file).tolist()}

    def judges(self, sample: Sample) -> bool:
        return f"{key_of(sample)}.json" in self._members

    def judged(self, sample: Sample) -> Judged | None:
        """None for a sample that the metric does not count."""
        if not self.scorer or not self.judges(sample):
            return None
        truth, stored, shown = json.loads(self._archive.read(f"{key_of(sample)}.json"))
        tallies = self.scorer.tallies.items()
        tables = {name: np.frombuffer(base64.b64decode(stored[name]), tally.row) for name, tally in tallies}
        return Judged(truth, Scored(tables, shown))


@contextmanager
def open_reference(folder: Path) -> Iterator[Reference]:
    with zipfile.ZipFile(folder / ARCHIVE) as archive:
        yield Reference(Summary.read(folder / SUMMARY), archive)
