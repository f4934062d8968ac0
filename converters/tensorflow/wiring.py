"""This module walks a TensorFlow graph. Both processes import it, so it keeps to Python 3.7."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

GraphDef = Any
NodeDef = Any

SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
"""Their results don't depend on their input's values."""

_CALL_SCOPES = re.compile(r"^((Stateful)?PartitionedCall(_\d+)?/)+")


def node_name(reference: str) -> str:
    return reference.lstrip("^").split(":")[0]


def tensor_name(reference: str) -> str:
    return reference if ":" in reference else reference + ":0"


def short_name(reference: str) -> str:
    """A tensor or node as its author knows it: without `:0`, and without the scopes that inlining adds."""
    return _CALL_SCOPES.sub("", reference[:-2] if reference.endswith(":0") else reference)


def operands(node: NodeDef) -> list[str]:
    """The tensors that a node reads; control inputs are left out."""
    return [tensor_name(reference) for reference in node.input if not reference.startswith("^")]


def every_node(graph_def: GraphDef) -> list[NodeDef]:
    """Those in functions too."""
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


class Wiring(ABC):
    """This is a view of the nodes as they are wired now. Make a new one after rewiring them."""

    def __init__(self, nodes: Sequence[NodeDef]) -> None:
        self.nodes: dict[str, NodeDef] = {node.name: node for node in nodes}
        self._readers: dict[str, list[NodeDef]] = defaultdict(list)

    @property
    def readers(self) -> dict[str, list[NodeDef]]:
        """Each node's readers. They are found when first needed, since that is most of a view's cost."""
        if not self._readers:
            for node in self.nodes.values():
                for name in {each.partition(":")[0] for each in node.input if each[:1] != "^"}:
                    self._readers[name].append(node)
        return self._readers

    def node(self, reference: str) -> NodeDef:
        return self.nodes[node_name(reference)]

    def of_type(self, *ops: str) -> list[NodeDef]:
        return [node for node in self.nodes.values() if node.op in ops]

    def upstream(
        self, references: Iterable[str], follow: Callable[[NodeDef], Iterable[str]] = operands
    ) -> dict[str, NodeDef]:
        """These nodes and all that they are computed from, each after its inputs (but for loops)."""
        ordered: dict[str, NodeDef] = {}
        seen = set()
        stack = [(node_name(reference), False) for reference in references][::-1]
        while stack:
            name, inputs_done = stack.pop()
            if inputs_done:
                ordered[name] = self.nodes[name]
            elif name not in seen:
                seen.add(name)
                stack.append((name, True))
                stack += [(node_name(reference), False) for reference in follow(self.nodes[name])][::-1]
        return ordered

    def downstream(self, references: Iterable[str], stop_at: Iterable[str] = SHAPE_READERS) -> set[str]:
        """These nodes and all whose values depend on theirs."""
        stack = [node_name(reference) for reference in references]
        found = set(stack)
        while stack:
            for reader in self.readers[stack.pop()]:
                if reader.name not in found and reader.op not in stop_at:
                    found.add(reader.name)
                    stack.append(reader.name)
        return found

    @abstractmethod
    def value(self, tensor: str, given: Mapping[str, Any] | None = None) -> Any:
        """A switch, threshold or other small constant; None if it is not one. `given` is by node name."""
