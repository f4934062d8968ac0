"""This module says what a lowering is, and applies lowerings to a graph.

A lowering is a function under `@lowers`. It gets a builder and the node, then one of the node's inputs for
each further parameter, and the node's attributes for its keyword-only parameters:

    @lowers("Softsign")
    def _softsign(build: Builder, node: ir.Node, x: ir.Value) -> Results:
        return [build.op("Div", x, build.op("Add", build.op("Abs", x), like(x, 1)))]
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from converters.findings import Repair
from converters.graph.cutting import remove_unused, replace_node
from converters.graph.editing import Builder
from converters.graph.names import label, name_of, results_of
from converters.graph.structure import is_used
from targets.catalogue.operators import Restriction, operators_of
from targets.platform import Platform
from targets.tracing.annotation import annotate
from targets.tracing.sizes import Sizes

Results = Sequence[ir.Value | None] | None
"""Fresh tensors for a node's outputs, in order. None declines, and leaves the node for the check to name."""

Replace = TypeVar("Replace", bound=Callable[..., Results])

_MOST_ROUNDS = 10
_IN_FP32 = "in_fp32"


@dataclass(frozen=True)
class Target:
    """A target is the release, opset and input sizes that a graph is lowered for."""

    platform: Platform
    opset: int
    sizes: Sizes
    plugin_ops: Collection[str] = ()

    def lacks(self, node: ir.Node) -> bool:
        """The parser knows operators by name alone, but it means ONNX's, not another domain's."""
        native = not node.domain and node.op_type in operators_of(self.platform).native
        return not native or not onnx.defs.has(node.op_type, self.opset)

    def restrictions(self, node: ir.Node) -> Sequence[Restriction]:
        return operators_of(self.platform).restrictions.get(node.op_type, ())

    def refuses_attribute(self, node: ir.Node) -> bool:
        return any(each.refuses_attribute(node) for each in self.restrictions(node))


Condition = Callable[[Target, ir.Node], bool]


@dataclass(frozen=True)
class Rewrite:
    """A rewrite is one lowering: the nodes that it applies to, and the function that replaces them."""

    applies: Condition
    replace: Callable[[Builder, ir.Node], Results]
    detail: str
    """What the report says of it. `{op}` stands for the operator."""
    name: str = "lower_operator"


REWRITES: dict[str, list[Rewrite]] = defaultdict(list)
"""What each module has declared, by the module's name."""


def lowers(
    *op_types: str,
    when: Condition | None = None,
    before: str | None = None,
    detail: str = "{op} as plain operators",
    name: str = Rewrite.name,
) -> Callable[[Replace], Replace]:
    """Declares a lowering of these operators, or of any if none is named.

    It applies on releases `before` a version, and `when` a condition holds. With neither, it applies where
    the release lacks the operator.
    """

    def applies(target: Target, node: ir.Node) -> bool:
        if (op_types and node.op_type not in op_types) or (before and target.platform.at_least(before)):
            return False
        return when(target, node) if when else bool(before) or target.lacks(node)

    def declare(function: Replace) -> Replace:
        REWRITES[function.__module__].append(Rewrite(applies, partial(call, function), detail, name))
        return function

    return declare


def in_domain(domain: str) -> Condition:
    return lambda target, node: node.domain == domain


def call(function: Callable[..., Results], build: Builder, node: ir.Node) -> Results:
    """Calls a lowering with the inputs and attributes that its parameters ask for."""
    spec = inspect.getfullargspec(function)
    attributes = {name: node.attributes[name].value for name in spec.kwonlyargs if name in node.attributes}
    return function(*(build, node, *node.inputs)[: len(spec.args)], **attributes)


def apply_rewrites(model: ir.Model, target: Target, rewrites: Sequence[Rewrite]) -> list[Repair]:
    """Goes round until nothing changes, since a replacement may itself hold an operator that is lacking."""
    changed: dict[tuple[str, str], list[str]] = defaultdict(list)
    for _ in range(_MOST_ROUNDS):
        candidates = {
            node: [each for each in rewrites if each.applies(target, node)]
            for node in model.graph.all_nodes()
            if node.op_type not in target.plugin_ops
        }
        if not any(candidates.values()):
            break
        annotate(model, target.sizes)
        build, progress = Builder(model.graph, "lowered"), False
        for node, options in candidates.items():
            if rewrite := next((each for each in options if _replaced(build, node, each)), None):
                changed[rewrite.name, rewrite.detail.format(op=node.op_type)].append(label(node))
                progress = True
        drop_unused(model)
        if not progress:
            break
    return [Repair(name=name, detail=detail, nodes=tuple(nodes)) for (name, detail), nodes in changed.items()]


def _replaced(build: Builder, node: ir.Node, rewrite: Rewrite) -> bool:
    results = rewrite.replace(build.at(node, label(node)), node)
    missing = (old for old, new in zip_longest(node.outputs, results or ()) if old and not new)
    if results is None or any(map(is_used, missing)):
        return False
    node.name = label(node)
    replace_node(node, results)
    return True


def drop_unused(model: ir.Model) -> None:
    remove_unused(model)
    RemoveUnusedOpsetsPass()(model)


def keep_in_fp32(value: ir.Value) -> ir.Value:
    """Marks a new tensor, and with it the new ones that lead to it, as too fine for FP16 in any build."""
    value.meta[_IN_FP32] = True
    return value


def kept_in_fp32(model: ir.Model) -> list[str]:
    return [name_of(value) for value in results_of(model.graph) if value.meta.get(_IN_FP32)]


def like(value: ir.Value, numbers: float | np.ndarray) -> np.ndarray:
    """Numbers in a tensor's element type."""
    return np.asarray(numbers, (value.dtype or ir.DataType.FLOAT).numpy())
