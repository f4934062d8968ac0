"""This module holds recorded inputs and results, and makes batches of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from converters.data.generated import probe
from converters.graph.interface import BATCH, Interface
from converters.predictor.runner import Arrays
from converters.settings.shapes import Span


@dataclass(frozen=True)
class Run:
    feeds: Arrays
    outputs: Arrays


def batch_axes(interface: Interface) -> dict[str, int]:
    """Where each input has the batch. One that all images share, such as a threshold, is left out.

    A fixed batch is the first size of the main input, and is in every input that starts with that size.
    """
    inputs = interface.inputs
    if named := {spec.name: spec.shape.index(BATCH) for spec in inputs if BATCH in spec.shape}:
        return named
    main = max(inputs, key=lambda spec: (bool(spec.layout), len(spec.shape)))
    if not main.shape or not isinstance(main.shape[0], int):
        return {}
    return {spec.name: 0 for spec in inputs if spec.shape[:1] == main.shape[:1]}


def sample_feeds(interface: Interface, batched: Collection[str]) -> list[Arrays]:
    """Single images. The last two have the largest shapes, and differ only in the batched inputs."""
    single = interface.model_copy(update={"axes": interface.axes | {BATCH: Span()}})
    first, second = probe(single, "max", seed=1), probe(single, "max", seed=2)
    second |= {name: array for name, array in first.items() if batched and name not in batched}
    varies = any(span.min < span.max for span in single.axes.values())
    return [probe(single, "min", seed=0), first, second] if varies else [first, second]


def batch_of(runs: Sequence[Run], count: int) -> list[Run]:
    """The last two runs in an order with no period, which no shift or reversal of the batch preserves."""
    return [runs[-2 + place.bit_count() % 2 if place < count - 1 else -1] for place in range(count)]


def batched_feeds(runs: Sequence[Run], interface: Interface) -> Arrays:
    feeds = dict(runs[0].feeds)
    for spec in interface.inputs:
        if BATCH in spec.shape:
            feeds[spec.name] = np.concatenate([run.feeds[spec.name] for run in runs], spec.shape.index(BATCH))
    return feeds


def together(runs: Sequence[Run], interface: Interface, count: int) -> Run:
    """A batch of `count` images, and what a graph gives for it if each result is the image's own."""
    members = batch_of(runs, count)
    outputs = {name: np.concatenate([run.outputs[name] for run in members]) for name in members[0].outputs}
    return Run(batched_feeds(members, interface), outputs)
