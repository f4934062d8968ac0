"""This module gives the inputs on which an engine is checked, and samples for a model with no data."""

from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from converters.data.axes import fixed_batch, is_batched
from converters.data.dataset import Sample, fitted, open_samples
from converters.data.entry import Part
from converters.data.generated import probe
from converters.graph.interface import BATCH, Input, Interface, Size
from converters.predictor.runner import Arrays
from converters.settings.shapes import Span

_SAMPLES_FOR_RANGE = 4


def recorded_inputs(
    interface: Interface, data: Path | None, at_least: int = 1, part: Part = "train"
) -> list[Arrays]:
    """Feeds at the smallest and at the largest shapes: from the data if there is any, else generated.

    Each of the two sizes is repeated until it has had `at_least` samples.
    """
    ends: tuple[Size, ...] = ("min", "max")
    sizes = [size for size in ends for _ in range(0, at_least, getattr(interface.batch, size))]
    if data is None:
        return [probe(interface, size, seed) for seed, size in enumerate(sizes)]
    feeds = []
    with open_samples(data, interface, part) as samples:
        supply = cycle(samples)
        for size in sizes:
            count = fixed_batch(interface) or getattr(interface.batch, size)
            rows = [sample.read() for sample in islice(supply, count)]
            feeds.append({spec.name: _filled(spec, rows, interface, size) for spec in interface.inputs})
    return feeds


def with_ranges_of(data: Path, interface: Interface, part: Part = "train") -> Interface:
    """Gives each float input that states no scale about the range of the data, for generated values.

    Far outside it, a sound engine would clip or overflow. Two digits of each end give no sample away.
    """
    feeds = recorded_inputs(interface, data, _SAMPLES_FOR_RANGE, part)

    def ranged(spec: Input) -> Input:
        if spec.range or spec.preprocess or np.dtype(spec.dtype).kind != "f":
            return spec
        values = np.concatenate([feed[spec.name].ravel() for feed in feeds]).astype(np.float32)
        # Generated values are spread evenly, but for a picture's, which crowd in the middle.
        ends = np.percentile(values, (0, 100) if spec.layout else (5, 95))
        ends = ends if ends[0] < ends[1] else np.percentile(values, (0, 100))
        return spec.model_copy(update={"range": tuple(float(f"{end:.2g}") for end in ends)})

    return interface.model_copy(update={"inputs": tuple(map(ranged, interface.inputs))})


def _filled(spec: Input, rows: list[Arrays], interface: Interface, size: Size) -> np.ndarray:
    shape = interface.shape_at(spec, size)
    if not is_batched(spec, interface):
        return fitted(rows[0][spec.name], shape)
    return fitted(np.stack([fitted(row[spec.name], shape[1:]) for row in rows]), shape)


def generated_samples(interface: Interface, count: int) -> list[Sample]:
    return [
        Sample(f"generated input {seed}", seed.to_bytes(4), partial(_generated, interface, seed))
        for seed in range(count)
    ]


def _generated(interface: Interface, seed: int) -> Arrays:
    """The same whatever the engine's batch is, since results that rest on it are shared between batches."""
    feeds = probe(interface.model_copy(update={"axes": {**interface.axes, BATCH: Span()}}), seed=seed)
    return {
        spec.name: feeds[spec.name][0] if is_batched(spec, interface) else feeds[spec.name]
        for spec in interface.inputs
    }
