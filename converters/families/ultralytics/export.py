"""This module exports an Ultralytics checkpoint. Describing an ordinary one needs no PyTorch."""

from pathlib import Path

from converters.depfile.collect import Depfile
from converters.errors import EngineryError
from converters.families.card import ModelCard
from converters.families.ultralytics.checkpoint import Checkpoint, read_checkpoint
from converters.families.ultralytics.statement import card_of
from converters.findings import Findings
from converters.frontends.frontend import Description
from converters.frontends.inputs import as_input
from converters.graph.interface import BATCH, Tensor
from converters.pytorch import export as pytorch
from converters.settings.shapes import InputSettings
from converters.settings.source import ExportSettings, Source


def export(settings: ExportSettings, out: Path, depfile: Depfile | None) -> Findings:
    source = settings.source
    is_sized = any(given.shape for given in settings.inputs.values())
    if source.allow_pickle and is_sized and not source.framework:
        # Such a config describes a pickled network like any other, and expects all that forward() returns.
        plain = source.model_copy(update={"framework": "pytorch"})
        return pytorch.export(settings.model_copy(update={"source": plain}), out, depfile)
    card = ModelCard(**card_of(_read(source).stated, None))
    if not is_sized:
        name, given = next(iter(settings.inputs.items()), (card.input, InputSettings()))
        inputs = settings.inputs | {name: given.model_copy(update={"shape": card.shape})}
        settings = settings.model_copy(update={"inputs": inputs})
    return pytorch.export(settings, out, depfile)


def describe_source(source: Source) -> Description:
    checkpoint = _read(source)
    if not checkpoint.is_plain:
        return pytorch.describe_source(source)
    card = ModelCard(**card_of(checkpoint.stated, None))
    assert card.shape
    picture = Tensor(name=card.input, dtype="float32", shape=(BATCH, *card.shape))
    return Description([as_input(picture)], (), card=card)


def _read(source: Source) -> Checkpoint:
    checkpoint = read_checkpoint(source.file, source.weights_key)
    for key in ("weights", "ignore_weights", "random_weights"):
        if getattr(source, key):
            raise EngineryError(f"'{source.file.name}' holds its own weights.", f"Remove source.{key}.")
    if source.args and not (list(source.args) == ["end2end"] and isinstance(source.args["end2end"], bool)):
        raise EngineryError(
            f"source.args is {source.args}, which an Ultralytics checkpoint does not take.",
            "Its only key is `end2end`, true or false, which chooses one of the heads of YOLOv10 or 26.",
        )
    return checkpoint._replace(is_plain=False) if source.args else checkpoint
