"""`task: classify` turns a classifier's output, in whatever form, into `probabilities` [N, C]."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.errors import EngineryError, Unsupported
from converters.graph.editing import Builder
from converters.graph.names import name_of
from converters.graph.shapes import fixed_sizes, is_float
from converters.heads import scores
from converters.heads.classification import is_selected, ranked_scores
from converters.predictor.outputs import PROBABILITIES
from converters.predictor.runner import Arrays, Outputs


@dataclass(frozen=True)
class ClassVector:
    """This is the output that holds a score for each class."""

    value: ir.Value
    classes: int
    probabilities: bool

    def __str__(self) -> str:
        kind = "probabilities" if self.probabilities else "logits"
        return f"'{self.value.name}' read as the {kind} of {max(self.classes, 2)} classes"

    @classmethod
    def read(cls, outputs: Sequence[ir.Value], samples: Sequence[Outputs], labels: int = 0) -> "ClassVector":
        """`labels` is how many classes the model says that it has. Raises `Unsupported` if none fits."""
        widths = {value: width for value in outputs if (width := _width(value))}
        if not widths:
            chosen = next(filter(None, map(ranked_scores, outputs)), None)
            hint = f" The model has chosen its class, from the scores in '{chosen.name}'." if chosen else ""
            raise Unsupported(f"no output has one score for each class, as [N, classes].{hint}")
        value = scores.main_scores(widths, labels)
        if value is None:
            raise Unsupported(f"each of {', '.join(map(name_of, widths))} could hold the classes.")
        rows = [sample[name_of(value)].reshape(-1, widths[value]) for sample in samples]
        return cls(value, widths[value], scores.are_probabilities(value, rows, 1))

    def append(self, build: Builder) -> dict[str, ir.Value]:
        result = build.as_type(self.value, scores.FLOAT)
        if len(fixed_sizes(self.value)) != 2:
            result = build.op("Reshape", result, [-1, self.classes])
        if self.classes == 1:
            result = scores.append_two_classes(build, result, self.probabilities)
        result = build.op("Identity", result) if self.probabilities else build.op("Softmax", result, axis=1)
        result.dtype = scores.FLOAT
        return {PROBABILITIES: result}

    def decode(self, name: str, arrays: Outputs) -> Arrays:
        """What `append` computes, in NumPy. `name` is the one that `value` had."""
        rows = arrays[name].reshape(-1, self.classes).astype(np.float32)
        rows = scores.two_classes(rows, self.probabilities) if self.classes == 1 else rows
        return {PROBABILITIES: rows if self.probabilities else scores.softmax(rows)}


def raw_classifier(outputs: Sequence[ir.Value], samples: Sequence[Outputs]) -> ClassVector | None:
    """The scores of a model that says nothing of its task, unless its outputs speak against a classifier."""
    try:
        found = ClassVector.read(outputs, samples)
    except (Unsupported, EngineryError):
        return None
    if found.classes == 1 or any(_width(value) is None and not ranked_scores(value) for value in outputs):
        return None
    lengths = [
        np.linalg.norm(sample[name_of(found.value)].reshape(-1, found.classes), axis=1) for sample in samples
    ]
    is_embedding = bool(lengths) and np.allclose(np.concatenate(lengths), 1, atol=1e-3)
    return found if found.probabilities or not is_embedding else None


def _width(value: ir.Value) -> int | None:
    """The length of a sample's one axis of scores."""
    sizes = fixed_sizes(value)
    wide = [size for size in sizes[1:] if size != 1]
    if not sizes or not is_float(value) or len(wide) > 1 or is_selected(value) or _holds_indices(value):
        return None
    return wide[0] if wide else 1


def _holds_indices(value: ir.Value) -> bool:
    node = value.producer()
    source = node.inputs[0] if node and node.op_type == "Cast" else None
    return bool(source and source.dtype and source.dtype.is_integer())
