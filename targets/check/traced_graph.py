"""A traced graph is what every rule reads: a model, its target, and its tensors' types and shapes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from converters.graph.names import label
from targets.catalogue.operators import Operators, operators_of
from targets.check.blocker import Blocker, Severity
from targets.platform import Platform
from targets.settings.graph import GraphOptions
from targets.tracing.sizes import Sizes, declared_shapes, is_dynamic
from targets.tracing.trace import Trace, trace


def fault(node: ir.Node, rule: str, cause: str, fix: str, severity: Severity = "error") -> Blocker:
    return Blocker(label(node), cause, fix, severity, rule)


@dataclass(frozen=True)
class TracedGraph:
    model: ir.Model
    sizes: Sizes
    platform: Platform
    options: GraphOptions
    precision: str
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
        return trace(self.model, declared_shapes(self.model))

    @property
    def title(self) -> str:
        return self.platform.title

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
