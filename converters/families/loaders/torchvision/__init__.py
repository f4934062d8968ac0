"""This package makes a torchvision model by its name, with the published weights or the user's own."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from converters.errors import EngineryError
from converters.frontends.extras import require_extra
from converters.pytorch.detection.reading import card_of, kind_of
from converters.pytorch.messages import Loaded, Model
from converters.pytorch.unpickling import load_file


def load(source: Model) -> Loaded:
    require_extra("torchvision", "torchvision")
    from converters.families.loaders.torchvision import fitting, published

    assert source.name
    name, weights, is_chosen = published.resolve(source.name)
    if source.path:
        raise EngineryError("source.name leaves no use for source.path.", "Weights go in source.weights.")
    file = Path(source.weights) if source.weights else published.cached(weights, name)
    digest = published.sha256(file)
    facts, warnings = {"weights_sha256": digest}, []
    # A published file is known by its hash, even if it was downloaded by hand.
    if known := published.identify(name, digest) if source.weights else weights:
        weights = known
        network = published.network(name, weights, file, source.args)
        labels = weights.meta["categories"]
        facts["weights"] = repr(weights)
    else:
        checkpoint = load_file(file, "source.weights", source.allow_pickle)
        network, classes, notes = fitting.fitted(name, weights, checkpoint, file.name, source)
        labels = (
            weights.meta["categories"] if is_chosen and classes == len(weights.meta["categories"]) else ()
        )
        warnings += [*notes, _assumption(file, weights, network)]
    if getattr(network, "aux_classifier", None) is not None:  # which serves training, but always runs
        network.aux_classifier = None
    card = card_of(network) if kind_of(network) else _card(weights.transforms())
    return Loaded(network, warnings, {**card, "labels": list(labels)}, facts=facts)


def _card(transform: Any) -> dict[str, Any]:
    """A segmenter's transform keeps the photo's proportions. Stretching keeps its short side's size."""
    (side,) = transform.resize_size
    preprocess = {
        "color": "rgb",
        "filter": transform.interpolation.value,
        "mean": [round(255 * each, 6) for each in transform.mean],
        "std": [round(255 * each, 6) for each in transform.std],
    }
    if not hasattr(transform, "crop_size"):
        return {"task": "semantic", "shape": (3, side, side), "preprocess": preprocess}
    (crop,) = transform.crop_size
    preprocess.update(resize="crop", crop_ratio=crop / side, crop_rounding="torchvision")
    return {"task": "classify", "shape": (3, crop, crop), "preprocess": preprocess}


def _assumption(file: Path, weights: Any, network: Any) -> str:
    taken = f"'{file.name}' does not say how it was trained, so it is taken to be fine-tuned from {weights!r}"
    if kind_of(network):
        return (
            f"{taken}, with the same sizes, anchors and thresholds. If not, set source.args or use a factory."
        )
    keys = "`inputs` and `preprocess`" + (
        ", and `transform_input` in source.args" * hasattr(network, "transform_input")
    )
    return f"{taken}, on pictures prepared in the same way. If not, set {keys}."
