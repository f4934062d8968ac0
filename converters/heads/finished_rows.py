"""A model with an NMS of its own gives its detections in one of several forms. This module tells which.

YOLOv7                 [K, 7]: image, box, class, score
MMDeploy               [K, 5]: box and score; and classes [K]
torchvision, plugins   boxes [K, 4], scores [K] and classes [K], in any order
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.errors import Unsupported
from converters.graph.editing import Builder
from converters.graph.interface import Rows
from converters.predictor.runner import Outputs

FLOAT = ir.DataType.FLOAT
_TABLE_WIDTH = 6

Column = tuple[str, int]
"""An output's name, and a place in its rows."""


@dataclass(frozen=True)
class FinishedRows:
    """These are the columns that hold the box, the score and, if there are several classes, the class."""

    rows: Rows
    columns: tuple[Column, ...]

    @classmethod
    def read(cls, rows: Rows, samples: Sequence[Outputs]) -> "FinishedRows | None":
        """By the widths and by samples in which something was found. None if they are one table already."""
        widths = {name: before * after for name, (before, _, after) in rows.outputs.items()}
        tables = {name: _real(rows, name, samples) for name in widths}
        whole = {name: (table == table.round()).all(0) for name, table in tables.items()}
        (first, width), *others = sorted(widths.items(), key=lambda item: -item[1])
        if not others and width >= _TABLE_WIDTH:
            numbered = (
                width == 7 and not tables[first][:, 0].any() and whole[first][5] and not whole[first][6]
            )
            return cls(rows, tuple((first, place) for place in (1, 2, 3, 4, 6, 5))) if numbered else None
        if not any(table.any() for table in tables.values()):
            raise Unsupported("it found nothing in any generated input, so its columns cannot be told apart")
        boxes = [name for name, width in widths.items() if width in (4, 5)]
        if len(boxes) != 1:
            raise Unsupported(f"{len(boxes)} of them have rows as wide as a box")
        single = [(name, 0) for name, width in widths.items() if width == 1]
        single += [(boxes[0], 4)] * (widths[boxes[0]] == 5)
        scores, classes = ([at for at in single if whole[at[0]][at[1]] == kind] for kind in (False, True))
        if len(scores) != 1 or len(classes) > 1:
            raise Unsupported(f"{len(scores)} columns could hold the scores, and {len(classes)} the classes")
        return cls(rows, (*((boxes[0], place) for place in range(4)), *scores, *classes))

    @property
    def outputs(self) -> list[str]:
        """Those that the table replaces."""
        return [*dict.fromkeys(name for name, _ in self.columns), *filter(None, [self.rows.count])]

    @property
    def length(self) -> int:
        return self.rows.outputs[self.columns[0][0]][1]

    def append(self, build: Builder, outputs: Mapping[str, ir.Value]) -> ir.Value:
        """[N, K, 6], with zeros behind the count."""
        tables = {}
        for name in dict.fromkeys(name for name, _ in self.columns):
            before, _, after = self.rows.outputs[name]
            table = build.op("Reshape", build.as_type(outputs[name], FLOAT), [-1, before, self.length, after])
            table = build.op("Transpose", table, perm=[0, 2, 1, 3]) if before > 1 else table
            tables[name] = build.op("Reshape", table, [-1, self.length, before * after])
        parts = [build.slice(tables[name], 2, place, place + 1) for name, place in self.columns]
        parts += [build.op("Mul", parts[-1], 0.0)] * (_TABLE_WIDTH - len(parts))
        result = build.op("Concat", *parts, axis=2)
        if self.rows.count:
            count = build.op("Reshape", build.as_type(outputs[self.rows.count], FLOAT), [-1, 1, 1])
            real = build.op("Less", np.arange(self.length, dtype=np.float32)[None, :, None], count)
            result = build.op("Where", real, result, 0.0)
        result.dtype = FLOAT
        return result

    def table(self, arrays: Outputs) -> np.ndarray:
        """The same in NumPy."""
        parts = [_by_row(self.rows, name, arrays)[..., place] for name, place in self.columns]
        table = np.stack(parts + [0 * parts[-1]] * (_TABLE_WIDTH - len(parts)), axis=2)
        return np.where(_counted(self.rows, self.length, arrays)[..., None], table, np.float32(0))


def _by_row(rows: Rows, name: str, arrays: Outputs) -> np.ndarray:
    before, length, after = rows.outputs[name]
    table = arrays[name].reshape(-1, before, length, after).swapaxes(1, 2)
    return table.reshape(-1, length, before * after).astype(np.float32)


def _counted(rows: Rows, length: int, arrays: Outputs) -> np.ndarray:
    return np.asarray(np.arange(length) < (arrays[rows.count].reshape(-1, 1) if rows.count else [[length]]))


def _real(rows: Rows, name: str, samples: Sequence[Outputs]) -> np.ndarray:
    """The rows of all these samples, of one image each."""
    before, length, after = rows.outputs[name]
    found = (_by_row(rows, name, each)[0][_counted(rows, length, each)[0]] for each in samples)
    return np.concatenate([np.zeros((0, before * after), np.float32), *found])
