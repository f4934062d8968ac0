"""These checks look for signs that the data is not what the user thinks."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from converters.data.dataset import Sample
from converters.errors import EngineryError
from converters.graph.interface import Input, Interface
from converters.graph.operators import RESHAPES, op
from converters.graph.structure import descendants, readers
from converters.precision.statistics.tables import Statistics

ENOUGH_SAMPLES = 100

# Above any normalised picture, and under any picture of 0..255 that is not black.
_RAW_PIXELS = 16


def holds_raw_pixels(interface: Interface, peaks: Mapping[str, float]) -> bool:
    return any(spec.layout and peaks.get(spec.name, 0) > _RAW_PIXELS for spec in interface.inputs)


def refuse_wrong_scale(interface: Interface, peaks: Mapping[str, float], key: str) -> None:
    """The data under `key` must be what the engine will be fed, or its ranges and figures say nothing."""
    for spec in interface.inputs:
        peak, stated = peaks.get(spec.name), _preprocessed_peak(spec)
        if peak == 0 and (spec.layout or len(interface.inputs) == 1):
            raise EngineryError(
                f"Every value of the input '{spec.name}' in {key} is zero.", "Give real samples."
            )
        if peak is not None and stated and not _near(peak, stated):
            raise EngineryError(
                f"The input '{spec.name}' reaches {peak:.4g} in {key}, but by `preprocess` the engine will "
                f"be fed values that reach about {stated:.4g}.",
                "Arrays are not preprocessed again, so save them as the engine takes them (with `fold`, as "
                "pixels of 0..255), or correct `preprocess`.",
            )


def data_warnings(
    model: ir.Model, interface: Interface, statistics: Statistics, samples: Sequence[Sample]
) -> list[str]:
    warnings = []
    if (distinct := len({sample.digest for sample in samples})) < ENOUGH_SAMPLES:
        warnings.append(
            f"Only {distinct} distinct calibration sample(s): too few to see the ranges that real inputs "
            f"reach. Give {ENOUGH_SAMPLES} to 500."
        )
    for spec, value in zip(interface.inputs, model.graph.inputs, strict=False):
        if seen := statistics.tensors.get(spec.name):
            warnings += (
                f"The input '{spec.name}' reaches {seen.peak:.4g}. Is its preprocessing wrong? {reason}."
                for reason in _doubts(spec, seen.peak)
            )
            warnings += _of_raw_pixels(spec, value, interface) if seen.peak > 100 else ()
    return warnings


def raw_pixel_warnings(model: ir.Model, interface: Interface) -> list[str]:
    """For a model that is fed pictures. Calibration gives the same text, so the user sees it once."""
    return _of_raw_pixels(interface.inputs[0], model.graph.inputs[0], interface)


def _of_raw_pixels(spec: Input, value: ir.Value, interface: Interface) -> list[str]:
    is_stated = _preprocessed_peak(spec) or spec.range
    if not spec.layout or is_stated or interface.framework == "caffe" or not _unscaled(value):
        return []
    return [
        f"The input '{spec.name}' is fed pixels of 0..255. Is its preprocessing wrong? Few models but "
        "Caffe's take raw pixels, so check preprocess.mean and preprocess.std."
    ]


def _preprocessed_peak(spec: Input) -> float | None:
    preprocess = spec.preprocess
    if preprocess and (preprocess.fold or (preprocess.mean, preprocess.std) != ((0,), (1,))):
        return float(np.abs((np.array([[0], [255]]) - preprocess.mean) / preprocess.std).max())
    return None


def _near(peak: float, stated: float) -> bool:
    return stated / 20 <= peak <= stated * 2


def _doubts(spec: Input, peak: float) -> Iterator[str]:
    """At most one reason."""
    stated = _preprocessed_peak(spec) or (spec.range and max(map(abs, spec.range)))
    if peak == 0:
        yield "Every value is zero"
    elif stated and not _near(peak, stated):
        yield f"By its `range` it should reach about {stated:.4g}, and arrays are not preprocessed again"
    elif spec.layout and peak < 0.05:
        yield "It looks scaled down twice"


def _unscaled(value: ir.Value) -> bool:
    """Whether a convolution reads the input with no arithmetic in between."""
    moved = descendants([value], lambda node: op(node) in RESHAPES | {"Pad"})
    return any(op(node) == "Conv" for tensor in moved for node in readers(tensor))
