"""This module wires the layers together, and keeps only those that the outputs need."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from converters.caffe.definition import Definition, LayerText
from converters.caffe.feeds import Feed, find_feeds
from converters.errors import EngineryError, suggest
from converters.frontends.declared import wrong_output
from converters.predictor.outputs import DETECTION_OUTPUTS


class Top(NamedTuple):
    """This is one state of a blob. A layer that works in place gives the same blob a new state."""

    blob: str
    layer: LayerText | None = None
    """None for an input."""


@dataclass(frozen=True)
class Network:
    """This is the part of a definition that leads from the feeds to the outputs."""

    definition: Definition
    feeds: tuple[Feed, ...]
    steps: dict[LayerText, tuple[Top, ...]]
    """Each layer in order, with what it reads."""
    outputs: dict[str, Top]
    dropped: tuple[LayerText, ...]
    """Losses and the like."""

    @property
    def batch(self) -> int:
        """The batch that the file states."""
        return next((size for feed in self.feeds for size in feed.shape[:1] if isinstance(size, int)), 1)


def wire_network(
    definition: Definition, outputs: Sequence[str] | None, known_types: Collection[str]
) -> Network:
    feeds = find_feeds(definition, known_types)
    fed = {feed.layer for feed in feeds}
    latest = {feed.name: Top(feed.name) for feed in feeds}
    pictured = {Top(feed.name) for feed in feeds if not feed.is_label}
    steps: dict[LayerText, tuple[Top, ...]] = {}
    dropped: list[LayerText] = []
    gone: set[str] = set()
    for layer in definition.layers:
        if layer in fed:
            continue
        if _serves_training(layer, known_types) or gone.intersection(layer.bottoms):
            dropped.append(layer)
            gone.update(set(layer.tops) - set(latest))
            continue
        steps[layer] = tuple(_read(definition, layer, bottom, latest) for bottom in layer.bottoms)
        latest |= {top: Top(top, layer) for top in layer.tops}
        if pictured.intersection(steps[layer]):
            pictured.update(latest[top] for top in layer.tops)
    unread = pictured - {top for bottoms in steps.values() for top in bottoms}
    own = {blob: top for blob, top in latest.items() if top in unread and top.layer}
    chosen = _chosen(outputs, own, latest, list(steps)) if outputs else own
    if not chosen:
        raise EngineryError(
            f"No layer of '{definition.file}' leads from an input to an output in the TEST phase.",
            "Use the network's deploy prototxt.",
        )
    needed, layers = set(chosen.values()), {top.layer for top in chosen.values()}
    for step, bottoms in reversed(steps.items()):
        if step in layers:
            needed.update(bottoms)
            layers.update(top.layer for top in bottoms)
    used = tuple(feed for feed in feeds if Top(feed.name) in needed)
    kept = {step: bottoms for step, bottoms in steps.items() if step in layers}
    return Network(definition, used, kept, chosen, tuple(dropped))


def _serves_training(layer: LayerText, known_types: Collection[str]) -> bool:
    if layer.type in known_types:
        return False
    named = layer.type.endswith(("Loss", "Accuracy")) or layer.type in ("HDF5Output", "DetectionEvaluate")
    return named or any(weight.strip("0.") for weight in layer.body.texts("loss_weight"))


def _read(definition: Definition, layer: LayerText, bottom: str, latest: dict[str, Top]) -> Top:
    if bottom not in latest:
        cause = f"{layer} reads the blob '{bottom}', which no earlier layer of the TEST phase produces"
        raise definition.error(layer.line, cause, suggest(bottom, latest))
    return latest[bottom]


def _chosen(
    names: Sequence[str], own: dict[str, Top], latest: dict[str, Top], layers: Sequence[LayerText]
) -> dict[str, Top]:
    """An output is named by its blob or by its layer."""
    known = {layer.name: Top(layer.tops[0], layer) for layer in layers if layer.tops}
    known |= {blob: top for blob, top in latest.items() if top.layer}
    for top in own.values():
        if top.layer and top.layer.type == "DetectionOutput":
            known = dict.fromkeys(DETECTION_OUTPUTS, top) | known
    for name in names:
        if name not in known:
            raise wrong_output(name, list(own), known)
    # A blob that is asked for by two of its names is given once.
    return {name: top for top, name in {known[name]: name for name in names}.items()}
