"""This module works out indices that depend on the sizes of the inputs, but not on their values."""

import numpy as np
import onnx_ir as ir

from converters.graph.editing import constant_of
from converters.graph.operators import SHAPE_ONLY
from targets.tracing.annotation import traced

# What these make of sizes follows one rule at every size, so a few sizes show it. A remainder would not.
_REGULAR = {"Add", "Cast", "Concat", "ConstantOfShape", "Expand", "Gather", "Identity", "Mul", "Range"}
_REGULAR |= {"Reshape", "Slice", "Split", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze", "Where"}

_Arrays = list[np.ndarray]


def folded(value: ir.Value, opset: int) -> _Arrays | None:
    """The tensor at each size that `annotate` traced. None if it depends on data."""
    return _worked_out(value, len(traced(value)), opset, {}) or None


def _worked_out(value: ir.Value, count: int, opset: int, done: dict[ir.Value, _Arrays]) -> _Arrays | None:
    if value in done:
        return done[value]
    if (fixed := constant_of(value)) is not None:
        return [fixed] * count
    node, seen = value.producer(), traced(value)
    if node is None or node.domain or any(known.from_data for known in seen):
        return None
    if node.op_type in SHAPE_ONLY:
        sizes = [known.value for known in seen if known.value is not None]
        return sizes if len(sizes) == count else None
    inputs = {}
    for source in filter(None, node.inputs):
        if (arrays := _worked_out(source, count, opset, done)) is None:
            return None
        inputs[source.name or ""] = arrays
    if not _is_regular(node, list(inputs.values())):
        return None
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset})
    runs = [evaluator.run(None, {name: each[size] for name, each in inputs.items()}) for size in range(count)]
    for result, *results in zip(node.outputs, *runs, strict=True):
        done[result] = [np.asarray(each) for each in results]
    return done[value]


def _is_regular(node: ir.Node, inputs: list[_Arrays]) -> bool:
    """PyTorch compares each size that it expands to with -1, which is false at every size."""
    if node.op_type == "Equal":
        return all((each >= 0).all() for each in inputs[0]) and all((each < 0).all() for each in inputs[-1])
    return node.op_type in _REGULAR
