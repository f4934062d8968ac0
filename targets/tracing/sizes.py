"""This module says at which input sizes a graph is traced."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from converters.graph.interface import Interface
from converters.settings.shapes import Span
from targets.tracing.trace import Shape

GUESSED_SIZE = 224


@dataclass(frozen=True)
class Sizes:
    """The input shapes that the engine must take."""

    smallest: Mapping[str, Shape]
    largest: Mapping[str, Shape]
    batch: Span | None = None
    guessed: tuple[str, ...] = ()
    """Inputs with a dynamic axis that nobody gave a size, so that `GUESSED_SIZE` stands in."""

    @classmethod
    def of_interface(cls, interface: Interface) -> "Sizes":
        def at(size: Literal["min", "max"]) -> dict[str, Shape]:
            return {spec.name: interface.shape_at(spec, size) for spec in interface.inputs}

        return cls(at("min"), at("max"))

    @classmethod
    def of_bare_graph(cls, model: ir.Model, batch: Span | None) -> "Sizes":
        """The first axis is the batch. If one is asked for, it is tried even where the file fixes another."""
        declared = {
            value.name or "": value.shape for value in model.graph.inputs if not value.is_initializer()
        }
        shapes = {name: shape.dims for name, shape in declared.items() if shape is not None}
        has_dynamic_batch = any(dims and not _fixed(dims[0]) for dims in shapes.values())

        def at(count: int) -> dict[str, Shape]:
            def size(axis: int, dim: object) -> int:
                if axis == 0 and (not _fixed(dim) or (batch and not has_dynamic_batch)):
                    return count
                return dim if isinstance(dim, int) and dim >= 0 else GUESSED_SIZE

            return {name: tuple(size(*item) for item in enumerate(dims)) for name, dims in shapes.items()}

        guessed = tuple(name for name, dims in shapes.items() if not all(map(_fixed, dims[1:])))
        return cls(at(batch.min if batch else 1), at(batch.max if batch else 1), batch, guessed)


def _fixed(dim: object) -> bool:
    return isinstance(dim, int) and dim >= 0


def is_dynamic(value: ir.Value) -> bool:
    return value.shape is None or not all(map(_fixed, value.shape))
