"""This module recognises the head and the preprocessing of an ONNX file that states neither."""

import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from PIL import Image

from converters.cleanup.passes.output_shapes import declare_shapes
from converters.cleanup.passes.tidy import tidy
from converters.cleanup.state import State
from converters.data.decoding import read_deep, read_plain
from converters.data.entry import Entry
from converters.errors import first_few
from converters.evaluate.runtime import Session
from converters.families.card import ModelCard
from converters.frontends.frontend import Description
from converters.graph.interface import Input, Interface
from converters.heads import recipes
from converters.heads.candidates import Candidate, candidates
from converters.heads.nms.exported_plugins import OP_TYPES
from converters.onnx.reading import read_model
from converters.predictor.outputs import DETECTION_OUTPUTS
from converters.settings.cleanup import CleanSettings, Task
from converters.settings.preprocess import Preprocess

_SOME_SIDE = 224
_YOLOX = recipes.PIXELS._replace(color="bgr")
_RESIZES: dict[str, dict[str, Any]] = {
    "yolox": {"resize": "letterbox", "align": "corner", "antialias": False},
    **{head: {"resize": "letterbox", "antialias": False} for head in ("yolov5", "yolov8", "end_to_end")},
}
"""What each head's own library does. Any other model's pictures are stretched."""


class Recognition(NamedTuple):
    card: ModelCard
    """Only what was established."""
    head: str
    """The evidence for the task and the head, or why they could not be told."""
    preprocess: str = ""
    """The same for the preprocessing, where there is a head."""

    @property
    def doubts(self) -> list[str]:
        """Those of the two that say what could not be told."""
        untold = ((self.head, self.card.task), (self.preprocess, self.card.preprocess))
        return [text for text, found in untold if text and not found]


def recognise(
    model_file: Path,
    description: Description,
    pictures: Sequence[Path] = (),
    size: tuple[int, int] | None = None,
    task: Task | None = None,
) -> Recognition:
    """The head is read from generated pictures, and the preprocessing from `pictures`, which are real ones.

    `size` is the height and width for a model that leaves them open. `task` is the user's, if given.
    """
    if len(description.inputs) != 1 or not description.inputs[0].layout:
        return _untold("the model does not take just one picture")
    if set(DETECTION_OUTPUTS) <= {output.name for output in description.outputs}:
        return Recognition(
            ModelCard(task="detect"), "The model has the standard outputs of a detector already."
        )
    model, spec = read_model(model_file), _at_one_size(description.inputs[0], size)
    # A model that is fed far too little or too much may give nothing to go by.
    for values in (None, (0.0, 255.0)):
        state = _observed(model.clone(), spec.model_copy(update={"range": values}), description)
        found = candidates(state, task, len({path.parent for path in pictures})) if state.runs else []
        if found or not state.runs:
            break
    if len(found) != 1:
        return _untold(_why_untold(state, found))
    (head,) = found
    preprocess, evidence = _preprocess(state.model, spec, head, pictures)
    card = ModelCard(task=head.task, input=spec.name, preprocess=preprocess, detection=head.detection)
    return Recognition(card, f"Recognised from the model's outputs: {head.evidence}.", evidence)


def _untold(reason: str) -> Recognition:
    return Recognition(ModelCard(), f"The head could not be recognised: {reason}.")


def _why_untold(state: State, found: Sequence[Candidate]) -> str:
    operators = {node.op_type for node in state.graph.all_nodes()}
    if found:
        heads = (f"{each.task} by {each.detection.head}" if each.detection else each.task for each in found)
        return f"its outputs fit {first_few(dict.fromkeys(heads), 4, ' and ')} in more than one way"
    if operators & {"NonMaxSuppression", *OP_TYPES}:
        return (
            "the model has its own NMS, but does not show whether x or y comes first in its boxes. For the "
            "standard outputs, add `detection: {head: end_to_end, boxes: xyxy}`, or yxyx"
        )
    if not state.runs:
        return "the model gave no tensors here. If its input's size is open, give --size"
    return "nothing shows that its outputs are boxes or class scores. If you know the task, give --task"


def _at_one_size(spec: Input, size: tuple[int, int] | None) -> Input:
    height, width = size or (_SOME_SIDE, _SOME_SIDE)
    wanted = (1, 3, height, width) if spec.layout == "nchw" else (1, height, width, 3)
    shape = tuple(
        own if isinstance(own, int) else other for own, other in zip(spec.shape, wanted, strict=True)
    )
    return spec.model_copy(update={"shape": shape})


def _observed(model: ir.Model, spec: Input, description: Description) -> State:
    """The model as cleanup first sees it, with its results for generated pictures."""
    model.graph.inputs[0].shape = ir.Shape(spec.shape)
    interface = Interface(framework="onnx", inputs=(spec,), outputs=tuple(description.outputs))
    state = State(model, interface, CleanSettings(), {spec.name: 0}).run([tidy, State.record])
    if not all(isinstance(each, np.ndarray) for run in state.runs for each in run.outputs.values()):
        state.runs = []  # an output is a list of tensors
    declare_shapes(state)
    return state


def _preprocess(
    model: ir.Model, spec: Input, head: Candidate, pictures: Sequence[Path]
) -> tuple[Preprocess | None, str]:
    name = head.detection.head if head.detection else ""
    is_detr = bool(head.detection and head.detection.boxes == "xywh" and head.task == "detect")
    resize = {"resize": "stretch"} if is_detr else _RESIZES.get(name, {"resize": "stretch"})
    usual, photos = recipes.usual_recipes(spec), _photos(pictures, spec)
    verdict = None
    if len(usual) > 1 and len(photos) >= recipes.FEWEST_PICTURES:
        verdict = recipes.best_recipes(Session(model).run, spec, resize, head.sight, photos)
    left = verdict.contenders if verdict else []
    habit = "`resize` is the usual one for such a model; pictures cannot tell it."
    if name == "yolox" and _YOLOX in (left or usual):
        return Preprocess(
            **resize, **_YOLOX.keys
        ), "This is how YOLOX, whose head this is, prepares pictures."
    if len(usual) == 1:
        return Preprocess(**resize, **usual[0].keys), f"The input takes plain grey pixels. {habit}"
    if verdict is None:
        reason = f"Give --data with at least {recipes.FEWEST_PICTURES} pictures, from which it may be told."
    elif len(left) == 1:
        best = f"Of the usual recipes, {left[0]} did best on {verdict.pictures} of your pictures"
        return Preprocess(**resize, **left[0].keys), f"{best}; next came {verdict.runner_up}. {habit}"
    elif left:
        reason = (
            f"On {verdict.pictures} of your pictures, these did about as well: {'; '.join(map(str, left))}."
        )
    else:
        reason = (
            f"With none of the usual recipes did the model find much in {verdict.pictures} of your pictures."
        )
    return None, f"The preprocessing could not be told. {reason}"


def _photos(pictures: Sequence[Path], spec: Input) -> list[partial[Image.Image]]:
    """A seeded choice, since neighbours in a folder are often alike. Deep images have no known scale yet."""
    chosen = random.Random(0).sample(sorted(pictures), min(len(pictures), recipes.MOST_PICTURES))
    mode = "L" if spec.shape[1 if spec.layout == "nchw" else 3] == 1 else "RGB"
    entries = (Entry(path, path.name) for path in chosen)
    return [partial(read_plain, entry, mode) for entry in entries if read_deep(entry) is None]
