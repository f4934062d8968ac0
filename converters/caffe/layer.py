"""This module has what a layer's converter works with. It is also the interface for users' own layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from converters.caffe.definition import LayerText
from converters.caffe.weights import Weights
from converters.errors import Unsupported
from converters.findings import Findings
from converters.graph.editing import Builder
from converters.graph.initializers import add_initializer
from converters.graph.interface import BATCH

# Sizes that vary stand in shapes as large primes, so that Caffe's own shape arithmetic works on them
# unchanged, and a size that came from them is still known by being a multiple.
ANY_BATCH = 1_000_003
ANY_COUNT = 1_000_033
ANY_SIDES = (1_000_037, 1_000_039, 1_000_081, 1_000_099)
"""For axes 1 to 4. Two blobs with the same stand-in need not be of the same size."""

Shape = tuple[int, ...]
Converter = TypeVar("Converter", bound=Callable[..., Any])


def varies(size: int) -> bool:
    return counts_samples(size) or (size > 0 and not all(size % side for side in ANY_SIDES))


def counts_samples(size: int) -> bool:
    return size > 0 and not (size % ANY_BATCH and size % ANY_COUNT)


def any_side(axis: int) -> int:
    """The stand-in for a height, a width or the like that varies."""
    return ANY_SIDES[(axis - 1) % len(ANY_SIDES)]


def onnx_shape(shape: Sequence[int]) -> ir.Shape:
    return ir.Shape([BATCH if size == ANY_BATCH else None if varies(size) else size for size in shape])


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


@dataclass(frozen=True)
class Blob:
    """This is a tensor of the graph, with its shape as Caffe has it."""

    value: ir.Value
    shape: Shape
    constant: np.ndarray | None = None
    """Its content, if no input changes that."""
    origin: Any = None
    """What the layer that made it wants a later layer to know."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        """An axis counted from the front."""
        require(-self.rank <= axis < self.rank, f"uses axis {axis} of a blob of shape {list(self.shape)}")
        return axis % self.rank


@dataclass(frozen=True)
class LayerType:
    convert: Callable[..., Any]
    blocks: tuple[str, ...]
    no_effect: tuple[str, ...]


def caffe_layer(
    *types: str, block: str | Sequence[str] = (), no_effect: Sequence[str] = ()
) -> Callable[[Converter], Converter]:
    """Marks a function as the converter of some layer types.

    It is called with a `Layer`, then one `Blob` for each bottom, then the fields of the `block` as keyword
    arguments of the annotated types. It returns a Blob for each top. `no_effect` lists fields to pass over.
    """

    def mark(convert: Converter) -> Converter:
        kind = LayerType(convert, (block,) if isinstance(block, str) else tuple(block), tuple(no_effect))
        vars(convert)["caffe_types"] = dict.fromkeys(types, kind)
        return convert

    return mark


@dataclass
class Layer:
    """This is one layer while it is converted."""

    text: LayerText
    model: ir.Model
    build: Builder
    store: Weights
    findings: Findings
    file_batch: int
    taken: int = field(default=0, init=False)

    @property
    def tops(self) -> int:
        return len(self.text.tops)

    def op(self, op_type: str, *inputs: Any, shape: Sequence[int] | None = None, **attributes: Any) -> Blob:
        """Adds a node of opset 13. The result has the shape of the first Blob, unless `shape` gives another.

        An input is a Blob, an array or Python numbers, where an int is int64 and a float is float32.
        """
        if shape is None:
            shape = next(each.shape for each in inputs if isinstance(each, Blob))
        require(all(size > 0 for size in shape), f"would give an empty blob, of shape {list(shape)}")
        return Blob(self.build.op(op_type, *map(self.operand, inputs), **attributes), tuple(shape))

    def operand(self, item: Any) -> Any:
        if not isinstance(item, np.ndarray):
            return item.value if isinstance(item, Blob) else item
        array = item.astype(np.float32, copy=False) if item.dtype.kind == "f" else item
        return add_initializer(self.model.graph, self.build.name("weights"), array)

    def weights(self, *shape: int) -> np.ndarray:
        """The layer's next blob from the .caffemodel, which must have this shape."""
        require(not any(map(varies, shape)), "has weights for each sample or pixel")
        require(all(size > 0 for size in shape), f"would need weights of shape {list(shape)}")
        self.taken += 1
        return self.store.take(self.text, self.taken - 1, shape)

    def constant(self, array: np.ndarray) -> Blob:
        array = array.astype(np.float32)
        return Blob(self.op("Identity", array, shape=array.shape).value, array.shape, array)

    def reshape(self, x: Blob, shape: Sequence[int]) -> Blob:
        if math.prod(shape) != math.prod(x.shape):
            raise Unsupported(f"cannot give {list(x.shape)} the shape {list(shape)}")
        if x.constant is not None:
            return self.constant(x.constant.reshape(shape))
        target = [
            size if not varies(size) else 0 if x.shape[axis : axis + 1] == (size,) else -1
            for axis, size in enumerate(shape)
        ]
        require(target.count(-1) < 2, "moves two axes that vary")
        return self.op("Reshape", x, np.array(target, np.int64), shape=shape)

    def slice(self, x: Blob, axis: int, start: int, end: int, step: int = 1) -> Blob:
        if (start, end, step) == (0, x.shape[axis], 1):
            return x
        require(not varies(x.shape[axis]), "cuts an axis that varies")
        require(0 <= start < end <= x.shape[axis], f"takes {start}..{end} of an axis of size {x.shape[axis]}")
        shape = resized(x.shape, axis, len(range(start, end, step)))
        return self.op("Slice", x, [start], [end], [axis], [step], shape=shape)

    def size(self, x: Blob, axis: int) -> Blob:
        """The size of an axis while the graph runs, as a tensor of one int64."""
        return self.op("Slice", self.op("Shape", x, shape=[x.rank]), [axis], [axis + 1], shape=[1])

    def affine(self, x: Blob, scale: float = 1.0, shift: float = 0.0) -> Blob:
        """`scale * x + shift`, with no node for a step that changes nothing."""
        x = x if scale == 1 else self.op("Mul", x, float(scale))
        return x if shift == 0 else self.op("Add", x, float(shift))

    def warn(self, text: str) -> None:
        self.findings.warnings.append(f"Layer '{self.text.name}' {text}.")


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
