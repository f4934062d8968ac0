"""A graph's statistics are gathered here, in one pass over the samples."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, groupby, islice

import numpy as np
import onnx_ir as ir

from converters.data.dataset import Batch, Sample, read_batch
from converters.data.parallel import over_batches
from converters.errors import EngineryError
from converters.evaluate.runtime import Session
from converters.graph.cutting import with_outputs
from converters.graph.interface import Interface
from converters.graph.shapes import infer_shapes
from converters.heads.nms.node import define_nms
from converters.precision.statistics.histogram import TensorStatistics
from converters.precision.statistics.observers import Observer, add_extremes, add_observers, fused_away
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import activations, source_names
from converters.predictor.runner import Arrays

# A histogram of this many values has its 99.99th percentile to a few percent.
_VALUES_A_TENSOR = 1_000_000
_FEWEST_VALUES_A_SAMPLE = 8192
# Inference pushes the histograms out of the CPU's cache, so they are counted many samples at a time.
_BYTES_A_CHUNK = 32 << 20
_BATCHES_A_CHUNK = 32


def gather(
    model: ir.Model,
    interface: Interface,
    *parts: Sequence[Sample],
    cuda: bool = False,
    sparse: bool = False,
    only: Collection[str] | None = None,
    allow_nan: bool = False,
) -> Iterator[Statistics]:
    """Gives the statistics so far after each part of the samples. The next is counted into the same tables.

    They cover every activation, or `only` those named. `sparse` is for a caller who wants only the peaks.
    `allow_nan` is for generated samples, which may lie where the model is not defined.
    """
    observed = infer_shapes(model.clone())
    define_nms(observed, for_cpu=True)
    bounded_by = fused_away(observed.graph) if only is None else {}
    density = max(0 if sparse else _VALUES_A_TENSOR // sum(map(len, parts)), _FEWEST_VALUES_A_SAMPLE)
    observers = add_observers(observed, interface, density, only)
    tensors = {each.tensor: TensorStatistics.empty(each.channels, bool(each.lowest)) for each in observers}
    session = Session(observed, threads=1, cuda=cuda, in_order=True) if observers else None

    def measure(batch: Batch) -> Arrays:
        assert session is not None
        outputs = session.run(batch.feeds)
        means = np.concatenate([outputs[each.means].ravel() for each in observers])
        if not allow_nan and np.isnan(means).any():
            refuse_nan(model, interface, batch.samples)
        return _without_filler(outputs, observers, batch)

    for samples, count in zip(parts, accumulate(map(len, parts)), strict=True):
        for chunk in _chunks(over_batches(measure, samples, interface, "calibrating")) if observers else ():
            for each in observers:
                _count(tensors[each.tensor], each, chunk)
        yield Statistics(count, tensors, bounded_by)


def generated_peaks(model: ir.Model, interface: Interface, samples: Sequence[Sample]) -> dict[str, float]:
    """The peaks that `gather` would find in generated samples, with no histograms where all are finite."""
    observed = infer_shapes(model.clone())
    bounded_by, extremes = fused_away(observed.graph), add_extremes(observed)
    if not extremes:
        return {}
    session = Session(observed, threads=1, in_order=True)
    runs = list(over_batches(lambda batch: session.run(batch.feeds), samples, interface, "calibrating"))
    peaks = {
        tensor: float(np.abs([run[name] for run in runs for name in names]).max())
        for tensor, names in extremes.items()
    }
    if all(map(math.isfinite, peaks.values())):
        return Statistics(len(samples), {}, bounded_by).completed(peaks)
    return next(gather(model, interface, samples, sparse=True, allow_nan=True)).peaks


def _without_filler(outputs: Arrays, observers: Sequence[Observer], batch: Batch) -> Arrays:
    """Drops the rows that only fill a fixed batch. The peaks keep them, in case axis 0 is not the batch."""
    if len(batch.samples) < batch.rows:
        for name in (name for each in observers for name in (each.values, each.means)):
            if not len(rows := outputs[name]) % batch.rows:
                outputs[name] = rows[: len(rows) // batch.rows * len(batch.samples)]
    return outputs


def _chunks(results: Iterable[Arrays]) -> Iterator[list[Arrays]]:
    """Runs of results that have the same shapes."""
    for _, alike in groupby(results, key=lambda outputs: [rows.shape for rows in outputs.values()]):
        for first in alike:
            size = max(sum(rows.nbytes for rows in first.values()), 1)
            count = min(math.ceil(_BYTES_A_CHUNK / size), _BATCHES_A_CHUNK)
            yield [first, *islice(alike, count - 1)]  # noqa: B031  (both take from one iterator)


def _count(tensor: TensorStatistics, observer: Observer, chunk: Sequence[Arrays]) -> None:
    def joined(name: str) -> np.ndarray:
        return np.concatenate([outputs[name] for outputs in chunk])

    values = joined(observer.values)
    if values.size:
        peaks = np.abs(joined(observer.highest))
        tensor.count(np.maximum(peaks, -joined(observer.lowest)) if observer.lowest else peaks, values)
        tensor.add_means(joined(observer.means))


def refuse_nan(model: ir.Model, interface: Interface, samples: Sequence[Sample]) -> None:
    """Raises for the first tensor that holds NaN. There may be none: infinities of both signs sum to NaN."""
    typed = infer_shapes(model.clone())
    session = Session(with_outputs(typed, activations(typed.graph)), optimize=False)
    for sample in samples:
        for name, values in session.run(read_batch([sample], interface).feeds).items():
            if np.isnan(values).any():
                raise EngineryError(
                    f"The tensor '{name}' (layer '{source_names(interface, model)[name]}') holds NaN "
                    f"for the sample '{sample.name}'.",
                    "Check that sample and `preprocess`. If every sample does it, the weights are at fault.",
                )
