"""These functions tell when a classifier does no better than guessing, and find out why."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from converters.data.dataset import Sample
from converters.errors import EngineryError
from converters.evaluate.accuracy import Baseline
from converters.graph.editing import constant_of
from converters.graph.interface import Interface
from converters.graph.names import key
from converters.graph.operators import op
from converters.graph.structure import sole_reader
from converters.predictor.runner import Arrays
from converters.settings.preprocess import as_typed

_MOST_SAMPLES = 32
# As shares of the way from chance to no errors.
_NEAR, _A_WORKING_MODEL, _A_CLEAR_GAIN = 0.05, 0.75, 0.25
_BAD_LUCK = 0.01
_USUAL = (
    ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    ((0.0,), (255.0,)),
    ((127.5,), (127.5,)),
    ((0.0,), (1.0,)),
    ((123.68, 116.779, 103.939), (1.0,)),
)
"""Means and deviations in RGB order: PyTorch's, 0..1, -1..1, raw pixels and Caffe's."""
_SHIFTS = {
    0: "",
    1: "the labels count from 1, where the model counts from 0",
    -1: "the model has a background class at 0, so each label must be 1 higher",
}


class Cause(NamedTuple):
    """A cause is one or more mistakes that would explain a top-1 near chance."""

    top1: float
    """With it corrected."""
    words: str
    mistakes: int = 1


def near_chance(predicted: np.ndarray, labels: np.ndarray, classes: int) -> bool:
    """Whether guessing explains the hits, and bad luck in a working model does not."""
    count, hits = len(labels), int((predicted == labels).sum())
    # Always naming the commonest class is guessing too.
    chance = max(1 / classes, hits / count if len(set(predicted)) == 1 and len(set(labels)) > 1 else 0)
    margin = max(2 * math.sqrt(chance * (1 - chance) / count), _NEAR * (1 - chance))
    if chance == 1 or hits / count > chance + margin:
        return False
    return _at_most(hits, count, chance + _A_WORKING_MODEL * (1 - chance)) < _BAD_LUCK


def _at_most(hits: int, count: int, share: float) -> float:
    """The binomial distribution's lower tail."""
    ways = (math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1) for k in range(hits + 1))
    hit, miss = math.log(share), math.log(1 - share)
    return sum(math.exp(way + k * hit + (count - k) * miss) for k, way in enumerate(ways))


def likely_cause(
    model: ir.Model, interface: Interface, samples: Sequence[Sample], predicted: np.ndarray
) -> str:
    """Tries the usual mistakes on labelled samples, which gave `predicted`. Empty if none fits."""
    labels = np.array([sample.label for sample in samples])
    top1 = float((predicted == labels).mean())
    needed = top1 + max(_A_CLEAR_GAIN * (1 - top1), 3 / min(len(samples), _MOST_SAMPLES))
    causes = [*_shifted(predicted, labels, [])]
    if max(cause.top1 for cause in causes) < needed:
        for mistakes, other in _other_preprocessing(model, interface, samples[:_MOST_SAMPLES]):
            causes += _shifted(other, labels[: len(other)], mistakes)
    best = max(causes, key=lambda cause: cause.top1)
    # The simplest of those that explain it about as well. A scale near the right one does, so the best wins.
    close = [cause for cause in causes if cause.top1 >= 0.9 * best.top1]
    best = min(close, key=lambda cause: (cause.mistakes, -cause.top1))
    renumbered = _renumbered(predicted, labels)
    if renumbered.top1 > max(best.top1 / 0.9, needed):
        best = renumbered
    return f"Likely cause: {best.words}. With that, top-1 is {best.top1:.0%}." if best.top1 >= needed else ""


def _shifted(predicted: np.ndarray, labels: np.ndarray, mistakes: Sequence[str]) -> Iterator[Cause]:
    for shift, shifted in _SHIFTS.items():
        words = ", and ".join(filter(None, (" and ".join(mistakes), shifted)))
        yield Cause(float((predicted + shift == labels).mean()), words, len(mistakes) + bool(shift))


