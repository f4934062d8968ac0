"""This lowering writes Einsum as Transpose, MatMul and ReduceSum.

Axes that a MatMul has no place for are broadcast as its batch axes. So no Reshape is needed, and any axis
may be dynamic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from converters.graph.editing import Builder
from targets.lowering.indices import counting
from targets.lowering.rewrite import Results, Target, like, lowers
from targets.platform import Platform

_ELLIPSIS_AXES = "01234567"
_NO_ROW, _NO_COLUMN = "<", ">"


class _Term(NamedTuple):
    value: ir.Value
    axes: str
    """A letter for each axis."""


def _spelled_out(equation: str, inputs: Sequence[ir.Value]) -> tuple[list[_Term], str] | None:
    """The terms and the result's axes, with digits for an ellipsis. None if a rank is unknown."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, widest = [], ""
    for value, axes in zip(inputs, left.split(","), strict=True):
        if "..." in axes and value.shape is None:
            return None
        count = len(value.shape or ()) - len(axes) + 3 if "..." in axes else 0
        digits = _ELLIPSIS_AXES[:count][::-1]  # numbered from the right, as broadcasting aligns them
        widest = max(widest, digits, key=len)
        terms.append(_Term(value, axes.replace("...", digits)))
    if not arrow:
        result = "..." + "".join(sorted(axis for axis in left if axis.isalpha() and left.count(axis) == 1))
    return terms, result.replace("...", widest)


def _aligned(build: Builder, term: _Term, axes: str) -> ir.Value:
    """In the order of `axes`, with a size of 1 for each that it lacks."""
    order = [term.axes.index(axis) for axis in axes if axis in term.axes]
    value = term.value if order == sorted(order) else build.op("Transpose", term.value, perm=order)
    lacking = [place for place, axis in enumerate(axes) if axis not in term.axes]
    return build.along("Unsqueeze", value, lacking) if lacking else value


def _diagonal(build: Builder, term: _Term) -> _Term:
    """With each repeated axis taken where both of its places agree."""
    value, axes = term
    for second in reversed(range(len(axes))):
        if (first := axes.index(axes[second])) < second:
            size = build.op("Gather", build.op("Shape", value), first)
            places = (counting(build, size, len(axes) - 1 - at) for at in (first, second))
            kept = build.op("Where", build.op("Equal", *places), value, like(term.value, 0))
            value, axes = (
                build.along("ReduceSum", kept, [second], keepdims=0),
                axes[:second] + axes[second + 1 :],
            )
    return _Term(value, axes)


def _summed(build: Builder, term: _Term, kept: str) -> _Term:
    gone = [place for place, axis in enumerate(term.axes) if axis not in kept]
    if not gone:
        return term
    left = "".join(axis for axis in term.axes if axis in kept)
    return _Term(build.along("ReduceSum", term.value, gone, keepdims=0), left)


def _product(build: Builder, one: _Term, other: _Term, kept: str) -> _Term:
    one, other = _summed(build, one, kept + other.axes), _summed(build, other, kept + one.axes)
    axes = "".join(dict.fromkeys(one.axes + other.axes))
    inner = next((axis for axis in reversed(axes) if axis not in kept), None)
    if inner is None:
        return _Term(build.op("Mul", _aligned(build, one, axes), _aligned(build, other, axes)), axes)
    row = next((axis for axis in reversed(one.axes) if axis not in other.axes), _NO_ROW)
    column = next((axis for axis in reversed(other.axes) if axis not in one.axes), _NO_COLUMN)
    batch = "".join(axis for axis in axes if axis not in (row, inner, column))
    factors = _aligned(build, one, batch + row + inner), _aligned(build, other, batch + inner + column)
    return _summed(build, _Term(build.op("MatMul", *factors), batch + row + column), kept)


def einsum_refused(platform: Platform, node: ir.Node) -> bool:
    equation = (node.attributes.get_string("equation") or "").replace(" ", "")
    terms = equation.split("->")[0].split(",")
    has_diagonal = any(len(set(term)) < len(term) for term in terms)
    return not platform.at_least("10.12") and ("." in equation or len(terms) > 2 or has_diagonal)


def _wanted(target: Target, node: ir.Node) -> bool:
    return target.lacks(node) or einsum_refused(target.platform, node)


@lowers("Einsum", when=_wanted)
def _einsum(build: Builder, node: ir.Node, *, equation: str = "") -> Results:
    inputs = list(filter(None, node.inputs))
    spelled = _spelled_out(equation, inputs)
    if spelled is None:
        return None
    terms, result = spelled
    total, *others = (_diagonal(build, term) for term in terms)
    for done, term in enumerate(others, start=1):
        total = _product(build, total, term, result + "".join(later.axes for later in others[done:]))
    value = _aligned(build, _summed(build, total, result), result)
    return [build.op("Identity", value) if value is inputs[0] else value]
