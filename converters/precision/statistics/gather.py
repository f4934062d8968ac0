"""The one pass over the samples that gathers a graph's statistics."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from converters.data.dataset import Batch, Sample, read_batch
from converters.data.parallel import over_batches
from converters.errors import EngineryError
from converters.evaluate.runtime import Arrays, Session
from converters.graph.interface import Interface
from converters.precision.statistics.histogram import TensorStatistics
from converters.precision.statistics.observers import Tap, add_taps, fused_away
from converters.precision.statistics.tables import Statistics
from converters.precision.structure import activations, infer_types, source_names

# A histogram of this many values has its 99.99th percentile to a few percent.
_VALUES_A_TENSOR = 2_000_000
_FEWEST_VALUES_A_SAMPLE = 8192
# Inference pushes the histograms out of the CPU's cache, so they are counted many samples at a time.
_BYTES_A_PILE = 32 << 20
_BATCHES_A_PILE = 32


def gather(
    model: ir.Model,
    interface: Interface,
    samples: Sequence[Sample],
    *,
    cuda: bool = False,
    sparse: bool = False,
    only: Collection[str] | None = None,
    allow_nan: bool = False,
) -> Statistics:
    """Of every activation, or `only` of those named. `sparse` is for a caller who wants only the peaks.

    `allow_nan` is for generated samples, which may lie where the model is not defined.
    """
    return next(gather_in_parts(model, interface, [samples], cuda, sparse, only, allow_nan))


def gather_in_parts(
    model: ir.Model,
    interface: Interface,
    parts: Sequence[Sequence[Sample]],
    cuda: bool = False,
    sparse: bool = False,
    only: Collection[str] | None = None,
    allow_nan: bool = False,
) -> Iterator[Statistics]:
    """The statistics so far, after each part. The next part is counted into the same tables."""
    tapped = infer_types(model.clone())
    bounded_by = fused_away(tapped.graph) if only is None else {}
    density = max(0 if sparse else _VALUES_A_TENSOR // sum(map(len, parts)), _FEWEST_VALUES_A_SAMPLE)
    taps = add_taps(tapped, interface, density, only)
    tensors = {tap.tensor: TensorStatistics.empty(tap.channels, tap.lowest is not None) for tap in taps}
    session = Session(tapped, threads=1, cuda=cuda, in_order=True) if taps else None

    def measure(batch: Batch) -> Arrays:
        assert session is not None
        outputs = session.run(batch.feeds)
        if not allow_nan and np.isnan(np.concatenate([outputs[tap.means].ravel() for tap in taps])).any():
            refuse_nan(model, interface, batch.samples)
        return _without_filler(outputs, taps, batch)

    for samples, count in zip(parts, accumulate(map(len, parts)), strict=True):
        for pile in _piles(over_batches(measure, samples, interface, "calibrating")) if taps else ():
            for tap in taps:
                _count(tensors[tap.tensor], tap, pile)
        yield Statistics(count, tensors, bounded_by)


def _without_filler(outputs: Arrays, taps: Sequence[Tap], batch: Batch) -> Arrays:
    """Drops the rows that only fill a fixed batch. The peaks keep them, in case axis 0 is not the batch."""
    if len(batch.samples) < batch.rows:
        for name in (name for tap in taps for name in (tap.values, tap.means)):
            if not len(rows := outputs[name]) % batch.rows:
                outputs[name] = rows[: len(rows) // batch.rows * len(batch.samples)]
    return outputs


def _piles(results: Iterable[Arrays]) -> Iterator[list[Arrays]]:
    """Runs of results that have the same shapes."""
    pile: list[Arrays] = []
    for outputs in results:
        if pile and any(rows.shape != pile[0][name].shape for name, rows in outputs.items()):
            yield pile
            pile = []
        pile.append(outputs)
        size = len(pile) * sum(rows.nbytes for rows in outputs.values())
        if size >= _BYTES_A_PILE or len(pile) == _BATCHES_A_PILE:
            yield pile
            pile = []
    if pile:
        yield pile


def _count(tensor: TensorStatistics, tap: Tap, pile: Sequence[Arrays]) -> None:
    def joined(name: str) -> np.ndarray:
        return np.concatenate([outputs[name] for outputs in pile])

    values = joined(tap.values)
    if values.size:
        peaks = np.abs(joined(tap.highest))
        tensor.count(np.maximum(peaks, -joined(tap.lowest)) if tap.lowest else peaks, values)
        tensor.add_means(joined(tap.means))


def refuse_nan(model: ir.Model, interface: Interface, samples: Sequence[Sample]) -> None:
    """Raises for the first tensor that holds NaN. There may be none: infinities of both signs sum to NaN."""
    exposed = infer_types(model.clone())
    tensors = activations(exposed.graph)
    exposed.graph.outputs.clear()
    exposed.graph.outputs.extend(tensors.values())
    session = Session(exposed, optimize=False)
    for sample in samples:
        for name, values in session.run(read_batch([sample], interface).feeds).items():
            if np.isnan(values).any():
                raise EngineryError(
                    f"The tensor '{name}' (layer '{source_names(interface, model)[name]}') holds NaN "
                    f"for the sample '{sample.name}'.",
                    "Check that sample and `preprocess`. If every sample does it, the weights are at fault.",
                )
