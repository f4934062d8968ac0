"""This module measures what a model loses where its photos are fitted in another way than it states.

DeepStream can neither crop nor pad with grey. Every build is compared with the float model as it is fed, so
no other figure shows that loss.
"""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from converters.aims import USUAL_AIM
from converters.data.dataset import Sample
from converters.evaluate.accuracy import Baseline
from converters.evaluate.budget import words_for
from converters.evaluate.measurement import Measurement
from converters.evaluate.reference import open_reference
from converters.graph.interface import Interface

_MOST_PHOTOS = 500


def as_stated(interface: Interface) -> Interface | None:
    """The interface with the model's own `resize` and `pad`, if the build has others."""
    stated, (first, *others) = interface.card and interface.card.preprocess, interface.inputs
    if not stated or not (fed := first.preprocess):
        return None
    if fed.resize == stated.resize and (fed.resize != "letterbox" or fed.pad == stated.pad):
        return None
    keys = {name: getattr(stated, name) for name in ("resize", "pad", "crop_ratio", "crop_rounding")}
    spec = first.model_copy(update={"preprocess": fed.model_copy(update=keys)})
    return interface.model_copy(update={"inputs": (spec, *others)})


def fitting_warnings(
    model: ir.Model, stated: Interface, samples: Sequence[Sample], folder: Path
) -> list[str]:
    """`samples` are read as `stated`, and `folder` has the float model's results as it is fed."""
    with open_reference(folder) as reference:
        judged = [sample for sample in samples if reference.scorer and reference.judges(sample)]
        if not judged:
            return []
        measurement = Measurement(reference)
        Baseline(model, stated, judged[:_MOST_PHOTOS], watcher=measurement, low_cut=True)
    main, preprocess = measurement.scorer.main, stated.inputs[0].preprocess
    fed, own = (measurement.values(side).get(main) for side in ("source", "build"))
    if not preprocess or fed is None or own is None:
        return []
    keys = f"`resize: {preprocess.resize}`" + f" and `pad: {preprocess.pad:g}`" * (
        preprocess.resize == "letterbox"
    )
    if measurement.scorer.scoring.own_labels:
        is_harmless, found = own >= USUAL_AIM, f"its predictions agree with those as fed by only {own:.1%}"
    else:
        is_harmless, found = (
            fed >= USUAL_AIM * own,
            f"its {words_for(main)} is {own:.1%}, and as fed {fed:.1%}",
        )
    cause = "This build feeds it otherwise, as a DeepStream bundle must, and its figures leave that loss out."
    return [] if is_harmless else [f"The model states {keys}. With that, {found}. {cause}"]
