"""The dequantizer tracks which float tensor stands for each quantized one, while the rules rewrite nodes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.cleanup.widening.grid import Grid
from converters.cleanup.widening.proof import Rounding
from converters.cleanup.widening.saturation import saturated
from converters.errors import Unsupported
from converters.graph.editing import Builder, Operand, constant_of, input_of, required
from converters.graph.names import name_of
from converters.graph.operators import RESHAPES, op
from converters.graph.shapes import fixed_sizes

FLOAT, UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8

_ON_FIRST_INPUT = RESHAPES | {
    *("MaxPool", "Resize", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Expand", "Tile"),
    *("DepthToSpace", "SpaceToDepth", "ReduceMax", "ReduceMin"),
}
_ON_LEVELS = dict.fromkeys(_ON_FIRST_INPUT, slice(1)) | {
    **dict.fromkeys(("Concat", "Max", "Min", "Clip"), slice(None)),
    "Where": slice(1, 3),
    "Pad": slice(0, 3, 2),
}
"""Operators that do to real numbers what they do to levels, and the inputs that hold those."""


@dataclass(frozen=True)
class Dynamic:
    """A tensor that the model quantized by its own range."""

    real: ir.Value
    scale: ir.Value
    zero: ir.Value


class Dequantizer:
    """Every quantized tensor keeps a stand-in of its own type, which is dead unless a stranger reads it."""

    def __init__(self, source: ir.Model, graph: ir.Graph, constants: Mapping[ir.Value, np.ndarray]) -> None:
        self.source = source
        """The quantized model, unchanged."""
        self.build = Builder(graph, "dequantized")
        self.roundings: list[Rounding] = []
        self.dynamic: dict[ir.Value, Dynamic] = {}
        self._constants = constants
        self._reals: dict[ir.Value, tuple[ir.Value, Grid]] = {}

    def fixed(self, value: ir.Value | None) -> np.ndarray | None:
        return self._constants[value] if value and value in self._constants else constant_of(value)

    def grid(self, node: ir.Node, scale_at: int, zero_at: int | None = None, axis: int = 1) -> Grid:
        """The grid that a node's inputs give. The zero point follows the scale, unless it is said where."""
        given = input_of(node, scale_at + 1 if zero_at is None else zero_at)
        scale, zero = self.fixed(input_of(node, scale_at)), self.fixed(given)
        if scale is None or (zero is None and given is not None):
            raise Unsupported("computes its scale or its zero point while the graph runs")
        if zero is None:
            zero = np.zeros((), ir.DataType(node.attributes.get_int("output_dtype") or UINT8).numpy())
        return Grid(scale, zero, axis, node.attributes.get_int("block_size", 0))

    def operand(self, node: ir.Node, index: int, axis: int = 1) -> ir.Value:
        """The real numbers of an input that is followed by its scale and its zero point."""
        return self.real(required(node, index), self.grid(node, index + 1, axis=axis))

    def real(self, levels: ir.Value, grid: Grid) -> ir.Value:
        """The real numbers that a tensor stands for on this grid."""
        build = self.build
        if (constant := self.fixed(levels)) is not None:
            return build.constant(grid.real(constant))
        if levels not in self._reals and grid.is_per_tensor and (grid.scale > 0).all():
            self._follow(levels, grid)
        if levels not in self._reals:
            scale, zero = self._spread(grid, levels)
            return build.op("Mul", build.op("Sub", build.cast(levels, FLOAT), zero), scale)
        real, own = self._reals[levels]
        if own.equals(grid):
            return real
        (scale, zero), (own_scale, own_zero) = self._spread(grid, levels), self._spread(own, levels)
        return build.op("Add", build.op("Mul", real, scale / own_scale), (own_zero - zero) * scale)

    def _follow(self, levels: ir.Value, grid: Grid) -> None:
        """Repeats on real numbers the node that only moved or picked these levels."""
        node = levels.producer()
        if node is None:
            return
        kind, build = op(node), self.build
        inputs: list[Operand] = list(node.inputs)
        if kind == "Cast" and required(node).dtype == levels.dtype is not None:
            self._reals[levels] = self.real(required(node), grid), grid
        elif kind == "Relu":
            floor = grid.real(np.zeros(()))
            self._reals[levels] = build.op("Max", self.real(required(node), grid), floor), grid
        elif kind in _ON_LEVELS and (kind == "Split" or not levels.index()):
            for index in range(len(inputs))[_ON_LEVELS[kind]]:
                inputs[index] = (given := node.inputs[index]) and self.real(given, grid)
            if kind == "Pad" and input_of(node, 2) is None:
                inputs[2:3] = [grid.real(np.zeros(()))]
            for old, new in zip(node.outputs, build.rebuilt(node, *inputs), strict=True):
                self._reals[old] = new, grid
            if kind == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest":
                # ONNX Runtime cuts the fraction off an interpolated level.
                self.roundings.append(Rounding(self._reals[levels][0], name_of(levels), grid, steps=1.5))

    def quantized(self, node: ir.Node, real: ir.Value, grid: Grid, steps: float = 0.5) -> ir.Value:
        """The stand-in for a node's quantized result, which is `real` to within `steps`."""
        build, old = self.build, node.outputs[0]
        if (constant := self.fixed(real)) is not None:
            return build.constant(grid.levels(constant))
        scale, zero = self._spread(grid, old)
        ends = [np.asarray((limit - zero) * scale, np.float32) for limit in grid.limits]
        low, high = np.asarray(np.minimum(*ends)), np.asarray(np.maximum(*ends))
        real, excess = saturated(build, real, low, high, np.abs(scale))
        self.roundings.append(Rounding(real, name_of(old), grid, steps, excess))
        levels = self.levels(real, scale, zero, grid.limits, ir.DataType.from_numpy(grid.zero.dtype))
        self._reals[levels] = real, grid
        return levels

    def levels(
        self, real: ir.Value, scale: Operand, zero: Operand, limits: tuple[int, int], dtype: ir.DataType
    ) -> ir.Value:
        """QuantizeLinear in plain operators."""
        build = self.build
        shifted = build.op("Add", build.op("Round", build.op("Div", real, scale)), zero)
        return build.cast(build.op("Clip", shifted, *map(float, limits)), dtype)

    @staticmethod
    def _spread(grid: Grid, value: ir.Value) -> tuple[np.ndarray, np.ndarray]:
        sizes = fixed_sizes(value)
        if not grid.is_per_tensor and (not sizes or (grid.block and sizes[grid.axis] is None)):
            raise Unsupported("has several scales for a tensor of unknown shape")
        return grid.spread(tuple(sizes))
