"""Valid nodes that a release's parser gets wrong, where a row of the catalogue can't state which.

The source is each release's importer in onnx/onnx-tensorrt, read up to 10.1.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from converters.editing import constant_of, input_of
from targets.check.blocker import Blocker
from targets.check.operators import WRONG
from targets.check.subject import LOWERED, Subject, fault
from targets.platform import Platform

_FIRST_UNREAD = "10.2"


@dataclass(frozen=True)
class Misreading:
    op_types: tuple[str, ...]
    shows: Callable[[ir.Node], bool]
    cause: str
    before: str = _FIRST_UNREAD

    def is_certain(self, platform: Platform, node: ir.Node) -> bool:
        return not platform.at_least(self.before) and self.is_possible(platform, node)

    def is_possible(self, platform: Platform, node: ir.Node) -> bool:
        """A fault that 10.1 still has may be in any later parser."""
        mended = self.before != _FIRST_UNREAD and platform.at_least(self.before)
        return not mended and not node.domain and node.op_type in self.op_types and self.shows(node)


def _has_negative_constant(node: ir.Node) -> bool:
    numbers = constant_of(input_of(node, 1))
    return numbers is not None and bool((numbers < 0).any())


def _has_no_axes(node: ir.Node) -> bool:
    if input_of(node, 1) is None:
        return bool(node.attributes.get_int("noop_with_empty_axes"))
    axes = constant_of(node.inputs[1])
    return axes is not None and not axes.size


INDEX_FROM_THE_END = Misreading(
    ("Gather",), _has_negative_constant, f"does not count a negative index from the end, {WRONG}", "8.2"
)
NO_AXES = Misreading(
    ("ReduceLogSum", "ReduceLogSumExp", "ReduceSum"), _has_no_axes, "misreads an empty list of axes", "10.0"
)
CROPPING = Misreading(("Pad",), _has_negative_constant, "takes no negative amount")
KERNEL_SHAPE = Misreading(
    ("Conv",),
    lambda node: constant_of(input_of(node, 1)) is None and "kernel_shape" not in node.attributes,
    "needs `kernel_shape` where its weights are computed or quantized",
)
UPPER = Misreading(
    ("Trilu",), lambda node: "upper" not in node.attributes, f"takes `upper` for 0 by default, {WRONG}"
)
SAMPLING_RATIO = Misreading(
    ("RoiAlign",),
    lambda node: "sampling_ratio" not in node.attributes,
    f"takes `sampling_ratio` for 1 by default, {WRONG}",
)
GRID_MODE = Misreading(
    ("GridSample",),
    lambda node: node.attributes.get_string("mode") in ("linear", "cubic"),
    f"knows the modes by their names before opset 20, and takes any other for nearest, {WRONG}",
)
_ALL = (INDEX_FROM_THE_END, NO_AXES, CROPPING, KERNEL_SHAPE, UPPER, SAMPLING_RATIO, GRID_MODE)


def misread_nodes(subject: Subject) -> Iterator[Blocker]:
    for node in subject.nodes:
        for each in _ALL:
            if node.op_type in subject.operators and each.is_certain(subject.platform, node):
                cause = f"{subject.platform.title}'s {node.op_type} {each.cause}."
                yield fault(node, "misread", cause, LOWERED)