def _renumbered(predicted: np.ndarray, labels: np.ndarray) -> Cause:
    """Pairs each class with one label. A pair that was seen once shows nothing."""
    pairs: dict[int, int] = {}
    hits = 0
    for (given, label), count in Counter(zip(predicted.tolist(), labels.tolist(), strict=True)).most_common():
        if count > 1 and given not in pairs and label not in pairs.values():
            pairs[given], hits = label, hits + count
    moved = [f"label {label} is its class {given}" for given, label in pairs.items() if given != label]
    words = f"the labels number the classes differently from the model ({', '.join(moved[:3])})"
    return Cause(hits / len(labels) if len(moved) > 1 else 0, words)


def _other_preprocessing(
    model: ir.Model, interface: Interface, samples: Sequence[Sample]
) -> Iterator[tuple[list[str], np.ndarray]]:
    """The model's classes under each other colour order and usual scale, the least changed first."""
    spec, *others = interface.inputs
    if others or not spec.layout:
        return
    given = (spec.preprocess.mean, spec.preprocess.std) if spec.preprocess else ((0.0,), (1.0,))
    plain, own_scale = _unfolded(model, *map(np.array, given))
    axis = 0 if spec.layout == "nchw" else 2
    fed = [np.moveaxis(sample.read()[spec.name], axis, -1) for sample in samples]
    pixels = unscaled = [values * given[1] + given[0] for values in fed]
    from_files = all(np.abs(values - np.rint(values).clip(0, 255)).max() < 0.2 for values in pixels)
    if not from_files:  # arrays, on a scale of their own
        low, high = min(values.min() for values in fed), max(values.max() for values in fed)
        pixels = [(values - low) * (255 / max(float(high - low), 1e-12)) for values in fed]
    dtype = plain.graph.inputs[0].dtype
    assert dtype is not None
    channels = pixels[0].shape[-1]
    order = "bgr" if spec.preprocess and spec.preprocess.color == "bgr" else "rgb"

    def read(index: int, swap: bool, scale: tuple | None) -> Arrays:
        values, (mean, std) = (pixels[index], scale) if scale else (unscaled[index], own_scale)
        values = ((values[..., ::-1] if swap else values) - mean) / std
        return {spec.name: np.ascontiguousarray(np.moveaxis(values, -1, axis), dtype.numpy())}

    scales = _USUAL if dtype.is_floating_point() else ()
    # The first pair changes nothing.
    _, *changes = product((None, *scales), (False, True) if channels == 3 else (False,))
    for usual, swap in changes:
        color = order[::-1] if swap else order
        scale = usual and tuple(part[:: -1 if color == "bgr" else 1][:channels] for part in usual)
        changed = [Sample(s.name, s.digest, partial(read, i, swap, scale)) for i, s in enumerate(samples)]
        try:
            found = Baseline(plain, interface, changed).predictions()
        except EngineryError:  # NaN, at a scale that the model is not made for
            continue
        words = [f"the colour order should be `color: {color}`"] * swap
        words += [f"the scale should be {as_typed(*scale)}"] if scale else []
        words[-1] += "" if from_files else ", in the arrays as they are saved"
        if found:
            yield words, found[0]


def _unfolded(model: ir.Model, mean: np.ndarray, std: np.ndarray) -> tuple[ir.Model, tuple]:
    """The model without what `preprocess.fold` put in it, and the mean and deviation that apply in all."""
    plain = model.clone()
    pixels = plain.graph.inputs[0]
    while (node := sole_reader(pixels)) and key(node).startswith("preprocess/"):
        if op(node) == "Cast":
            pixels.type = ir.TensorType(ir.DataType(node.attributes["to"].as_int()))
        else:
            operand = constant_of(node.inputs[1])
            assert operand is not None
            if op(node) == "Sub":
                mean = mean + operand.ravel() * std
            else:
                std = std / operand.ravel()
        ir.convenience.replace_all_uses_with(node.outputs[0], pixels)
        plain.graph.remove(node, safe=True)
    return plain, (mean, std)
