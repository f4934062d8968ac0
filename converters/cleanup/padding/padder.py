"""The padder tracks how much of each tensor is real, while a graph is given fixed sizes node by node.

An axis whose size depends on the image gets room for the most that it can hold. The real rows come first.
The others hold anything, so a rule blanks them wherever they could reach a real one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.sizes import Dim, Size, Unrelated, added, bound, combine
from converters.errors import Unsupported
from converters.evaluate.runtime import CannotRun, Session
from converters.graph.cutting import extract
from converters.graph.editing import Builder, Operand, constant_of, input_of, replace_value, required
from converters.graph.interface import Suppression
from converters.graph.structure import ancestors, breadth_first, reads

INT64 = ir.DataType.INT64
Shape = Sequence[Dim]


class Padder:
    def __init__(
        self, model: ir.Model, seen: Mapping[ir.Value, np.ndarray], limits: Mapping[str | None, int]
    ) -> None:
        """`seen` holds an example of each tensor that enters the part to be padded."""
        self.model = model
        self.limits = limits
        """By node, how many of its rows the rest of the graph reads."""
        self.build = Builder(model.graph, "padding")
        self.shapes: dict[ir.Value, Shape] = {}
        """Of the tensors that are padded."""
        self.numbers: dict[ir.Value, np.ndarray] = {}
        """Of the tensors that hold sizes: an array of `Dim`."""
        self.selections: dict[ir.Node, Size] = {}
        """The nodes that choose how many rows there are."""
        self.rankings: dict[ir.Node, Size] = {}
        """Those of them whose first rows stay the same if they stop early."""
        self.suppressions: list[Callable[[], Suppression]] = []
        """Each describes a NonMaxSuppression. Call it last, since tensors change their names until then."""
        self.masks: dict[ir.Value, tuple[ir.Value, Size]] = {}
        """Where each mask's ones are, and how many."""
        self.copies: dict[ir.Value, Size] = {}
        """Counts that are either zero or another size."""
        self._whole: list[Size] = []
        self._examples: dict[ir.Value, np.ndarray] = {}
        for value, array in seen.items():
            self._remember(value, array)

    def example(self, value: ir.Value) -> np.ndarray:
        """What the padded tensor holds for one image, which tells its shape and type."""
        if (constant := constant_of(value)) is not None:
            return constant
        if value not in self._examples:
            self._compute(value)
        return self._examples[value]

    def shape(self, value: ir.Value) -> list[Dim]:
        return list(self.shapes[value] if value in self.shapes else self.example(value).shape)

    def known(self, value: ir.Value | None) -> np.ndarray | None:
        """What a constant or a tensor of sizes holds."""
        return self.numbers[value] if value in self.numbers else constant_of(value)

    def sizes(self, node: ir.Node, index: int) -> list[Dim]:
        if (numbers := self.known(input_of(node, index))) is None:
            raise Unsupported("takes a size from the image that has no known bound")
        return list(numbers.ravel().tolist())

    def feed(self, node: ir.Node, index: int, dims: Shape) -> None:
        dtype = self.example(required(node, index)).dtype
        node.replace_input_with(index, self.build.constant(np.array([bound(dim) for dim in dims], dtype)))

    def replace(self, node: ir.Node, result: ir.Value, shape: Shape, output: int = 0) -> None:
        replace_value(node.outputs[output], result)
        self.record(result, shape)

    def record(self, value: ir.Value, shape: Shape) -> None:
        if self.example(value).shape != tuple(map(bound, shape)):
            raise Unsupported("gives a shape that was not foreseen")
        if any(isinstance(dim, Size) for dim in shape):
            self.shapes[value] = shape

    def select(self, node: ir.Node, count: ir.Value, most: int) -> Size:
        self.selections[node] = Size(self.build.cast(count, INT64), np.arange(most + 1))
        return self.selections[node]

    def least(self, node: ir.Node, one: Dim, other: Dim) -> Dim:
        try:
            return combine(np.minimum, one, other)
        except Unrelated:
            smaller = self.smaller(self.value(one), self.value(other))
            return self.select(node, smaller, min(bound(one), bound(other)))

    def total(self, node: ir.Node, lengths: Shape) -> Dim:
        try:
            return added(lengths)
        except Unrelated:
            total = reduce(partial(self.build.op, "Add"), map(self.value, lengths))
            return self.select(node, total, sum(map(bound, lengths)))

    def smaller(self, one: Operand, other: Operand) -> ir.Value:
        return self.build.op("Where", self.build.op("Less", one, other), one, other)

    def rows_read(self) -> dict[str | None, int]:
        """The rankings of which only some leading rows can reach an output, with their number."""
        graph = self.model.graph
        alive = ancestors(graph.outputs)
        held: list[Shape] = [list(numbers.flat) for value, numbers in self.numbers.items() if value in alive]
        held += [self.shapes.get(value, ()) for value in graph.outputs]
        most: dict[ir.Value, int] = defaultdict(int)
        for size in (dim for dims in (self._whole, *held) for dim in dims if isinstance(dim, Size)):
            most[size.count] = max(most[size.count], size.settled_from())
        for count, size in reversed(self.copies.items()):
            most[size.count] = max(most[size.count], size.capped(most[count]).settled_from())
        ranked = self.rankings.items()
        return {node.name: most[size.count] for node, size in ranked if 0 < most[size.count] < bound(size)}

    def value(self, dim: Dim, *, row_wise: bool = False) -> ir.Value:
        """The size as a tensor [1], while the graph runs.

        `row_wise` promises that the caller's leading rows would be the same if there were no later ones.
        """
        build = self.build
        if not isinstance(dim, Size):
            return build.constant([dim])
        if not row_wise:
            self._whole.append(dim)
        table, counts = dim.table.astype(np.float32 if dim.table.dtype.kind == "f" else np.int64), dim.count
        steps = np.arange(len(table))
        if table.dtype != np.int64 or not np.array_equal(table, np.minimum(steps + table[0], table[-1])):
            return build.op("Gather", table, counts)
        result = build.op("Add", counts, table[:1]) if table[0] else counts
        return result if table[-1] == table[0] + steps[-1] else self.smaller(result, table[-1:])

    def real(self, shape: Shape, axis: int, *, row_wise: bool = False) -> ir.Value:
        """Which rows along this axis are real, in a shape that broadcasts."""
        places = np.arange(bound(shape[axis])).reshape(-1, *[1] * (len(shape) - axis - 1))
        return self.build.op("Less", places, self.value(shape[axis], row_wise=row_wise))

    def blanked(self, value: ir.Value, filler: float = 0, axes: Sequence[int] | None = None) -> ir.Value:
        """The tensor with `filler` in its padding: for a node that works along `axes`, or else row by row."""
        shape, dtype = self.shape(value), self.example(value).dtype
        for axis in range(len(shape)) if axes is None else axes:
            if isinstance(shape[axis], Size):
                real = self.real(shape, axis, row_wise=axes is None)
                operands = (real, value) if dtype.kind == "b" else (real, value, np.array(filler, dtype))
                value = self.build.op("And" if dtype.kind == "b" else "Where", *operands)
        return value

    def _compute(self, value: ir.Value) -> None:
        """Runs the nodes between the tensors that have an example and this one."""
        graph, known = self.model.graph, {each for each in self._examples if not each.is_initializer()}

        def made_from(at: ir.Value) -> Iterable[ir.Value]:
            return reads(node) if at not in known and at.graph is graph and (node := at.producer()) else ()

        sources = [each for each in breadth_first([value], made_from) if each in known]
        try:
            session = Session(extract(self.model, sources, [value]), optimize=False, threads=1)
            (result,) = session.run({each.name or "": self._examples[each] for each in sources}).values()
        except CannotRun as error:
            print(error.cause)
            raise Unsupported("cannot run on padded rows") from error
        self._remember(value, result)

    def _remember(self, value: ir.Value, array: np.ndarray) -> None:
        if not isinstance(array, np.ndarray):
            raise Unsupported("works on a list of tensors")
        self._examples[value] = array
        value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(array.dtype)), ir.Shape(array.shape)
