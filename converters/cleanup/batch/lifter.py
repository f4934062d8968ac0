"""The lifter tracks where the batch is in each tensor of a graph that was written for one image.

A tensor whose shape is S for one image holds N images in one of two forms:

    merged on axis k    S with S[k] multiplied by N, image after image; S[k] is 1 on a true batch axis
    stacked             [N, *S]

Merged is preferred, because most operators then need no change. Stacked always works.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import onnx_ir as ir

from converters.errors import Unsupported
from converters.graph.editing import Builder, replace_value, required, set_input
from converters.graph.operators import BROADCASTING, MATRIX_PRODUCTS, RECURRENT
from converters.graph.shapes import Dims

STACKED = -1
_DATA_INPUTS = {
    "DeformConv": (0, 2, 4),
    "MaxUnpool": (0, 1),
    "Attention": (0, 1, 2, 3),
    **dict.fromkeys(RECURRENT, (0, 4, 5, 6)),
}
_ONLY_DATA = BROADCASTING | MATRIX_PRODUCTS | {"Concat", "Einsum", "GridSample"}


def data_inputs(node: ir.Node) -> Sequence[int]:
    """The positions of the inputs that may differ from image to image. The others are settings."""
    only_data = node.op_type in _ONLY_DATA or node.op_type.startswith(("Gather", "Scatter"))
    return range(len(node.inputs)) if only_data else _DATA_INPUTS.get(node.op_type, (0,))


class Lifter:
    def __init__(
        self, graph: ir.Graph, shapes: Mapping[ir.Value, Dims], inputs: Mapping[ir.Value, int]
    ) -> None:
        self.shapes = dict(shapes)
        """For one image."""
        self.axes = dict(inputs)
        """The form of each tensor that differs from image to image."""
        self.build = Builder(graph, "batch")
        self.edited: list[ir.Node] = []
        self.notes: list[tuple[ir.Node, str]] = []
        self._source = next(iter(inputs.items()))
        self._forms: dict[tuple[ir.Value, int], ir.Value] = {}

    def shape(self, value: ir.Value | None) -> Dims:
        if value not in self.shapes:
            raise Unsupported("has a tensor whose shape is not known before the graph runs")
        return self.shapes[value]

    def batched(self, node: ir.Node) -> list[int]:
        """The positions of the inputs that differ from image to image."""
        return [index for index, value in enumerate(node.inputs) if value in self.axes]

    def feed(self, node: ir.Node, index: int, value: ir.Value | Sequence[int]) -> None:
        if not isinstance(value, ir.Value):
            value = self.build.constant(list(value))
        if index >= len(node.inputs) or node.inputs[index] is not value:
            set_input(node, index, value)
            self.edited.append(node)

    def convert(self, node: ir.Node, axis: int, *indices: int) -> int:
        """Brings these inputs of the node into one form, and returns it."""
        for index in indices:
            self.feed(node, index, self.to(required(node, index), axis))
        return axis

    def stack(self, node: ir.Node, axis: int, *indices: int) -> int:
        """Stacks these inputs of a node that works along `axis`, which thereby moves up by one."""
        node.attributes.add(ir.AttrInt64("axis", axis + 1))
        return self.convert(node, STACKED, *indices)

    def to(self, value: ir.Value, axis: int) -> ir.Value:
        """The tensor in another form. A constant is repeated for every image."""
        if self.axes.get(value) == axis:
            return value
        if (value, axis) not in self._forms:
            result = self._converted(value, axis)
            self._forms[value, axis], self.shapes[result], self.axes[result] = result, self.shape(value), axis
        return self._forms[value, axis]

    def stacked_as(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """[N, *shape], where `shape` is another view of one image's values."""
        if self.axes.get(value) == STACKED and self.shape(value) == tuple(shape):
            return value
        return self.reshape(self.image_major(value), [-1, *shape])

    def ranked(self, value: ir.Value, rank: int) -> ir.Value:
        """Stacked, with leading ones up to `rank`, so that broadcasting leaves the batch in front."""
        shape = self.shape(value)
        return self.stacked_as(value, (1,) * (rank - len(shape)) + shape)

    def image_major(self, value: ir.Value) -> ir.Value:
        """A tensor of some shape that holds the first image's values, then the second's, and so on."""
        shape, axis = self.shape(value), self.axes.get(value)
        if axis is None:
            single = self.reshape(value, [1, *shape])
            return self.build.op("Expand", single, self.counted([1] * len(shape)))
        if axis == STACKED or math.prod(shape[:axis]) == 1:
            return value
        if shape[axis] == 1:
            return self.build.op("Transpose", value, perm=to_front(axis, len(shape)))
        parts = self.reshape(value, [math.prod(shape[:axis]), -1, math.prod(shape[axis:])])
        return self.build.op("Transpose", parts, perm=[1, 0, 2])

    def reshape(self, value: ir.Value, target: Sequence[int]) -> ir.Value:
        while (maker := value.producer()) is not None and maker.op_type == "Reshape":
            value = required(maker)
        return self.build.op("Reshape", value, list(target))

    @cached_property
    def _count(self) -> ir.Value:
        source, axis = self._source
        return self.build.op("Gather", self.build.op("Shape", source), [axis])

    def counted(self, rest: Sequence[int], times: int = 1) -> ir.Value:
        """The shape [times × N, *rest]."""
        count = self._count if times == 1 else self.build.op("Mul", self._count, [times])
        return self.build.op("Concat", count, list(rest), axis=0) if rest else count

    def replace(self, node: ir.Node, image_major: ir.Value) -> int:
        """Puts a tensor with the right values, image after image, in place of the node's result."""
        old = node.outputs[0]
        shape = self.shape(old)
        axis = 0 if shape[:1] == (1,) else STACKED
        new = self.reshape(image_major, target_of(shape, axis))
        replace_value(old, new)
        self.shapes[new], self.axes[new] = shape, axis
        self.edited.append(node)
        return axis

    def _converted(self, value: ir.Value, axis: int) -> ir.Value:
        shape, ordered = self.shape(value), self.image_major(value)
        if axis != STACKED and (lead := math.prod(shape[:axis])) > 1:
            parts = self.reshape(ordered, [-1, lead, math.prod(shape[axis:])])
            ordered = self.build.op("Transpose", parts, perm=[1, 0, 2])
        return self.reshape(ordered, target_of(shape, axis))


def to_front(axis: int, rank: int) -> list[int]:
    """The permutation that makes an axis the first."""
    return [axis, *range(axis), *range(axis + 1, rank)]


def target_of(shape: Dims, axis: int) -> list[int]:
    """What Reshape needs to give a tensor that form."""
    return [-1, *shape] if axis == STACKED else [*shape[:axis], -1, *shape[axis + 1 :]]
