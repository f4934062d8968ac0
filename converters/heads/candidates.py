"""This module tries every head on a model that states none, and keeps those that the evidence singles out."""

import re
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from converters.cleanup.padding.proof import cut_points
from converters.cleanup.padding.tail import ENOUGH_SAMPLES, cut_at, noisy
from converters.cleanup.passes.head import observe_head
from converters.cleanup.state import State
from converters.errors import EngineryError, Unsupported
from converters.graph.names import name_of
from converters.graph.operators import RESHAPES, WEIGHTED, op
from converters.graph.structure import ancestors, descendants, selects
from converters.heads.class_map import Picture, PixelClasses
from converters.heads.detector import Detector, Observations
from converters.heads.probabilities import ClassVector
from converters.heads.recipes import Sight, box_sight, class_sight
from converters.heads.scores import add_up_to_one
from converters.heads.table import DETECTORS
from converters.predictor.outputs import CLASS_MAP, CLASS_SCORES, PROBABILITIES
from converters.predictor.runner import Outputs
from converters.settings.cleanup import Detection, Task

_IMAGENET_CLASSES = (1000, 1001, 21841, 21843)
_NAMED_AS_SCORES = re.compile("logit|class|prob|softmax", re.IGNORECASE)
_FEWEST_PLANES = 5
"""Up to four channels for each pixel may as well be a picture, a depth or a flow."""
_PASS_ON = RESHAPES | {"Cast", "Dropout", "Where"}
_MOST_IDS = 256
_FEWEST_PRIORS = 1000
"""With fewer boxes, their order does not show whether x or y comes first."""
_FORMS: dict[str, list[dict[str, Any]]] = {
    "end_to_end": [{}, {"boxes": "xywh"}],
    "boxes_scores": [{}, {"boxes": "yxyx"}, {"boxes": "xywh"}],
    "detr": [{}, {"activation": "softmax"}, {"activation": "sigmoid"}],
}
"""The forms to try of a head, of which the first that fits is taken."""


class Candidate(NamedTuple):
    task: Task
    evidence: str
    sight: Sight
    detection: Detection | None = None


def candidates(state: State, task: Task | None, folders: int) -> list[Candidate]:
    """`task` is the user's word, which stands in for evidence. The data has so many `folders` of pictures."""
    found = _detectors(state, task)
    for kind, read in (("classify", _classifier), ("semantic", _segmenter)):
        with suppress(Unsupported, EngineryError):
            if task == kind or (task is None and not found):
                found.append(read(state, task is not None, folders))
    return found


def _classifier(state: State, is_asked: bool, folders: int) -> Candidate:
    outputs, samples = state.graph.outputs, [run.outputs for run in state.runs]
    head = ClassVector.read(outputs, samples)
    name = name_of(head.value)
    signs = {
        "they add up to 1": add_up_to_one([each[name].reshape(-1, head.classes) for each in samples], 1),
        "their exponentials add up to 1": add_up_to_one(
            [_exp(each[name], head.classes) for each in samples], 1
        ),
        "ImageNet has as many classes": head.classes in _IMAGENET_CLASSES,
        "the data has as many folders": head.classes == folders > 1,
        "it is named so": bool(_NAMED_AS_SCORES.search(name)),
    }
    alone = all(samples[0][name_of(value)].size == samples[0][name].size for value in outputs)
    sign = "--task says so" if is_asked else next((words for words in signs if signs[words] and alone), None)
    if sign is None:
        raise Unsupported("its numbers may be anything")
    sight = class_sight(lambda arrays: head.decode(name, arrays)[PROBABILITIES][0])
    return Candidate("classify", f"{head}, as {sign}", sight)


def _exp(scores: np.ndarray, classes: int) -> np.ndarray:
    return np.asarray(np.exp(np.minimum(scores.reshape(-1, classes), 1)))


