"""This module says at which input sizes a graph is traced."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from converters.graph.interface import Interface, Size
from converters.graph.names import name_of
from converters.settings.shapes import Span
from targets.tracing.trace import Shape, declared

GUESSED_SIZE = 224


@dataclass(frozen=True)
class Sizes:
    """These are the input shapes that the engine must take."""

    smallest: Mapping[str, Shape]
    largest: Mapping[str, Shape]
    batch: Span | None = None
    guessed: tuple[str, ...] = ()
    """Inputs with a dynamic axis that nobody gave a size, so that `GUESSED_SIZE` stands in."""

    @classmethod
    def of_interface(cls, interface: Interface) -> "Sizes":
        def at(size: Size) -> dict[str, Shape]:
            return {spec.name: interface.shape_at(spec, size) for spec in interface.inputs}

        return cls(at("min"), at("max"))

    @classmethod
    def of_bare_graph(cls, model: ir.Model, batch: Span | None) -> "Sizes":
        """The first axis is the batch. If one is asked for, it is tried even where the file fixes another."""
        shapes = declared_shapes(model)
        has_dynamic_batch = any(dims[:1] == (None,) for dims in shapes.values())

        def at(count: int) -> dict[str, Shape]:
            def size(axis: int, dim: int | None) -> int:
                if axis == 0 and (dim is None or (batch and not has_dynamic_batch)):
                    return count
                return GUESSED_SIZE if dim is None else dim

            return {name: tuple(size(*item) for item in enumerate(dims)) for name, dims in shapes.items()}

        guessed = tuple(name for name, dims in shapes.items() if None in dims[1:])
        return cls(at(batch.min if batch else 1), at(batch.max if batch else 1), batch, guessed)


def is_dynamic(value: ir.Value) -> bool:
    return declared(value).volume is None


def declared_shapes(model: ir.Model) -> dict[str, Shape]:
    """Of each input that has a shape, with None for a dynamic axis."""
    shapes = {name_of(each): declared(each).shape for each in model.graph.inputs if not each.is_initializer()}
    return {name: shape for name, shape in shapes.items() if shape is not None}
