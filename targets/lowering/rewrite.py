"""What a lowering of one node is, and the loop that applies them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from converters.findings import Repair
from converters.graph.editing import Builder, replace_value
from targets.catalogue.operators import operators_of
from targets.check.rules.operators import refused_attribute
from targets.check.rules.parser_bugs import Misreading
from targets.check.traced_graph import label
from targets.platform import Platform
from targets.tracing.annotation import annotate
from targets.tracing.sizes import Sizes

Results = Sequence[ir.Value | None] | None
"""Fresh tensors for a node's outputs, in order. None declines, and leaves the node for the check to name."""

_MOST_ROUNDS = 6
_IN_FP32 = "in_fp32"


@dataclass(frozen=True)
class Target:
    """What a graph is lowered to."""

    platform: Platform
    opset: int
    sizes: Sizes
    plugin_ops: Collection[str] = ()

    def lacks(self, node: ir.Node) -> bool:
        """The parser knows operators by name alone, but it means ONNX's, not another domain's."""
        native = not node.domain and node.op_type in operators_of(self.platform).native
        return not native or not onnx.defs.has(node.op_type, self.opset)

    def refuses_attribute(self, node: ir.Node) -> bool:
        restrictions = operators_of(self.platform).restrictions.get(node.op_type, ())
        return any(refused_attribute(node, each) for each in restrictions)


@dataclass(frozen=True)
class Rewrite:
    op_types: Collection[str] | None
    """None for any."""
    replace: Callable[[Builder, ir.Node], Results]
    wanted: Callable[[Target, ir.Node], bool] = Target.lacks
    detail: str = "{op} as plain operators"
    name: str = "lower_operator"

    def fits(self, target: Target, node: ir.Node) -> bool:
        return (self.op_types is None or node.op_type in self.op_types) and self.wanted(target, node)


def mending(
    misreading: Misreading,
    replace: Callable[[Builder, ir.Node], Results],
    detail: str,
    by_shape: bool = False,
) -> Rewrite:
    """`by_shape`: the fault shows in the inputs' shapes, which only tracing may find."""

    def wanted(target: Target, node: ir.Node) -> bool:
        if not misreading.concerns(target.platform, node):
            return False
        return misreading.shows(node) or (
            by_shape and any(each and each.shape is None for each in node.inputs)
        )

    def if_shown(build: Builder, node: ir.Node) -> Results:
        return replace(build, node) if misreading.shows(node) else None

    return Rewrite(misreading.op_types, if_shown, wanted, detail)


def apply_rewrites(model: ir.Model, target: Target, rewrites: Sequence[Rewrite]) -> list[Repair]:
    """Goes round until nothing changes, since a replacement may itself hold an operator that is lacking."""
    changed: dict[tuple[str, str], list[str]] = {}
    for _ in range(_MOST_ROUNDS):
        work = {
            node: [each for each in rewrites if each.fits(target, node)]
            for node in model.graph.all_nodes()
            if node.op_type not in target.plugin_ops
        }
        if not any(work.values()):
            break
        annotate(model, target.sizes)
        build = Builder(model.graph, "lowered")
        done = [
            (node, next((each for each in options if _replaced(build, node, each)), None))
            for node, options in work.items()
        ]
        for node, rewrite in done:
            if rewrite:
                changed.setdefault((rewrite.name, rewrite.detail.format(op=node.op_type)), []).append(
                    node.name or node.op_type
                )
        drop_unused(model)
        if not any(rewrite for _, rewrite in done):
            break
    return [Repair(name=name, detail=detail, nodes=tuple(nodes)) for (name, detail), nodes in changed.items()]


def _replaced(build: Builder, node: ir.Node, rewrite: Rewrite) -> bool:
    graph = node.graph
    assert graph is not None
    results = rewrite.replace(build.at(node, label(node)), node)
    pairs = list(zip(node.outputs, [*(results or ()), *[None] * len(node.outputs)], strict=False))
    if results is None or any(new is None and is_used(old) for old, new in pairs):
        return False
    node.name = label(node)
    for old, new in pairs:
        if new is not None and old.name:
            replace_value(old, new)
    graph.remove(node, safe=True)
    return True


def drop_unused(model: ir.Model) -> None:
    from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

    RemoveUnusedNodesPass()(model)
    RemoveUnusedOpsetsPass()(model)


def keep_in_fp32(value: ir.Value) -> ir.Value:
    """Marks a new tensor, and with it the new ones that lead to it, as too fine for FP16 in any build."""
    value.meta[_IN_FP32] = True
    return value


def kept_in_fp32(model: ir.Model) -> list[str]:
    results = (value for node in model.graph for value in node.outputs)
    return [value.name or "" for value in results if value.meta.get(_IN_FP32)]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def operands(node: ir.Node, count: int) -> list[ir.Value]:
    """The first inputs, which the operator's definition requires."""
    values = [value for value in node.inputs[:count] if value is not None]
    assert len(values) == count, f"{node.op_type} has too few inputs"
    return values


def like(value: ir.Value, numbers: float | np.ndarray) -> np.ndarray:
    """Numbers in a tensor's element type."""
    return np.asarray(numbers, (value.dtype or ir.DataType.FLOAT).numpy())


def fixed_sizes(value: ir.Value) -> list[int | None]:
    """The size of each axis, or None where it is dynamic. Empty if even the rank is unknown."""
    return [size if isinstance(size, int) else None for size in value.shape or ()]
