"""These passes give a classifier or a segmenter its standard outputs, and say what every graph's mean."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from converters.cleanup.passes.output_shapes import declare_shapes
from converters.cleanup.state import Change, State
from converters.errors import EngineryError, Unsupported
from converters.graph.editing import Builder, unique_name
from converters.graph.files import describe
from converters.graph.interface import Meaning, RawOutputs
from converters.graph.names import name_of, tensors_of
from converters.graph.shapes import rank_of
from converters.heads.class_map import Picture, PixelClasses, scores_behind
from converters.heads.nms.node import find_nms
from converters.heads.probabilities import ClassVector, raw_classifier
from converters.predictor.outputs import (
    ANGLES,
    CLASS_MAP,
    CLASS_SCORES,
    DETECTION_OUTPUTS,
    KEYPOINTS,
    MASKS,
)
from converters.predictor.runner import Arrays
from converters.settings.cleanup import Task

_OF_DETECTORS: dict[str, Meaning] = dict(
    zip(DETECTION_OUTPUTS, ("boxes", "scores", "classes", "count"), strict=True)
)
_BESIDE_BOXES: dict[str, tuple[Task, Meaning]] = {
    MASKS: ("segment", "masks"),
    KEYPOINTS: ("pose", "keypoints"),
    ANGLES: ("obb", "angles"),
}
_WITH_BOXES = ("detect", "segment", "pose", "obb")


def refuse_other_task(state: State) -> None:
    """Before any work: `task` must agree with `detection`, and with what the model states."""
    task, card = state.settings.task, state.interface.card
    if state.settings.detection and task not in (None, *_WITH_BOXES):
        raise EngineryError(
            f"`task` is {task}, but `detection` is for a model that finds boxes.",
            f"Remove `detection`, or set `task` to one of {', '.join(_WITH_BOXES)}.",
        )
    stated = card and card.task
    if task in (None, "raw") or stated in (None, "raw", task) or state.settings.outputs:
        return
    if task not in _WITH_BOXES or stated not in _WITH_BOXES:
        raise EngineryError(
            f"`task` is {task}, but the model states that its task is {stated}.",
            f"Set `task: {stated}`, or `task: raw` for the model's own outputs.",
        )


def remember_raw_outputs(state: State) -> None:
    outputs = tuple(map(describe, state.graph.outputs))
    state.refresh(raw=RawOutputs(outputs=outputs, padding=state.interface.padding))


def append_task(state: State) -> None:
    """Appends what `task: classify` or `task: semantic` asks for."""
    task, card = state.settings.task, state.interface.card
    if task not in ("classify", "semantic"):
        return
    if not state.runs:
        raise EngineryError(
            f"`task: {task}` cannot be checked against a graph that does not run here: {state.unchecked}.",
            "If a plugin is the cause, give it a `twin` under `plugin_ops`. Otherwise remove `task`.",
        )
    try:
        (_classify if task == "classify" else _segment)(state, len(card.labels) if card else 0)
    except Unsupported as reason:
        raise EngineryError(
            f"`task: {task}` does not fit the model, which gives {_listed(state)}: {reason}",
            "Name the one tensor that holds the class scores in `outputs`, or choose another `task`.",
        ) from reason


def settle_task(state: State) -> None:
    """Records the finished graph's task and its outputs' meanings."""
    asked = state.settings.task
    task, meanings = _task_of(state)
    if asked not in (None, "raw", task):
        if task in _WITH_BOXES:
            fix = f"Set `task: {task}`."
        else:
            fix = "Add `detection`, whose `head` says how to read the boxes, or set `task: raw`."
        raise EngineryError(f"`task: {asked}` does not fit the model, which gives {_listed(state)}.", fix)
    state.refresh(task=task, meanings=meanings)


def _task_of(state: State) -> tuple[Task, dict[str, Meaning]]:
    outputs, asked = {name_of(value): value for value in state.graph.outputs}, state.settings.task
    card = state.interface.card
    if outputs.keys() >= _OF_DETECTORS.keys():
        # TensorFlow's detectors have masks and keypoints of the same names, in another form.
        is_ours = state.settings.detection or (card and card.detection) or find_nms(state.model)
        for name, (task, meaning) in _BESIDE_BOXES.items():
            if is_ours and name in outputs:
                return task, _OF_DETECTORS | {name: meaning}
        return "detect", dict(_OF_DETECTORS)
    if asked == "raw" or (asked is None and card and card.task not in (None, "classify")):
        return "raw", {}
    classes = outputs.get(CLASS_MAP)
    if classes and classes.dtype == ir.DataType.INT32 and rank_of(classes) == 3:
        meanings: dict[str, Meaning] = {CLASS_MAP: "class_map"}
        if asked == "semantic" and CLASS_SCORES in outputs:
            meanings[CLASS_SCORES] = "class_scores"
        return "semantic", meanings
    if asked == "classify":
        return "classify", {name_of(state.graph.outputs[0]): "probabilities"}
    if found := raw_classifier(state.graph.outputs, [run.outputs for run in state.runs]):
        return "classify", {name_of(found.value): "probabilities" if found.probabilities else "logits"}
    return "raw", {}


def _classify(state: State, labels: int) -> None:
    _require_one_row_each(state)
    head = ClassVector.read(state.graph.outputs, [run.outputs for run in state.runs], labels)
    name = name_of(head.value)
    _replace(state, str(head), [head.value], head.append, lambda arrays, _: head.decode(name, arrays))
    state.findings.facts["classes"] = max(head.classes, 2)


def _segment(state: State, labels: int) -> None:
    spec = next((spec for spec in state.interface.inputs if spec.layout), None)
    if spec is None:
        raise Unsupported("it takes no picture.")
    _require_one_row_each(state)
    axis = 2 if spec.layout == "nchw" else 1
    sizes = [run.feeds[spec.name].shape[axis : axis + 2] for run in state.runs]
    pixels = next(value for value in state.graph.inputs if value.name == spec.name)
    picture = Picture(pixels, axis, sizes, state.interface.batch.max)
    head = PixelClasses.read(state.graph.outputs, [run.outputs for run in state.runs], picture, labels)
    read = [head.value]
    if head.chosen and (scores := scores_behind(head.value)):
        # From these come the same classes, and with them their probabilities.
        seen = state.observe([scores])
        scores.dtype = ir.DataType.from_numpy(seen[0][name_of(scores)].dtype)
        head = PixelClasses.read([scores], seen, picture)
        read.append(scores)
        for run, arrays in zip(state.runs, seen, strict=True):
            run.outputs.update(arrays)
    name = name_of(head.value)

    def decode(arrays: Arrays, feeds: Arrays) -> Arrays:
        return head.decode(name, arrays, feeds[spec.name].shape[axis : axis + 2])

    _replace(state, str(head), read, head.append, decode)
    if not head.chosen:
        state.findings.facts["classes"] = max(head.classes, 2)


def _require_one_row_each(state: State) -> None:
    images = state.fixed_batch or 1
    if not any(array.shape[:1] == (images,) for array in state.runs[-1].outputs.values()):
        raise Unsupported("no output has the batch on its first axis.")


def _replace(
    state: State,
    detail: str,
    read: list[ir.Value],
    append: Callable[[Builder], Mapping[str, ir.Value]],
    decode: Callable[[Arrays, Arrays], Arrays],
) -> None:
    """Puts the task's outputs in place of those that it reads. The others stay only if `outputs` lists them.

    `decode` gets a run's outputs and its feeds.
    """
    graph, task = state.graph, state.settings.task
    others = [value for value in graph.outputs if value not in read]
    if others and state.settings.outputs is None:
        dropped, others = ", ".join(f"'{value.name}'" for value in others), []
        state.warn(
            f"`task: {task}` reads '{read[0].name}' and drops {dropped}. List all in `outputs` to keep them."
        )
    kept = {name_of(value): value for value in others}

    def rewrite(_: State) -> Change:
        build, tensors, moved = Builder(graph, str(task)), tensors_of(state.model), {}
        results = append(build)
        for name, result in results.items():
            if namesake := tensors.get(name):
                namesake.name = moved[name] = unique_name(f"{name}/raw", build.taken)
            result.name = name
        graph.outputs[:] = [*results.values(), *others]

        def outputs(arrays: Arrays) -> Arrays:
            feeds = next(run.feeds for run in state.runs if run.outputs is arrays)
            return decode(arrays, feeds) | {name_of(value): arrays[old] for old, value in kept.items()}

        return Change(f"appended the outputs of task {task}: {detail}", outputs=outputs, moved=moved)

    state.apply("task", rewrite)
    declare_shapes(state)


def _listed(state: State) -> str:
    tensors = map(describe, state.graph.outputs)
    return ", ".join(f"'{tensor.name}' [{', '.join(map(str, tensor.shape))}]" for tensor in tensors)
