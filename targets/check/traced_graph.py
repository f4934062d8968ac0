"""A graph under check: the model, its target, and what tracing it showed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import onnx_ir as ir

from converters.graph.interface import Interface
from converters.settings.shapes import Span
from targets.catalogue.operators import Operators, operators_of
from targets.check.blocker import Blocker
from targets.check.trace import Shape, Trace, trace
from targets.platform import Platform
from targets.settings.graph import GraphOptions

GUESSED_SIZE = 224
LOWERED = "`enginery build` writes it as the release needs."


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


def label(node: ir.Node) -> str:
    """Exporters leave some nodes unnamed; their first output names them then."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def fault(node: ir.Node, rule: str, cause: str, fix: str) -> Blocker:
    return Blocker(label(node), cause, fix, rule=rule)


@dataclass(frozen=True)
class Subject:
    model: ir.Model
    sizes: Sizes
    platform: Platform
    options: GraphOptions
    plugin_ops: Collection[str] = ()

    @cached_property
    def largest(self) -> Trace:
        return trace(self.model, self.sizes.largest)

    @cached_property
    def smallest(self) -> Trace:
        same = self.sizes.smallest == self.sizes.largest
        return self.largest if same else trace(self.model, self.sizes.smallest)

    @cached_property
    def _open(self) -> Trace:
        """As the parser sees the graph: its dynamic axes have no size yet."""
        declared = {value.name: value.shape for value in self.model.graph.inputs}
        return trace(
            self.model,
            {
                name or "": tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in shape)
                for name, shape in declared.items()
                if shape is not None
            },
        )

    @property
    def operators(self) -> Operators:
        return operators_of(self.platform)

    @property
    def nodes(self) -> list[ir.Node]:
        return self.largest.nodes

    def varies(self, value: ir.Value | None) -> bool:
        """Whether a tensor's shape follows a dynamic axis of the inputs."""
        if not any(map(is_dynamic, self.model.graph.inputs)):
            return False
        if self.smallest is not self.largest:
            return self.smallest[value].shape != self.largest[value].shape
        return None in (self._open[value].shape or ())
