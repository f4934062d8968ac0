"""This module draws a picture in which a detector finds something, to check its engine with no sample.

A detector sees nothing in noise, and neither does most any broken engine. So random shapes are painted one
after another, and each is kept if it raises the detector's best scores.
"""

import math
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters.data.dataset import fitted
from converters.data.generated import probe
from converters.evaluate.runtime import Session
from converters.graph.cutting import set_outputs
from converters.graph.editing import constant_of
from converters.graph.files import load_graph
from converters.graph.interface import Interface
from converters.predictor.runner import Arrays

_MOST_SHAPES = 3000
_BEST = 4
# Half way from the threshold to certainty, a detection outlasts INT8's rounding.
_CLEAR = 0.5
_STRIDE = 32


def with_objects(graph: Path, interface: Interface, feeds: list[Arrays]) -> list[Arrays]:
    """The feeds with the drawing in place of each picture; unchanged if the graph has no scores to raise."""
    spec = next((spec for spec in interface.inputs if spec.layout), None)
    model = load_graph(graph)
    if spec is None or (cut := _score_cut(model)) is None:
        return feeds
    scores, threshold = cut
    set_outputs(model, [scores])
    session, start = Session(model), probe(interface, "min")
    order = (0, 1, 2, 3) if spec.layout == "nchw" else (0, 3, 1, 2)

    def filled(batch: np.ndarray, like: Arrays) -> Arrays:
        values = fitted(batch.transpose(np.argsort(order)), like[spec.name].shape)
        return like | {spec.name: np.ascontiguousarray(values, spec.dtype)}

    def best(picture: np.ndarray) -> np.ndarray:
        (found,) = session.run(filled(picture[None], start)).values()
        return np.sort(found[: max(len(found) // len(start[spec.name]), 1)], axis=None)[-_BEST:]

    picture = start[spec.name].transpose(order)[0].astype(np.float32)
    darkest, brightest = picture.min((1, 2)), picture.max((1, 2))
    rng, reached = np.random.default_rng(0), best(picture)
    for _ in range(_MOST_SHAPES):
        if reached[-1] >= threshold + _CLEAR * (1 - threshold):
            break
        trial = _painted(picture, darkest + rng.random(len(picture)) * (brightest - darkest), rng)
        if (found := best(trial)).sum() > reached.sum():
            picture, reached = trial, found
    # Moved by whole strides, the object stays as clear, and the samples of a batch have different boxes.
    steps = sorted(product(range(-2, 3), repeat=2), key=lambda step: math.hypot(*step))
    moved = cycle(np.roll(picture, np.multiply(step, _STRIDE), axis=(1, 2)) for step in steps)
    return [filled(np.stack(list(islice(moved, len(feed[spec.name])))), feed) for feed in feeds]


def _score_cut(model: ir.Model) -> tuple[ir.Value, float] | None:
    """The first tensor that the graph holds against a threshold between 0 and 1, and that threshold."""
    places = {"Greater": (0, 1), "GreaterOrEqual": (0, 1), "Less": (1, 0), "NonMaxSuppression": (1, 4)}
    for node in model.graph:
        if node.op_type in places and len(node.inputs) > max(places[node.op_type]):
            scores, bound = (node.inputs[place] for place in places[node.op_type])
            constant = constant_of(bound)
            if scores and constant is not None and constant.size == 1 and 0 < constant.item() < 1:
                return scores, constant.item()
    return None


def _painted(picture: np.ndarray, colour: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With one more ellipse or box, mostly near the middle and mirrored, as faces and vehicles are."""
    _, height, width = picture.shape
    rows, columns = np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width)
    (y, x), (tall, wide) = rng.normal(0, 0.3, 2), rng.uniform(0.15, 0.7) ** 2 * rng.uniform(0.4, 1.6, 2)
    columns = np.abs(columns) * np.sign(x) if rng.random() < 0.6 else columns
    power = rng.choice([2, 8])
    inside = np.abs((rows - y) / tall) ** power + np.abs((columns - x) / wide) ** power <= 1
    cover = (inside * rng.uniform(0.3, 1)).astype(np.float32)
    return np.asarray(picture + cover * (colour.astype(np.float32)[:, None, None] - picture))
