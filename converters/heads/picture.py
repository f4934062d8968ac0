"""Decoding needs the picture's size: a constant, or at a dynamic size what the graph measures as it runs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from converters.graph.editing import Builder

HEIGHT, WIDTH, ONE = range(3)

FLOAT = ir.DataType.FLOAT


class Picture:
    """`size` is the largest height and width. `axes` are those of the two in `pixels`, if either varies."""

    def __init__(
        self, build: Builder, size: tuple[int, int], pixels: ir.Value | None = None, axes: Sequence[int] = ()
    ) -> None:
        self.build, self.size, self.varies = build, size, pixels is not None
        if pixels is not None:
            self._measured = build.op("Gather", build.op("Shape", pixels), list(axes))

    def sides(self, order: Sequence[int]) -> ir.Value:
        """[1,1,len(order)] in float32, where `order` lists `HEIGHT`, `WIDTH` and `ONE`."""
        build, index = self.build, np.array([[order]])
        if not self.varies:
            return build.constant(np.array([*self.size, 1], np.float32)[index])
        return build.cast(build.op("Gather", build.op("Concat", self._measured, [1], axis=0), index), FLOAT)

    def cells(self, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
        """For a feature map of the largest picture: each cell's x and y as [1,H,W,2], and their strides."""
        y, x = np.indices((1, rows, columns), np.float32)[1:]
        return np.stack([x, y], -1), np.array([self.size[1] / columns, self.size[0] / rows], np.float32)

    def by_cell(self, values: np.ndarray) -> ir.Value:
        """Constants [anchors,H,W,k] for the largest picture's map, as [1,A,k] for the picture at hand."""
        build, values = self.build, values.astype(np.float32)
        if not self.varies:
            return build.constant(values.reshape(1, -1, values.shape[-1]))
        strides = np.rint(np.divide(self.size, values.shape[1:3])).astype(np.int64)
        ends = build.op("Div", build.op("Add", self._measured, strides - 1), strides)
        return build.op("Reshape", build.op("Slice", values, [0, 0], ends, [1, 2]), [1, -1, values.shape[-1]])

    def count(self, largest: int) -> int:
        """A number of cells, as the target of a Reshape gives it."""
        return -1 if self.varies else largest

    def with_rows(self, count: int, scores: ir.Value, *tables: ir.Value) -> list[ir.Value]:
        """These with `count` rows at any size, as NMS needs. The added rows repeat the first, and score 0."""
        if not self.varies:
            return [scores, *tables]
        build, order = self.build, np.arange(count)
        real = build.op("Less", order, build.op("Gather", build.op("Shape", scores), [1]))
        index = build.op("Where", real, order, [0])
        scores, *filled = (build.op("Gather", each, index, axis=1) for each in (scores, *tables))
        return [build.op("Mul", scores, build.op("Reshape", build.cast(real, FLOAT), [1, count, 1])), *filled]


def with_rows(count: int, scores: np.ndarray, *tables: np.ndarray) -> list[np.ndarray]:
    """The same in NumPy."""
    real = np.arange(count) < scores.shape[1]
    index = np.arange(count) * real
    return [scores[:, index] * real[:, None], *(table[:, index] for table in tables)]
