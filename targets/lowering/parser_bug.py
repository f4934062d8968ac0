"""This module describes valid nodes that a release's parser gets wrong, for both the check and lowering.

The source is each release's importer in onnx/onnx-tensorrt, read up to 10.1.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from converters.graph.editing import Builder
from targets.lowering.rewrite import REWRITES, Replace, Results, Rewrite, Target, call
from targets.platform import Platform

WRONG = "so the engine would be wrong"
LOWERED = "`enginery build` writes it as the release needs."
FIX_SIZES = "Give its input a fixed height and width, and `enginery build` rewrites it."
DEFAULTS = "{op}'s defaults written out"
_FIRST_UNREAD = "10.2"

WORKED_AROUND: list["ParserBug"] = []


@dataclass(frozen=True)
class ParserBug:
    """A parser bug decorates the lowering that works around it. The check then reports it too."""

    op_types: Collection[str]
    shows: Callable[[ir.Node], bool]
    cause: str
    detail: str = DEFAULTS
    """What the report says of the workaround."""
    before: str | None = _FIRST_UNREAD
    """None for a bug that TensorRT-RTX, the newest parser, still has."""
    since: str = "7.0"
    fix: str = LOWERED
    by_shape: bool = False
    """It shows in the inputs' shapes, which only tracing may find."""

    def is_certain(self, platform: Platform, node: ir.Node) -> bool:
        is_past = self.before and platform.at_least(self.before)
        return not is_past and self.concerns(platform, node) and self.shows(node)

    def concerns(self, platform: Platform, node: ir.Node) -> bool:
        """By operator and release alone. A bug that 10.1 still has may be in any later parser."""
        if node.domain or node.op_type not in self.op_types or not platform.at_least(self.since):
            return False
        return not self.before or self.before == _FIRST_UNREAD or not platform.at_least(self.before)

    def __call__(self, workaround: Replace) -> Replace:
        def applies(target: Target, node: ir.Node) -> bool:
            is_unseen = self.by_shape and any(each and each.shape is None for each in node.inputs)
            return self.concerns(target.platform, node) and (is_unseen or self.shows(node))

        def if_shown(build: Builder, node: ir.Node) -> Results:
            return call(workaround, build, node) if self.shows(node) else None

        REWRITES[workaround.__module__].append(Rewrite(applies, if_shown, self.detail))
        WORKED_AROUND.append(self)
        return workaround
