"""These functions tell probabilities from logits, and choose the output that holds a model's class scores."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError
from converters.graph.editing import Builder, constant_of
from converters.graph.names import name_of
from converters.graph.operators import QDQ, RESHAPES, WEIGHTED, op
from converters.graph.structure import ancestors

FLOAT = ir.DataType.FLOAT
_SLACK = 5e-3  # float16's sums
_SQUASHING = frozenset({"Softmax", "Sigmoid", "HardSigmoid", "Hardmax"})
_OF_THE_FIRST = RESHAPES | QDQ | {"Cast", "Resize", "Slice", "Split", "Gather", "Clip", "Dropout"}
_OF_THE_FIRST |= {"ReduceMean", "ReduceMax", "GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool"}
_OF_ALL = frozenset({"Concat", "Mean", "Sum", "Add", "Sub", "Mul", "Div", "Max", "Min"})


def is_squashed(value: ir.Value) -> bool:
    """Whether the tensor is a Softmax's or a Sigmoid's result, or is gathered or averaged from such."""
    pending, seen = [value], set()
    while pending:
        node = pending.pop().producer()
        if node is None or op(node) not in _SQUASHING | _OF_THE_FIRST | _OF_ALL:
            return False
        if node not in seen and op(node) not in _SQUASHING and not _clips_to_unit(node):
            sources = node.inputs[:1] if op(node) in _OF_THE_FIRST else node.inputs
            pending += [each for each in sources if each and constant_of(each) is None]
        seen.add(node)
    return True


def _clips_to_unit(node: ir.Node) -> bool:
    bounds = map(constant_of, node.inputs[1:]) if op(node) == "Clip" else ()
    return [None if bound is None else bound.item() for bound in bounds] == [0, 1]


def add_up_to_one(samples: Sequence[np.ndarray], axis: int) -> bool:
    return bool(samples) and all(
        each.shape[axis] > 1 and each.min() >= 0 and np.abs(each.sum(axis, np.float64) - 1).max() <= _SLACK
        for each in samples
    )


def in_unit_range(samples: Sequence[np.ndarray]) -> bool:
    return all(each.min() >= -_SLACK and each.max() <= 1 + _SLACK for each in samples)


def are_probabilities(value: ir.Value, samples: Sequence[np.ndarray], axis: int) -> bool:
    """If not they are logits, as a LogSoftmax's results are too. `axis` holds the classes."""
    if is_squashed(value) and not in_unit_range(samples):
        raise EngineryError(
            f"Output '{value.name}' holds probabilities that were scaled or added up, beyond 0 to 1.",
            "Name the result of the Softmax or Sigmoid itself in `outputs`, or remove `task`.",
        )
    return is_squashed(value) or add_up_to_one(samples, axis)


def main_scores(classes: Mapping[ir.Value, int], labels: int = 0) -> ir.Value | None:
    """Among outputs with these numbers of classes, the one that the others only lead up to or assist.

    An auxiliary classifier has the same classes, and branches off earlier. None if several heads are equals.
    """
    sources = {value: ancestors([value]) for value in classes}
    last = [value for value in classes if not any(value in sources[o] for o in classes if o is not value)]
    last = [value for value in last if classes[value] == labels] or last
    last = [value for value in last if "aux" not in name_of(value).lower()] or last
    if len({classes[value] for value in last}) > 1:
        return None
    depths = {value: sum(op(each.producer()) in WEIGHTED for each in sources[value]) for value in last}
    deepest = [value for value in last if depths[value] == max(depths.values())]
    return deepest[0] if len(deepest) == 1 else None


def append_two_classes(build: Builder, scores: ir.Value, probabilities: bool) -> ir.Value:
    """A binary model's one score, on axis 1, as those of class 0 and class 1."""
    if probabilities:
        return build.op("Concat", build.op("Sub", 1.0, scores), scores, axis=1)
    return build.op("Concat", build.op("Mul", scores, -0.5), build.op("Mul", scores, 0.5), axis=1)


def two_classes(scores: np.ndarray, probabilities: bool) -> np.ndarray:
    return np.concatenate([1 - scores, scores] if probabilities else [-scores / 2, scores / 2], axis=1)


def softmax(logits: np.ndarray) -> np.ndarray:
    """Along axis 1."""
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))