def _segmenter(state: State, is_asked: bool, folders: int) -> Candidate:
    (spec,), samples = state.interface.inputs, [run.outputs for run in state.runs]
    axis, size = 2 if spec.layout == "nchw" else 1, _size_of(state)
    head = PixelClasses.read(
        state.graph.outputs, samples, Picture(state.graph.inputs[0], axis, [size] * len(samples))
    )
    name = name_of(head.value)
    last = {op(value.producer()) for value in ancestors([head.value], lambda node: op(node) not in WEIGHTED)}
    signs = {
        "an ArgMax chooses them": head.chosen and "ArgMax" in last,
        "they add up to 1": head.axis and add_up_to_one([each[name] for each in samples], head.axis),
        "each pixel has them": head.classes >= _FEWEST_PLANES
        and not (head.is_enlarged or head.probabilities),
        "it is named so": head.classes > 1 and _NAMED_AS_SCORES.search(name),
    }
    alone = len({samples[0][name_of(value)].shape for value in state.graph.outputs}) == 1
    sign = "--task says so" if is_asked else next((words for words in signs if signs[words] and alone), None)
    if sign is None:
        raise Unsupported("its maps may be anything")

    def shares(arrays: Outputs) -> np.ndarray:
        # Every fourth pixel is enough. They are chosen so as to be the same in the mirror image.
        values, first = arrays[name][:1], 2 if head.axis == 1 else 1
        for axis, side in enumerate(head.size, first):
            half = np.arange(0, side // 2 + 1, 4)
            values = values.take(np.union1d(half, side - 1 - half), axis)
        found = head.decode(name, {name: values}, values.shape[first : first + 2])
        if CLASS_SCORES in found:
            return np.asarray(found[CLASS_SCORES][0])
        return np.asarray(np.equal.outer(np.arange(_MOST_IDS), found[CLASS_MAP][0]), np.float32)

    return Candidate("semantic", f"{head}, as {sign}", class_sight(shares))


def _size_of(state: State) -> tuple[int, int]:
    (spec,) = state.interface.inputs
    height, width = spec.shape[2:4] if spec.layout == "nchw" else spec.shape[1:3]
    return int(height), int(width)


def _detectors(state: State, asked: Task | None) -> list[Candidate]:
    """Further columns are looked for only if not all can be read as scores."""
    sample, seen = state.runs[-1].outputs, dict[tuple[Any, ...], Observations]()
    widths = [min(array.shape[1:]) for array in sample.values() if array.ndim == 3]
    poses = [
        (count, values) for values in (3, 2) for count in range(1, (max(widths, default=0) - 5) // values + 1)
    ]
    tasks: list[tuple[Task, Any]] = [("segment", None), ("obb", None)]
    tasks += [("pose", shape) for shape in poses]
    selected = _selected(state) if widths and selects(state.graph) else []

    def verified(name: str, task: Task, keypoints: Any) -> Candidate | None:
        kind: type[Detector] = resolve_name(DETECTORS[name])
        for form in _FORMS.get(name, [{}]) if task in kind.tasks and asked in (None, task) else ():
            settings = Detection(head=name, **form, **({"keypoints": keypoints} if keypoints else {}))
            with suppress(EngineryError):
                head = kind.read(state.model, settings, _size_of(state), task, None, sample)
                head.refuse_unread(state.graph.outputs)
                key = (*head.outputs, head.tries_extremes)
                seen[key] = seen.get(key) or replace(observe_head(state, head), selected=selected)
                head = head.verify(seen[key])
                if _is_borne_out(head, seen[key]) and (name != "detr" or _attends(state.graph)):
                    # The build's own generated inputs may select nothing that shows the units.
                    units = {"units": "pixels" if head.boxes.pixels else "normalized"} if selected else {}
                    return Candidate(task, str(head), _sight_of(head), settings.model_copy(update=units))
        return None

    found = list(filter(None, (verified(name, "detect", None) for name in DETECTORS)))
    return found or list(filter(None, (verified(name, *each) for name in DETECTORS for each in tasks)))


def _selected(state: State) -> list[Outputs]:
    """What a model with an NMS of its own gives for features in which it finds something."""
    names = [name_of(value) for value in state.graph.outputs]
    seen = state.observe(cut_points(state, state.model, names))
    tail, found = cut_at(state.model, seen[0], names), list[Outputs]()
    for feeds in noisy([run.feeds for run in state.runs], seen):
        with suppress(EngineryError):
            results = tail(feeds)
            found += [results] * all(each.any() and np.isfinite(each).all() for each in results.values())
        if len(found) == ENOUGH_SAMPLES:
            break
    return found


def _is_borne_out(head: Detector, seen: Observations) -> bool:
    """A config's head stands unless the values speak against it. Here they must speak for it."""
    table, name = head.table(seen.samples[-1])[0], head.settings.head
    if name == "end_to_end":
        is_chosen = bool(seen.operators & {"TopK", "NonMaxSuppression"})
        return is_chosen and any(head.table(each)[..., 4].any() for each in (*seen.samples, *seen.selected))
    if name == "detr":
        has_background = np.mean(table[:, 4:].argmax(1) == head.classes - 1) > 0.9
        # Logits whose last class wins everywhere are a Softmax's, with a background. Others are Sigmoids'.
        fits = head.settings.activation == "none" or has_background == (head.settings.activation == "softmax")
        return fits and not head.boxes.pixels and table[:, :4].min() >= 0 and table[:, :4].max() <= 1
    if name == "boxes_scores":
        return len(table) >= _FEWEST_PRIORS and head.lists_every_cell(table[:, :4])
    return head.has_rows_for(1, 3) and head.lists_every_cell(table[:, :4]) and bool(seen.extremes)


def _attends(graph: ir.Graph) -> bool:
    """Whether it has the attention by which a DETR's queries avoid repeating an object."""
    weights = (node.outputs[0] for node in graph if op(node) == "Softmax")
    readers = (
        node for value in descendants(weights, lambda at: op(at) in _PASS_ON) for node in value.consumers()
    )
    return "Attention" in map(op, graph) or any(op(node) in ("MatMul", "Einsum") for node in readers)


def _sight_of(head: Detector) -> Sight:
    def detections(arrays: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        boxes, scores, *further = (each[0] for each in head.decode(arrays))
        if head.background is not None:
            scores[:, head.background] = 0
        return boxes, scores.max(1), further[0][:, 0] if "classes" in head.roles else scores.argmax(1)

    return box_sight(detections)
